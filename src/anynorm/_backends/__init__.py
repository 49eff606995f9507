"""The back ends, which run plans, and the executor, which runs jobs on them."""

import warnings
from functools import cache
from types import ModuleType
from typing import Any, cast

from .cpu.jit.helper_thread import once
from .protocol import Backend


# On the helper thread, so that no signal handler meets the back end half imported.
@once
def _import_cpu() -> ModuleType:
    from .cpu import launch

    return launch


def _import_triton() -> ModuleType:
    from .triton import launch

    return launch


# Tools that freeze an application find only the modules that an import statement names.
_IMPORTERS = {"cpu": _import_cpu, "triton": _import_triton}
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}  # By device type.

# The reference takes no plan, so the executor runs it itself.
NAMES = (*_IMPORTERS, "reference")


def default_backend(device: Any) -> str | None:
    return _DEFAULTS.get(getattr(device, "type", device))


def missing_backend(device: Any, name: str | None) -> str | None:
    """Why tensors on `device` cannot take the back end `name`, or the default one if it is None."""
    device_type = getattr(device, "type", device)
    if device_type == "meta" or (name is None and default_backend(device) is None):
        return f"device {device_type} has no back end"
    # Only PyTorch's devices have a type, and only its tensors have stock operators to fall back on.
    if name is not None or not hasattr(device, "type"):
        return None
    if default_backend(device) == "cpu":
        return why_no_cpu_kernels()
    if reason := why_no_gpu_kernels(device):
        _warn_once(reason)
    return reason


@once
def why_no_cpu_kernels() -> str | None:
    """Why the CPU kernels cannot run on this machine, or None if they can. It compiles nothing."""
    from .cpu.jit.processor import unsupported_reason

    return unsupported_reason()


@cache
def why_no_gpu_kernels(device: Any) -> str | None:
    """Why Triton's kernels cannot run on this device of PyTorch's, or None if they can."""
    from .triton.availability import unsupported_reason

    return unsupported_reason(device)


@cache
def _warn_once(reason: str) -> None:
    message = f"anynorm runs stock operators on the GPU, since {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def load_backend(name: str) -> Backend | None:
    """Import a back end, and with it its compiler. The reference gives None."""
    if name not in NAMES:
        raise ValueError(f"backend={name!r} must be None or one of {', '.join(NAMES)}")
    if name not in _IMPORTERS:
        return None
    return cast(Backend, _IMPORTERS[name]())
