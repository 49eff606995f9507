"""Which arrays may share memory with one that is written."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from .._plan.dtypes import ITEMSIZE
from .._plan.operands import argument
from .._plan.spec import TensorSpec


class Overlaps:
    def __init__(self, specs: Mapping[str, TensorSpec], written: tuple[str, ...]) -> None:
        self.specs = {name: spec for name, spec in specs.items() if spec.size}
        spans = {name: _span(spec) for name, spec in self.specs.items()}
        # Two arrays can meet only if the distance between their addresses lies in this range.
        self.pairs = [
            (target, other, spans[other][0] - spans[target][1], spans[other][1] - spans[target][0])
            for index, target in enumerate(written)
            for other in spans
            if target in spans and other not in written[: index + 1]
        ]

    def check(self, addresses: Mapping[str, int]) -> None:
        for target, other, low, high in self.pairs:
            if low < addresses[target] - addresses[other] < high:
                self._check_exactly(target, other, addresses)

    def _check_exactly(self, target: str, other: str, addresses: Mapping[str, int]) -> None:
        first, second = self.specs[target], self.specs[other]
        same = addresses[target] == addresses[other] and first.steps == second.steps
        same = same and first.size == second.size and first.nbytes == second.nbytes
        if same and target == "y" and other in ("x", "residual"):
            return
        if np.shares_memory(_phantom(addresses[target], first), _phantom(addresses[other], second)):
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
