"""Calls that between them use every function and keyword, and ways to hold them to the oracle."""

import functools

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._higher_order_ops.effects import with_effects
from torch.utils._python_dispatch import TorchDispatchMode

import anynorm
from anynorm.testing import assert_close
from tests.support import Backend, channels_last, check, evaluate, noise, oracle, transposed

CPU = Backend("cpu", "torch")
IMAGE, TOKENS = (2, 6, 3, 5), (2, 3, 7)


def quick_gelu(z, m):
    return z * m.sigmoid(1.702 * z)


def _cases(dtype):
    seeds = iter(range(1000))

    def n(*shape, **options):
        return noise(shape, options.pop("dtype", dtype), seed=next(seeds), **options)

    def affine(*shape):
        return {"weight": n(*shape), "bias": n(*shape)}

    def running():
        return {"running_mean": n(6), "running_var": np.abs(n(6)) + np.ones((), dtype)}

    stats = anynorm.Stats(45, n(2, 2, dtype="float64"), n(2, 2, dtype="float64") ** 2 + 1)
    squares = anynorm.Stats(45, 0 * stats.mean, stats.var, centered=False)
    # fmt: off
    return {
        "batch": (anynorm.batch_norm, {
            "input": channels_last(n(*IMAGE)), **running(), **affine(6), "training": True,
            "momentum": 0.3, "residual": n(*IMAGE), "activation": "relu"}),
        "batch-eval": (anynorm.batch_norm, {
            "input": n(*IMAGE), **running(), **affine(6), "activation": "leaky_relu",
            "negative_slope": n(6), "return_stats": True}),
        "instance": (anynorm.instance_norm, {
            "input": n(2, 5, 6), **running(), **affine(2, 6), "channel_axis": -1,
            "activation": "leaky_relu", "negative_slope": 0.2}),
        "instance-eval": (anynorm.instance_norm, {
            "input": channels_last(n(*IMAGE)), **running(), "bias": n(6),
            "use_input_stats": False, "return_stats": True}),
        "group": (anynorm.group_norm, {
            "input": channels_last(n(*IMAGE)), "num_groups": 3, **affine(6),
            "pre_add": n(2, 6, 1, 1), "activation": quick_gelu}),
        "group-given": (anynorm.group_norm, {
            "input": n(*IMAGE), "num_groups": 2, "weight": n(6), "stats": stats,
            "residual": n(6, 1, 1), "return_stats": True}),
        "layer": (anynorm.layer_norm, {
            "input": transposed(n(*TOKENS)), "normalized_shape": (7,), **affine(2, 1, 7),
            "weight_offset": 1.0, "activation": "gelu_tanh"}),
        "rms": (anynorm.rms_norm, {
            "input": n(*TOKENS), "normalized_shape": [7], "weight": n(7), "pre_add": n(*TOKENS),
            "return_sum": True, "return_stats": True}),
        "standardize": (anynorm.standardize, {
            "input": transposed(n(*TOKENS)), "axes": (0, -1), **affine(3, 1),
            "residual": n(*TOKENS), "return_sum": True}),
        "gated": (anynorm.rms_norm, {
            "input": n(*TOKENS), "normalized_shape": [7], "weight": n(7), "gate": n(*TOKENS),
            "residual": n(*TOKENS), "pre_gate": n(2, 1, 7), "pre_add": n(*TOKENS),
            "gate_activation": quick_gelu, "return_sum": True}),
        "normalize": (anynorm.normalize, {
            "input": n(*IMAGE), "eps": 2.5, **affine(6, 1, 1), "return_stats": True}),
        "normalize-given": (anynorm.normalize, {
            "input": n(2, 2, 7), "dim": -1, "stats": squares}),
        "masked": (anynorm.instance_norm, {
            "input": n(*IMAGE), **running(), **affine(6), "residual": n(*IMAGE),
            "mask": np.arange(5) < np.array([5, 2]).reshape(2, 1, 1, 1), "return_stats": True}),
    }
    # fmt: on


NAMES = list(_cases("float32"))
every_case = pytest.mark.parametrize("name", NAMES)


def case(name, dtype="float32"):
    """A function and its keywords, in NumPy arrays."""
    return _cases(dtype)[name]


def differentiable(name):
    """A case as a function from float64 leaves to one tensor, and those leaves."""
    fn, arguments = case(name, "float64")
    arguments = CPU.place(arguments) | {"return_stats": False}
    if arguments.get("training", arguments.get("use_input_stats", fn is anynorm.instance_norm)):
        arguments |= {"running_mean": None, "running_var": None}
    names = [n for n, v in arguments.items() if torch.is_tensor(v) and n in oracle.OPERANDS]

    def function(*leaves):
        found = fn(**{**arguments, **dict(zip(names, leaves, strict=True))})
        return found[0] + found[1].sin() if arguments.get("return_sum") else found

    return function, tuple(arguments[n].requires_grad_() for n in names)


def check_through(way, name, dtype="float32", **changes):
    """`way(fn)` must give the oracle's values, and the eager call's layout and side effects."""
    fn, arguments = case(name, dtype)
    arguments |= changes
    dsum = noise(arguments["input"].shape, dtype, seed=77) if arguments.get("return_sum") else None
    other = way(fn)

    @functools.wraps(fn)
    def wrapped(**keywords):
        return other(**keywords)

    found = check(CPU, wrapped, dsum=dsum, **arguments)
    if "out_dtype" in arguments:
        arguments["out_dtype"] = CPU.dtype(arguments["out_dtype"])
    eager = evaluate(CPU, fn, **arguments | {"return_stats": True})
    assert found.y.stride() == eager.y.stride()
    assert type(found.stats.count) is type(eager.stats.count)
    assert np.array_equal(found.stats.count, eager.stats.count)
    for running in ("running_mean", "running_var") if "running_mean" in arguments else ():
        assert_close(found.arguments[running], eager.arguments[running])


class Operators(TorchDispatchMode):
    """Records the operators that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **kwargs or {})


def opcheck(function, leaves):
    """Check the two custom operators, with the arguments that compiling `function` gives them."""
    calls = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            op, *operands = args[1:] if target is with_effects else (target, *args)
            if getattr(op, "namespace", None) == "anynorm":
                calls[op] = operands
            return super().call_function(target, args, kwargs)

    def recording(graph, _):
        return make_boxed_func(Recorder(graph).run)

    compiler = aot_autograd(fw_compiler=recording)
    torch.compile(function, backend=compiler, fullgraph=True)(*leaves).sum().backward()

    assert len(calls) == 2
    for op, args in calls.items():
        tracked = "forward" in op.name()
        args = [
            arg.detach().requires_grad_(tracked and index < 9) if torch.is_tensor(arg) else arg
            for index, arg in enumerate(args)
        ]
        torch.library.opcheck(op, tuple(args))


class Tagged(torch.Tensor):
    """As MONAI's MetaTensor does, it hands its tag on to the results of what it passes through."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        found = super().__torch_function__(func, types, args, kwargs)
        for result in found if isinstance(found, tuple) else (found,):
            if isinstance(result, Tagged):
                result.tag = func.__name__
        return found


def images(*shape, seed=0):
    return torch.from_numpy(noise(shape or IMAGE, seed=seed))


def network(nn=anynorm.nn):
    """Every kind of module, ours or `torch.nn`'s, with the same weights, for `images()`."""
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(6, 4, 1, bias=False),
        nn.BatchNorm2d(4),
        torch.nn.SiLU(inplace=True),
        nn.GroupNorm(2, 4),
        torch.nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        torch.nn.Linear(5, 5),
        nn.LayerNorm(5),
        torch.nn.Tanh(),
        nn.RMSNorm(5, eps=1e-6),
    )


def step(model, *inputs, run=None):
    """The output, gradients and buffers after one training step, by name."""
    y = (run or model)(*inputs)
    (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"y": y.detach()} | gradients | dict(model.named_buffers())


def assert_same_step(found, exact, tolerance=1e-4):
    """Errors grow through a model's layers, so this is wider than one norm's promise."""
    assert found.keys() == exact.keys()
    for name, expected in exact.items():
        error = (found[name].double() - expected).abs().max()
        assert error <= tolerance * max(expected.abs().max(), 1), name


def exact_step(x):
    return step(network(torch.nn).double(), x.double())
