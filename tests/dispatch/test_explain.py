"""`explain` tells the plan, and the plans of real models copy nothing."""

import pytest

from anynorm import batch_norm, explain, group_norm, instance_norm, layer_norm, standardize
from tests.support import (
    NORMS,
    arguments,
    assert_same_bits,
    channels_last,
    contiguous,
    every_other,
    noise,
    transposed,
)

pytestmark = [pytest.mark.only("cpu", "triton"), pytest.mark.interpreter]


def fields(backend, fn, **given):
    _, *lines = backend.run(explain, fn, **given).splitlines()
    return dict(map(str.strip, line.split(":", 1)) for line in lines)


def test_a_plan_names_its_loops_kernel_schedule_copies_and_traffic(backend):
    x = channels_last(noise((2, 12, 5, 7)))

    plan = fields(backend, group_norm, input=x, num_groups=4)

    assert plan["loops"] == "outer 2, run 35, lane 4, fold 3"
    assert plan["kernel"].startswith("columns")
    assert plan["copies"] == "none"
    assert plan["bytes moved"].startswith(f"{2 * x.nbytes:,}")
    assert plan["schedule"]


def test_backward_has_a_schedule_unless_the_output_has_no_gradient(backend):
    given = arguments(layer_norm, noise((4, 64)))

    backward = fields(backend, layer_norm, **given)["backward"]
    quantized = fields(backend, layer_norm, **given, out_dtype=backend.dtype("int8"), out_scale=1.0)

    assert backward.startswith("whole")
    assert backward.endswith("copies: none")
    assert ("anynorm_backward in" in backward) == (backend.name == "triton")
    assert "backward" not in quantized


@pytest.mark.parametrize("shape", [(1, 64, 7, 7), (4, 3, 32, 32), (2, 8, 4, 6, 5)], ids=str)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("fn", [batch_norm, instance_norm, group_norm, standardize])
def test_the_layouts_of_vision_models_need_no_copy(backend, fn, layout, shape):
    x = layout(noise(shape))

    assert (
        fields(backend, fn, **arguments(fn, x, residual=x, activation="relu"))["copies"] == "none"
    )


@pytest.mark.parametrize(
    "x",
    [
        noise((2, 197, 96)),
        noise((2, 197, 96))[:, 0],
        noise((2, 197, 3 * 96))[..., 96:192],
        noise((2, 197, 4, 24)).swapaxes(1, 2),
        transposed(noise((1, 150, 96))),
        noise((4, 96, 14, 14)).transpose(0, 2, 3, 1),
    ],
    ids=["tokens", "class-token", "slice-of-qkv", "heads", "whisper", "convnext"],
)
def test_the_layouts_that_layer_norm_meets_need_no_copy(backend, x):
    assert fields(backend, layer_norm, **arguments(layer_norm, x))["copies"] == "none"


@pytest.mark.parametrize("fn", NORMS)
def test_a_copy_is_reported(backend, fn):
    x = every_other(noise((2, 6, 5, 7)))

    assert fields(backend, fn, **arguments(fn, x))["copies"].startswith("input")


def test_a_mask_is_copied_only_if_the_loops_cannot_follow_it_and_then_stays_small(backend):
    given = arguments(batch_norm, channels_last(noise((2, 12, 5, 7))))

    pixels = fields(backend, batch_norm, **given, mask=noise((2, 1, 5, 7)) > 0)
    samples = fields(backend, batch_norm, **given, mask=noise((2, 1, 1, 1)) > 0)

    assert "mask bool" in pixels["kernel"]
    assert pixels["copies"] == "none"
    assert samples["copies"] == "mask, into a temporary of 70 bytes"


@pytest.mark.only("cpu")
def test_one_long_reduction_is_split_and_many_short_ones_are_not(backend):
    x = noise((1, 4, 512, 512))

    assert "split" in fields(backend, group_norm, input=x, num_groups=1)["schedule"]
    assert "whole" in fields(backend, layer_norm, input=x, normalized_shape=512)["schedule"]


def test_explaining_writes_nothing(backend):
    written = {"running_mean": noise(6), "running_var": noise(6), "out": noise((4, 6))}
    placed = backend.place(written)

    backend(explain, batch_norm, backend.array(noise((4, 6))), training=True, **placed)

    for name, before in written.items():
        assert_same_bits(placed[name], before)
