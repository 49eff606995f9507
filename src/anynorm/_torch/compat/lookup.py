"""Looking up a private name, and the one switch to stock operators."""

import pkgutil
import warnings
from functools import cache
from typing import Any

import torch

MISSING: list[str] = []  # The required names that this version of PyTorch lacks.


class _Absent:
    """Takes the place of a missing class or function: it has no instances, and returns None.

    So the fallback can ask whether a mode or a transform is active, and finds none.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return None


def find(path: str) -> Any:
    """The object at "module:attribute", or None."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def require(path: str) -> Any:
    """The object at "module:attribute". If there is none, all calls take stock operators."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        MISSING.append(path.replace(":", "."))
        return _Absent


def missing_api_reason() -> str | None:
    """Why this version of PyTorch allows no kernel to be called, if so. It also warns, once."""
    if not MISSING:
        return None
    warn_once(MISSING[0], "norms run as stock operators")
    return f"this version of PyTorch lacks {MISSING[0]}"


@cache
def warn_once(missing: str, consequence: str) -> None:
    warnings.warn(
        f"anynorm relies on {missing}, which PyTorch {torch.__version__} lacks, so {consequence}",
        RuntimeWarning,
        stacklevel=2,
    )
