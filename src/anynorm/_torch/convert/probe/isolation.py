"""Running other people's code for a probe, without a trace in the process or its other threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def isolated() -> Iterator[None]:
    """Shield a probe from the caller's modes, and the caller from the probe's warnings."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        autocast(False),
        torch.device("cpu"),
        _without_warnings(),
    ):
        yield


@contextmanager
def autocast(enabled: bool) -> Iterator[None]:
    """Autocast on the CPU. Code that asks for it without naming a device gets the same answer."""
    on_gpu = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    try:
        with torch.autocast("cpu", enabled=enabled):
            yield
    finally:
        torch.set_autocast_enabled("cuda", on_gpu)


class _AnyMessageOfThisThread:
    """Takes the place of the regular expression in a warning filter."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread

    def expire(self) -> None:
        self._thread = None


@contextmanager
def _without_warnings() -> Iterator[None]:
    """`warnings.catch_warnings` would silence all threads, and undo the filters that they add."""
    pattern, filters = _AnyMessageOfThisThread(), warnings.filters
    entry = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        pattern.expire()  # Another thread may have copied the list.
        with suppress(ValueError):
            filters.remove(entry)  # type: ignore[attr-defined]


class WithOwnGenerator(TorchFunctionMode):
    """Gives a constructor its random numbers from a generator that nobody else uses."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _draws(func, kwargs) and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class DrawsRandomNumbers(Exception):
    """A forward was about to. No norm does."""


class Watcher(TorchFunctionMode):
    """Notes which functions and attributes of tensors a forward uses, and stops a random one."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _draws(func, kwargs):
            raise DrawsRandomNumbers
        name = getattr(func, "__name__", "")
        self.used.add(getattr(func.__self__, "__name__", "") if name == "__get__" else name)
        return func(*args, **kwargs)


def _draws(function: Any, keywords: dict[str, Any]) -> bool:
    """Whether this call of one of PyTorch's functions takes numbers from a generator."""
    name = getattr(function, "__name__", "")
    if "dropout" in name or name == "rrelu":
        return bool(keywords.get("training", True) and keywords.get("p", 1))
    return "generator" in keywords or name == "gumbel_softmax" or _is_seeded(name.partition(".")[0])


@cache
def _is_seeded(name: str) -> bool:
    operator = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in getattr(operator, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
