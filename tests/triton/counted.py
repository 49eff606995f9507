"""The kernels that masks, ranks and segments add, which no workload reaches."""

from typing import NamedTuple

from anynorm._backends.triton.kernels import running as running_statistics
from anynorm._backends.triton.sequence import sequence
from anynorm._plan import planner
from anynorm._plan.operands import RUNNING
from anynorm._plan.problem import Problem
from anynorm._plan.request import Request
from anynorm._plan.spec import dense


class Case(NamedTuple):
    """A training step."""

    norm: str
    shape: tuple[int, ...]
    mask: tuple[int, ...] | None
    dtype: str
    order: tuple[int, ...] | None = None
    spread: bool = False
    segments: int = 0
    own: bool = False  # Whether each segment has parameters of its own.

    def kernels(self, processors):
        """The step's kernels, each with its plan, or with None if it updates running statistics."""
        x = dense(self.shape, self.dtype, self.order)
        width = self.shape[-1 if self.norm in ("layer", "rms") else 1]
        weight = dense((self.segments, width) if self.own else (width,), self.dtype)
        specs = {"x": x, "weight": weight, "bias": weight}
        if self.segments:
            specs["segments"] = dense((self.segments + 1,), "int64")
        if self.mask:
            specs["mask"] = dense(self.mask, "bool", self.order)
        running = dict.fromkeys(RUNNING, weight) if self.norm == "batch" else {}
        request = Request(
            f"{self.norm}_norm",
            num_groups=32,
            normalized_shape=self.shape[-1:],
            is_tile=self.spread,
        )
        problem = Problem(request, specs | running)
        saved = dict.fromkeys(problem.statistics, dense(problem.norm.stats_shape, "float64"))
        backward = specs | saved | {"dy": x}, ("x", "weight", "bias")
        if self.spread:
            jobs = [problem.moments(), *problem.backward_halves(*backward)]
        else:
            jobs = [problem.forward(keep_stats=True), problem.backward(*backward)]
        for plan in map(planner.plan, jobs):
            yield from ((kernel, plan) for kernel in sequence(plan, processors, False).kernels)
        if running:
            yield running_statistics.kernel(problem.running, interpreted=False), None


LAST = (0, 2, 3, 1)
FEW = [
    Case("layer", (16, 512, 768), (16, 512, 1), "bfloat16"),
    Case("batch", (16, 256, 4000), (16, 1, 4000), "float32"),
]
ALL = [
    *FEW,
    Case("layer", (16, 512, 4096), (16, 512, 4096), "float32"),
    Case("layer", (16, 512, 1024), (16, 512, 1), "float64"),
    Case("rms", (16, 512, 4096), (16, 512, 1), "bfloat16"),
    Case("group", (8, 512, 64000), (8, 1, 64000), "bfloat16"),
    Case("group", (8, 256, 32, 32), (8, 1, 32, 32), "float32"),
    Case("group", (8, 128, 256, 256), (8, 1, 256, 256), "float16", LAST),
    Case("batch", (32, 256, 56, 56), (32, 1, 56, 56), "float32", LAST),
    Case("batch", (32, 256, 56, 56), (32, 256, 56, 56), "bfloat16", LAST),
    Case("batch", (32, 256, 56, 56), (32, 1, 1, 1), "float16"),
    Case("batch", (32, 256, 56, 56), None, "bfloat16", LAST, spread=True),
    Case("batch", (32, 256, 56, 56), (32, 1, 56, 56), "float32", spread=True),
    Case("layer", (16, 512, 2048), None, "bfloat16", spread=True),
]
PACKED = [
    Case("instance", (300_000, 128), None, "float32", segments=100_000),
    Case("instance", (50_000, 320), None, "bfloat16", segments=64, own=True),
    Case("group", (200_000, 256), (200_000, 1), "float16", segments=8, own=True),
    Case("instance", (4000, 24, 64), None, "float32", segments=8),
    Case("instance", (4000, 64), None, "float64", segments=8),
    Case("layer", (32_768, 1152), None, "bfloat16", segments=16, own=True),
    Case("rms", (4096, 65_536), None, "bfloat16", segments=4, own=True),
]
