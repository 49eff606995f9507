"""The Triton back end, as `Backend` describes."""

from types import ModuleType
from typing import Any

from ..._frameworks.protocol import Framework, Variables
from ..._plan.job import Running
from ..._plan.plan import Plan
from ..._symbolic.routine import Routine, Variable
from . import merge
from .sequence import Sequence, sequence

SUMS = False
SYMBOLIC_SIZES = False  # The sizes choose a kernel's tiling, and so its code.
RAW_ARRAYS = False


def check(framework: Framework, device: Any) -> None:
    if not hasattr(device, "type"):
        raise TypeError(
            f"input is a {framework.NAME}, but backend='triton' takes PyTorch tensors only"
        )
    interpreted = _device().INTERPRETED
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        raise ValueError(
            f"input is on device {device}, but backend='triton' needs a CUDA or ROCm device "
            "(or the CPU, if TRITON_INTERPRET=1 is set before Triton is imported)"
        )


def launch(
    routine: Routine, plan: Plan, arrays: Variables, framework: Framework, device: Any
) -> None:
    routine.call(launcher(plan, framework, device), arrays)


def update(
    routine: Routine,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    framework: Framework,
    device: Any,
) -> None:
    routine.call(updater(running, framework, device), arrays, momentum)


def launcher(plan: Plan, framework: Framework, device: Any) -> Any:
    return _device().launcher(_sequence(plan, device), device)


def updater(running: Running, framework: Framework, device: Any) -> Any:
    kernel = merge.update(running, _device().INTERPRETED)
    return _device().launcher(Sequence((kernel,), {}), device)


def schedule(plan: Plan, framework: Framework, device: Any) -> str:
    found = _sequence(plan, device)
    steps = ", then ".join(
        f"{kernel.code.name} in {kernel.programs:,} x {kernel.code.threads} threads"
        for kernel in found.kernels
    )
    if found.scratch:
        return f"split: {steps}; {found.scratch_bytes:,} bytes of scratch"
    return f"whole: {steps}"


def _sequence(plan: Plan, device: Any) -> Sequence:
    return sequence(plan, _device().processors(device), _device().INTERPRETED)


def _device() -> ModuleType:
    try:
        from . import device
    except ModuleNotFoundError as error:
        raise ImportError(
            "anynorm's GPU kernels need Triton 3.6 or later: pip install 'anynorm[triton]'"
        ) from error
    return device
