"""Running the compiler on a thread of its own, one job at a time, while the caller waits.

Python runs signal handlers in the main thread, and only between its own instructions. Were that
thread inside LLVM, they would wait for it, and an exception such as Ctrl-C's, raised inside
llvmlite, could leave an object to be freed twice. A caller that only waits can be interrupted at
any time. Its job then runs to the end, and the next call finds the result.
"""

import _imp
import _thread
import atexit
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import cache, partial, wraps
from queue import Empty, SimpleQueue
from typing import Any

from .... import _system

# A wait is not woken by a signal that another thread receives, nor by any on Windows.
_WAKE_SECONDS = 0.05


class _ThisThread(threading.local):
    holds_lock = False


_this_thread = _ThisThread()
_lock = threading.RLock()  # LLVM is not thread-safe.
_system.hold_across_fork(_lock)


def once(function: Callable[..., Any]) -> Any:
    """Cache a function that uses the compiler, and run it on a helper thread."""
    cached = cache(function)  # It is read under the lock, so nothing is compiled twice.
    known: dict[tuple[Any, ...], Any] = {}  # This spares later calls the thread and the lock.

    @wraps(function)
    def call(*args: Any) -> Any:
        if args not in known:
            known[args] = _run(partial(cached, *args))
        return known[args]

    def cache_clear() -> None:
        known.clear()
        cached.cache_clear()

    vars(call).update(cache_info=cached.cache_info, cache_clear=cache_clear)
    return call


def _run(job: Callable[[], Any]) -> Any:
    if _this_thread.holds_lock:
        return job()
    if sys.is_finalizing():  # No other thread will run again, nor give the lock back.
        if not _lock.acquire(blocking=False):
            raise RuntimeError("anynorm cannot compile: Python is exiting during a compilation")
        return job()
    # A signal handler or a finalizer may have interrupted an import, which a helper would wait for.
    if _imp.lock_held():
        return _run_here(job)

    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    forks = _system.forks
    try:
        # `threading.Thread` takes locks that the code under a signal handler may be holding.
        _thread.start_new_thread(copy_context().run, (_serve, job, outcomes))
    except RuntimeError:  # The system has no thread left, or Python 3.12 has begun to exit.
        return _run_here(job)
    while _system.forks == forks:
        try:
            result, error = outcomes.get(timeout=_WAKE_SECONDS)
        except Empty:
            continue
        if error is not None:
            raise error
        return result
    return _run(job)  # A signal handler has forked, and this child has no helper.


def _serve(job: Callable[[], Any], outcomes: SimpleQueue[tuple[Any, BaseException | None]]) -> None:
    try:
        outcomes.put((_run_here(job), None))
    except BaseException as error:
        outcomes.put((None, error))


def _run_here(job: Callable[[], Any]) -> Any:
    with _lock:
        try:
            _this_thread.holds_lock = True
            return job()
        finally:
            _this_thread.holds_lock = False


class _ExitBarrier:
    """Keeps the process from ending while a thread is inside LLVM, which would crash it.

    It takes the lock for good. Other exit handlers may wait for threads that still compile, so it
    does that only when `atexit` lets go of its handlers, after all of them have run.
    """

    def __init__(self) -> None:
        self.is_exiting = False  # `multiprocessing` drops the handlers of a child unrun.

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting and not _is_ending_by_ctrl_c():
            _lock.acquire()
            _this_thread.holds_lock = True


def _is_ending_by_ctrl_c() -> bool:
    """Python then ends the process with the signal itself, which runs no destructor."""
    is_interactive = hasattr(sys, "ps1")
    return type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not is_interactive


atexit.register(_ExitBarrier())
