"""Real processes that form a gloo group on loopback."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

# Importing these takes seconds, so one server does it, and every rank is a fork of that.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("pytest", "numpy.testing", "torch._dynamo", "torch._functorch.aot_autograd"),
        *(
            "torch.distributed.fsdp",
            "anynorm.nn",
            "anynorm._torch.compile.backend",
            "anynorm._backends.cpu.launch",
        ),
    ]
)
_PATIENCE = timedelta(minutes=3)


def new_process():
    return ProcessPoolExecutor(1, _CONTEXT)


@cache
def shared_process(rank):
    """Tests share the processes, and with them the compiled kernels."""
    return new_process()


def start(processes, function, arguments):
    """Run `function(*arguments[rank])` in a new world of the processes; return finished futures."""
    with tempfile.TemporaryDirectory() as folder:
        futures = [
            process.submit(_join, f"file://{folder}/store", rank, len(processes), function, each)
            for rank, (process, each) in enumerate(zip(processes, arguments, strict=True))
        ]
        wait(futures)
    return futures


def on_each(function, arguments):
    """The results of `function`, on one rank for each tuple of arguments."""
    futures = start([shared_process(rank) for rank in range(len(arguments))], function, arguments)
    # When one rank fails, the others lose their connection; that must not hide the cause.
    if errors := [future.exception() for future in futures if future.exception()]:
        raise BaseExceptionGroup("some ranks failed", errors)
    return [future.result() for future in futures]


def on_ranks(size, function, *arguments):
    return on_each(function, [arguments] * size)


def _join(store, rank, size, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1 + rank % 2)  # The ranks' bits must agree all the same.
    torch.compiler.reset()
    dist.init_process_group("gloo", store, _PATIENCE, size, rank)
    try:
        dist.barrier()  # No rank may leave while another is still connecting.
        return function(*arguments)
    finally:
        dist.destroy_process_group()
