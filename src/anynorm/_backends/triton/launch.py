"""The Triton back end, as `DeviceBackend` describes."""

from math import prod
from types import ModuleType
from typing import Any

from ..._arrays.protocol import Framework, Variables
from ..._plan.job import Running
from ..._plan.operands import MEANS
from ..._plan.plan import Plan
from ..._plan.spec import Shape
from ..._symbolic.routine import Routine, Variable
from .codegen.source import Kernel
from .kernels import ranks
from .kernels import running as running_statistics
from .sequence import LaunchSequence, sequence

SUMS = True
SYMBOLIC_SIZES = False  # The sizes choose a kernel's tiling, and so its code.
RAW_ARRAYS = False
CHECKSUMS = False
CHECKS_OFFSETS = False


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
    routine.call(_device().launcher(_sequence(plan, device), device), arrays | plan.constants)


def update(
    routine: Routine,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    framework: Framework,
    device: Any,
) -> None:
    kernel = running_statistics.kernel(running, _device().INTERPRETED)
    routine.call(_launcher(kernel, device), arrays, momentum)


def launch_and_update(
    routine: Routine,
    plan: Plan,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    device: Any,
) -> None:
    launcher = _device().launcher(_sequence(plan, device, running), device)
    routine.call(launcher, arrays | plan.constants, momentum)


def merge_ranks(
    routine: Routine, gathered: Variable, shape: Shape, arrays: Variables, device: Any
) -> None:
    size, statistics, interpreted = shape[0], prod(shape[2:]), _device().INTERPRETED
    if means := [name for name in MEANS if name in arrays]:
        kernel = ranks.merge_sums(size, statistics, means, interpreted)
    else:
        kernel = ranks.merge_moments(size, statistics, interpreted)
    routine.call(_launcher(kernel, device), arrays | {ranks.GATHERED: gathered})


def schedule(plan: Plan, framework: Framework, device: Any) -> str:
    found = _sequence(plan, device)
    steps = ", then ".join(
        f"{kernel.code.name} in {kernel.programs:,} x {kernel.code.threads} threads"
        for kernel in found.kernels
    )
    if found.scratch:
        return f"split: {steps}; {found.scratch_bytes:,} bytes of scratch"
    return f"whole: {steps}"


def _sequence(plan: Plan, device: Any, running: Running | None = None) -> LaunchSequence:
    return sequence(plan, _device().processors(device), _device().INTERPRETED, running)


def _launcher(kernel: Kernel, device: Any) -> Any:
    return _device().launcher(LaunchSequence((kernel,), {}), device)


def _device() -> ModuleType:
    try:
        from . import device
    except ModuleNotFoundError as error:
        raise ImportError(
            "anynorm's GPU kernels need Triton 3.6 or later: pip install 'anynorm[triton]'"
        ) from error
    return device
