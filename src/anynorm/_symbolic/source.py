"""Making a routine's text readable: names for its values, and its lines in tracebacks."""

import builtins
import keyword
import linecache
import re
import weakref
from collections.abc import Collection, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from .. import _dump

# While a routine is being written, its variables are v0, v1, ... and its constants c0, c1, ...
_PLACEHOLDER = re.compile(r"(?<![\w.])[vc]\d+\b")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*", re.ASCII)
# The start of an expression, such as `c2`, `v3.stride` or `v3.shape[0]`.
_HEAD = re.compile(r"([vc]\d+)(?:\._*(\w+))?(?:\[(\d+)\])?")
# Only their functions and classes lend their names, since a user's text must not become code.
_KNOWN_PACKAGES = {"anynorm", "array", "builtins", "functools", "math", "numpy", "torch"}


def with_names(
    text: str, given: Mapping[str, str], definitions: Mapping[str, str], constants: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """`text` with a name for each placeholder, and its constants by their new names.

    A variable that was `given` no name is called after its definition, as in `x_shape_0`.
    """
    taken = {*_NAME.findall(text), *keyword.kwlist}

    def unique(wanted: str) -> str:
        name = wanted = wanted if _NAME.fullmatch(wanted) else "value"
        count = 1
        while name in taken:
            count += 1
            name = f"{wanted}_{count}"
        taken.add(name)
        return name

    names = {placeholder: unique(wanted) for placeholder, wanted in given.items()}
    by_identity: dict[int, str] = {}
    for constant, value in constants.items():
        if constant not in names:
            if id(value) not in by_identity:
                by_identity[id(value)] = _builtin(value) or unique(_name_of(value, given.values()))
            names[constant] = by_identity[id(value)]
    for variable, definition in definitions.items():
        if variable not in names:
            wanted = "value"
            if head := _HEAD.match(definition):
                parts = list(filter(None, head.groups()[1:])) or ["result"]
                wanted = "_".join([names[head[1]].lstrip("_"), *parts])
            names[variable] = unique(wanted)
    named = _PLACEHOLDER.sub(lambda match: names[match[0]], text)
    return named, {names[constant]: value for constant, value in constants.items()}


def _builtin(value: Any) -> str | None:
    """The name of a built-in class such as `int`, which the text may have already."""
    is_builtin = type(value) is type and vars(builtins).get(value.__name__) is value
    return value.__name__ if is_builtin else None


def _name_of(value: Any, variables: Collection[str]) -> str:
    """A constant's own name if it has one, and else that of its type."""
    if isinstance(value, partial):
        return _name_of(value.func, variables)
    if type(value) is str:
        return value.upper() if value in variables else "TEXT"
    if not _is_known(type(value)):
        return "constant"
    if type(value).__name__.lower().endswith("dtype"):
        return str(value).removeprefix("torch.")
    if callable(value) or isinstance(value, ModuleType):
        name = getattr(value, "__name__", "function") if _is_known(value) else "function"
        return name.rpartition(".")[2]
    return type(value).__name__.upper()


def _is_known(value: Any) -> bool:
    if isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = getattr(value, "__module__", None) or "builtins"  # Methods in C have none.
    return module.partition(".")[0] in _KNOWN_PACKAGES


class Source:
    """A routine's text, which tracebacks can show for as long as this object lives."""

    def __init__(self, file_name: str, text: str) -> None:
        self.file_name = file_name
        linecache.cache[file_name] = len(text), None, text.splitlines(keepends=True), file_name
        weakref.finalize(self, linecache.cache.pop, file_name, None)


_SOURCES: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


def publish(label: str, text: str) -> Source:
    """Show `text` in tracebacks, and in `ANYNORM_DUMP_DIR` by the same name. Equal texts share."""
    _dump.dump(label, ".py", text)
    file_name = f"<anynorm {_dump.file_name(label, '.py', text)}>"
    return _SOURCES.get(file_name) or _SOURCES.setdefault(file_name, Source(file_name, text))
