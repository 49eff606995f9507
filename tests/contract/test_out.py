"""Writing the result into an array of the caller's."""

import numpy as np
import pytest
import torch

from anynorm import batch_norm, group_norm, layer_norm
from anynorm.testing import assert_close
from tests.support import (
    SWEEPS,
    arguments,
    assert_same_bits,
    channels_last,
    contiguous,
    cropped,
    every_other,
    flipped,
    noise,
    on_kernels,
    oracle,
    sweep_case,
    transposed,
)

SHAPE = (2, 6, 5, 7)


def check_into(backend, fn, given, target):
    """`target` names the argument that is passed as `out` too."""
    expected = oracle.Truth(fn.__name__, **given).y
    placed = backend.place(given)

    y = backend(fn, **placed | {"out": placed[target]})

    assert y is placed[target]
    assert_close(y, expected.value, scale=expected.scale)


@pytest.mark.parametrize(
    "other", [contiguous, channels_last, transposed, every_other, cropped, flipped]
)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_out_may_have_any_strides(backend, layout, other):
    out = other(np.full(SHAPE, np.nan, np.float32))

    check_into(backend, group_norm, arguments(group_norm, layout(noise(SHAPE)), out=out), "out")


@pytest.mark.interpreter
@pytest.mark.parametrize("target", ["input", "residual"])
@pytest.mark.parametrize("layout", [contiguous, channels_last, every_other])
def test_out_may_be_exactly_the_input_or_the_residual(backend, layout, target):
    residual = layout(noise(SHAPE, seed=3))
    given = arguments(batch_norm, layout(noise(SHAPE)), residual=residual, activation="relu")

    check_into(backend, batch_norm, given, target)


@on_kernels
@pytest.mark.parametrize("sweep", SWEEPS)
def test_working_in_place_is_right_for_every_tail_and_when_split(backend, sweep):
    # A kernel that covers a tail by going over some values twice would fail here.
    for lane, run in [*((lane, 3) for lane in range(1, 35)), (40_003, 2), (37, 5003)]:
        check_into(backend, *sweep_case(sweep, lane, run), "input")


def test_out_may_lie_in_the_gaps_of_the_input(backend):
    before = noise((4, 16))
    memory = backend.array(before)

    backend(layer_norm, memory[:, :8], 8, out=memory[:, 8:])

    assert_same_bits(memory[:, :8], before[:, :8])
    assert_close(memory[:, 8:], backend.run(layer_norm, before[:, :8], 8, return_stats=True)[0])


@pytest.mark.parametrize(
    "carve",
    [
        lambda m: {"input": m[:4], "out": m[1:5]},
        lambda m: {"input": m[:8], "out": m[:8].T},
        lambda m: {"input": m[:4], "residual": m[4:8], "out": m[5:9]},
        lambda m: {"input": m[:4], "weight": m[7], "out": m[4:8]},
        lambda m: {"input": m[:4], "pre_add": m[4:8], "out": m[4:8]},
        lambda m: {"input": m[:4], "residual": m[4], "out": m[4:8]},
    ],
    ids=["shifted", "transposed", "residual", "weight", "pre_add", "broadcast-residual"],
)
def test_any_other_overlap_is_refused(backend, carve):
    memory = backend.array(noise((9, 8)))

    with pytest.raises(ValueError, match="layer_norm: out overlaps"):
        backend(layer_norm, normalized_shape=8, **carve(memory))

    assert_same_bits(memory, noise((9, 8)))


@pytest.mark.only("numpy")
def test_a_read_only_out_is_refused(backend):
    out = noise((4, 8))
    out.flags.writeable = False

    with pytest.raises(ValueError, match="layer_norm: out is read-only"):
        backend(layer_norm, noise((4, 8)), 8, out=out)


@pytest.mark.only("torch")
@pytest.mark.parametrize("tracked", ["input", "weight", "out"])
def test_out_is_refused_only_while_a_gradient_is_being_recorded(backend, tracked):
    given = backend.place(arguments(layer_norm, noise((4, 8)), out=noise((4, 8))))
    given[tracked].requires_grad_()

    with pytest.raises(ValueError, match=f"{tracked} requires grad"):
        backend(layer_norm, **given)
    assert_same_bits(given["out"], noise((4, 8)))

    with torch.no_grad():
        assert backend(layer_norm, **given) is given["out"]


@pytest.mark.only("torch")
def test_autograd_notices_that_out_was_overwritten(backend):
    x, factor = backend.array(noise((4, 8))), backend.array(noise(8)).requires_grad_()
    loss = (x * factor).sum()

    backend(layer_norm, x, 8, out=x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
