"""What the tests run on each system: `python programs.py PROGRAM [TRIPLE CPU]` prints JSON.

With a triple and a processor, code is generated and loaded as it would be there.
"""

import ctypes
import hashlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np

import anynorm
from anynorm._arrays import numpy as ndarrays
from anynorm._backends.cpu import threads
from anynorm._backends.cpu.jit.compile import host
from anynorm._backends.cpu.runtime import openmp
from anynorm._backends.cpu.store import compiled


def noise(shape, dtype=np.float32, seed=0):
    """Made by integer arithmetic, so the same in every version of NumPy."""
    index = np.arange(np.prod(shape), dtype=np.int64) + 1000 * seed
    return ((index * index % 65521 * 40503 % 65521 - 32760) / 8192).astype(dtype).reshape(shape)


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()


def readme():
    """The README's example, on one thread and on the built-in pool, from several callers."""
    x = noise((2, 64, 64, 320))

    def call(_=None):
        return digest(anynorm.group_norm(x, 32, channel_axis=-1, activation="silu"))

    results = {}
    for count in (1, 2, 5):
        anynorm.set_num_threads(count)
        results[f"{count} threads"] = call()
    with ThreadPoolExecutor(3) as callers:
        results["3 callers"] = sorted(set(callers.map(call, range(6))))
    return results


def kernels():
    """Each dtype, sweep and elementary function, forward and backward."""
    results = readme()
    activations = {
        np.float16: "gelu",
        ml_dtypes.bfloat16: "silu",
        np.float32: "tanh",
        float: "gelu",
    }
    for dtype, activation in activations.items():
        name = np.dtype(dtype).name
        x, dy, weight = noise((64, 1001), dtype), noise((64, 1001), dtype, 1), noise(1001, dtype, 2)
        given = {"weight": weight, "bias": weight, "activation": activation}
        grads = anynorm.backward(anynorm.layer_norm, dy, x, 1001, **given)
        y = anynorm.layer_norm(x, 1001, **given)
        results[f"layer {name}"] = digest(y, grads.input, grads.weight, grads.bias)

        x, running = noise((8, 31, 9, 19), dtype), np.ones((2, 19), dtype)
        given = {"training": True, "channel_axis": -1, "mask": noise((8, 31, 9, 1), seed=3) > -2}
        y = anynorm.batch_norm(x, *running, **given)
        grads = anynorm.backward(anynorm.batch_norm, y, x, None, None, **given)
        results[f"masked batch {name}"] = digest(y, running, grads.input)

    x = noise((5, 70, 90))
    results["transposed"] = digest(
        anynorm.rms_norm(x.swapaxes(1, 2), 70, residual=noise((5, 90, 70)))
    )
    for scale in (1e-30, 1e30):
        results[f"scale {scale}"] = digest(anynorm.layer_norm((x + 100) * np.float32(scale), 90))
    return results


def second_process():
    """The README's example again, which must come from the disk."""
    compiled.compile_function = None
    return readme()


def team_members():
    """The threads that a call of three shares runs on, each with its number in OpenMP's team."""
    anynorm.set_num_threads(3)
    runtime, members = openmp.shared_runtime(), {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    def work(state, number, count):
        members[threading.get_native_id()] = [number, runtime.library.omp_get_thread_num(), count]

    count, parallel = threads.team(ndarrays)
    ctypes.CFUNCTYPE(None, type(work), ctypes.c_void_p, ctypes.c_int64)(parallel)(work, None, count)
    return members


def pytorch():
    """Training steps on recycled memory, and whose threads they run on."""
    import torch

    torch.set_num_threads(3)
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(16), torch.nn.GroupNorm(4, 16))
    anynorm.convert(model)
    x, dy = (torch.from_numpy(noise((4, 16, 64, 65), seed=seed)) for seed in range(2))
    steps = []
    for _ in range(2):
        y = model(x.requires_grad_())
        grads = torch.autograd.grad(y, [x, *model.parameters()], dy)
        steps.append(digest(y.detach(), *grads, *model.buffers()))
    # If the runtime that we have found is PyTorch's, then it follows PyTorch's setting.
    torch.set_num_threads(5)
    follows = openmp.shared_runtime().library.omp_get_max_threads() == 5
    return {"steps": steps, "follows PyTorch": follows, "team": sorted(team_members().values())}


def pretend(triple, cpu):
    features = llvm.get_host_cpu_features()
    if triple.startswith("arm64-apple"):
        features.clear()  # LLVM may report none there.
    llvm.get_process_triple, llvm.get_host_cpu_name = lambda: triple, lambda: cpu
    llvm.get_host_cpu_features = lambda: features
    assert host().cpu == cpu


if __name__ == "__main__":
    program, *system = sys.argv[1:]
    if system:
        pretend(*system)
    print(json.dumps(globals()[program]()))
