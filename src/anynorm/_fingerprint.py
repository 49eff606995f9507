"""A digest of the source that shapes the CPU kernels, which is part of a stored kernel's key."""

import hashlib
from functools import cache
from pathlib import Path

# All that `_backends.cpu.compiled` imports from this package, directly or not.
SOURCES = ("_backends/cpu/**/*.py", "_plan/**/*.py", "_symbolic/**/*.py", "_system.py")


def _digest() -> str | None:
    """None if the source cannot be read, as in a zip file or a frozen application."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    for pattern in SOURCES:
        paths = sorted(map(str, package.glob(pattern)))
        if not paths:
            return None
        for path in paths:
            try:
                with open(path, "rb") as file:
                    source = file.read()
            except OSError:
                return None
            digest.update(f"{path.removeprefix(str(package))} {len(source)}\n".encode() + source)
    return digest.hexdigest()


_before_imports = _digest()  # The package imports this module before any other.


@cache
def fingerprint() -> str | None:
    """The digest of the source that this process runs, or None if that is not known.

    Call it once that source has been imported. The CPU back end is imported on first use, perhaps
    hours after the rest. If an upgrade or an edit came between, the process runs parts of two
    versions, and its kernels belong to neither.
    """
    return _before_imports if _digest() == _before_imports else None
