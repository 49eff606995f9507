"""Fast, accurate normalization for NumPy and PyTorch, in any memory layout and float dtype.

The norm functions (`batch_norm`, `instance_norm`, `group_norm`, `layer_norm`, `rms_norm`,
`standardize` and `normalize`) take NumPy arrays, PyTorch tensors or JAX arrays. `convert` puts them
into a PyTorch model, and `anynorm.flax` has them as Flax's modules.

Example:
    >>> import anynorm, numpy as np
    >>> anynorm.layer_norm(np.array([[1.0, 3.0]]), 2, activation="relu").round(3).tolist()
    [[0.0, 1.0]]
"""

import typing as _typing
from importlib.util import find_spec as _find_spec

# `_fingerprint` reads the source before that is imported, and `_frameworks` fills a table.
from . import _fingerprint, _frameworks, testing  # noqa: F401
from ._api import backward, explain, moments, prepare
from ._arrays.recycling import empty_cache
from ._backends.cpu.runtime.thread_count import get_num_threads, set_num_threads
from ._stats import Grads, Stats
from ._zscore.function import zscore
from .functional import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    normalize,
    rms_norm,
    standardize,
)

__version__ = "0.1.0"

# `nn`, `flax` and the names in `_NEED_PYTORCH` are public too, but left out so `import *` works.
__all__ = [
    "Grads",
    "Stats",
    "backward",
    "batch_norm",
    "empty_cache",
    "explain",
    "get_num_threads",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "moments",
    "normalize",
    "prepare",
    "rms_norm",
    "set_num_threads",
    "standardize",
    "testing",
    "zscore",
]


_NEED_PYTORCH = ("benchmark", "convert", "masked", "recompute", "report", "revert", "verify")


def __dir__() -> list[str]:
    # Tools such as `help` fetch every name that is listed, so these are only if they can be.
    has_pytorch = _find_spec("torch") is not None
    return sorted({*globals(), "nn", *_NEED_PYTORCH} if has_pytorch else globals())


if _typing.TYPE_CHECKING:
    # Type checkers must not see `__getattr__`, or they would accept any misspelt name.
    from . import flax as flax
    from . import nn as nn
    from ._torch.benchmark.comparison import benchmark as benchmark
    from ._torch.convert.conversion import convert as convert
    from ._torch.convert.conversion import revert as revert
    from ._torch.masks.masked import masked as masked
    from ._torch.recompute.recomputation import recompute as recompute
    from ._torch.report.text import report as report
    from ._torch.report.verify import verify as verify
else:

    def __getattr__(name: str) -> _typing.Any:
        # Tools that freeze an application find only the modules that an import statement names.
        match name:
            case "nn":
                import anynorm.nn as nn  # `from . import nn` would call this function again.

                return nn
            case "flax":
                import anynorm.flax as flax

                return flax
            case "convert" | "revert":
                import anynorm.nn

                from ._torch.convert import conversion as module
            case "benchmark":
                import anynorm.nn  # noqa: F401 (as for `convert`)

                from ._torch.benchmark import comparison as module
            case "masked":
                from ._torch.masks import masked as module
            case "recompute":
                from ._torch.recompute import recomputation as module
            case "report":
                from ._torch.report import text as module
            case "verify":
                from ._torch.report import verify as module
            case _:
                raise AttributeError(f"module 'anynorm' has no attribute {name!r}")
        function = getattr(module, name)
        function.__module__ = __name__  # Pickles name the public place.
        return function
