"""Timing one workload on a GPU against eager PyTorch, torch.compile, Liger and a copy."""

import importlib.util
import math
import statistics
import time
from dataclasses import replace
from functools import cache, partial

import torch

from anynorm._bench import data, ours, pytorch
from anynorm._bench.truth import Truth

FILL_BYTES = 128 << 20  # An input that keeps every multiprocessor busy, and outgrows any L2.
CALLS = 16  # In a round. More would fill the launch queue, and the host would wait for the device.
ROUNDS = 5
CYCLES_PER_SECOND = 2e9


def filled(case):
    """The case with its batch scaled up to keep the whole GPU busy."""
    factor = FILL_BYTES // case.input_bytes
    return replace(case, shape=(case.shape[0] * max(factor, 1), *case.shape[1:]))


def shrunk(case):
    """The case at a size for the interpreter."""
    channels = len(case.shape) - 1 if case.by_row else 1
    shape = [min(size, 2) for size in case.shape]
    shape[channels] = 8
    return replace(case, shape=tuple(shape), groups=case.groups and 2)


def liger(case):
    """Liger's kernel for the case, if it is installed and has one."""
    if case.fused or not case.affine or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel import ops

    function, arguments = {
        # In place, RMS norm's backward would overwrite the `dy` of the next round.
        "rms": (ops.LigerRMSNormFunction, (1e-6, 0.0, "llama", False)),
        "layer": (ops.LigerLayerNormFunction, (1e-5,)),
        "group": (ops.LigerGroupNormFunction, (case.shape[1], case.groups, 1e-5)),
    }.get(case.op, (None, None))
    names = ("x", "weight", "bias")
    return function and (
        lambda t: partial(function.apply, *(t[n] for n in names if n in t), *arguments)
    )


@cache
def contenders(case, device):
    """Functions from the inputs to the forward pass over them, by name."""
    # All cases share the code of `eager`, which Dynamo would stop recompiling.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = partial(torch.compile, dynamic=False, fullgraph=True, backend=compiler)
    found = {
        "anynorm": partial(ours.forward, case, backend="triton"),
        "eager": partial(pytorch.eager, case),
        "compile": lambda t: compiled(pytorch.eager(case, t)),
        "liger": liger(case),
    }
    return {name: function for name, function in found.items() if function}


def prepare(case, device, validate):
    """Compile every contender. One that fails is left out; the result has its error."""
    truth, errors = Truth(case) if validate else None, {}
    arrays = truth.sample.inputs() if truth else data.inputs(case)
    tensors = pytorch.tensors(case, arrays, device)
    for name, function in list(contenders(case, device).items()):
        try:
            step = pytorch.step(case, tensors, function(tensors))
            results = step.run()
            if name == "anynorm" and truth:  # It comes first, before the running statistics move.
                truth.assert_promise(truth.sample.of(step.read(results)))
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"[:1000]
            del contenders(case, device)[name]
    return errors


def least_bytes(case):
    """What the case must move, with the parameters and their gradients."""
    small = {name: shape for name, shape in case.operands.items() if shape != case.shape}
    values = sum(math.prod(shape) * (1 + (name in case.leaves)) for name, shape in small.items())
    return case.bytes_moved + values * getattr(torch, case.dtype).itemsize


def measure(case, device):
    """Median microseconds per call, on the device and on the host, from rounds that take turns."""
    functions = contenders(case, device)
    arrays, nbytes = data.inputs(case), least_bytes(case)
    on_gpu = device == "cuda"
    l2 = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else nbytes
    calls, rounds = (CALLS, ROUNDS) if on_gpu else (2, 1)
    count = min(max(math.ceil(4 * l2 / nbytes), 2), calls)
    sets = [pytorch.tensors(case, arrays, device) for _ in range(count)]
    steps = {n: [pytorch.step(case, t, f(t)).run for t in sets] for n, f in functions.items()}
    steps["copy"] = [torch.empty(nbytes // 2, dtype=torch.uint8, device=device).clone for _ in sets]

    def one_round(step, head_start):
        held = [None] * count  # So that the outputs rotate as well.
        mark, began = _mark(on_gpu, head_start), time.perf_counter()
        for call in range(calls):
            held[call % count] = step[call % count]()
        host = time.perf_counter() - began
        return _since(mark), host

    # The first round fills the allocator's pool, and the second tells how long the host takes.
    hosts = {name: [one_round(step, 0)[1] for _ in range(2)][1] for name, step in steps.items()}
    times = [{n: one_round(s, 2 * hosts[n]) for n, s in steps.items()} for _ in range(rounds)]
    result = {"bytes": nbytes, "rotated_past_l2": nbytes * (count - 1) >= 2 * l2}
    for index, key in enumerate(("device_us", "host_us")):
        medians = {name: statistics.median(each[name][index] for each in times) for name in steps}
        result[key] = {name: round(seconds / calls * 1e6, 2) for name, seconds in medians.items()}
    return result


def _mark(on_gpu, head_start):
    """Record a timing event. The device first idles while the host queues the calls after it."""
    if not on_gpu:
        return time.perf_counter()
    torch.cuda._sleep(int(head_start * CYCLES_PER_SECOND))
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _since(mark):
    if isinstance(mark, float):
        return time.perf_counter() - mark
    end = _mark(True, 0)
    end.synchronize()
    return mark.elapsed_time(end) / 1e3
