"""A pool of native threads, for a process that has no OpenMP runtime to share.

It is built on the locks and threads of Python's stable C API, which need no GIL and exist on every
system.
"""

import ctypes

from ..jit.access import load, store
from ..jit.trace import ADDRESS, INDEX, INT, Code, Type, Value
from .builtin import at, python

_LONG = Type(f"i{8 * ctypes.sizeof(ctypes.c_long)}")  # C's, which has 32 bits on Windows.

_MOST_WORKERS = 1023
# How often a waiting thread tries its lock before it sleeps. This takes about 0.1 ms, which covers
# the Python code between two calls. Spinning pays because waking a thread takes as long as its
# share of a cache-sized call.
_SPINS = 4000

# The words of a worker. The first two are locks that serve as signals: they are normally held,
# releasing one sends the signal, and acquiring it receives the signal.
_WAKE, _DONE, _FUNCTION, _DATA, _NUMBER, _COUNT = _WORKER = range(6)
# The pool's words, all zero at first: whether it is in use, its size, and then the workers.
WORDS = 2 + _MOST_WORKERS * len(_WORKER)


def trace_serve() -> str:
    """The LLVM text of a worker thread's loop: wait for work, do it, and signal the end."""
    code = Code("serve", [ADDRESS])
    (worker,) = code.arguments
    for again in code.repeat():
        wait(_word(worker, _WAKE))
        _work(worker)
        signal(_word(worker, _DONE))
        again.value = 1
    return code.finish()


def trace_parallel(serve: int, memory: int) -> str:
    """The LLVM text of the driver's `parallel`, which starts workers as they are first needed.

    `serve` is the address of the compiled `trace_serve`, and `memory` that of the pool's words.
    """
    code = Code("parallel", [ADDRESS, ADDRESS, INDEX])
    function, data, team = code.arguments
    zero = code.constant(INDEX, 0)
    busy, size, workers = (at(code, memory).advance(word, 8) for word in range(3))

    def worker(index: Value) -> Value:
        return workers.advance(index, 8 * len(_WORKER))

    for taken in code.branch(code.emit(INDEX, f"atomicrmw xchg {busy}, i64 1 acquire") > 0):
        if taken:  # Another Python thread is using the pool and its cores, so work alone.
            code.call(None, function, data, zero, zero + 1)
            continue
        wanted = code.min(team - 1, _MOST_WORKERS)
        for _ in code.range(load(size, INDEX), wanted):
            store(size, load(size, INDEX) + _start(serve, worker(load(size, INDEX))))
        count = code.min(wanted, load(size, INDEX))
        for index in code.range(0, count):
            each = worker(index)
            for word, value in enumerate((function, data, index + 1, count + 1), _FUNCTION):
                store(each.advance(word, 8), value)
            signal(_word(each, _WAKE))
        code.call(None, function, data, zero, count + 1)
        for each in map(worker, code.range(0, count)):
            # If a worker has yet to wake, take its signal back and do its work.
            for late in code.branch(acquire(_word(each, _WAKE))):
                if late:
                    _work(each)
                else:
                    wait(_word(each, _DONE))
        code.do(f"store atomic i64 0, {busy} release, align 8")
    return code.finish()


def _work(worker: Value) -> None:
    """Call the function that `worker` has been given."""
    numbers = (load(worker.advance(word, 8), INDEX) for word in (_NUMBER, _COUNT))
    worker.code.call(None, _word(worker, _FUNCTION), _word(worker, _DATA), *numbers)


def _start(serve: int, worker: Value) -> Value:
    """Start a thread for `worker`. The result is 1, or 0 if the system has no thread or lock."""
    code = worker.code
    for word in (_WAKE, _DONE):
        with code.when(_is_null(_word(worker, word))):
            store(worker.advance(word, 8), python(code, ADDRESS, "PyThread_allocate_lock"))
    started = code.variable(0, INDEX)
    with code.when(~(_is_null(_word(worker, _WAKE)) | _is_null(_word(worker, _DONE)))):
        for word in (_WAKE, _DONE):
            acquire(_word(worker, word))
        thread = python(code, _LONG, "PyThread_start_new_thread", at(code, serve), worker)
        started.value = (~thread.equals(-1)).to("i64")
    return started.value


def wait(lock: Value) -> None:
    """Acquire `lock`, spinning at first and then sleeping."""
    code = lock.code
    tries = code.variable(0, INDEX)
    for again in code.repeat():
        tries.value += 1
        again.value = ~acquire(lock, sleep=tries.value > _SPINS)


def acquire(lock: Value, sleep: Value | None = None) -> Value:
    """Try to acquire `lock`, and tell whether that succeeded. It blocks only if `sleep`."""
    flag = lock.code.constant(INT, 0) if sleep is None else sleep.to("i32")
    return python(lock.code, INT, "PyThread_acquire_lock", lock, flag) > 0


def signal(lock: Value) -> None:
    python(lock.code, None, "PyThread_release_lock", lock)


def _word(worker: Value, word: int) -> Value:
    return load(worker.advance(word, 8), ADDRESS)


def _is_null(address: Value) -> Value:
    return address.to("i64").equals(0)
