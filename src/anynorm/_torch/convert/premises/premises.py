"""Premises: what must stay as it is for a converted forward to do what the stock one would.

A converted module never runs its stock forward's code, so it would miss a patched function or a
changed setting. It tests its premises on every call, and runs the stock forward if one fails.
"""

import builtins
from collections.abc import Callable, Iterable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ...compat import CHILD_REGISTRIES, TENSOR_REGISTRIES


class _Absent:
    """The value of an attribute that does not exist."""


ABSENT: Any = _Absent()

# "same": the expected object itself. "equal": of its type, and equal to it. "instance": of one of
# the expected types. "inherited": the object has no such attribute but its class's. "items": a
# dictionary, of any subclass, with the expected items.
Test = Literal["same", "equal", "instance", "inherited", "items"]


def passes(value: Any, test: Test, expected: Any) -> bool:
    if test == "instance":
        return isinstance(value, expected)
    if test == "items":
        return isinstance(value, dict) and dict.__eq__(value, expected)
    if test == "equal":
        return type(value) is type(expected) and value == expected
    return value is expected


class Binding(NamedTuple):
    """A name that the stock forward looks up outside the module: a global or a class's method."""

    owner: Any  # A Python module, a class, a closure's cell, or an object that one of them holds.
    name: str
    test: Test
    expected: Any
    label: str  # What `report` calls it.

    def holds(self) -> bool:
        return passes(getattr(self.owner, self.name, ABSENT), self.test, self.expected)


class Setting(NamedTuple):
    """An attribute of the module that the stock forward reads, or one of such an attribute."""

    path: tuple[str, ...]
    test: Test
    expected: Any = None

    def holds(self, module: nn.Module) -> bool:
        owner: Any = module
        for name in self.path[:-1]:
            owner = getattr(owner, name, ABSENT)
        name = self.path[-1]
        if self.test == "inherited":
            is_own = name in getattr(owner, "__dict__", ())
            return not is_own and getattr(type(owner), name, ABSENT) == self.expected
        if self.expected is Tensor and isinstance(getattr(type(owner), name, None), property):
            return (
                True  # It is parametrized. To compute it may change state, as spectral norm does.
            )
        return passes(getattr(owner, name, ABSENT), self.test, self.expected)


class Premises:
    """The premises of one converted class.

    `hold(module)` tells whether all are true. `patches` are the bindings in PyTorch that had been
    replaced when these were found. Nothing holds until they are undone, and `renew` then finds the
    premises again.
    """

    hold: Callable[[nn.Module], bool]

    def __init__(
        self,
        bindings: Iterable[Binding] = (),
        settings: Iterable[Setting] = (),
        patches: Iterable[Binding] = (),
        renew: "Callable[[], Premises] | None" = None,
    ) -> None:
        self.bindings, self.settings = tuple(bindings), tuple(settings)
        self.patches, self._renew = tuple(patches), renew
        self.hold = self._hold_slowly if self.patches else _compiled(self, self._hold_slowly)
        # Dynamo can take a plain function for a constant, but not a method.
        self.bindings_hold = lambda: self._replaced() is None

    def why_not(self, module: nn.Module) -> str:
        """The reason for `report`, once `hold` has failed."""
        return self._failure(module) or "its code or settings have changed"

    def _hold_slowly(self, module: nn.Module) -> bool:
        return self._failure(module) is None

    def _failure(self, module: nn.Module) -> str | None:
        if (binding := self._replaced()) is not None:
            return (
                f"{binding.label} has been {'changed' if binding.test == 'equal' else 'replaced'}"
            )
        for setting in self.settings:
            if not setting.holds(module):
                name = ".".join(setting.path)
                if setting.test == "inherited":
                    return f"its {name} has been replaced"
                return f"its {name} has changed since convert"
        return None

    def _replaced(self) -> Binding | None:
        if self._renew is not None and not all(each.holds() for each in self.patches):
            vars(self).update(vars(self._renew()))
        failed = (each for each in self.bindings if not each.holds())
        return self.patches[0] if self.patches else next(failed, None)

    def key(self) -> tuple[Any, ...]:
        """Equal for premises that say the same, as long as both are alive."""
        bindings = [(id(each.owner), each.name, _key(each)) for each in self.bindings]
        return *bindings, *((each.path, each.test, _key(each)) for each in self.settings)


_SHARED: dict[tuple[Any, ...], Premises] = {}


def shared(premises: Premises) -> Premises:
    """The first premises that said the same as these, so that like modules get one class."""
    return _SHARED.setdefault(premises.key(), premises)


def _key(premise: Binding | Setting) -> Any:
    expected = premise.expected
    if premise.test in ("equal", "items") and not callable(expected):
        return type(expected), repr(expected)
    if premise.test == "instance":
        return expected
    return id(getattr(expected, "__func__", expected))


def _compiled(premises: Premises, slowly: Callable[[nn.Module], bool]) -> Any:
    """One function for all the tests. Each is quick and sufficient, and `slowly` has the last word.

    The source has only numbered names. The attributes' real names are put into the code object.
    """
    values: dict[str, Any] = {"slowly": slowly, "Tensor": Tensor, "ABSENT": ABSENT}
    values["__builtins__"] = builtins
    attributes: dict[str, str] = {}
    conditions = []
    listed: list[Binding | Setting] = [*premises.bindings, *premises.settings]
    for index, premise in enumerate(listed):
        path: tuple[str, ...]
        if isinstance(premise, Binding):
            values[f"owner{index}"] = premise.owner
            place, path = f"owner{index}", (premise.name,)
        else:
            place, path = "module", premise.path
        values[f"holds{index}"] = premise.holds
        for depth, name in enumerate(path):
            attributes[f"name{index}_{depth}"] = name
            place += f".name{index}_{depth}"
        values[f"key{index}"], values[f"expected{index}"] = path[-1], premise.expected
        values[f"type{index}"] = type(premise.expected)
        conditions.append(_condition(premise, place, index))
    code = _code(" and ".join(conditions) or "True")
    names = tuple(attributes.get(name, name) for name in code.co_names)
    return FunctionType(code.replace(co_names=names), values)


def _condition(premise: Binding | Setting, place: str, index: int) -> str:
    key, expected, exactly = f"key{index}", f"expected{index}", f"holds{index}(module)"
    if isinstance(premise, Setting):
        if premise.expected is ABSENT or (premise.test == "inherited" and len(premise.path) > 1):
            return exactly
        if premise.test == "inherited":
            return f"({key} not in own and type(module).name{index}_0 is {expected} or {exactly})"
        is_registered = any(premise.expected is each for each in (None, Tensor, nn.Module))
        if is_registered and len(premise.path) == 1:
            return f"(({_registered_condition(premise, key, expected)}) or {exactly})"
    elif premise.expected is ABSENT or premise.test == "items":
        return f"holds{index}()"
    if premise.test == "instance":
        return f"isinstance({place}, {expected})"
    if premise.test == "equal":
        return f"type(value := {place}) is type{index} and value == {expected}"
    return f"{place} is {expected}"


def _registered_condition(setting: Setting, key: str, expected: str) -> str:
    """A module's own way to a tensor or a child is a failed look-up, which is slow."""
    if setting.expected is None:
        as_attribute = f"own[{key}] is None"
        lookups = [f"own[{name!r}].get({key}, ABSENT) is None" for name in TENSOR_REGISTRIES]
    else:
        as_attribute = f"isinstance(own[{key}], {expected})"
        names = TENSOR_REGISTRIES if setting.expected is Tensor else CHILD_REGISTRIES
        lookups = [f"own[{name!r}].get({key}) is not None" for name in names]
    return f"{as_attribute} if {key} in own else {' or '.join(lookups) or 'False'}"


@cache
def _code(condition: str) -> CodeType:
    source = (
        "def hold(module):\n"
        "    own = module.__dict__\n"
        "    try:\n"
        f"        return {condition} or slowly(module)\n"
        "    except AttributeError:\n"
        "        return slowly(module)\n"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, "<anynorm premises>", "exec"), scope)
    return scope["hold"].__code__


NO_PREMISES = Premises()
