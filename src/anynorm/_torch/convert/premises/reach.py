"""Finding the premises of a stock forward, by following all that its code can reach."""

import copy
import inspect
import sys
from collections.abc import Collection
from enum import Enum
from functools import partial
from numbers import Number, Real
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .bytecode import Read, constants, reads
from .namespaces import CONTENTS, globals_of, variable_of
from .premises import ABSENT, Binding, Premises, Setting, Test

Path = tuple[str, ...]

_ATOMS = (type(None), Number, str, bytes, Enum, torch.dtype, torch.device, torch.memory_format)
# Code in these packages is taken as it is, and is not followed.
_TRUSTED = {"torch", "numpy", "anynorm", "logging", *sys.stdlib_module_names}
_DEEPEST_PATH = 4


class Unfollowable(Exception):
    """The forward depends on something whose changes no premise could show."""


def premises_of_code(cls: Any, ignoring: Collection[str] = ()) -> Premises:
    """The methods and globals that the forward of `cls` reaches, except the methods `ignoring`.

    They are the premises of a converted forward that reads the module's settings on each call.
    """
    reach = Reach(cls, None, ignoring)
    renew = partial(premises_of_code, cls, ignoring)
    return Premises(reach.bindings.values(), reach.settings.values(), reach.patches, renew)


def is_plain(value: Any) -> bool:
    """Whether `value` is data that can be copied and compared, and that keeps nothing alive."""
    if isinstance(value, dict):
        return is_plain(list(dict.items(value)))
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(is_plain, value))
    return isinstance(value, _ATOMS)


class Reach:
    """All that the forward of `cls` can read: of `module`, if one is given, and elsewhere.

    The attributes `ignoring` are left out, with all that lies behind them.
    """

    def __init__(self, cls: Any, module: nn.Module | None, ignoring: Collection[str] = ()) -> None:
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.settings: dict[Path, Setting] = {}
        self.patches: list[Binding] = []
        self.words: set[str] = set()  # The attributes and strings in the code outside PyTorch.
        self.functions: list[FunctionType] = []  # Those outside PyTorch.
        self._literals: list[Any] = []
        self._cls, self._module, self._ignoring = cls, module, ignoring
        # The code behind these cannot run while they are false, which is itself a premise.
        attributes = {} if module is None else vars(module)
        false = {name for name, value in attributes.items() if value is False}
        self._switched_off = frozenset(false - set(ignoring))
        self._followed: set[tuple[Any, Path | None]] = set()
        # The objects that the code passes on or gives another name, so that any word may be read.
        self._escaped: dict[Path, Any] = {}
        self._escaped_globals: dict[str, Any] = {}
        self._bind(cls, "forward", cls.__name__, cls.forward)
        self._follow(inspect.getattr_static(cls, "forward"), (), module)
        self._read_escaped()

    def numbers(self) -> list[float]:
        """The literals, globals and settings that are numbers."""
        premises: list[Binding | Setting] = [*self.bindings.values(), *self.settings.values()]
        values = (*self._literals, *(each.expected for each in premises))
        return [float(n) for n in values if isinstance(n, Real) and not isinstance(n, bool)]

    def _read_escaped(self) -> None:
        """Take each word for an attribute of each escaped object. That may reveal more of both."""
        known = 0
        while (count := len(self.words) + len(self._escaped) + len(self._escaped_globals)) > known:
            known = count
            for word in sorted(self.words - {"forward"}):
                for label, owner in list(self._escaped_globals.items()):
                    if hasattr(owner, word):
                        self._read_global(owner, (word,), label)
                for path, owner in list(self._escaped.items()):
                    # Nobody gives a module an attribute that is named like a tensor's method.
                    is_likely = word in getattr(owner, "__dict__", ()) or not hasattr(Tensor, word)
                    if is_likely and len(path) < _DEEPEST_PATH:
                        self._read_setting(path, owner, (word,))

    def _follow(self, function: Any, path: Path | None = None, this: Any = None) -> None:
        """Note what `function` reads. With a `path`, it is a method of `this`, found there."""
        if isinstance(function, staticmethod | classmethod):
            function, path = function.__func__, None
        if isinstance(function, partial | MethodType):
            function = function.func if isinstance(function, partial) else function.__func__
        if not isinstance(function, FunctionType) or (function, path) in self._followed:
            return
        self._followed.add((function, path))
        home = function.__globals__.get("__name__", "")
        if home == "torch.nn.functional":
            self._bind_operators(function)
        elif _package(home) in _TRUSTED and not home.startswith("torch.nn.modules."):
            self._follow(getattr(function, "__wrapped__", None), path, this)  # A decorator.
        else:
            self._follow_code(function, path, this)

    def _bind_operators(self, function: FunctionType) -> None:
        """Of what a function like `F.batch_norm` calls, only `torch.batch_norm` computes."""
        for read in reads(function.__code__):
            if read.variable == "torch" and len(read.attributes) == 1:
                (name,) = read.attributes
                value = getattr(torch, name, None)
                if callable(value) and not isinstance(value, type):
                    self._bind(torch, name, "torch", value)

    def _follow_code(self, function: FunctionType, path: Path | None, this: Any) -> None:
        code, home = function.__code__, globals_of(function)
        home_name = function.__globals__.get("__name__", "")
        is_pytorchs = _package(home_name) == "torch"
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        first = code.co_varnames[0] if path is not None and code.co_varnames else None
        calls_super = any(read[:2] == (True, "super") for read in reads(code))
        if not is_pytorchs:
            strings = (each for each in constants(code) if isinstance(each, str))
            self.words.update(each for each in strings if each.isidentifier())
            self.functions.append(function)
            self._literals += constants(code)
            self._read_defaults(function)
        for read in reads(code, self._switched_off if path == () else frozenset()):
            if not (is_pytorchs or read.is_global):
                self.words.update(read.attributes)
            if read.is_global:
                if read.variable in function.__globals__:
                    self._read_global(
                        home, (read.variable, *read.attributes), home_name, is_pytorchs
                    )
            elif read.variable in cells and read.variable != "__class__":
                label = f"{function.__name__}'s {read.variable}"
                self._read_global(
                    variable_of(cells[read.variable]), (CONTENTS, *read.attributes), label
                )
            elif path is not None and read.variable == first:
                if read.attributes:
                    self._read_setting(path, this, read.attributes)
                elif this is not None and not is_pytorchs:
                    self._escaped[path] = this
            elif calls_super and path == () and not read.variable and self._is_method(read):
                self._follow_bases(read.attributes[0], this)
            elif not is_pytorchs:
                for name in read.attributes:
                    if inspect.isroutine(method := getattr(Tensor, name, None)):
                        self._bind(Tensor, name, "torch.Tensor", method)
        # A decorator's wrapper hands its first argument to the function in its closure.
        if path is not None and path in self._escaped:
            for cell in cells.values():
                self._follow(_attribute(cell, CONTENTS), path, this)

    def _read_defaults(self, function: FunctionType) -> None:
        """An argument's default may be eps, a gain or an axis."""
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            values = defaults.values() if isinstance(defaults, dict) else defaults
            if is_plain(defaults) and any(type(each) in (int, float) for each in values):
                self._literals += values
                self._bind(function, name, function.__name__, defaults)

    def _is_method(self, read: Read) -> bool:
        name = read.attributes[0]
        is_a_tensors = hasattr(Tensor, name)  # Such as `float` and `to`, which modules have too.
        return not is_a_tensors and inspect.isfunction(getattr(self._cls, name, None))

    def _follow_bases(self, name: str, this: Any) -> None:
        """Follow each definition of a method that `super()` may find."""
        for base in self._cls.__mro__[1 : self._cls.__mro__.index(nn.Module)]:
            if name in vars(base):
                self._bind(base, name, base.__name__, getattr(base, name))
                self._follow(vars(base)[name], (), this)

    def _read_global(self, owner: Any, names: Path, label: str, is_pytorchs: bool = False) -> None:
        """Bind each step of the dotted name `names`, which starts at `owner`."""
        name, rest = names[0], names[1:]
        value = _attribute(owner, name)
        if isinstance(value, ModuleType):
            if not (is_pytorchs or _is_pytorchs(owner)):
                self._bind(owner, name, label, value)
            if rest and _package(value.__name__) not in _TRUSTED - {"torch"}:
                self._read_global(value, rest, value.__name__, is_pytorchs)
        elif is_pytorchs and not (owner in (torch, nn.functional) and callable(value)):
            return  # PyTorch's modules do their arithmetic there. The rest is checks and plumbing.
        elif isinstance(value, torch.dtype):
            if owner is not torch:
                self._bind(owner, name, label, value)
        elif isinstance(value, Tensor):
            self._refuse(f"{label}.{name}")
        elif isinstance(value, dict | list | tuple) and not is_plain(value):
            self._read_table(owner, name, label, value)
        else:
            self._bind(owner, name, label, value)
            if any(owner is base for base in self._cls.__mro__):  # As in `Base.forward(self, x)`.
                self._follow(inspect.getattr_static(owner, name, None), (), self._module)
            self._follow(value)
            is_trusted = _package(getattr(value, "__module__", None) or "") in _TRUSTED
            is_data = isinstance(value, SimpleNamespace) or type(value).__module__ == "argparse"
            is_base = any(value is base for base in self._cls.__mro__)
            is_opaque = is_trusted and not (is_data or (is_base and rest))
            if is_plain(value) or inspect.isroutine(value) or is_opaque:
                return
            if rest:
                self._read_global(value, rest, f"{label}.{name}")
            elif value is not ABSENT and all(
                value is not each for each in self._escaped_globals.values()
            ):
                self._escaped_globals[f"{label}.{name}"] = value

    def _read_table(self, owner: Any, name: str, label: str, table: Any) -> None:
        """Bind a table of functions or classes, such as Transformers' `ACT2FN`."""
        if not _has_only_code(table):
            self._refuse(f"{label}.{name}")
            return
        self._bind(owner, name, label, table)
        entries = list(table)
        if isinstance(table, dict):  # Only a key that the code or a setting holds can be meant.
            settings = () if self._module is None else vars(self._module).values()
            keys = self.words | {each for each in settings if isinstance(each, str)}
            items = dict.items(table)
            entries = [each for key, each in items if key in keys or not isinstance(key, str)]
        for entry in entries:
            code = entry[0] if isinstance(entry, tuple) and entry else entry
            if isinstance(code, type) and issubclass(code, nn.Module):
                self._bind(code, "forward", code.__name__, code.forward)
                code = code.forward
            self._follow(code)

    def _bind(self, owner: Any, name: str, label: str, value: Any) -> None:
        if (id(owner), name) in self.bindings:
            return
        is_container = type(value) is list
        # A method is bound anew by each look-up.
        is_bound = inspect.isroutine(value) and getattr(owner, name) is not value
        test: Test = "equal" if is_plain(value) or is_container or is_bound else "same"
        expected = copy.copy(value) if is_container else value
        if is_plain(value):
            expected = copy.deepcopy(value)
        elif isinstance(value, dict):
            test, expected = "items", dict(dict.items(value))
        label = label if name == CONTENTS else f"{label}.{name}"
        binding = self.bindings[id(owner), name] = Binding(owner, name, test, expected, label)
        if _is_patch(owner, name, value):
            self.patches.append(binding)

    def _read_setting(self, path: Path, owner: Any, names: Path) -> None:
        """Note the dotted name `names`, which starts at `owner`, the object at `path`."""
        name, rest = names[0], names[1:]
        here = (*path, name)
        if not path and name in self._ignoring:
            return
        if name in ("__class__", "__dict__"):
            self._escaped[path] = owner
            return
        cls = type(owner) if path else self._cls
        static = inspect.getattr_static(cls, name, None)
        is_method = isinstance(static, FunctionType | staticmethod | classmethod)
        if is_method or (isinstance(static, property) and not path):
            self.settings[here] = Setting(here, "inherited", getattr(cls, name))
            if _is_patch(cls, name, getattr(cls, name)):
                self._bind(cls, name, cls.__name__, getattr(cls, name))
            self._follow(static if is_method else static.fget, path, owner)
        elif self._module is not None:
            self._read_value(here, owner, rest)

    def _read_value(self, path: Path, owner: Any, rest: Path) -> None:
        is_parametrized = (
            isinstance(getattr(type(owner), path[-1], None), property) and len(path) == 1
        )
        value = torch.empty(0) if is_parametrized else _attribute(owner, path[-1])
        if value is None or value is ABSENT:
            self.settings[path] = Setting(path, "same", value)
        elif is_plain(value):
            self.settings[path] = Setting(path, "equal", copy.deepcopy(value))
        elif isinstance(value, Tensor) and len(path) == 1:
            self.settings[path] = Setting(path, "instance", Tensor)
        elif isinstance(value, nn.Module) and len(path) == 1 and not rest:
            self.settings[path] = Setting(path, "instance", nn.Module)
        elif _is_lasting(value):
            self.settings[path] = Setting(path, "same", value)
            self._follow(value)
        elif isinstance(value, dict | list | tuple | set | Tensor) or (
            callable(value) and not rest
        ):
            self._refuse(".".join(path))
        else:
            self.settings[path] = Setting(path, "instance", type(value))
            if rest:
                self._read_setting(path, value, rest)
            else:
                self._escaped[path] = value

    def _refuse(self, label: str) -> None:
        if self._module is not None:
            raise Unfollowable(f"its forward uses {label}, whose changes anynorm cannot follow")


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, ABSENT)
    except (NameError, ValueError):  # An empty cell.
        return ABSENT


def _has_only_code(value: Any) -> bool:
    """Whether a table holds nothing but plain data and things to call."""
    if isinstance(value, dict):
        return all(map(_has_only_code, dict.values(value)))
    if isinstance(value, tuple | list):
        return all(map(_has_only_code, value))
    return is_plain(value) or callable(value)


def _is_lasting(value: Any) -> bool:
    """Whether `value` is a function or class that can be kept without keeping a model alive."""
    if isinstance(value, FunctionType):
        return value.__closure__ is None and is_plain(value.__defaults__)
    if inspect.isbuiltin(value):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    return isinstance(value, type)


def _package(dotted: str) -> str:
    return dotted.partition(".")[0]


def _name(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, ModuleType) else ""


def _is_pytorchs(owner: Any) -> bool:
    return _package(owner.__module__ if isinstance(owner, type) else _name(owner)) == "torch"


def _is_patch(owner: Any, name: str, value: Any) -> bool:
    """Whether other code has put `value` in the place of one of PyTorch's functions."""
    if isinstance(owner, type):
        owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
    if not (_is_pytorchs(owner) and callable(value)) or isinstance(value, type):
        return False
    # A wrapper may copy the name and the `__module__` of what it wraps, but not its globals.
    if isinstance(value, FunctionType):
        is_own = _package(value.__globals__.get("__name__", "")) == "torch"
        return not (is_own and name.strip("_") in value.__name__)
    if inspect.isroutine(value):
        return name.strip("_") not in value.__name__
    return _package(type(value).__module__) != "torch"
