"""Premises: what must stay as it is for a converted forward to do what the stock one would.

A converted module never runs its stock forward's code, so it would miss a patched function or a
changed setting. It tests its premises on every call, and runs the stock forward if one fails.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ...._symbolic.routine import Routine, Variable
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
            # It is parametrized. To compute it may change state, as spectral norm does.
            return True
        return passes(getattr(owner, name, ABSENT), self.test, self.expected)


class Premises:
    """The premises of one converted class.

    `patches` are the bindings in PyTorch that had been replaced when these were found. Nothing
    holds until they are undone, and `renew` then finds the premises again.
    """

    def __init__(
        self,
        bindings: Iterable[Binding] = (),
        settings: Iterable[Setting] = (),
        patches: Iterable[Binding] = (),
        renew: "Callable[[], Premises] | None" = None,
    ) -> None:
        self.bindings, self.settings = tuple(bindings), tuple(settings)
        self.patches, self._renew = tuple(patches), renew
        self._quick_test: Callable[..., Any] | None = None
        # Dynamo can take a plain function for a constant, but not a method.
        self.bindings_hold = lambda: self._replaced() is None

    def why_not(self, module: nn.Module) -> str:
        """The reason for `report`, once `hold` has failed."""
        return self.failure(module) or "its code or settings have changed"

    def hold(self, module: nn.Module) -> bool:
        if self._quick_test is None:
            routine = Routine(static=True)
            self.require(routine, routine.read("values[0]"))
            self._quick_test = routine.function(True, "premises")
        return bool(self._quick_test((module,), None)) or self.failure(module) is None

    def require(self, routine: Routine, module: Variable, pinned: Container[str] = ()) -> None:
        """Guard `routine` by quick tests that are sufficient. It tests the attributes `pinned`."""
        if self.patches:
            routine.require("False")
        for binding in self.bindings:
            if binding.expected is ABSENT or binding.test == "items":
                routine.require("{}.holds()", binding)
            else:
                _require_value(routine, "getattr({}, {})", (binding.owner, binding.name), binding)
        for setting in self.settings:
            if len(setting.path) > 1 or setting.path[0] not in pinned:
                _require_setting(routine, module, setting)

    def failure(self, module: nn.Module) -> str | None:
        """The premise that fails, or None. For a single test, this spares `hold`'s compiling."""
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


def _require_setting(routine: Routine, module: Variable, setting: Setting) -> None:
    path, expected = setting.path, setting.expected
    own = routine.read("{}.__dict__", module)
    is_registered = any(expected is each for each in (None, Tensor, nn.Module))
    if expected is ABSENT or (setting.test == "inherited" and len(path) > 1):
        routine.require("{}.holds({})", setting, module)
    elif setting.test == "inherited":
        template = "{0} not in {1} and getattr(type({2}), {0}) is {3} or {4}.holds({2})"
        routine.require(template, path[0], own, module, expected, setting)
    elif is_registered and len(path) == 1:
        # A module's own way to a tensor or a child is a failed look-up, which is slow.
        registries = CHILD_REGISTRIES if expected is nn.Module else TENSOR_REGISTRIES
        test = "get({0}, False) is None" if expected is None else "get({0}) is not None"
        quickly = " or ".join(f"{{1}}[{name!r}].{test}" for name in registries)
        template = f"{{0}} not in {{1}} and ({quickly}) or {{2}}.holds({{3}})"
        routine.require(template, path[0], own, setting, module)
    else:
        place = "getattr(" * len(path) + "{}" + ", {})" * len(path)
        _require_value(routine, place, (module, *path), setting)


def _require_value(
    routine: Routine, place: str, values: tuple[Any, ...], premise: Binding | Setting
) -> None:
    expected = routine.constant("expected", premise.expected)
    if premise.test == "instance":
        routine.require(f"isinstance({place}, {{}})", *values, expected)
    elif premise.test == "equal":
        template = f"type(found := {place}) is {{}} and found == {{}}"
        routine.require(template, *values, type(premise.expected), expected)
    else:
        routine.require(f"{place} is {{}}", *values, expected)


NO_PREMISES = Premises()
