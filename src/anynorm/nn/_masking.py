"""`masked`, which gives a converted model's batch, instance and group norms a padding mask."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._classes import Converted, unconverted
from ._convert import adapter_of, checked
from ._modules import FUSING
from ._runs import MASKING

MaskFunction = Callable[[nn.Module, Tensor], Any]

_CHANNEL_NORMS = (*map(unconverted, FUSING), nn.SyncBatchNorm)
_lock = threading.Lock()


@contextmanager
def masked(model: nn.Module, mask: MaskFunction | Any) -> Iterator[None]:
    """Make a converted model's batch, instance and group norms leave padding out, inside the block.

    Padding then counts for nothing in their statistics, and their outputs are 0 there. As with
    `train()`, this is the state of the model, for all threads. With checkpointing, call `backward`
    inside the block too.

    Args:
        model: A model that `convert` has converted. Norms that it has left alone get no mask,
            and a warning names them.
        mask: An array shaped (N, *spatial), without a channel axis, which is true or 1 where a
            position counts. Or a function `(module, input)` that gives such an array for each
            norm, or None for no mask.

    Returns:
        A context manager.

    Raises:
        ValueError: If a norm's input has other sizes than its mask. It names the module.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.convert(torch.nn.InstanceNorm1d(1))
        >>> with anynorm.masked(norm, torch.tensor([[1, 1, 0]])):
        ...     norm(torch.tensor([[[10.0, 30.0, 999.0]]])).round().tolist()
        [[[-1.0, 1.0, 0.0]]]
    """
    source = mask if callable(mask) else _as_flags(mask, "mask")
    modules = dict(checked("masked", model).named_modules())
    norms = {name: module for name, module in modules.items() if _takes_a_mask(module)}
    left = [n for n, each in modules.items() if isinstance(each, _CHANNEL_NORMS) and n not in norms]
    if left and not norms:
        raise ValueError("masked: model has no converted norm; call anynorm.convert(model) first")
    if left:
        message = f"masked: padding still counts in {', '.join(left)}, which cannot take a mask"
        warnings.warn(message, stacklevel=3)
    with _lock:
        outer = {name: vars(module).get(MASKING) for name, module in norms.items()}
        if any(each and each.thread != threading.get_ident() for each in outer.values()):
            raise RuntimeError("masked: another thread is masking this model; give each a copy")
        for name, module in norms.items():
            vars(module)[MASKING] = _Masking(name or "the model itself", source)
    try:
        yield
    finally:
        for name, module in norms.items():
            if outer[name] is None:
                del vars(module)[MASKING]
            else:
                vars(module)[MASKING] = outer[name]


class _Masking:
    """Gives one module the `mask` argument for each of its inputs."""

    def __init__(self, name: str, source: MaskFunction | Tensor) -> None:
        self.name, self.source, self.thread = name, source, threading.get_ident()

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor | None:
        if isinstance(self.source, Tensor):
            mask = self.source
        elif (given := self.source(module, x)) is None:
            return None
        else:
            mask = _as_flags(given, f"the mask for {self.name}")
        expected = x.shape[:1] + x.shape[2:]
        if mask.shape != expected:
            raise ValueError(
                f"masked: {self.name} has an input of shape {tuple(x.shape)}, so its mask must "
                f"have shape {tuple(expected)}, but has {tuple(mask.shape)}. Where norms differ "
                "in their sizes, pass a function (module, input) as the mask."
            )
        return mask.to(x.device).unsqueeze(1)

    def __reduce__(self) -> Any:
        raise TypeError("masked: a model cannot be copied or pickled inside the block")


def _takes_a_mask(module: nn.Module) -> bool:
    if (adapter := adapter_of(module)) is not None:
        return adapter.takes_mask
    return isinstance(module, Converted) and isinstance(module, _CHANNEL_NORMS)


def _as_flags(mask: Any, what: str) -> Tensor:
    """An additive attention mask, with 0 where a position counts, must not pass for its inverse."""
    try:
        mask = torch.as_tensor(mask)
    except (RuntimeError, TypeError):
        raise TypeError(
            f"masked: {what} is a {type(mask).__name__}, but must be an array"
        ) from None
    if mask.dtype == torch.bool:
        return mask
    flags = mask == 1
    if not torch.compiler.is_compiling() and not (flags | (mask == 0)).all():
        raise ValueError(f"masked: {what} must be boolean, or hold only 0 and 1")
    return flags
