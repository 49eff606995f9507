"""Refusing a call in which an array that is written shares memory with another."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from .._arrays.protocol import Framework, Variables
from .._plan.dtypes import ITEMSIZE
from .._plan.operands import OPERANDS, argument
from .._plan.problem import Specs
from .._plan.spec import TensorSpec
from .._symbolic.routine import Routine


def check_overlap(
    routine: Routine, framework: Framework, arrays: Variables, specs: Specs, written: Sequence[str]
) -> None:
    """Write a comparison of address ranges, and one of single elements for ranges that meet."""
    spans = {name: _span(spec) for name, spec in specs.items() if spec.size}
    addresses = {name: routine.evaluate(framework.ADDRESS, arrays[name]) for name in spans}
    for index, target in enumerate(written):
        for other in spans:
            if target not in spans or other in written[: index + 1]:
                continue
            # Two arrays can meet only if the distance between their addresses lies in this range.
            low, high = spans[other][0] - spans[target][1], spans[other][1] - spans[target][0]
            first, second = ((addresses[name], specs[name]) for name in (target, other))
            routine.do(
                "if {} < {} - {} < {}: {}({}, {}, {}, {})",
                *(low, addresses[target], addresses[other], high),
                *(_check_elements, target, first, other, second),
            )


def _check_elements(
    target: str, first: tuple[int, TensorSpec], other: str, second: tuple[int, TensorSpec]
) -> None:
    """`first` and `second` are the address and the spec of the operands `target` and `other`."""
    places = [(address, spec.steps, spec.size, spec.nbytes) for address, spec in (first, second)]
    # A kernel has read a position for the last time when it writes there.
    if places[0] == places[1] and target == "y" and OPERANDS[other].may_be_out:
        return
    if np.shares_memory(_phantom(*first), _phantom(*second)):
        allowed = ", unless it is exactly the input or the residual" if target == "y" else ""
        raise ValueError(
            f"{argument(target)} overlaps {argument(other)}, but is written to, so it must "
            f"have memory of its own{allowed}"
        )


def _span(spec: TensorSpec) -> tuple[int, int]:
    """The bytes from the first element down to the lowest, and up to the end of the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return low * ITEMSIZE[spec.dtype], (high + 1) * ITEMSIZE[spec.dtype]


def _phantom(address: int, spec: TensorSpec) -> np.ndarray:
    """An array for NumPy's overlap solver. It is never read, so it may lie on any device."""
    itemsize = ITEMSIZE[spec.dtype]
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": spec.shape,
        "strides": tuple(stride * itemsize for stride in spec.strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
