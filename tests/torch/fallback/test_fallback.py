"""Tensors that no kernel may read take stock operators, with the same results and errors."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import anynorm
from anynorm import _backends
from anynorm._dispatch.binding import fallback_reason
from anynorm.testing import assert_close
from tests.support import check, noise
from tests.torch.cases import CPU, IMAGE, Operators, case, check_through, every_case, images


def watched(fn):
    def run(**keywords):
        with Operators() as operators:
            found = fn(**keywords)
        assert torch.ops.aten.rsqrt.default in dict(operators.calls)
        return found

    run.__name__ = fn.__name__
    return run


def reason(x):
    return fallback_reason({"x": x}, None)


def to_meta(arguments):
    def moved(value):
        if isinstance(value, anynorm.Stats):
            return anynorm.Stats(value.count, moved(value.mean), moved(value.var), value.centered)
        return value.to("meta") if torch.is_tensor(value) else value

    return {name: moved(value) for name, value in arguments.items()}


@every_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fallback_keeps_the_promise(name, dtype):
    check_through(watched, name, dtype)


@pytest.mark.parametrize("activation", anynorm._plan.activations.BUILT_IN)
def test_the_fallback_has_every_activation(activation):
    check_through(watched, "layer", activation=activation)


@pytest.mark.parametrize(
    "x",
    [noise(IMAGE, mean=1e6), noise(IMAGE) * np.float32(1e25), np.full(IMAGE, 200.3, "float32")],
    ids=["large mean", "squares overflow", "constant"],
)
def test_the_fallback_takes_hard_inputs(x):
    check(CPU, watched(anynorm.group_norm), input=x, num_groups=2)


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 2, 0), (2, 0, 2)])
def test_an_empty_input_leaves_running_statistics_alone(shape):
    mean, var, weight = (torch.ones(shape[1]) for _ in range(3))
    with Operators():
        y, stats = anynorm.batch_norm(
            torch.empty(shape), mean, var, weight.requires_grad_(), None, True, return_stats=True
        )
    y.sum().backward()

    assert y.shape == shape and stats.mean.shape == shape[1:2]
    assert (mean == 1).all() and (var == 1).all() and (weight.grad == 0).all()


@every_case
def test_meta_tensors_get_the_shape_strides_and_dtype_of_real_ones(name):
    fn, arguments = case(name, "bfloat16")
    arguments = CPU.place(arguments) | {"return_stats": True, "return_sum": True}

    def outlines(y, total, stats):
        return [(t.shape, t.stride(), t.dtype) for t in (y, total, stats.mean, stats.var)]

    found = fn(**to_meta(arguments))
    assert found[0].is_meta
    assert outlines(*found) == outlines(*fn(**arguments))


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_groups": 4},
        {"weight": torch.ones(5)},
        {"weight": np.ones(6)},
        {"weight": [1.0] * 6},
        {"residual": torch.ones(IMAGE, dtype=torch.int32)},
        {"eps": -1.0},
        {"weight_offset": 1.0},
        {"activation": "swoosh"},
        {"out": torch.ones(IMAGE), "bias": torch.ones(6, requires_grad=True)},
        {"out_dtype": torch.int8},
        {"backend": "tpu"},
        {"activaton": "relu"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_the_fallback_raises_the_same_errors(wrong):
    arguments = {"input": images(), "num_groups": 2} | wrong
    with pytest.raises((ValueError, TypeError)) as usual:
        anynorm.group_norm(**arguments)
    with pytest.raises(usual.type) as fallback:
        anynorm.group_norm(**to_meta(arguments))

    assert str(fallback.value) == str(usual.value)


def test_the_fallback_writes_to_out():
    x = images()
    expected = anynorm.group_norm(x, 2, backend="reference")
    with Operators():
        assert anynorm.group_norm(x, 2, out=x) is x

    assert_close(x, expected)


def test_a_wrapper_subclass_sees_stock_operators():
    a, b = images(seed=1), images(seed=2)
    y = anynorm.group_norm(TwoTensor(a, b), 2, activation="silu")

    assert_close(y.b, anynorm.group_norm(b, 2, activation="silu", backend="reference"))


def test_a_device_without_a_back_end_takes_the_fallback(monkeypatch, fresh_calls):
    monkeypatch.delitem(_backends._DEFAULTS, "cpu")
    x = images(3, 4, 11, 2)

    assert reason(x) == "device cpu has no back end"
    assert_close(anynorm.group_norm(x, 2), anynorm.group_norm(x, 2, backend="reference"))


def test_the_reason_for_the_fallback_is_named():
    x = images()
    assert reason(x) is reason(torch.nn.Parameter(x)) is None
    assert reason(x.to("meta")) == "device meta has no back end"
    assert reason(TwoTensor(x, x + 1)).startswith("input is a TwoTensor")


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_recorded_from_real_tensors_holds_the_norm(pre_dispatch):
    def function(x):
        return anynorm.layer_norm(x, 5)

    function(images())  # The kernel's path is warm, and must still not be taken.
    graph = make_fx(function, pre_dispatch=pre_dispatch)(images())

    assert_close(graph(images(seed=1)), function(images(seed=1).double()))


def test_a_zero_tensor_is_read_as_zeros():
    bias = images(5)
    anynorm.layer_norm(images(), 5, None, bias)

    y = anynorm.layer_norm(torch._efficientzerotensor(IMAGE), 5, None, bias)

    assert torch.equal(y, bias.expand(IMAGE))


@pytest.mark.parametrize("offset", [0, 8], ids=["null", "view"])
@pytest.mark.parametrize("when", ["forward", "watched", "autograd", "backward"])
def test_freed_storage_is_refused(offset, when):
    x, flat = images().requires_grad_(), torch.ones(16)
    weight = flat[offset : offset + 5]
    anynorm.layer_norm(x, 5, weight).backward(x)
    y = anynorm.layer_norm(x, 5, weight)
    flat.untyped_storage().resize_(0)

    with pytest.raises(ValueError, match=r"weight has shape \(5,\), but its storage has been"):
        if when == "forward":
            anynorm.layer_norm(x, 5, weight)
        elif when == "watched":
            with Operators():
                anynorm.layer_norm(x, 5, weight)
        elif when == "autograd":
            y.backward(x)
        else:
            anynorm.backward(anynorm.layer_norm, x, x, 5, weight)


def test_backward_and_explain_say_why_no_kernel_runs():
    x = images().to("meta")
    with pytest.raises(ValueError, match="device meta has no back end"):
        anynorm.backward(anynorm.layer_norm, x, x, 5)
    assert "device meta has no back end" in anynorm.explain(anynorm.layer_norm, x, 5)


POSITIONAL = {
    "batch_norm": (None, None, None, None, True),
    "instance_norm": (),
    "group_norm": (2,),
    "layer_norm": ((5,),),
    "rms_norm": ((5,),),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("norm", POSITIONAL)
def test_autocast_gives_the_dtype_that_pytorch_gives(norm, dtype, device):
    arguments = POSITIONAL[norm]
    # Fake tensors follow a device's rules without the device.
    torch.set_autocast_enabled(device, True)
    try:
        with FakeTensorMode():
            x = torch.empty(IMAGE, dtype=dtype, device=device)
            ours, stock = (getattr(m, norm)(x, *arguments) for m in (anynorm, torch.nn.functional))
    finally:
        torch.set_autocast_enabled(device, False)

    assert ours.dtype == stock.dtype
