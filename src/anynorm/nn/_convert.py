"""`convert` and `revert`, which swap the classes of a model's norms in place.

Only `__class__` changes, so parameters, hooks and `state_dict` keys stay as they are. Classes are
matched exactly, because a subclass may have a forward of its own.
"""

from functools import cache
from typing import Any, TypeVar

from torch import nn

from . import _adapters, _modules, _runs
from ._adapters import Adapter
from ._sync import SyncBatchNorm

M = TypeVar("M", bound=nn.Module)

_REPLACEMENTS = _modules.REPLACEMENTS | {nn.SyncBatchNorm: SyncBatchNorm}
_STOCK = {ours: stock for stock, ours in _REPLACEMENTS.items()}
ADAPTERS: dict[type, Adapter] = {}  # For each class that `_adapted` has created.


def convert(model: M) -> M:
    """Make the norms of a PyTorch model run anynorm's kernels, in place.

    Parameters, buffers, hooks and `state_dict` keys stay as they are. A module that is not known to
    be a norm is left alone: `report` says which, and why, and `anynorm.nn.register` adds a class.

    Args:
        model: Any `torch.nn.Module`, which may itself be a norm.

    Returns:
        The same model.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> type(anynorm.convert(model)[1])
        <class 'anynorm.nn.LayerNorm'>
    """
    for module in checked("convert", model).modules():
        _swap(module)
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
        if stock := stock_class(module):
            module.__class__ = stock
            _runs.forget(module)
    return model


def checked(function: str, model: M) -> M:
    """Return `model`, or raise a `TypeError` that names `function` if it is not a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module"
        )
    return model


def stock_class(module: nn.Module) -> Any:
    """The class that a converted module had, and None for any other."""
    return _STOCK.get(type(module))


def replacement(module: nn.Module) -> type | str | None:
    """The class that `convert` would give to `module`.

    For a module that seems to be a norm but cannot be converted, the result is the reason. It is
    None for any other module, and for one that is already converted.
    """
    cls: type = type(module)
    if cls in _STOCK:
        return None
    found = _adapters.registered(cls) or _REPLACEMENTS.get(cls) or _adapters.find(module)
    if found is None or isinstance(found, str):
        return found
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    return _adapted(cls, found) if isinstance(found, Adapter) else found


def _swap(module: nn.Module) -> None:
    if isinstance(cls := replacement(module), type):
        module.__class__ = cls


@cache
def _adapted(stock: Any, adapter: Adapter) -> type:
    """Create the subclass of `stock` that has the adapter's forward."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not cls:
            return object.__reduce_ex__(self, protocol)
        return _Unpickling, (stock,), self.__getstate__()

    # Libraries test both `isinstance` and the class's name, for example to choose initial weights,
    # so the new class is a subclass with the same name.
    members = {"forward": adapter.forward, "__reduce_ex__": reduce, "__module__": "anynorm.nn"}
    cls = type(stock)(stock.__name__, (stock,), members)
    _STOCK[cls], ADAPTERS[cls] = stock, adapter
    return cls


class _Unpickling(nn.Module):
    """An adapted module is pickled as its stock class and state, and converted again on loading.

    The name of this class is all that such a pickle holds of anynorm, so it must never change.
    """

    __module__ = "anynorm.nn"

    def __init__(self, stock: type) -> None:
        vars(self)["stock"] = stock

    def __setstate__(self, state: Any) -> None:
        self.__class__ = vars(self).pop("stock")
        self.__setstate__(state)
        _swap(self)
