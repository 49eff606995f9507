"""A wrong argument is named in an error, before anything is written."""

import numpy as np
import pytest

from anynorm import (
    Stats,
    backward,
    batch_norm,
    explain,
    group_norm,
    instance_norm,
    layer_norm,
    prepare,
    rms_norm,
    standardize,
)
from tests.support import arguments, assert_same_bits, expanded, noise

SHAPE = (2, 6, 5)
RUNNING = {"running_mean": noise(6), "running_var": noise(6, mean=9)}
NO_RUNNING = dict.fromkeys(RUNNING)


def stats(shape, centered=True):
    return Stats(None, np.zeros(shape), np.ones(shape), centered)


# The function, what is wrong, the error, and what its message must say after the function's name.
MISTAKES = [
    (batch_norm, {"input": [[1.0, 2.0]]}, TypeError, "input is a list"),
    (batch_norm, {"input": None}, TypeError, "input is a NoneType"),
    (batch_norm, {"input": noise(6)}, ValueError, r"input has shape \(6,\)"),
    (batch_norm, {"input": np.ones(SHAPE, np.int32)}, TypeError, "input has dtype .*int32"),
    (batch_norm, {"input": np.ones(SHAPE, np.complex64)}, TypeError, "input has dtype .*complex64"),
    (batch_norm, {"input": noise((1, 6)), "out": noise((1, 6))}, ValueError, "more than 1 value"),
    (batch_norm, {"weight": noise(5)}, ValueError, r"weight has shape \(5,\).*\(6,\)"),
    (batch_norm, {"weight": 2.0}, TypeError, "weight is a float"),
    (batch_norm, {"bias": noise((3, 2))}, ValueError, r"bias has shape \(3, 2\)"),
    (batch_norm, {"running_var": noise(7)}, ValueError, r"running_var has shape \(7,\)"),
    (batch_norm, {"running_var": None}, ValueError, "must come together"),
    (batch_norm, {"running_mean": expanded(noise(6))}, ValueError, "running_mean .*not overlap"),
    (batch_norm, NO_RUNNING | {"training": False}, ValueError, "running_mean .*must be given"),
    (batch_norm, {"stats": stats(6)}, ValueError, "stats cannot be given together"),
    (batch_norm, {"momentum": None}, TypeError, "momentum=None"),
    (batch_norm, {"momentum": np.nan}, ValueError, "momentum=nan"),
    (batch_norm, {"eps": 0.0}, ValueError, "eps=0.0 must be positive"),
    (batch_norm, {"eps": -1.0}, ValueError, "eps=-1.0"),
    (batch_norm, {"eps": np.inf}, ValueError, "eps=inf"),
    (batch_norm, {"eps": "small"}, TypeError, "eps='small'"),
    (batch_norm, {"eps": [1e-5]}, TypeError, r"eps=\[1e-05\]"),
    (batch_norm, {"channel_axis": 3}, ValueError, "channel_axis=3"),
    (batch_norm, {"activation": "swish"}, ValueError, "activation='swish'.*silu"),
    (batch_norm, {"activation": 3}, ValueError, "activation=3"),
    (batch_norm, {"activation": lambda z, m: max(z, 0)}, TypeError, "activation=.*m.where"),
    (batch_norm, {"activation": lambda z, m: m.log(z)}, TypeError, "activation=.*log"),
    (batch_norm, {"activation": lambda z: z}, TypeError, r"activation=.*\(z, m\)"),
    (batch_norm, {"negative_slope": noise(6)}, ValueError, "negative_slope needs activation"),
    (batch_norm, {"negative_slope": noise(4), "activation": "leaky_relu"}, ValueError, r"\(4,\)"),
    (batch_norm, {"residual": noise((2, 6, 4))}, ValueError, r"residual has shape \(2, 6, 4\)"),
    (batch_norm, {"pre_add": noise((3, *SHAPE))}, ValueError, r"pre_add has shape \(3, 2, 6, 5\)"),
    (batch_norm, {"weight": None, "weight_offset": 1.0}, ValueError, "weight_offset=1.0 needs"),
    (batch_norm, {"out": noise((2, 6, 4))}, ValueError, r"out has shape \(2, 6, 4\)"),
    (batch_norm, {"out": noise(SHAPE, "float16")}, TypeError, "out has dtype float16"),
    (batch_norm, {"out": expanded(noise(SHAPE))}, ValueError, "out .*not overlap"),
    (batch_norm, {"out_dtype": np.int16}, TypeError, "out_dtype=.*int16"),
    (batch_norm, {"backend": "fast"}, ValueError, "backend='fast'.*reference"),
    (batch_norm, {"activaton": "relu"}, TypeError, "unexpected keyword argument 'activaton'"),
    (instance_norm, {"input": noise((2, 6, 1)), "out": None}, ValueError, "more than 1 value"),
    (instance_norm, {"channel_axis": 0}, ValueError, "channel_axis=0.*batch axis"),
    (group_norm, {"num_groups": 4}, ValueError, "num_groups=4 .*divisor of the 6 channels"),
    (group_norm, {"num_groups": 0}, ValueError, "num_groups=0"),
    (group_norm, {"num_groups": -2}, ValueError, "num_groups=-2"),
    (group_norm, {"num_groups": 1.5}, TypeError, "num_groups .*1.5"),
    (group_norm, {"stats": stats((2, 6))}, ValueError, r"shape \(2, 6\).*\(2, 2\)"),
    (group_norm, {"stats": (0.0, 1.0)}, TypeError, "stats is a tuple"),
    (layer_norm, {"normalized_shape": (6,)}, ValueError, r"normalized_shape=\(6,\)"),
    (layer_norm, {"normalized_shape": ()}, ValueError, r"normalized_shape=\(\)"),
    (layer_norm, {"normalized_shape": (1, *SHAPE)}, ValueError, "normalized_shape="),
    (layer_norm, {"weight": noise(1)}, ValueError, r"weight has shape \(1,\)"),
    (layer_norm, {"eps": None}, TypeError, "eps=None"),
    (rms_norm, {"stats": stats((2, 6))}, ValueError, "stats has centered=True"),
    (standardize, {"axes": 3}, ValueError, r"axes=\(3,\)"),
    (standardize, {"axes": (1, -2)}, ValueError, r"axes=\(1, -2\) must be distinct"),
    (standardize, {"axes": "1"}, TypeError, "axes .*'1'"),
    (standardize, {"weight": noise(6)}, ValueError, r"weight has shape \(6,\).*broadcast"),
]


@pytest.mark.parametrize(
    ("fn", "wrong", "error", "message"),
    MISTAKES,
    ids=[f"{fn.__name__}-{'-'.join(wrong)}" for fn, wrong, _, _ in MISTAKES],
)
def test_a_mistake_is_named_and_nothing_is_written(backend, fn, wrong, error, message):
    running = RUNNING if fn in (batch_norm, instance_norm) else {}
    given = arguments(fn, noise(SHAPE), out=noise(SHAPE, seed=3), **running) | wrong
    placed = {"backend": backend.name} | backend.place(given)
    pattern = f"^{fn.__name__}: .*{message}"

    with pytest.raises(error, match=pattern) as caught:
        fn(**placed)

    assert explain(fn, **placed) == f"refused: {caught.value}"
    for name in ("out", *RUNNING):
        if given.get(name) is not None:
            assert_same_bits(placed[name], given[name])


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"grad_output": noise((2, 6, 4))}, ValueError, r"grad_output has shape \(2, 6, 4\)"),
        ({"grad_output": 1.0}, TypeError, "grad_output is a float"),
        ({"grad_output": None}, TypeError, "grad_output is a NoneType"),
        ({"grad_sum": noise(5)}, ValueError, r"grad_sum has shape \(5,\)"),
        ({"wrt": ["input", "gamma"]}, ValueError, "wrt has 'gamma'"),
        ({"wrt": "negative_slope"}, ValueError, "wrt has 'negative_slope'"),
        ({"saved": stats(2)}, ValueError, r"shape \(2,\)"),
        ({"saved": stats((2, 6), centered=False)}, ValueError, "saved has centered=False"),
        ({"saved": (0.0, 1.0)}, TypeError, "saved is a tuple"),
        ({"saved": stats((2, 6)), "stats": stats((2, 6))}, ValueError, "saved .*with stats"),
    ],
)
def test_a_mistake_in_backward_is_named(backend, wrong, error, message):
    given = arguments(layer_norm, noise(SHAPE), grad_output=noise(SHAPE)) | wrong

    with pytest.raises(error, match=f"^layer_norm: .*{message}"):
        backend.run(backward, layer_norm, **given)


def test_running_statistics_may_not_share_memory(backend):
    x, shared = backend.place((noise(SHAPE), noise(6)))

    with pytest.raises(ValueError, match="running_mean overlaps running_var"):
        backend(batch_norm, x, shared, shared, training=True)

    assert_same_bits(shared, noise(6))


@pytest.mark.parametrize("around", [backward, explain, prepare])
def test_only_the_six_functions_can_be_passed_as_fn(around):
    with pytest.raises(TypeError, match=f"^{around.__name__}: fn=.*layer_norm"):
        around(np.mean, noise(SHAPE), noise(SHAPE))
