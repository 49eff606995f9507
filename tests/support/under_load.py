"""Programs that test_processes runs, each as `python under_load.py PROGRAM MODULE...`.

The modules are imported first, in their order. With `torch` among them, the arrays are tensors.
"""

import atexit
import ctypes
import gc
import hashlib
import importlib
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

PROGRAM, *MODULES = sys.argv[1:]
LOADED = {name: importlib.import_module(name) for name in MODULES}
anynorm, torch = LOADED["anynorm"], LOADED.get("torch")
WRAP = torch.from_numpy if torch else np.asarray


def step(seed=0, wrap=WRAP, **options):
    """A digest of one forward and backward. One statistic, so that threads need scratch memory."""
    anynorm.set_num_threads(3)
    x = wrap(np.random.default_rng(seed).random((1, 4, 100_000), np.float32))
    y, stats = anynorm.group_norm(x, 1, return_stats=True, **options)
    dx = anynorm.backward(anynorm.group_norm, y, x, 1, saved=stats, **options).input
    return hashlib.sha256(np.asarray(y).tobytes() + np.asarray(dx).tobytes()).digest()


def in_threads():
    """Eight share each call, from its first compilation on."""
    start = threading.Barrier(8)

    def hammer(seed):
        start.wait()
        return {step(seed) for _ in range(5)}

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(hammer, range(8))) == [{step(seed)} for seed in range(8)]


def in_a_fork(expected):
    """While another thread compiles, and then computes."""
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: {step(activation="relu") for _ in range(20)})
        statuses = []
        while not statuses or (not busy.done() and len(statuses) < 5):
            time.sleep(0.02)
            if (child := os.fork()) == 0:
                signal.alarm(100)  # A child that hangs must not outlive the test.
                os._exit(step() != expected)
            statuses.append(os.waitpid(child, 0)[1])
        return not any(statuses) and len(busy.result()) == 1 and step() == expected


def in_a_spawned_process(expected):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(step).result() == expected


def after_interrupts():
    """Ctrl-C's handler fires later and later: in planning, in compiling, and at last in kernels."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    results = []
    for delay in (1e-3 * 2**n for n in itertools.count()):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            # Python drops an exception that lands in a finalizer, so the loop must end by itself.
            deadline = time.monotonic() + 2 * delay
            while time.monotonic() < deadline:
                results.append(step(activation="silu"))
        except KeyboardInterrupt:
            pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        if len(results) > 2:
            return set(results) == {step(activation="silu")}


def life():
    """Prints what went right, and exits while threads are in kernels."""
    print("threads", in_threads())
    expected = step()
    print("fork", in_a_fork(expected))
    print("spawn", in_a_spawned_process(expected))
    print("interrupts", after_interrupts())
    atexit.register(lambda: print("exit", step() == expected))

    def for_ever():
        while True:
            # Not tensors: PyTorch's own functions abort in a thread that outlives the interpreter.
            step(wrap=np.asarray)

    for _ in range(2):
        threading.Thread(target=for_ever, daemon=True).start()
    time.sleep(0.1)


def address_space():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def in_use():
    """Python's blocks and malloc's bytes. Resident memory also moves as the heap fragments."""

    class Info(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    gc.collect()
    words = ctypes.CFUNCTYPE(Info)(("mallinfo2", ctypes.CDLL(None)))().words
    return sys.getallocatedblocks(), words[4] + words[7]  # Mapped chunks, and the heap's.


def starved():
    """Prints each error on the way from no free memory to enough, and whether the end is right."""
    x, weight = np.random.default_rng(0).random((2, 1 << 20), np.float32), np.ones(1 << 20, "f4")
    running = np.zeros((2, 1 << 20), np.float32)

    def call():
        grads = anynorm.backward(anynorm.layer_norm, x, x, 1 << 20, weight)
        return grads, anynorm.batch_norm(x, *running, weight, training=True)

    anynorm.set_num_threads(2)
    expected = call()
    anynorm.set_num_threads(7)  # The new ones need stacks, which may fail too.
    running[...] = 0
    _, unlimited = limits = resource.getrlimit(resource.RLIMIT_AS)
    for megabytes in itertools.count(1):
        anynorm.empty_cache()  # What the last try has left there would add to this one's room.
        resource.setrlimit(resource.RLIMIT_AS, (address_space() + (megabytes << 20), unlimited))
        try:
            grads, y = call()
            break
        except MemoryError as error:
            print(error)
            assert not running.any()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
    print(np.array_equal(grads.weight, expected[0].weight) and np.array_equal(y, expected[1]))


def million():
    """Prints the memory in use five times. Every hundredth call has a new shape."""
    rng = np.random.default_rng(0)
    values = rng.random(1 << 14, np.float32)
    shapes = rng.permutation(list(itertools.product(range(2, 82), range(2, 130)))).tolist()
    for index, (rows, width) in enumerate(shapes, 1):
        x, weight = values[: rows * width].reshape(rows, width), values[:width]
        if index % 2:
            x, weight = WRAP(x).requires_grad_(), WRAP(weight)
        for _ in range(99):
            y, stats = anynorm.layer_norm(x, width, weight, return_stats=True)
        if index % 2:
            y.backward(x.detach())
        else:
            anynorm.backward(anynorm.layer_norm, y, x, width, weight, saved=stats)
        if index % 2048 == 0:  # The size of the caches, so that they are equally full each time.
            print(*in_use(), flush=True)


if __name__ == "__main__":
    {"life": life, "starved": starved, "million": million}[PROGRAM]()
