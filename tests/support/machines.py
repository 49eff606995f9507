"""Fixtures that make the CPU back end choose as it would on another machine."""

import pytest

import anynorm
from anynorm import _request
from anynorm._call import find_call

__all__ = ["fresh_calls", "python_threads", "set_threads", "small_machine"]


@pytest.fixture
def set_threads():
    yield anynorm.set_num_threads
    anynorm.set_num_threads(None)


@pytest.fixture
def fresh_calls():
    """Forget the calls made so far, with their allocators and schedules. Kernels stay compiled."""

    def forget():
        find_call.cache_clear()
        _request._SHORTCUTS._entries.clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def python_threads(monkeypatch, set_threads):
    """Three threads, from the pool that serves a process without PyTorch."""
    monkeypatch.setattr("anynorm._cpu.threads.openmp", lambda: 0)
    set_threads(3)


@pytest.fixture
def small_machine(monkeypatch, set_threads, fresh_calls):
    """Tiny caches and cheap threads, so that small arrays are treated as huge ones are."""
    from anynorm._cpu import schedule  # A GPU machine may lack llvmlite.

    monkeypatch.setattr(schedule, "cache_bytes", lambda level: 256 << level)
    monkeypatch.setattr(schedule, "SHARE_VALUES", dict.fromkeys(schedule.SHARE_VALUES, 8))
    set_threads(3)
