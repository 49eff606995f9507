import inspect
import pickle

import pytest
import torch
from torch import nn

import anynorm
from anynorm.testing import assert_close

from .common import assert_like_float64, converted, noise, shaken

TRACKING = {"affine": True, "track_running_stats": True}
CASES = [
    ("BatchNorm1d", (6,), {}, (5, 6)),
    ("BatchNorm1d", (6,), {"affine": False}, (5, 6, 7)),
    ("BatchNorm2d", (6,), {"momentum": 0.3, "eps": 0.1}, (3, 6, 5, 7)),
    ("BatchNorm2d", (6,), {"momentum": None}, (3, 6, 5, 7)),
    ("BatchNorm2d", (6,), {"track_running_stats": False}, (3, 6, 5, 7)),
    ("BatchNorm2d", (6,), {"bias": False}, (3, 6, 5, 7)),
    ("BatchNorm3d", (6,), {}, (2, 6, 3, 5, 2)),
    ("InstanceNorm1d", (6,), {}, (3, 6, 7)),
    ("InstanceNorm1d", (6,), TRACKING, (6, 7)),
    ("InstanceNorm2d", (6,), TRACKING, (3, 6, 5, 7)),
    ("InstanceNorm2d", (6,), TRACKING | {"momentum": None}, (3, 6, 5, 7)),
    ("InstanceNorm2d", (6,), {"affine": True, "bias": False}, (6, 5, 7)),
    ("InstanceNorm3d", (6,), TRACKING, (2, 6, 3, 5, 2)),
    ("GroupNorm", (2, 6), {}, (3, 6, 5, 7)),
    ("GroupNorm", (3, 6), {"bias": False}, (3, 6, 7)),
    ("LayerNorm", (7,), {}, (3, 5, 7)),
    ("LayerNorm", ([5, 7],), {"elementwise_affine": False}, (3, 5, 7)),
    ("RMSNorm", (7,), {"eps": 0.1}, (3, 5, 7)),
    ("RMSNorm", ([5, 7],), {"elementwise_affine": False, "eps": 0.1}, (3, 5, 7)),
]
NAMES = sorted({case[0] for case in CASES})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), CASES)
def test_a_module_behaves_as_pytorchs_does_in_float64(name, args, kwargs, shape, training):
    if "bias" in kwargs and "bias" not in inspect.signature(getattr(nn, name)).parameters:
        pytest.skip("this version of PyTorch has no such argument")
    stock = shaken(getattr(nn, name)(*args, **kwargs)).train(training)
    ours = getattr(anynorm.nn, name)(*args, **kwargs).train(training)
    ours.load_state_dict(stock.state_dict())

    assert_like_float64(ours, stock, noise(*shape), steps=3)


@pytest.mark.parametrize("name", NAMES)
def test_a_module_is_a_subclass_with_the_same_arguments_and_a_public_name(name):
    ours, stock = getattr(anynorm.nn, name), getattr(nn, name)

    assert issubclass(ours, stock)
    assert inspect.signature(ours) == inspect.signature(stock)
    assert pickle.dumps(ours, protocol=0).startswith(f"canynorm.nn\n{name}\n".encode())


def test_tracking_can_be_switched_off_after_construction():
    stock = nn.BatchNorm1d(6)
    stock.track_running_stats = False

    assert_like_float64(converted(stock), stock, noise(5, 6))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_empty_batch_is_counted_but_moves_no_statistic(momentum):
    norm = anynorm.nn.BatchNorm2d(3, momentum=momentum)

    assert norm(torch.empty(0, 3, 2, 2)).shape == (0, 3, 2, 2)
    assert norm.num_batches_tracked == 1
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("name", "kwargs", "shape", "message"),
    [
        ("BatchNorm2d", {}, (1, 3, 1, 1), "more than 1 value"),
        ("InstanceNorm2d", {}, (2, 3, 1, 1), "more than 1 value"),
        ("BatchNorm2d", {"eps": 0}, (2, 3, 2, 2), "eps"),
        ("BatchNorm2d", {}, (2, 3, 2), "4D"),
        ("InstanceNorm2d", {"affine": True}, (2, 4, 2, 2), "num_features"),
        ("LayerNorm2d", {}, (2, 3, 2), r"\(N, C, H, W\)"),
        ("LayerNorm2d", {"elementwise_affine": False}, (2, 4, 2, 3), r"\(N, C, H, W\)"),
    ],
)
def test_a_wrong_input_is_a_value_error(name, kwargs, shape, message):
    with pytest.raises(ValueError, match=message):
        getattr(anynorm.nn, name)(3, **kwargs)(noise(*shape))


def test_batch_norm_takes_eps_0_and_one_value_in_eval():
    x = noise(1, 3)

    assert_close(anynorm.nn.BatchNorm1d(3, eps=0).eval()(x), x)


@pytest.mark.parametrize(
    ("dtype", "eps"), [(torch.bfloat16, 2**-23), (torch.float32, 2**-23), (torch.float64, 2**-52)]
)
def test_the_default_eps_of_rms_norm_follows_the_dtype(dtype, eps):
    x = (noise(3, 7) * eps**0.5).to(dtype)
    expected = nn.functional.rms_norm(x.double(), (7,), eps=eps)

    assert_close(anynorm.nn.RMSNorm(7, dtype=dtype)(x), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layer_norm_2d_normalizes_channels_and_keeps_the_layout(layout):
    class Permuting(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    stock, ours = shaken(Permuting(6)), shaken(anynorm.nn.LayerNorm2d(6))
    x = noise(2, 6, 5, 7).contiguous(memory_format=layout)

    assert_like_float64(ours, stock, x)
    assert ours(x).stride() == x.stride()


def test_the_cumulative_average_compiles_whole_and_once():
    stock = nn.BatchNorm1d(6, momentum=None).double()
    ours = converted(stock).float()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")

    for seed in range(3):
        x = noise(5, 6, seed=seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_close(compiled(x), stock(x.double()))
    assert_close(ours.running_var, stock.running_var)
    assert ours.num_batches_tracked == 3
