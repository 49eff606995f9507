"""From a job to a plan: choose the loops, and copy the operands that they cannot reach.

The loops *reach* an operand if each has a single stride in it, and the innermost one a stride that
kernels support. Any other operand is replaced by a dense *stand-in*. That takes no memory if it has
a *home*: a fresh output with its layout, which the kernel then overwrites in place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from . import segments
from .dtypes import ITEMSIZE
from .job import Job
from .loops import Axes, Kinds, Nest, adjacent, as_rows, coalesce, folded, nest
from .operands import BROADCAST_GRADIENTS, PARAMETER_GRADIENTS, PARAMETERS, PER_STATISTIC, STREAMS
from .plan import Access, Copy, KernelKey, Loop, Operand, Plan
from .spec import TensorSpec, dense


def plan(job: Job, sums: bool = False) -> Plan:
    """The plan with the least copying. `job` must not be empty.

    `sums` tells whether the back end can sum a broadcast gradient in its kernel. A job that is part
    of a `whole` one gets that one's loops, so that both add in the same order.
    """
    if "segments" not in job.views:
        return _plan_in(_fit(job.whole or job), job, sums)
    sample = segments.as_one_sample(job)
    fit = _best(sample.whole or sample)
    loop = next(index for index, axes in enumerate(fit.nest.loops) if 0 in axes)
    return segments.with_segments(_plan_in(fit, sample, sums=False), job, loop)


def _plan_in(fit: "_Fit", job: Job, sums: bool) -> Plan:
    """The plan of `job`, in the loops that were chosen for it or for its `whole`."""
    whole = fit.plan(sums)
    if job.whole is None:
        return whole
    part = _Fit(job, fit.kinds, fit.nest, fit.order).plan(sums)
    joins_lines = whole.key.joins_lines and part.key.joins_lines
    return replace(part, key=part.key._replace(joins_lines=joins_lines))


def _fit(job: Job) -> "_Fit":
    """The best loops, chosen without regard to the batch if that is kept and outermost."""
    steps = [abs(step) for step in job.views["x"].steps]
    if not steps or job.shape[0] == 1 or 0 in job.axes or steps[0] < max(steps):
        return _best(job)
    # A sample must be summed alike in any batch. So plan one sample, and then add the batch axis:
    # to the sample's outermost loop if their strides allow, or else as a loop of its own.
    views = {name: view._replace(shape=(1, *view.shape[1:])) for name, view in job.views.items()}
    sample = _best(replace(job, shape=(1, *job.shape[1:]), views=views))
    kinds, (_, *outer) = _kinds(job), sample.nest.outer
    first = next((index for index, loop in enumerate(outer) if loop), None)
    if first is None:
        outer = [*outer, (0,)]
    else:
        operands = [view.steps for view in job.views.values()]
        joined = (0, *outer[first])
        merges = not sample.copies and len(coalesce(joined, kinds, operands)) == 1
        outer[first : first + 1] = [(), joined] if merges else [(0,), outer[first]]
    order = (0, *(axis for axis in sample.order if axis))
    return _Fit(job, kinds, sample.nest._replace(outer=tuple(outer)), order)


def _kinds(job: Job) -> Kinds:
    varying = {
        axis
        for name in (*PARAMETERS, *PARAMETER_GRADIENTS)
        if name in job.views
        for axis, size in enumerate(job.views[name].shape)
        if size > 1
    }
    return Kinds(job.shape, job.axes, varying, job.channel_axes)


def _best(job: Job) -> "_Fit":
    """The first candidate that needs no large copy, or else the cheapest."""
    kinds, fits = _kinds(job), []
    is_packed = "segments" in job.views
    for order, anchors in (_packed_candidates if is_packed else _candidates)(job, kinds):
        found = nest(coalesce(order, kinds, [job.views[name].steps for name in anchors]), kinds)
        if found is not None and "row_scale" in job.views:
            found = as_rows(found)  # Only a row sweep can find the largest output of a statistic.
        if found is None:
            continue
        if not is_packed and (
            columns := folded(found, kinds)
        ):  # That asks how many rows there are.
            fit = _Fit(job, kinds, columns, order)
            if not fit.copies:
                return fit
        fits.append(_Fit(job, kinds, found, order))
        if not any(fits[-1].cost):
            break
    return min(fits, key=lambda fit: fit.cost)


def _candidates(job: Job, kinds: Kinds) -> Iterator[tuple[Sequence[int], Sequence[str]]]:
    """Orders to visit the axes in, from the most promising on.

    Each comes with its anchors: two axes share a loop only if they are adjacent in all of those.
    """
    yield from _in_memory_order(job)

    # Sorted by kind, the axes make at most two kept and two reduced loops, which always fit.
    def rank(axis: int) -> tuple[bool, int, bool]:
        reduced, varying = kind = kinds.of(axis)
        extent = prod(job.shape[a] for a in order if kinds.of(a) == kind)
        return reduced, extent if reduced else 0, varying

    order = job.views["x"].order
    yield sorted(order, key=rank), []


def _packed_candidates(job: Job, kinds: Kinds) -> Iterator[tuple[Sequence[int], Sequence[str]]]:
    """The same with the rows outermost, so that a segment is one stretch of one loop."""
    for order, anchors in _in_memory_order(job):
        yield sorted(order, key=lambda axis: axis != 0), anchors

    def rank(axis: int) -> tuple[bool, tuple[bool, bool], bool]:
        kind = axis in kinds.reduced, axis in kinds.varying or axis in kinds.channels
        return kind != kinds.of(0), kind, axis != 0

    yield sorted(job.views["x"].order, key=rank), []


def _in_memory_order(job: Job) -> Iterator[tuple[Sequence[int], Sequence[str]]]:
    order = job.views["x"].order
    choices = [(order, [name for name in job.views if name in STREAMS and name != "mask"])]
    choices.append((order, ["x"]))
    if "y" in job.views:
        choices.append((job.views["y"].order, ["y"]))
    for visited, anchors in (*choices, (order, [])):
        # A mask that broadcasts along only some axes of a loop would have to be copied. Keeping
        # those axes in separate loops avoids that, unless there are then too many loops.
        if "mask" in job.views:
            yield visited, [*anchors, "mask"]
        yield visited, anchors


class _Fit:
    """How the operands of a job lie in one nest of loops."""

    def __init__(self, job: Job, kinds: Kinds, found: Nest, order: Sequence[int]) -> None:
        self.job, self.kinds, self.nest, self.order = job, kinds, found, order
        # The reduced loop that a kernel sums along before any other.
        self.summed_first = found.lane if found.sweep == "rows" else found.run
        self.crosswise = any(axis in kinds.varying for axis in self.summed_first)
        shape = tuple(size if a in kinds.varying else 1 for a, size in enumerate(job.shape))
        self.gradient = dense(shape, "float64", order)  # The layout of every parameter gradient.
        self.copies: dict[str, Copy] = {}
        for name, view in job.views.items():
            if not self._reaches(name, view):
                spec = self._stand_in(name, view)
                self.copies[name] = Copy(name, spec, self._home(name, spec))

    @property
    def cost(self) -> tuple[int, int, int]:
        """Compared in order: large temporary arrays, large copies, the size of a mask's copy."""
        large = [copy for name, copy in self.copies.items() if name in STREAMS and name != "mask"]
        mask = self.copies["mask"].spec.size if "mask" in self.copies else 0
        return sum(copy.home is None for copy in large), len(large), mask

    def plan(self, sums: bool) -> Plan:
        job, found = self.job, self.nest
        summed = self._summed() if sums else {}
        copies = [copy for name, copy in self.copies.items() if name not in summed]
        copies += [copy for copy in summed.values() if copy]
        views = dict(job.views)
        views |= {copy.name: copy.spec for copy in copies}
        operands = []
        for name, view in sorted(views.items()):
            access = "summed" if name in summed else self._access(name, view)
            assert access is not None
            operands.append(Operand(name, view.dtype, access))
        *outer, run, lane, fold = (
            Loop(
                prod(job.shape[axis] for axis in axes),
                {name: _stride(view, axes) for name, view in views.items()},
            )
            for axes in found.loops
        )
        joins_lines = self._joins_lines(operands, views)
        key = KernelKey(job.formula, found.sweep, self.crosswise, tuple(operands), joins_lines)
        loops, parameters = (tuple(outer), run, lane, fold), self.gradient.size
        made = Plan(key, job.scalars, *loops, parameters, tuple(copies), job.constants)
        variable = set(job.variable_axes)
        inner = {"run": found.run, "lane": found.lane, "fold": found.fold}
        variable_loops = tuple(name for name, axes in inner.items() if variable.intersection(axes))
        pools_batch = 0 in job.axes and 0 in variable and len(variable) > 1
        return replace(made, variable_loops=variable_loops, pools_batch=pools_batch)

    def _joins_lines(self, operands: Sequence[Operand], views: dict[str, TensorSpec]) -> bool:
        """Whether every stream runs on from one line of a column sweep into the next."""
        found = self.nest
        if found.sweep == "rows" or self.crosswise:
            return False
        axes = found.run + found.lane + found.fold
        return all(
            access == "vector" and adjacent(axes, self.job.shape, views[name].steps)
            for name, _, access in operands
            if name in STREAMS
        )

    def _summed(self) -> dict[str, Copy | None]:
        """The gradients that the kernel can sum, as they broadcast along the loop summed first.

        One that broadcasts along other loops too gets a small stand-in, which is summed afterwards.
        """
        job, first = self.job, self.summed_first
        shape = tuple(1 if axis in first else size for axis, size in enumerate(job.shape))
        spec = dense(shape, "float64", self.order)
        summed: dict[str, Copy | None] = {}
        for name in BROADCAST_GRADIENTS:
            view = job.views.get(name)
            if view is None or not first or any(view.steps[axis] for axis in first):
                continue
            if view.steps == spec.steps:
                summed[name] = None
            elif self.copies[name].home is None:  # A stand-in with a home is cheaper still.
                summed[name] = Copy(name, spec, None)
        return summed

    def _reaches(self, name: str, view: TensorSpec) -> bool:
        if name in PARAMETER_GRADIENTS:
            return view.steps == self.gradient.steps
        if name in STREAMS and name in self.job.outputs and view.shape != self.job.shape:
            return False
        return (
            all(adjacent(axes, self.job.shape, view.steps) for axes in self.nest.loops)
            and self._access(name, view) is not None
        )

    def _access(self, name: str, view: TensorSpec) -> Access | None:
        """How kernels would read or write an operand, or None if they cannot."""
        found = self.nest
        columns = found.sweep == "columns"
        if name in (*PER_STATISTIC, *PARAMETER_GRADIENTS, "segments"):
            return "strided"
        if name in PARAMETERS and columns:
            return "uniform" if self.crosswise else "strided"
        inner = found.lane + found.fold
        if not adjacent(inner, self.job.shape, view.steps):
            return None
        stride = _stride(view, inner)
        if stride == 1 or (not inner and name in STREAMS):
            return "vector"
        if name == "x":
            return None
        if stride == 0:
            return "uniform"
        transposable = columns and name != "mask"
        return "transposed" if transposable and _stride(view, found.run) == 1 else None

    def _stand_in(self, name: str, view: TensorSpec) -> TensorSpec:
        """A dense layout that the loops reach. An input still broadcasts along whole loops."""
        job = self.job
        if name in PARAMETER_GRADIENTS:
            return self.gradient
        if name in STREAMS and (name == "x" or name in job.outputs):
            # A gradient that is yet to be summed over its broadcasts must not be rounded first.
            dtype = view.dtype if view.shape == job.shape else job.formula.compute
            return dense(job.shape, dtype, self.order)
        found, shape = self.nest, list(view.shape)
        inner = [found.lane + found.fold] if name in STREAMS else []
        for axes in (*found.loops, *inner):
            varies = any(view.steps[axis] for axis in axes)
            for axis in axes:
                shape[axis] = job.shape[axis] if varies else 1
        return dense(tuple(shape), view.dtype, self.order)

    def _home(self, name: str, spec: TensorSpec) -> str | None:
        """The fresh output whose memory the stand-in `spec` can borrow, if there is one."""
        job = self.job
        wanted = spec.shape, spec.steps, spec.dtype

        def suits(home: str) -> bool:
            view = job.views.get(home)
            return view is not None and (view.shape, view.steps, view.dtype) == wanted

        if name == "dpre_add" and "pre_gate" not in job.views:
            # Until it is summed over its broadcasts, this gradient is dx.
            return "dx" if suits("dx") else None
        if name not in STREAMS or name in job.outputs:
            return None
        taken = [copy.home for copy in self.copies.values()]
        return next((n for n in job.fresh if n in STREAMS and n not in taken and suits(n)), None)


def _stride(view: TensorSpec, axes: Axes) -> int:
    return view.steps[axes[-1]] if axes else 0


def bytes_moved(job: Job) -> int:
    """The least traffic that any implementation has: each operand read or written once."""
    return sum(
        prod(n for n, step in zip(view.shape, view.steps, strict=True) if step)
        * ITEMSIZE[view.dtype]
        for view in job.views.values()
    )
