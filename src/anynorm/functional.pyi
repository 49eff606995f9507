# The type of each norm function's result, by `return_sum`, `return_stats` and `out_scale`.

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from ._arrays.protocol import AnyArray, ArrayT
from ._dispatch.request import Options, RowScaleOptions
from ._stats import Stats

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
    "standardize",
]

# fmt: off
@overload
def batch_norm(
    input: ArrayT, running_mean: AnyArray | None, running_var: AnyArray | None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1,
    return_sum: Literal[False] = False, return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def batch_norm(
    input: ArrayT, running_mean: AnyArray | None, running_var: AnyArray | None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def batch_norm(
    input: ArrayT, running_mean: AnyArray | None, running_var: AnyArray | None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1,
    return_sum: Literal[False] = False, return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def batch_norm(
    input: ArrayT, running_mean: AnyArray | None, running_var: AnyArray | None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def batch_norm(
    input: ArrayT, running_mean: AnyArray | None, running_var: AnyArray | None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: bool = False,
    return_stats: bool = False, **options: Unpack[Options],
) -> Any: ...

@overload
def instance_norm(
    input: ArrayT, running_mean: AnyArray | None = None, running_var: AnyArray | None = None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, use_input_stats: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1,
    return_sum: Literal[False] = False, return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def instance_norm(
    input: ArrayT, running_mean: AnyArray | None = None, running_var: AnyArray | None = None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, use_input_stats: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def instance_norm(
    input: ArrayT, running_mean: AnyArray | None = None, running_var: AnyArray | None = None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, use_input_stats: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1,
    return_sum: Literal[False] = False, return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def instance_norm(
    input: ArrayT, running_mean: AnyArray | None = None, running_var: AnyArray | None = None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, use_input_stats: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def instance_norm(
    input: ArrayT, running_mean: AnyArray | None = None, running_var: AnyArray | None = None,
    weight: AnyArray | None = None, bias: AnyArray | None = None, use_input_stats: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, *, channel_axis: int = 1, return_sum: bool = False,
    return_stats: bool = False, **options: Unpack[Options],
) -> Any: ...

@overload
def group_norm(
    input: ArrayT, num_groups: int, weight: AnyArray | None = None, bias: AnyArray | None = None,
    eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[False] = False,
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> ArrayT: ...
@overload
def group_norm(
    input: ArrayT, num_groups: int, weight: AnyArray | None = None, bias: AnyArray | None = None,
    eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def group_norm(
    input: ArrayT, num_groups: int, weight: AnyArray | None = None, bias: AnyArray | None = None,
    eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[False] = False,
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def group_norm(
    input: ArrayT, num_groups: int, weight: AnyArray | None = None, bias: AnyArray | None = None,
    eps: float = 1e-5, *, channel_axis: int = 1, return_sum: Literal[True],
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def group_norm(
    input: ArrayT, num_groups: int, weight: AnyArray | None = None, bias: AnyArray | None = None,
    eps: float = 1e-5, *, channel_axis: int = 1, return_sum: bool = False,
    return_stats: bool = False, **options: Unpack[Options],
) -> Any: ...

@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, return_sum: Literal[False] = False,
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> ArrayT: ...
@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, return_sum: Literal[True],
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, return_sum: Literal[False] = False,
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, return_sum: Literal[True],
    return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, return_sum: bool = False,
    return_stats: bool = False, **options: Unpack[Options],
) -> Any: ...
@overload
def layer_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, **options: Unpack[RowScaleOptions],
) -> tuple[Any, ...]: ...

@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, *, return_sum: Literal[False] = False,
    return_stats: Literal[False] = False, **options: Unpack[Options],
) -> ArrayT: ...
@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, *, return_sum: Literal[True], return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, *, return_sum: Literal[False] = False, return_stats: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, *, return_sum: Literal[True], return_stats: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, *, return_sum: bool = False, return_stats: bool = False,
    **options: Unpack[Options],
) -> Any: ...
@overload
def rms_norm(
    input: ArrayT, normalized_shape: int | Sequence[int], weight: AnyArray | None = None,
    eps: float | None = None, **options: Unpack[RowScaleOptions],
) -> tuple[Any, ...]: ...

@overload
def standardize(
    input: ArrayT, axes: int | Sequence[int] | None, weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, center: bool = True,
    return_sum: Literal[False] = False, return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def standardize(
    input: ArrayT, axes: int | Sequence[int] | None, weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, center: bool = True,
    return_sum: Literal[True], return_stats: Literal[False] = False, **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def standardize(
    input: ArrayT, axes: int | Sequence[int] | None, weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, center: bool = True,
    return_sum: Literal[False] = False, return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def standardize(
    input: ArrayT, axes: int | Sequence[int] | None, weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, center: bool = True,
    return_sum: Literal[True], return_stats: Literal[True], **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def standardize(
    input: ArrayT, axes: int | Sequence[int] | None, weight: AnyArray | None = None,
    bias: AnyArray | None = None, eps: float = 1e-5, *, center: bool = True,
    return_sum: bool = False, return_stats: bool = False, **options: Unpack[Options],
) -> Any: ...

@overload
def normalize(
    input: ArrayT, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, *,
    weight: AnyArray | None = None, bias: AnyArray | None = None,
    return_sum: Literal[False] = False, return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def normalize(
    input: ArrayT, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, *,
    weight: AnyArray | None = None, bias: AnyArray | None = None,
    return_sum: Literal[True], return_stats: Literal[False] = False,
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def normalize(
    input: ArrayT, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, *,
    weight: AnyArray | None = None, bias: AnyArray | None = None,
    return_sum: Literal[False] = False, return_stats: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, Stats[ArrayT]]: ...
@overload
def normalize(
    input: ArrayT, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, *,
    weight: AnyArray | None = None, bias: AnyArray | None = None,
    return_sum: Literal[True], return_stats: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT, Stats[ArrayT]]: ...
@overload
def normalize(
    input: ArrayT, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, *,
    weight: AnyArray | None = None, bias: AnyArray | None = None,
    return_sum: bool = False, return_stats: bool = False,
    **options: Unpack[Options],
) -> Any: ...
# fmt: on
