"""The driver's `parallel`, on the thread pool in which XLA runs its own operators.

XLA does not promise that scheduled tasks run together, or soon. So nobody is given a share: the
caller and its helpers each claim the next one, until none is left. The caller then waits only for
shares that have begun. A helper may start after the call has returned, so what they have in common
is on the heap, and the last one to leave frees it.
"""

import ctypes
from functools import partial

from .._backends.cpu.jit.access import load, row, store
from .._backends.cpu.jit.compile import load_function, once
from .._backends.cpu.jit.trace import ADDRESS, INDEX, INT, Code, Value
from .._backends.cpu.runtime import pool
from .._backends.cpu.runtime.builtin import at, find_allocator, python
from . import ffi

# The words of a team. `_DONE` is a lock that serves as a signal, as in the native pool.
_WORK, _STATE, _COUNT, _CLAIMED, _UNFINISHED, _MEMBERS, _DONE = _TEAM = range(7)


@once
def parallel() -> int:
    return load_function(_trace_parallel(_frame_key()), "parallel")


def enter(frame: Value) -> Value:
    """Let `parallel` find the call's `frame` on this thread. The result is the pool's size."""
    code = frame.code
    size = row(code, [code.constant(INDEX, 1)])
    with code.when(python(code, INT, "PyThread_tss_set", at(code, _frame_key()), frame).equals(0)):
        ffi.attempt(frame, "ThreadPool_NumThreads", size)
    return code.max(load(size, INDEX), 1)


@once
def _frame_key() -> int:
    """A key to thread-local storage, which Python's C API has on every system without the GIL."""
    key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
    create = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    if not key or create(("PyThread_tss_create", ctypes.pythonapi))(key):
        raise MemoryError("anynorm could not allocate thread-local storage")
    return key


def _trace_parallel(frame_key: int) -> str:
    code = Code("parallel", [ADDRESS, ADDRESS, INDEX])
    work, state, count = code.arguments
    zero = code.constant(INDEX, 0)
    team = code.call(ADDRESS, find_allocator(code, "malloc"), zero + 8 * len(_TEAM))
    done = python(code, ADDRESS, "PyThread_allocate_lock")
    for is_alone in code.branch(ffi.is_null(team) | ffi.is_null(done)):
        if is_alone:
            code.call(None, work, state, zero, zero + 1)
            _free(team, done)
            continue
        pool.acquire(done)
        # The caller has number 0, which tells `work` that the floating-point mode is its own.
        for word, value in enumerate((work, state, count, zero + 1, count, count, done)):
            store(team.advance(word, 8), value)
        frame = python(code, ADDRESS, "PyThread_tss_get", at(code, frame_key))
        helper = code.define("helper", _trace_helper)
        for _ in code.range(1, count):
            with code.when(~ffi.attempt(frame, "ThreadPool_Schedule", helper, team)):
                _add(team, _MEMBERS, -1)
        _work_from(team, zero)
        pool.wait(done)
        _leave(team)
    return code.finish()


def _trace_helper() -> str:
    code = Code("helper", [ADDRESS])
    (team,) = code.arguments
    _work_from(team, _add(team, _CLAIMED, 1))
    _leave(team)
    return code.finish()


def _work_from(team: Value, first: Value) -> None:
    """Do the work of thread number `first`, and then that of every number that is unclaimed."""
    code, word = team.code, partial(_word, team)
    count, number = load(team.advance(_COUNT, 8), INDEX), code.variable(first)
    with code.when(first < count):
        for again in code.repeat():
            code.call(None, word(_WORK), word(_STATE), number.value, count)
            with code.when(_add(team, _UNFINISHED, -1).equals(1)):
                pool.signal(word(_DONE))
            number.value = _add(team, _CLAIMED, 1)
            again.value = number.value < count


def _leave(team: Value) -> None:
    with team.code.when(_add(team, _MEMBERS, -1).equals(1)):
        done = _word(team, _DONE)
        pool.signal(done)  # A lock may not be freed while it is held.
        _free(team, done)


def _free(team: Value, done: Value) -> None:
    code = team.code
    with code.when(~ffi.is_null(done)):
        python(code, None, "PyThread_free_lock", done)
    code.call(None, find_allocator(code, "free"), team)


def _word(team: Value, word: int) -> Value:
    return load(team.advance(word, 8), ADDRESS)


def _add(team: Value, word: int, amount: int) -> Value:
    """Add to a word atomically. The result is its old value."""
    return team.code.emit(INDEX, f"atomicrmw add {team.advance(word, 8)}, i64 {amount} acq_rel")
