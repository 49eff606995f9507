"""Telling quickly that a module's attributes are still what they were."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ... import compat

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, np.number, np.bool_)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def has_only_constants(module: nn.Module) -> bool:
    """Whether none of the settings of `module` can change in place."""
    own = (value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE)
    return all(map(is_constant, own))


class Snapshot:
    """The attributes are the same while their dictionary has `version`, or if `renew` says so."""

    __slots__ = ("_others", "constants", "version")

    def __init__(self, module: nn.Module) -> None:
        self.version = compat.dict_version(vars(module))
        self.constants, self._others = _divided(vars(module))

    def renew(self, attributes: dict[str, Any]) -> bool:
        """They may have changed and changed back, as `training` does."""
        version = compat.dict_version(attributes)
        if _divided(attributes) != (self.constants, self._others):
            return False
        self.version = version
        return True


def _divided(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """The constants, and the identities of the others, which may refer to their own module."""
    constants = {name: value for name, value in attributes.items() if is_constant(value)}
    return constants, {
        name: id(value) for name, value in attributes.items() if name not in constants
    }
