"""The six functions. The first five take the arguments of `torch.nn.functional`.

Each takes NumPy arrays or PyTorch tensors, returns the same kind, and computes

    s = input + pre_add
    y = activation((s - mean) * rstd * (weight + weight_offset) + bias + residual)

They share these keywords:

    activation      "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish",
                    "sigmoid", "tanh", or a function such as `lambda z, m: z * m.sigmoid(z)`
    negative_slope  for "leaky_relu" (0.01); an array of one value or one per channel is PReLU
    residual        added after the norm and before the activation
    pre_add         added before the norm; `return_sum=True` returns `s` too
    weight_offset   added to the weight (0.0)
    out, out_dtype  where the result goes (it may be the input or the residual), and its dtype
    stats           a `Stats` to use, as constants, in place of the input's own
    return_stats    return the `Stats` too; extra results come as `(y, sum, stats)`
    mask            boolean, and broadcasts; where it is false, values count for nothing and y is 0
    process_group   a `torch.distributed` group, on whose other ranks the reduced axes continue
    backend         "cpu", "triton" or "reference"; by default the input's device decides
"""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from ._dispatch.entry import public as _public
from ._dispatch.request import Options as _Options
from ._frameworks import Array as _Array
from ._plan import norms as _norms

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm", "standardize"]


@_public
def batch_norm(
    input: _Array,
    running_mean: _Array | None,
    running_var: _Array | None,
    weight: _Array | None = None,
    bias: _Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_Options],
) -> Any:
    """Normalize each channel over the batch and all other axes.

    In training, use the input's statistics and move the running ones, if given, towards them by
    `momentum`. Otherwise use the running ones. `anynorm.functional` lists the shared keywords.
    """
    arrays = _present(input, weight, bias, running_mean, running_var)
    return (_norms.batch, (channel_axis,), eps, bool(training)), arrays, options, momentum


@_public
def instance_norm(
    input: _Array,
    running_mean: _Array | None = None,
    running_var: _Array | None = None,
    weight: _Array | None = None,
    bias: _Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_Options],
) -> Any:
    """Normalize each channel of each sample over the spatial axes.

    Running statistics move towards the batch's average, and are used if `use_input_stats` is
    false. `anynorm.functional` lists the shared keywords.
    """
    arrays = _present(input, weight, bias, running_mean, running_var)
    return (_norms.instance, (channel_axis,), eps, bool(use_input_stats)), arrays, options, momentum


@_public
def group_norm(
    input: _Array,
    num_groups: int,
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    **options: Unpack[_Options],
) -> Any:
    """Normalize each of `num_groups` groups of channels of each sample, with the spatial axes.

    `anynorm.functional` lists the shared keywords.
    """
    settings = (_norms.group, (num_groups, channel_axis), eps)
    return settings, _present(input, weight, bias), options, None


@_public
def layer_norm(
    input: _Array,
    normalized_shape: int | Sequence[int],
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    **options: Unpack[_Options],
) -> Any:
    """Normalize over the last axes, which have `normalized_shape`.

    `anynorm.functional` lists the shared keywords.
    """
    settings = (_norms.layer, (_frozen(normalized_shape),), eps)
    return settings, _present(input, weight, bias), options, None


@_public
def rms_norm(
    input: _Array,
    normalized_shape: int | Sequence[int],
    weight: _Array | None = None,
    eps: float | None = None,
    **options: Unpack[_Options],
) -> Any:
    """Divide by the root mean square over the last axes, which have `normalized_shape`.

    The default `eps` is float64's epsilon for float64, and otherwise float32's.
    `anynorm.functional` lists the shared keywords.
    """
    settings = (_norms.rms, (_frozen(normalized_shape),), eps)
    return settings, _present(input, weight), options, None


@_public
def standardize(
    input: _Array,
    axes: int | Sequence[int] | None,
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    **options: Unpack[_Options],
) -> Any:
    """Normalize over any `axes`; None is all of them. `weight` and `bias` broadcast as in NumPy.

    With `center=False` no mean is subtracted, as in RMS norm. `anynorm.functional` lists the
    shared keywords.
    """
    settings = (_norms.standardize, (_frozen(axes), center), eps)
    return settings, _present(input, weight, bias), options, None


def _present(x: Any, weight: Any, bias: Any = None, mean: Any = None, var: Any = None) -> Any:
    arrays = {"x": x}
    if weight is not None:
        arrays["weight"] = weight
    if bias is not None:
        arrays["bias"] = bias
    if mean is not None:
        arrays["running_mean"] = mean
    if var is not None:
        arrays["running_var"] = var
    return arrays


def _frozen(sizes: Any) -> Any:
    if isinstance(sizes, np.ndarray):
        sizes = sizes.tolist()
    return tuple(sizes) if isinstance(sizes, (list, range)) else sizes
