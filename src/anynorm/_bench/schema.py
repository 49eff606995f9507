"""The layout of a results file, and a check that names the first place where a file breaks it."""

import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

# Takes a JSON value and its path in the file, and raises ValueError if the value does not fit.
Check = Callable[[Any, str], None]


def _require(holds: bool, value: Any, path: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"{path} is {reprlib.repr(value)}, but must be {expected}")


def _text(value: Any, path: str) -> None:
    # JSON can spell a lone surrogate, which no terminal or file could be given.
    is_text = isinstance(value, str) and not any("\ud800" <= each <= "\udfff" for each in value)
    _require(is_text, value, path, "a string")


def _flag(value: Any, path: str) -> None:
    _require(isinstance(value, bool), value, path, "true or false")


def _number(least: float, most: float) -> Check:
    def check(value: Any, path: str) -> None:
        fits = type(value) in (int, float) and least <= value <= most
        _require(fits, value, path, f"a number from {least:.3g} to {most:.3g}")

    return check


def _one_of(*choices: str) -> Check:
    return lambda value, path: _require(value in choices, value, path, " or ".join(choices))


def _or_null(check: Check) -> Check:
    return lambda value, path: None if value is None else check(value, path)


def _list(item: Check, least: int = 0, exactly: int | None = None) -> Check:
    def check(value: Any, path: str) -> None:
        _require(isinstance(value, list), value, path, "a list")
        _require(len(value) >= least, value, path, f"a list of at least {least}")
        _require(exactly in (None, len(value)), value, path, f"a list of {exactly}")
        for index, each in enumerate(value):
            item(each, f"{path}[{index}]")

    return check


def _mapping(item: Check) -> Check:
    """An object with any keys."""

    def check(value: Any, path: str) -> None:
        _require(isinstance(value, dict), value, path, "an object")
        for key, each in value.items():
            _text(key, f"a key of {path}")
            item(each, f"{path}.{key}")

    return check


def _record(required: Mapping[str, Check], optional: Mapping[str, Check] | None = None) -> Check:
    """An object with known keys. Others are ignored, so that a later version may add some."""

    def check(value: Any, path: str) -> None:
        _require(isinstance(value, dict), value, path, "an object")
        for key, item in {**required, **(optional or {})}.items():
            if key in value:
                item(value[key], f"{path}.{key}" if path else key)
            elif key in required:
                raise ValueError(f"{path or 'it'} lacks the key {key!r}")

    return check


def _or_failure(fields: Mapping[str, Check]) -> Check:
    """A measurement with all of `fields`, or the reason why there is none."""
    measured, failed = _record(fields, {"failure": _text}), _record({"failure": _text})

    def check(value: Any, path: str) -> None:
        is_failure = isinstance(value, dict) and value.keys() == {"failure"}
        (failed if is_failure else measured)(value, path)

    return check


_COUNT = _number(0, 2**64)
_SECONDS = _number(1e-15, 1e9)
_ROUNDS = _list(_SECONDS, least=1)
_SCALING = _or_failure({"1": _ROUNDS, "2": _ROUNDS})

_CONTENDER = _record(
    required={},
    optional={
        "form": _text,
        "error": _number(0, sys.float_info.max),
        "failure": _text,
        "warm": _ROUNDS,
        "default": _ROUNDS,
    },
)
_ROW = _record(
    required={
        **dict.fromkeys(("case", "set", "size", "op", "dtype"), _text),
        "fused": _list(_text),
        "backward": _flag,
        "bytes": _COUNT,
        "contenders": _mapping(_CONTENDER),
    },
    optional={
        "source": _text,
        "shape": _list(_COUNT),
        "groups": _or_null(_COUNT),
        "layout": _text,
        "affine": _flag,
        "threads": _SCALING,
        "direct_threads": _SCALING,
        "tenfold": _or_failure(
            {"seconds": _list(_SECONDS, exactly=2), "scratch": _list(_COUNT, exactly=2)}
        ),
    },
)
_MACHINE = _record(
    required={"cpu": _text, "target": _text, "vector_bits": _COUNT},
    optional={
        "cores": _COUNT,
        "cache_bytes": _list(_or_null(_COUNT)),
        "memory_bytes": _or_null(_COUNT),
        "system": _text,
    },
)
_RESULTS = _record(
    required={
        "date": _text,
        "machine": _MACHINE,
        "versions": _mapping(_text),
        "absent": _mapping(_text),
        "threads": _COUNT,
        "rounds": _COUNT,
        "allocators": _list(_one_of("warm", "default"), least=1),
        "rows": _list(_ROW),
    },
    optional={"environment": _mapping(_text)},
)


def check(results: dict[str, Any]) -> None:
    """Raise ValueError unless `results` has everything that a report of format 1 reads."""
    _RESULTS(results, "")
