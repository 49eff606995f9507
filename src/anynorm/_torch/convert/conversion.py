"""`convert` and `revert`, which swap the classes of a model's norms in place.

Only `__class__` changes, so parameters, hooks and `state_dict` keys stay as they are. Classes are
matched exactly, because a subclass may have a forward of its own.
"""

import types
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..classes import EqualToStock, M, checked, core_class, saved_forwards, set_class, stock_class
from ..compat import own_children
from ..recompute import models
from ..records import EXCLUDED, forget_conversion, known_of, record_of
from . import adapters
from .adapters import Adapter
from .exclusion import Exclusion, excluded
from .modules import blocks, norms
from .modules.sync import SyncBatchNorm

_REPLACEMENTS = norms.REPLACEMENTS | {nn.SyncBatchNorm: SyncBatchNorm}


def convert(
    model: M, *, exclude: Exclusion | Iterable[Exclusion] = (), recompute: bool = False
) -> M:
    """Make the norms of a PyTorch model run anynorm's kernels, in place.

    Parameters, buffers, hooks and `state_dict` keys stay as they are. A module that is not known to
    be a norm is left alone: `report` says which, and why, and `anynorm.nn.register` adds a class.

    Args:
        model: Any `torch.nn.Module`, which may itself be a norm.
        exclude: The modules that are to be stock, with all that they contain. Each item is a class
            (with its subclasses), a module, or a pattern such as "encoder.*.norm1" for the names
            that `model.named_modules()` gives.
        recompute: Train in less memory: keep no norm's output for backward, but make it again then,
            with the same bits. This lasts until `revert`.

    Returns:
        The same model.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.LayerNorm(8))
        >>> [type(norm) for norm in anynorm.convert(model, exclude=[torch.nn.GroupNorm])]
        [<class 'torch.nn.modules.normalization.GroupNorm'>, <class 'anynorm.nn.LayerNorm'>]
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"convert: recompute={recompute!r} must be True or False")
    to_exclude = excluded(checked("convert", model), exclude)
    left = _blocks_to_quantize(model) | dict.fromkeys(to_exclude, EXCLUDED)
    for module in reversed(list(model.modules())):  # A block's class depends on its layers'.
        if module in to_exclude:
            _revert(module)  # An earlier call may have converted it.
        elif (adapter := adapter_of(module)) is not None and not adapter.premises.hold(module):
            set_class(module, stock_class(module))  # It has changed, and needs another probe.
        if module in left or known_of(module).left_because:
            record_of(module).left_because = left.get(module)
        if module in left:
            continue
        if isinstance(cls := replacement(module), type):
            set_class(module, cls)
        elif (final := _final_class(module)) is not None:
            vars(module)["cls_to_become"] = final
    if recompute:
        models.mark(model, left)
    return model


def revert(model: M) -> M:
    """Undo `convert` in place, by giving every module its stock class back.

    Args:
        model: Any `torch.nn.Module`. Modules that were built from `anynorm.nn` become PyTorch's
            too, except for `LayerNorm2d`, which PyTorch lacks.

    Returns:
        The same model.

    Example:
        >>> import anynorm, torch
        >>> norm = anynorm.convert(torch.nn.LayerNorm(8))
        >>> type(anynorm.revert(norm)) is torch.nn.LayerNorm
        True
    """
    for module in checked("revert", model).modules():
        _revert(module)
    return model


def _revert(module: nn.Module) -> None:
    if stock := stock_class(module):
        set_class(module, stock)
    if isinstance(vars(module).get("cls_to_become"), EqualToStock):
        del module.cls_to_become
    models.unmark(module)
    forget_conversion(module)


def adapter_of(module: nn.Module) -> Adapter | None:
    """The adapter that a converted module runs. The classes of `anynorm.nn` have none."""
    return getattr(type(module), "_adapter", None) if stock_class(module) else None


def replacement(module: nn.Module) -> type | str | None:
    """The class that `convert` would give to `module`.

    For a module that seems to be a norm but cannot be converted, the result is the reason. It is
    None for any other module, and for one that is already converted.
    """
    found = _converted_class(module)
    if isinstance(found, type) and "forward" in vars(module) and not saved_forwards(module):
        return "its forward was replaced on the instance; convert the model before that"
    return found


def _converted_class(module: nn.Module) -> type | str | None:
    if stock_class(module):
        return None
    cls = core_class(type(module))
    found = adapters.registered(cls) or _REPLACEMENTS.get(cls) or adapters.find(module)
    if found is None and isinstance(module, nn.Sequential) and _can_fuse_in(module):
        found = blocks.Sequential if cls is nn.Sequential else adapters.for_sequence(cls)
    return _adapted(cls, found) if isinstance(found, Adapter) else found


def _can_fuse_in(block: nn.Sequential) -> bool:
    """Whether an activation follows a norm that is converted, or would be."""
    layers = list(own_children(block).values())
    for index, layer in enumerate(layers):
        if layer is None or blocks.activation_after(layers, index + 1) is None:
            continue
        if not known_of(layer).left_because:
            cls = type(layer) if stock_class(layer) else _final_class(layer) or replacement(layer)
            if isinstance(cls, EqualToStock) and bool(getattr(cls, "_fuses", "")):
                return True
    return False


def _final_class(module: nn.Module) -> type | None:
    """The converted class that a lazy norm is to take on its first call."""
    if isinstance(module, LazyModuleMixin) and type(module).__module__.startswith("torch.nn."):
        return _REPLACEMENTS.get(module.cls_to_become)  # type: ignore[arg-type]
    return None


def _blocks_to_quantize(model: nn.Module) -> dict[nn.Module, str]:
    """The `fuse_model` of torchvision's quantizable models finds its blocks with `is`."""
    return {
        block: "the model's fuse_model needs its stock class"
        for part in model.modules()
        if hasattr(type(part), "fuse_model")
        for block in part.modules()
        if isinstance(block, nn.Sequential)
    }


@cache
def _adapted(stock: Any, adapter: Adapter) -> type:
    """Create the subclass of `stock` that has the adapter's forward."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not cls:
            return object.__reduce_ex__(self, protocol)
        return _Unpickling, (stock,), self.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": reduce, "_adapter": adapter}
    members |= {"forward": adapter.forward, "__module__": "anynorm.nn"}
    members |= {"_premises": adapter.premises, "_takes_mask": adapter.takes_mask}
    members |= {"_has_shortcuts": adapter.has_shortcuts, "_fuses": adapter.fuses}
    members["_adapted_forward"] = adapter.forward
    keywords = {"stock": stock}
    if not issubclass(EqualToStock, type(stock)):
        keywords["metaclass"] = type(EqualToStock.__name__, (EqualToStock, type(stock)), {})
    bases = (stock,) if issubclass(stock, adapter.base) else (adapter.base, stock)
    # Libraries also test the class's name, for example to choose initial weights.
    cls = types.new_class(stock.__name__, bases, keywords, lambda body: body.update(members))
    return cls


class _Unpickling(nn.Module):
    """An adapted module is pickled as its stock class and state, and converted again on loading.

    The name of this class is all that such a pickle holds of anynorm, so it must never change.
    """

    __module__ = "anynorm.nn"

    def __init__(self, stock: type[nn.Module]) -> None:
        vars(self)["stock"] = stock

    def __getattribute__(self, name: str) -> Any:
        """The state may hold bound methods, which unpickling looks up before it sets the state."""
        if not name.startswith("__"):
            method = getattr(vars(self).get("stock"), name, None)
            if isinstance(method, types.FunctionType):
                return types.MethodType(method, self)
        return super().__getattribute__(name)

    def __setstate__(self, state: Any) -> None:
        stock = self.__class__ = vars(self).pop("stock")
        self.__setstate__(state)
        found = _converted_class(self)
        set_class(self, found if isinstance(found, type) else stock)
        models.restore(self)
