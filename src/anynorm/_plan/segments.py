"""Jobs and plans for a packed input, whose samples are segments of axis 0.

In a job, axis 0 of a view counts rows, unless the operand `is_per_segment`. Such a job is planned
as one sample that has all the rows. The plan then gets `Segments`, a loop around all the others:

- Segment s has the indices from `offsets[s] * steps_per_row` up to `offsets[s + 1] * steps_per_row`
  of the loop that `SegmentKey` names, and finds each operand `s` segment strides further on.
- That loop is the run in instance and group norm, and an outer one in layer and RMS norm. It is the
  lane if there is a single channel. The rows are always outermost, and a single row is planned as
  many are, so a segment has the same loops alone as in any batch.
- If the loop is reduced, a job that writes `mean` and `var` writes `count` too, as under a mask.
- Outputs for each segment are dense, segment by segment. Those of an empty one are set to 0.
- No operand has "summed" access.
"""

from dataclasses import replace

from .job import Job
from .operands import PARAMETER_GRADIENTS, PARAMETERS
from .plan import Copy, Plan, SegmentKey, Segments
from .spec import TensorSpec

_PARAMETERS = (*PARAMETERS, *PARAMETER_GRADIENTS)


def as_one_sample(job: Job) -> Job:
    """The job of a first segment that has all the rows, and at least two."""
    rows, views = job.shape[0], {}
    for name, view in job.views.items():
        if job.is_per_segment(name):
            view = _with_first_axis(view, 1, 0)
        elif rows == 1:
            view = _with_first_axis(view, 2, _extent(view))
        views[name] = view
    whole = job.whole and as_one_sample(job.whole)
    return replace(job, shape=(max(rows, 2), *job.shape[1:]), views=views, whole=whole)


def with_segments(sample: Plan, job: Job, loop: int) -> Plan:
    """The plan of `job`, from that of `as_one_sample(job)`, which has the rows in `loop`."""
    rows, segments = job.shape[0], job.views["segments"].shape[0] - 1
    own = [name for name in _PARAMETERS if name in job.views and job.views[name].shape[0] != 1]
    copies = {copy.name: copy for copy in sample.copies}
    for name, copy in copies.items():
        if name in own:
            copies[name] = copy._replace(spec=_repeated(copy.spec, segments))
        elif rows == 1:
            copies[name] = copy._replace(spec=_repeated(copy.spec, 1))
    gradients = sample.key.parameter_gradients
    sums_gradients = bool(gradients) and not any(name in own for name in gradients)
    for name in () if sums_gradients else gradients:
        if name not in own:  # All have the same strides, so this one is summed afterwards.
            first = copies[name].spec if name in copies else _as_float64(job.views[name])
            copies[name] = Copy(name, _repeated(first, segments), None)

    views = job.views | {name: copy.spec for name, copy in copies.items()}
    strides = {n: view.steps[0] if job.is_per_segment(n) else 0 for n, view in views.items()}
    operands = tuple(each._replace(dtype=views[each.name].dtype) for each in sample.key.operands)
    key = sample.key._replace(operands=operands, segments=SegmentKey(loop, sums_gradients))
    if rows == 1:
        sample = sample.with_loop_size(loop, sample.loops[loop].size // 2)
    around = Segments(segments, rows, strides)
    return replace(sample, key=key, copies=tuple(copies.values()), segments=around)


def _with_first_axis(view: TensorSpec, size: int, stride: int) -> TensorSpec:
    return TensorSpec((size, *view.shape[1:]), (stride, *view.strides[1:]), view.dtype)


def _repeated(spec: TensorSpec, times: int) -> TensorSpec:
    """A dense layout with another size of its outermost axis."""
    return _with_first_axis(spec, times, _extent(spec))


def _extent(view: TensorSpec) -> int:
    """The stride that axis 0 would have if it were outermost, and left no gap."""
    pairs = zip(view.shape[1:], view.steps[1:], strict=True)
    return max([1, *(size * abs(step) for size, step in pairs)])


def _as_float64(view: TensorSpec) -> TensorSpec:
    return view._replace(dtype="float64")
