"""Launching the Triton kernels: errors, arguments, streams and CUDA graphs."""

import contextlib
import ctypes
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import anynorm
from anynorm import batch_norm, layer_norm
from anynorm._backends.triton import device
from anynorm._torch.ranks.collectives import plain_count
from tests.support import (
    NORMS,
    Backend,
    arguments,
    assert_same_bits,
    channels_last,
    evaluate,
    noise,
    sweep_case,
)

on_triton = pytest.mark.only("triton")


def test_numpy_arrays_are_refused():
    with pytest.raises(TypeError, match=r"layer_norm: input is a NumPy .* PyTorch tensors only"):
        layer_norm(noise((2, 3)), 3, backend="triton")


def test_cpu_tensors_are_refused_outside_the_interpreter(monkeypatch, fresh_calls):
    monkeypatch.setattr(device, "INTERPRETED", False)

    with pytest.raises(ValueError, match=r"input is on device cpu, but .* needs a CUDA or ROCm"):
        layer_norm(torch.ones(2, 3), 3, backend="triton")


def test_a_missing_triton_is_named_with_its_remedy(monkeypatch, fresh_calls):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, device.__name__)
    monkeypatch.delattr(anynorm._backends.triton, "device")

    with pytest.raises(ImportError, match=r"need Triton .* PyTorch's builds for GPUs bring"):
        layer_norm(torch.ones(2, 3), 3, backend="triton")


@on_triton
@pytest.mark.interpreter
def test_mixed_devices_are_refused(backend):
    weight = torch.ones(3, device="meta" if backend.device_type == "cpu" else "cpu")

    with pytest.raises(ValueError, match=r"weight is on device \w+, but must be on the input's"):
        backend(layer_norm, backend.array(noise((2, 3))), 3, weight)


@on_triton
@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("fn", NORMS[:5])
def test_autocast_gives_the_dtype_that_pytorch_gives_on_the_device(backend, fn):
    given = backend.place(arguments(fn, noise((2, 4, 3, 8), "bfloat16"), "float32"))

    # The same arrays each time, so a call that was cached must notice the change.
    for enabled in (False, True, False):
        with torch.autocast(backend.device_type, torch.bfloat16, enabled):
            expected = getattr(F, fn.__name__)(**given).dtype if enabled else torch.bfloat16
            assert backend(fn, **given).dtype == expected


@on_triton
@pytest.mark.interpreter
def test_a_compiled_function_runs_the_same_kernels(backend):
    x, weight, dy = backend.place((noise((3, 40)), noise(40, seed=1), noise((3, 40), seed=2)))
    operands = x.requires_grad_(), weight.requires_grad_()

    def norm(x, weight):
        return anynorm.layer_norm(x, 40, weight, activation="silu", backend="triton")

    def step(function):
        y = function(*operands)
        return y, *torch.autograd.grad(y, operands, dy)

    assert_all_same(step(torch.compile(norm, fullgraph=True, backend="aot_eager")), step(norm))


class InterpretedBinary:
    """Accepts a compiled kernel's arguments, raw addresses included, and interprets the kernel."""

    function = packed_metadata = None

    def __init__(self, code, target, alignments):
        self.code, self.alignments = code, alignments

    def __getitem__(self, grid):
        return lambda *passed, stream: self.launch(grid, stream, passed)

    def run(self, x, y, z, stream, function, metadata, launch_metadata, enter, leave, *passed):
        self.launch((x, y, z), stream, passed)

    def launch(self, grid, stream, passed):
        if len(passed) != len(self.code.parameters):
            raise TypeError("the launcher takes another number of arguments")
        if grid[0] == 0:
            return
        assert stream == "the current stream"
        values = []
        for i, (parameter, value) in enumerate(zip(self.code.parameters, passed, strict=True)):
            assert type(value) is (float if parameter.dtype.startswith("float") else int)
            if parameter.dtype.startswith("*"):
                assert math.gcd(value, 16) == (self.alignments[i] if self.alignments else 16)
                first = (ctypes.c_char * 8).from_address(value)
                value = torch.frombuffer(first, dtype=getattr(torch, parameter.dtype[1:]), count=1)
            values.append(value)
        device._function(self.code)[grid](*values)


class ChangedBinary(InterpretedBinary):
    """That of a Triton whose private launch has lost an argument."""

    def run(self, x, y, z, stream, function, metadata, enter, leave, *passed):
        self.launch((x, y, z), stream, passed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("binary", [InterpretedBinary, ChangedBinary])
def test_compiled_kernels_get_the_arguments_that_the_interpreter_gets(
    monkeypatch, small_tiles, fresh_calls, binary
):
    backend, (_, given) = Backend("triton", "torch"), sweep_case("batch-last", 3, 300)
    given |= {"running_mean": noise(4)[1:], "running_var": given["weight"], "momentum": 0.3}
    given["dy"] = channels_last(noise(given["input"].shape, seed=9))
    expected = evaluate(backend, batch_norm, **given).arrays()
    fresh_calls()
    driver = SimpleNamespace(
        get_current_stream=lambda index: "the current stream", get_current_target=lambda: None
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(device, "_interpreted", device._compiled)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(device, "compile_for", binary)
    monkeypatch.setattr(device, "_load", device._load.__wrapped__)  # Without its cache.

    for name, actual in evaluate(backend, batch_norm, **given).arrays().items():
        assert_same_bits(actual, expected[name], name)


class HostTransfers(TorchDispatchMode):
    """Notes each copy from the host. Reading a value of a meta tensor raises by itself."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[1].device != args[0].device:
            self.copies.append(args)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_statistics_on_a_device_merge_without_the_host(shape):
    ones = torch.ones(shape, dtype=torch.float64, device="meta")

    with HostTransfers() as transfers:
        total = anynorm.Stats(2, ones, ones) + anynorm.Stats(ones, ones, ones)
        anynorm.Stats.from_rstd(None, ones, 0.0)

    assert total.mean.shape == shape
    assert transfers.copies == []


def test_the_count_of_all_ranks_is_read_only_on_the_host():
    count = torch.full((3,), 8.0)
    assert plain_count(count) == 8
    assert plain_count(count.to("meta")).shape == (3,)


# The rest runs on a device only.


def training_step(backend, sweep):
    """A function that runs forward and backward on tensors that stay in place, and its input."""
    if backend.device_type != "cuda":
        pytest.skip("needs a GPU's streams")
    _, given = sweep_case(sweep, 64, 5000 if sweep == "batch-last" else 8)
    running = {"running_mean": given["bias"], "running_var": given["weight"] ** 2}
    given = backend.place(given | running)

    def step():
        y, stats = batch_norm(**given, return_stats=True)
        grads = anynorm.backward(batch_norm, y, **given, saved=stats)
        return y, grads.input, grads.weight

    return step, given["input"]


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@on_triton
@pytest.mark.parametrize("sweep", ["batch", "batch-last"])
def test_a_step_can_be_captured_in_a_graph(backend, sweep):
    step, x = training_step(backend, sweep)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()

    x.square_()
    graph.replay()

    assert_all_same(captured, step())


@on_triton
def test_a_step_runs_on_the_current_stream_and_never_waits_for_it(backend):
    step, x = training_step(backend, "batch-last")
    expected, values = step(), x.clone()
    x.zero_()
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()), contextlib.ExitStack() as stack:
        torch.cuda._sleep(10**8)  # On another stream, the kernels would overtake the copy.
        x.copy_(values)
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        actual = step()
    torch.cuda.synchronize()

    assert_all_same(actual, expected)


@on_triton
def test_the_input_may_be_on_another_device_than_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    here, there = (training_step(Backend("triton", "torch", f"cuda:{i}"), "batch") for i in (0, 1))

    assert_all_same(there[0](), here[0]())
