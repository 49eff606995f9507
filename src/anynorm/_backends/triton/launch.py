"""The Triton back end, as `DeviceBackend` describes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from types import ModuleType
from typing import Any

from ..._arrays.protocol import Framework, Variables
from ..._plan.job import Running
from ..._plan.operands import MEANS
from ..._plan.plan import Plan
from ..._plan.spec import Shape
from ..._symbolic.routine import Routine, Variable
from . import shapes
from .codegen.source import Kernel
from .kernels import ranks
from .kernels import running as running_statistics
from .sequence import LaunchSequence, prepared, sequence
from .tuning import choice

SUMS = True
SYMBOLIC_SIZES = True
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
    routine.call(_plan_launcher(routine, plan, None, device), arrays | plan.constants)


def update(
    routine: Routine,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    framework: Framework,
    device: Any,
) -> None:
    launcher = _kernel_launcher(routine, running_statistics.kernel, (running,), device)
    routine.call(launcher, arrays, momentum)


def launch_and_update(
    routine: Routine,
    plan: Plan,
    running: Running,
    arrays: Variables,
    momentum: Variable,
    device: Any,
) -> None:
    routine.call(_plan_launcher(routine, plan, running, device), arrays | plan.constants, momentum)


def merge_ranks(
    routine: Routine, gathered: Variable, shape: Shape, arrays: Variables, device: Any
) -> None:
    sizes = shape[0], prod(shape[2:])
    if means := tuple(name for name in MEANS if name in arrays):
        launcher = _kernel_launcher(routine, ranks.merge_sums, (*sizes, means), device)
    else:
        launcher = _kernel_launcher(routine, ranks.merge_moments, sizes, device)
    routine.call(launcher, arrays | {ranks.GATHERED: gathered})


def schedule(plan: Plan, framework: Framework, device: Any) -> str:
    found = sequence(plan, _device().processors(device), _device().INTERPRETED)
    config = choice.choose(prepared(plan))
    steps = []
    for kernel in found.kernels:
        steps.append(f"{kernel.code.name} in {kernel.programs:,} x {kernel.code.threads} threads")
        if tile := config.kernels.get(kernel.code.name.removeprefix("anynorm_")):
            steps[-1] += f" (tiles of {tile.outer} x {tile.run} x {tile.lane})"
    scratch = f"; {found.scratch_bytes:,} bytes of scratch" if found.scratch else ""
    is_whole = config.schedule == "whole" or not found.scratch
    return f"{'whole' if is_whole else 'split'}: {', then '.join(steps)}{scratch}"


def _plan_launcher(routine: Routine, plan: Plan, running: Running | None, device: Any) -> Variable:
    # The activations' constants come with each launch, and are no sizes.
    plan = replace(plan, constants={})
    arguments = plan, _device().processors(device), _device().INTERPRETED, running
    return shapes.launcher(routine, sequence, arguments, partial(_load, device))


def _kernel_launcher(
    routine: Routine, make: Callable[..., Kernel], arguments: tuple[Any, ...], device: Any
) -> Variable:
    """For the one kernel `make(*arguments, interpreted)`."""

    def alone(*sized: Any) -> LaunchSequence:
        return LaunchSequence((make(*sized, _device().INTERPRETED),), {})

    return shapes.launcher(routine, alone, arguments, partial(_load, device))


def _load(device: Any, made: LaunchSequence) -> Any:
    return _device().launcher(made, device)


def _device() -> ModuleType:
    try:
        from . import device
    except ModuleNotFoundError as error:
        raise ImportError(
            "anynorm's GPU kernels need Triton 3.3 or later, which PyTorch's builds for GPUs "
            "bring on Linux"
        ) from error
    return device
