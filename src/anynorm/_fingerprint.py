"""A digest of the source that shapes the CPU kernels, which is part of a stored kernel's key."""

import hashlib
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

# All that `_backends.cpu.store.compiled` imports from this package, directly or not.
SOURCES = ("_backends/cpu/**/*.py", "_plan/**/*.py", "_symbolic/**/*.py", "_system.py", "_dump.py")


def _paths() -> list[str]:
    """Empty if the source is missing, as in a zip file or a frozen application."""
    found = [sorted(map(str, Path(__file__).parent.glob(pattern))) for pattern in SOURCES]
    return [path for paths in found for path in paths] if all(found) else []


def _digest() -> str | None:
    """None if the source cannot be read."""
    package, paths, digest = str(Path(__file__).parent), _paths(), hashlib.sha256()
    for path in paths:
        try:
            with open(path, "rb") as file:
                source = file.read()
        except OSError:
            return None
        digest.update(f"{path.removeprefix(package)} {len(source)}\n".encode() + source)
    return digest.hexdigest() if paths else None


_before_imports = _digest()  # The package imports this module before any other.


@cache
def fingerprint() -> str | None:
    """The digest of the source that this process runs, or None if that is not known.

    Call it once that source has been imported. The CPU back end is imported on first use, perhaps
    hours after the rest. If an upgrade or an edit came between, the process runs parts of two
    versions, and its kernels belong to neither.
    """
    if _before_imports is None or _digest() != _before_imports:
        return None
    # Python trusts a .pyc file if its source has the same size and second of change as before. So
    # the code that runs may be older than the text, and counts as well.
    digest = hashlib.sha256(_before_imports.encode())
    for path in _paths():
        digest.update(repr(_meaning(SourceFileLoader(path, path).get_code(path))).encode())
    return digest.hexdigest()


def _meaning(constant: Any) -> Any:
    """Bytecode, or a constant in it, without what depends on its file's place or on the process."""
    if isinstance(constant, CodeType):
        names = constant.co_name, constant.co_names, constant.co_varnames, constant.co_freevars
        steps = constant.co_code, constant.co_exceptiontable
        return names, steps, [_meaning(each) for each in constant.co_consts]
    if isinstance(constant, frozenset):
        return sorted(map(repr, constant))
    return constant
