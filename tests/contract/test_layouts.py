"""Any strides are read rightly, and results lie in the memory order that is promised."""

import numpy as np
import pytest

from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from tests.support import (
    NORMS,
    arguments,
    channels_last,
    check,
    contiguous,
    cropped,
    every_other,
    expanded,
    flipped,
    fortran,
    noise,
    overlapping,
    permuted,
    strides,
    transposed,
)

pytestmark = pytest.mark.interpreter(slow=True)

SHAPE = (2, 6, 5, 7)
WITH_CHANNELS = [batch_norm, instance_norm, group_norm]


def repeated_along_the_last_axis(x):
    return expanded(x, -1)


def scalar(x):
    """What `sum()` hands to backward."""
    return np.broadcast_to(x.flat[0], x.shape)


@pytest.mark.parametrize(
    "layout",
    [
        transposed,
        fortran,
        every_other,
        cropped,
        flipped,
        expanded,
        repeated_along_the_last_axis,
        overlapping,
    ],
)
@pytest.mark.parametrize("fn", [*WITH_CHANNELS, layer_norm])
def test_the_input_may_have_any_strides(backend, fn, layout):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE))), dy=contiguous)


@pytest.mark.parametrize("fn", WITH_CHANNELS)
def test_a_window_of_a_channels_last_array_is_read_rightly(backend, fn):
    x = cropped(noise((2, 5, 7, 6))).transpose(0, 3, 1, 2)

    check(backend, fn, **arguments(fn, x))


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transposed_input_gives_contiguous_rows(backend, dtype):
    # Whisper's case. Neither size is a multiple of a tile.
    x = transposed(noise((2, 37, 21), dtype))

    result = check(backend, layer_norm, **arguments(layer_norm, x), dy=contiguous)

    assert strides(result.y) == strides(contiguous(x))


@pytest.mark.parametrize("dy", [contiguous, channels_last, every_other, flipped, expanded, scalar])
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [*WITH_CHANNELS, layer_norm])
def test_the_gradient_may_come_in_another_layout(backend, fn, layout, dy):
    check(backend, fn, **arguments(fn, layout(noise(SHAPE))), dy=dy)


@pytest.mark.parametrize("operand", ["residual", "pre_add"])
@pytest.mark.parametrize(
    ("layout", "other"),
    [(contiguous, channels_last), (channels_last, contiguous), (contiguous, every_other)],
)
def test_an_added_operand_may_come_in_another_layout(backend, layout, other, operand):
    given = arguments(instance_norm, layout(noise(SHAPE)), activation="relu")

    check(backend, instance_norm, **given, **{operand: other(noise(SHAPE, seed=3))})


@pytest.mark.parametrize("parameters", [every_other, flipped, expanded])
@pytest.mark.parametrize(
    ("fn", "layout"),
    [(group_norm, contiguous), (group_norm, channels_last), (layer_norm, contiguous)],
)
def test_parameters_may_have_any_strides(backend, fn, layout, parameters):
    given = arguments(fn, layout(noise(SHAPE)))

    check(backend, fn, **given | {name: parameters(given[name]) for name in ("weight", "bias")})


@pytest.mark.parametrize("axis", [-1, 2])
@pytest.mark.parametrize("fn", WITH_CHANNELS)
def test_channels_may_lie_on_another_axis(backend, fn, axis):
    given = arguments(fn, noise(SHAPE), channel_axis=axis)

    check(backend, fn, **given | {"input": contiguous(np.moveaxis(given["input"], 1, axis))})


@pytest.mark.interpreter
@pytest.mark.parametrize("fn", [*WITH_CHANNELS, layer_norm])
def test_the_strides_of_axes_of_size_one_mean_nothing(backend, fn):
    x = noise((1, 3, 5, 1)).transpose(0, 2, 1, 3)
    odd = np.lib.stride_tricks.as_strided(x, x.shape, (4, *x.strides[1:3], 28))

    for each in (x, odd):
        check(backend, fn, **arguments(fn, each), dy=contiguous)


@pytest.mark.parametrize(
    ("shape", "layout", "expected"),
    [
        (SHAPE, channels_last, channels_last),
        ((2, 6, 3, 4, 5), channels_last, channels_last),
        ((2, 6, 5), channels_last, contiguous),
        (SHAPE, contiguous, contiguous),
        (SHAPE, transposed, contiguous),
        (SHAPE, every_other, contiguous),
    ],
)
@pytest.mark.parametrize("fn", WITH_CHANNELS)
def test_norms_with_channels_keep_channels_last_and_no_other_order(
    backend, fn, shape, layout, expected
):
    x = layout(noise(shape))

    y, _ = backend.run(fn, **arguments(fn, x), return_stats=True)

    assert strides(y) == strides(expected(x))


@pytest.mark.parametrize("layout", [channels_last, transposed])
@pytest.mark.parametrize("fn", [layer_norm, rms_norm])
def test_layer_and_rms_norm_return_contiguous_output(backend, fn, layout):
    x = layout(noise(SHAPE))

    y, _ = backend.run(fn, **arguments(fn, x), return_stats=True)

    assert strides(y) == strides(contiguous(x))


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (1, 0, 3, 2)], ids=str)
def test_standardize_and_another_channel_axis_keep_the_inputs_order(backend, order):
    x = permuted(noise(SHAPE), order)

    assert strides(check(backend, standardize, x, (1, 3)).y) == strides(x)
    assert strides(check(backend, instance_norm, x, channel_axis=-1).y) == strides(x)


@pytest.mark.parametrize("layout", [contiguous, channels_last, transposed])
@pytest.mark.parametrize("fn", NORMS)
def test_the_inputs_gradient_follows_the_input(backend, fn, layout):
    x = layout(noise(SHAPE))

    result = check(backend, fn, **arguments(fn, x), dy=contiguous)

    assert strides(result.grads["input"]) == strides(x)
