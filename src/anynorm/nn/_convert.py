"""Swapping the classes of a model's norms, in place.

Only `__class__` changes, so parameters, hooks and `state_dict` keys stay. It changes by exact type:
a subclass may have a forward of its own.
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
ADAPTERS: dict[type, Adapter] = {}


def convert(model: M) -> M:
    """Make the norms of `model` run anynorm's kernels, in place, and return it.

    Whatever is not known to be such a norm is left alone; `report` says what, and why.
    """
    for module in checked("convert", model).modules():
        _swap(module)
    return model


def revert(model: M) -> M:
    """Give every module of `model` its stock class back, in place, and return the model."""
    for module in checked("revert", model).modules():
        if stock := stock_class(module):
            module.__class__ = stock
            _runs.forget(module)
    return model


def checked(function: str, model: M) -> M:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, but must be a torch.nn.Module"
        )
    return model


def stock_class(module: nn.Module) -> Any:
    """The class that a converted module had, and None for any other."""
    return _STOCK.get(type(module))


def replacement(module: nn.Module) -> type | str | None:
    """The class that `module` would get; or why it gets none, if it seems to be a norm."""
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
    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not cls:
            return object.__reduce_ex__(self, protocol)
        return _Unpickling, (stock,), self.__getstate__()

    # A subclass of the same name: libraries test for both, as when they choose initial weights.
    members = {"forward": adapter.forward, "__reduce_ex__": reduce, "__module__": "anynorm.nn"}
    cls = type(stock)(stock.__name__, (stock,), members)
    _STOCK[cls], ADAPTERS[cls] = stock, adapter
    return cls


class _Unpickling(nn.Module):
    """An adapted module is pickled as its stock class and state, and converted again on loading.

    So a pickle holds nothing of anynorm's but this name, which must stay.
    """

    __module__ = "anynorm.nn"

    def __init__(self, stock: type) -> None:
        vars(self)["stock"] = stock

    def __setstate__(self, state: Any) -> None:
        self.__class__ = vars(self).pop("stock")
        self.__setstate__(state)
        _swap(self)
