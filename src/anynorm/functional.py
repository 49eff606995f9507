"""The norm functions. All but `standardize` take the arguments of `torch.nn.functional`.

Each takes NumPy arrays or PyTorch tensors, returns the same kind, and computes

    s = input * gate_activation(pre_gate) + pre_add
    z = (s - mean) * rstd * (weight + weight_offset) + bias + residual
    y = activation(z) * gate_activation(gate)

where `rstd` is `1 / sqrt(var + eps)`, or in `normalize` the reciprocal of the L2 norm. They differ
in the axes over which `mean` and `var` are taken. Arrays may have any strides, and any mix of
float64, float32, bfloat16 and float16.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from ._arrays.protocol import AnyArray as _AnyArray
from ._dispatch.entry import dispatch as _dispatch
from ._dispatch.functions import public as _public
from ._dispatch.request import AllOptions as _AllOptions

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
    "standardize",
]

# Type checkers read `functional.pyi`, whose overloads give the type of each function's result.


@_public
def batch_norm(
    input: _AnyArray,
    running_mean: _AnyArray | None,
    running_var: _AnyArray | None,
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_AllOptions],
) -> Any:
    """Normalize each channel over all other axes, as `torch.nn.functional.batch_norm` does.

    Args:
        input: Shaped (N, C, ...), or (N, ..., C) with `channel_axis=-1`.
        running_mean: Shaped (C,). It is used unless `training`, and otherwise moved in place
            towards the batch's mean. In training it may be None.
        running_var: Likewise, for the unbiased variance.
        weight: Shaped (C,).
        bias: Shaped (C,).
        training: Whether to use the batch's own statistics.
        momentum: The share of the batch's statistics in the new running ones.
        eps: Added to the variance.
        channel_axis: The axis of the C channels.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `out`, `out_dtype`, `out_scale`, `stats`,
            `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> x, mean, var = np.array([[1.0, 10.0], [3.0, 30.0]]), np.zeros(2), np.ones(2)
        >>> anynorm.batch_norm(x, mean, var, training=True, activation="relu").round(3).tolist()
        [[0.0, 0.0], [1.0, 1.0]]
        >>> mean.tolist()
        [0.2, 2.0]
    """
    return _dispatch(
        "batch_norm",
        (input, running_mean, running_var, weight, bias, training, momentum, eps, channel_axis),
        options,
    )


@_public
def instance_norm(
    input: _AnyArray,
    running_mean: _AnyArray | None = None,
    running_var: _AnyArray | None = None,
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_AllOptions],
) -> Any:
    """Normalize each channel of each sample, as `torch.nn.functional.instance_norm` does.

    Args:
        input: Shaped (N, C, ...), or (N, ..., C) with `channel_axis=-1`.
        running_mean: Shaped (C,). It is moved in place towards the average of the samples' means,
            or else used if `use_input_stats` is false.
        running_var: Likewise, for the unbiased variance.
        weight: Shaped (C,), or (N, C) for one of each sample's own.
        bias: Shaped as a weight may be.
        use_input_stats: Whether to use each sample's own statistics.
        momentum: The share of the batch's statistics in the new running ones.
        eps: Added to the variance.
        channel_axis: The axis of the C channels.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `segments`, `out`, `out_dtype`, `out_scale`,
            `stats`, `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> anynorm.instance_norm(np.array([[[1.0, 3.0], [30.0, 10.0]]])).round(3).tolist()
        [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    return _dispatch(
        "instance_norm",
        (
            input,
            running_mean,
            running_var,
            weight,
            bias,
            use_input_stats,
            momentum,
            eps,
            channel_axis,
        ),
        options,
    )


@_public
def group_norm(
    input: _AnyArray,
    num_groups: int,
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_AllOptions],
) -> Any:
    """Normalize each group of channels of each sample, as `torch.nn.functional.group_norm` does.

    Args:
        input: Shaped (N, C, ...), or (N, ..., C) with `channel_axis=-1`.
        num_groups: It must divide C.
        weight: Shaped (C,), or (N, C) for one of each sample's own.
        bias: Shaped as a weight may be.
        eps: Added to the variance.
        channel_axis: The axis of the C channels.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `segments`, `out`, `out_dtype`, `out_scale`,
            `stats`, `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> x = np.random.default_rng(0).standard_normal((2, 8, 8, 64), np.float32)
        >>> y, stats = anynorm.group_norm(
        ...     x, 32, channel_axis=-1, activation="silu", return_stats=True
        ... )
        >>> y.shape, stats.mean.shape
        ((2, 8, 8, 64), (2, 32))
    """
    return _dispatch("group_norm", (input, num_groups, weight, bias, eps, channel_axis), options)


@_public
def layer_norm(
    input: _AnyArray,
    normalized_shape: int | Sequence[int],
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    eps: float = 1e-5,
    **options: Unpack[_AllOptions],
) -> Any:
    """Normalize over the last axes, as `torch.nn.functional.layer_norm` does.

    Args:
        input: Shaped (..., *normalized_shape).
        normalized_shape: The sizes of the axes that are reduced.
        weight: Shaped `normalized_shape`. With as many axes as the input, such as (B, 1, C), it
            may differ from sample to sample.
        bias: Shaped as a weight may be.
        eps: Added to the variance.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `segments`, `out`, `out_dtype`, `out_scale`,
            `stats`, `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> anynorm.layer_norm(np.array([[1.0, 3.0], [30.0, 10.0]]), 2).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    return _dispatch("layer_norm", (input, normalized_shape, weight, bias, eps), options)


@_public
def rms_norm(
    input: _AnyArray,
    normalized_shape: int | Sequence[int],
    weight: _AnyArray | None = None,
    eps: float | None = None,
    **options: Unpack[_AllOptions],
) -> Any:
    """Divide by the root mean square over the last axes, as `torch.nn.functional.rms_norm` does.

    Args:
        input: Shaped (..., *normalized_shape).
        normalized_shape: The sizes of the axes that are reduced.
        weight: Shaped `normalized_shape`. With as many axes as the input, such as (B, 1, C), it
            may differ from sample to sample.
        eps: Added to the mean square. None is float64's epsilon for float64, and else float32's.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `segments`, `out`, `out_dtype`, `out_scale`,
            `stats`, `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> x, skip = np.array([[1.0, -3.0]]), np.array([[1.0, 1.0]])
        >>> y, total = anynorm.rms_norm(x, 2, pre_add=skip, return_sum=True)
        >>> y.round(3).tolist(), total.tolist()
        ([[1.0, -1.0]], [[2.0, -2.0]])
    """
    return _dispatch("rms_norm", (input, normalized_shape, weight, eps), options)


@_public
def standardize(
    input: _AnyArray,
    axes: int | Sequence[int] | None,
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    **options: Unpack[_AllOptions],
) -> Any:
    """Normalize over any axes. The result keeps the input's memory order.

    Args:
        input: Of any shape.
        axes: The axes that are reduced. None is all of them.
        weight: It broadcasts to the input's shape, as in NumPy.
        bias: Likewise.
        eps: Added to the variance.
        center: If false, no mean is subtracted, as in RMS norm.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `out`, `out_dtype`, `out_scale`, `stats`,
            `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple.

    Example:
        >>> import anynorm, numpy as np
        >>> anynorm.standardize(np.array([[1.0, 30.0], [3.0, 10.0]]), 0).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    return _dispatch("standardize", (input, axes, weight, bias, eps, center), options)


@_public
def normalize(
    input: _AnyArray,
    p: float = 2.0,
    dim: int | Sequence[int] | None = 1,
    eps: float = 1e-12,
    *,
    weight: _AnyArray | None = None,
    bias: _AnyArray | None = None,
    **options: Unpack[_AllOptions],
) -> Any:
    """Divide by `max(norm, eps)`, with the L2 norm, as `torch.nn.functional.normalize` does.

    Args:
        input: Of any shape. The result keeps its memory order.
        p: Must be 2.
        dim: The axes that are reduced. None is all of them.
        eps: The least divisor.
        weight: It broadcasts to the input's shape, as in NumPy.
        bias: Likewise.
        **options: `activation`, `negative_slope`, `residual`, `pre_add`, `gate`, `pre_gate`,
            `gate_activation`, `weight_offset`, `mask`, `out`, `out_dtype`, `out_scale`, `stats`,
            `coefficients`, `return_sum`, `return_stats`, `process_group`, `backend`.

    Returns:
        The result, in the input's shape; with `return_sum` or `return_stats`, a tuple. The
        statistics are those of RMS norm, so the L2 norm is `sqrt(var * count)`.

    Example:
        >>> import anynorm, numpy as np
        >>> anynorm.normalize(np.array([[3.0, -4.0], [0.0, 0.0]])).round(3).tolist()
        [[0.6, -0.8], [0.0, 0.0]]
    """
    return _dispatch("normalize", (input, p, dim, eps, weight, bias), options)
