"""What each norm function reduces, and where its parameters lie.

Error messages here and in `problem` leave out the function's name; the call path puts it in front.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from .request import Request
from .spec import Shape, TensorSpec, broadcasts, dense


@dataclass(frozen=True)
class Norm:
    """The axes of a norm, for an input of one shape."""

    input_shape: Shape
    axes: Shape  # The reduced axes of `shape`.
    parameter_axes: Shape | None  # The input's axes that a weight spans; None if it broadcasts.
    # The output's memory order. "channels" is channels-last if the input is, and else contiguous.
    order: Literal["contiguous", "channels", "input"]
    center: bool = True
    groups: int | None = None  # Splits the channel axis into (groups, channels per group).
    channel_axis: int | None = None
    is_l2: bool = False  # It divides by the root of the sum of squares, not of their mean.
    # Whether a parameter may have further axes of size 1, as PyTorch's batch norm allows.
    takes_unit_axes: bool = False
    segments: int | None = None  # How many samples are packed along axis 0, if the input is packed.

    @property
    def shape(self) -> Shape:
        """The input's shape, with group norm's channel axis split in two."""
        shape, axis = self.input_shape, self.channel_axis
        if self.groups is None or axis is None:
            return shape
        return (*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])

    @property
    def kept(self) -> Shape:
        """The axes of `shape` that are not reduced."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def variable_axes(self) -> Shape:
        """The axes of `shape` that no model fixes, as it does its widths and channels."""
        if (axis := self.channel_axis) is None:
            return self.kept
        channels = (axis,) if self.groups is None else (axis, axis + 1)
        return tuple(each for each in range(len(self.shape)) if each not in channels)

    @property
    def count(self) -> int:
        """The number of values behind each statistic, or behind those of all segments together."""
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def reduces_segments(self) -> bool:
        """Whether each segment has statistics of its own, which span its rows."""
        return self.segments is not None and 0 in self.axes

    @property
    def stats_axes(self) -> Shape:
        """The axes of `shape` that the statistics lie along. Segments lie along axis 0."""
        return (0, *self.kept) if self.reduces_segments else self.kept

    @property
    def stats_shape(self) -> Shape:
        kept = tuple(self.shape[axis] for axis in self.kept)
        return (self._samples, *kept) if self.reduces_segments else kept

    @property
    def parameter_shape(self) -> Shape:
        return tuple(self.input_shape[axis] for axis in self.parameter_axes or ())

    def view(self, spec: TensorSpec) -> TensorSpec:
        """View an array that broadcasts against the input over the axes of `shape`."""
        rank = len(self.input_shape)
        shape, strides, dtype = spec.placed(range(rank - len(spec.shape), rank), rank)
        if self.groups is None or (axis := self.channel_axis) is None:
            return TensorSpec(shape, strides, dtype)
        whole = shape[axis] == self.input_shape[axis]
        groups, each = (self.groups, shape[axis] // self.groups) if whole else (1, 1)
        return TensorSpec(
            (*shape[:axis], groups, each, *shape[axis + 1 :]),
            (*strides[:axis], strides[axis] * each, *strides[axis:]),
            dtype,
        )

    def parameter_view(self, argument: str, spec: TensorSpec) -> TensorSpec:
        """Check the shape of a weight, bias or slope, and view it over the axes of `shape`."""
        rank, axes = len(self.input_shape), self.parameter_axes
        if axes is None:
            return self.broadcast_view(argument, spec)
        if spec.shape == self.parameter_shape:
            return self.view(spec.placed(axes, rank))
        if self.takes_unit_axes and spec.shape and (spec.size,) == self.parameter_shape:
            steps = [step for size, step in zip(spec.shape, spec.strides, strict=True) if size != 1]
            if len(steps) <= 1:
                vector = TensorSpec(self.parameter_shape, tuple(steps or [1]), spec.dtype)
                return self.view(vector.placed(axes, rank))
        if self.segments is not None:
            return self._parameter_view_with_segments(argument, spec, axes)
        if self.channel_axis is None:
            if len(spec.shape) == rank and spec.shape[-len(axes) :] == self.parameter_shape:
                return self.broadcast_view(argument, spec)
        elif 0 in self.kept and axes != (0,) and spec.shape == self._per_sample_shape:
            return self.view(spec.placed((0, *axes), rank))
        raise ValueError(
            f"{argument} has shape {spec.shape}, but must have shape {self.parameter_shape} "
            f"for an input of shape {self.input_shape}"
        )

    def _parameter_view_with_segments(
        self, argument: str, spec: TensorSpec, axes: Shape
    ) -> TensorSpec:
        """Along axis 0, a parameter has an entry for each segment, and never for each row."""
        rank = len(self.input_shape)
        if spec.shape == self._per_sample_shape:
            return self.view(spec.placed((0, *axes), rank))
        has_every_axis = (
            len(spec.shape) == rank and spec.shape[-len(axes) :] == self.parameter_shape
        )
        fits = broadcasts(spec.shape, (self._samples, *self.input_shape[1:]))
        if self.channel_axis is None and has_every_axis and fits:
            return self.view(spec)
        raise ValueError(
            f"{argument} has shape {spec.shape}, but must have shape {self.parameter_shape} or "
            f"{self._per_sample_shape} for an input of shape {self.input_shape} in "
            f"{self.segments} segments"
        )

    def broadcast_view(self, argument: str, spec: TensorSpec) -> TensorSpec:
        """Like `view`, but first check that the array broadcasts to the input's shape."""
        if not broadcasts(spec.shape, self.input_shape):
            raise ValueError(
                f"{argument} has shape {spec.shape}, but must broadcast to the input's shape "
                f"{self.input_shape}"
            )
        return self.view(spec)

    def output(self, x: TensorSpec, dtype: str) -> TensorSpec:
        """The layout of a newly allocated output, for the input `x`."""
        rank = len(x.shape)
        if self.order == "input":
            return x.like(dtype)
        if self.order == "channels" and rank in (4, 5):
            order = (0, *range(2, rank), 1)
            last = dense(x.shape, dtype, order)
            # With one channel or one pixel both orders are the same memory; only exact strides
            # tell which of them the caller means.
            ambiguous = last.steps == dense(x.shape, dtype).steps
            if x.strides == last.strides or (not ambiguous and x.like(dtype).steps == last.steps):
                return last
        return dense(x.shape, dtype)

    @property
    def _samples(self) -> int:
        return self.input_shape[0] if self.segments is None else self.segments

    @property
    def _per_sample_shape(self) -> Shape:
        return (self._samples, *self.parameter_shape)


def define(request: Request, shape: Shape, offsets: TensorSpec | None = None) -> Norm:
    """The norm that `request` asks for on an input of `shape`, with any `offsets` of segments."""
    norm = _DEFINITIONS[request.function](request, shape)
    return norm if offsets is None else _packed(request, norm, offsets)


def _packed(request: Request, norm: Norm, offsets: TensorSpec) -> Norm:
    """`norm` on an input whose samples are segments of axis 0."""
    if request.function not in _TAKE_SEGMENTS:
        raise ValueError(f"segments is for {', '.join(_TAKE_SEGMENTS)} only")
    if 0 in norm.axes:
        raise ValueError(
            f"normalized_shape={request.normalized_shape} spans the whole input, but with segments "
            "it must leave out the first axis"
        )
    rows = norm.input_shape[0]
    if len(offsets.shape) != 1 or offsets.size < (2 if rows else 1):
        raise ValueError(
            f"segments has shape {offsets.shape}, but must have one axis, with offsets from 0 to "
            f"the input's {rows} rows"
        )
    axes = norm.axes if norm.channel_axis is None else (0, *norm.axes)
    return replace(norm, axes=axes, segments=offsets.size - 1)


def _batch(request: Request, shape: Shape) -> Norm:
    axis = _channel_axis(request, shape, first=0)
    axes = tuple(a for a in range(len(shape)) if a != axis)
    return Norm(shape, axes, (axis,), _order(request), channel_axis=axis, takes_unit_axes=True)


def _instance(request: Request, shape: Shape) -> Norm:
    axis = _channel_axis(request, shape, first=1)
    axes = tuple(a for a in range(1, len(shape)) if a != axis)
    return Norm(shape, axes, (axis,), _order(request), channel_axis=axis)


def _group(request: Request, shape: Shape) -> Norm:
    axis, groups = _channel_axis(request, shape, first=1), request.num_groups
    if groups < 1 or shape[axis] % groups:
        raise ValueError(
            f"num_groups={groups} must be a positive divisor of the {shape[axis]} channels of "
            f"the input, which has shape {shape}"
        )
    axes = tuple(a for a in range(1, len(shape) + 1) if a != axis)
    return Norm(shape, axes, (axis,), _order(request), groups=groups, channel_axis=axis)


def _layer_or_rms(request: Request, shape: Shape) -> Norm:
    trailing = request.normalized_shape
    if not trailing or shape[-len(trailing) :] != trailing:
        raise ValueError(
            f"normalized_shape={trailing} must be the last one or more sizes of the input, "
            f"which has shape {shape}"
        )
    axes = tuple(range(len(shape) - len(trailing), len(shape)))
    return Norm(shape, axes, axes, "contiguous", center=request.function == "layer_norm")


def _standardize(request: Request, shape: Shape) -> Norm:
    return Norm(shape, _reduced_axes("axes", request, shape), None, "input", request.center)


def _normalize(request: Request, shape: Shape) -> Norm:
    if request.p != 2:
        raise ValueError(f"p={request.p} must be 2; torch.nn.functional.normalize has the others")
    # As in PyTorch, no axes at all stand for every axis.
    axes = _reduced_axes("dim", request, shape) or tuple(range(len(shape)))
    return Norm(shape, axes, None, "input", center=False, is_l2=True)


def _reduced_axes(keyword: str, request: Request, shape: Shape) -> Shape:
    rank = len(shape)
    given = tuple(range(rank)) if request.axes is None else request.axes
    reduced = sorted({axis % rank for axis in given if -rank <= axis < rank})
    if len(reduced) != len(given):
        raise ValueError(f"{keyword}={given} must be distinct axes of the input, of shape {shape}")
    return tuple(reduced)


_DEFINITIONS = {
    "batch_norm": _batch,
    "instance_norm": _instance,
    "group_norm": _group,
    "layer_norm": _layer_or_rms,
    "rms_norm": _layer_or_rms,
    "standardize": _standardize,
    "normalize": _normalize,
}
_TAKE_SEGMENTS = ("instance_norm", "group_norm", "layer_norm", "rms_norm")


def _order(request: Request) -> Literal["channels", "input"]:
    return "channels" if request.channel_axis == 1 else "input"


def _channel_axis(request: Request, shape: Shape, first: int) -> int:
    """The checked, non-negative channel axis. `first` is the lowest axis that it may be."""
    rank, axis = len(shape), request.channel_axis
    if rank < 2:
        raise ValueError(f"input has shape {shape}, but must have a batch and a channel axis")
    if not -rank <= axis < rank or axis % rank < first:
        raise ValueError(
            f"channel_axis={axis} must be an axis of the input, which has shape {shape}"
            + (", other than the batch axis" if first else "")
        )
    return axis % rank
