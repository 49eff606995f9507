"""The checks of an 8-bit output and its scale."""

from collections.abc import Mapping

from .dtypes import QUANTIZED, SMALLEST_SCALE
from .request import Request
from .spec import TensorSpec

ROW = "row"  # The `out_scale` that gives each row a scale of its own.
_RULE = "must be positive, from 2**-126 to 2**126"


def checked_scale(request: Request, specs: Mapping[str, TensorSpec]) -> float:
    """The number that the output is divided by, or 1 if the scale is no number."""
    dtype, scale, array = request.out_dtype, request.out_scale, specs.get("out_scale")
    has_scale = scale is not None or array is not None
    if dtype in QUANTIZED and not has_scale:
        raise ValueError(
            f"out_dtype={dtype} needs an out_scale: a number, an array of one value, or {ROW!r}"
        )
    if has_scale and dtype not in QUANTIZED:
        raise ValueError(f"out_scale needs one of {', '.join(QUANTIZED)} as out_dtype")
    if array is not None and array.size != 1:
        raise ValueError(f"out_scale has shape {array.shape}, but must have one value")
    if isinstance(scale, str):
        _check_rows(request)
    elif scale is not None:
        if not SMALLEST_SCALE <= scale <= 1 / SMALLEST_SCALE:
            raise ValueError(f"out_scale={scale} {_RULE}")
        return scale
    return 1.0


def check_scale_array(scale: float) -> None:
    """`scale` is the value in an array that was given as `out_scale`."""
    if not SMALLEST_SCALE <= scale <= 1 / SMALLEST_SCALE:
        raise ValueError(f"out_scale has the value {scale}, but {_RULE}")


def refuse_gradient(request: Request) -> None:
    """For a call that is to be differentiated."""
    if request.out_dtype in QUANTIZED:
        raise ValueError(
            f"out_dtype={request.out_dtype} has no gradient, so it needs torch.no_grad() or "
            "operands that require none"
        )


def _check_rows(request: Request) -> None:
    if request.out_scale != ROW:
        raise ValueError(
            f"out_scale={request.out_scale!r} must be a number, an array of one value, or {ROW!r}"
        )
    if request.function not in ("layer_norm", "rms_norm"):
        raise ValueError(f"out_scale={ROW!r} is for layer_norm and rms_norm only")
    if request.process_group is not None:
        raise ValueError(f"out_scale={ROW!r} needs whole rows, so it cannot take a process_group")
