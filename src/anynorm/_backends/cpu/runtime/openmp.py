"""Finding the OpenMP runtime that PyTorch runs its own operators on."""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .... import _system


class Runtime(NamedTuple):
    library: "ctypes.CDLL"
    # LLVM's and Intel's runtimes have GNU's interface too, except on Windows.
    has_gnu_interface: bool
    bound_cores: int  # The cores that it binds its threads to, or 0 if it binds none.


def pytorch_threads() -> int:
    """How many threads PyTorch is set to, or 1 if it is not loaded."""
    # Another thread may be in the middle of importing PyTorch.
    get_num_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return get_num_threads() if get_num_threads else 1


def shared_runtime() -> Runtime | None:
    """PyTorch's runtime, if it is loaded and this process may use it."""
    # A forked child has lost its OpenMP threads. A PyTorch that is set to one thread has none that
    # ours could fight.
    if _system.forks or pytorch_threads() == 1:
        return None
    return _find()


@cache
def _find() -> Runtime | None:
    for library in _system.openmp_libraries(Path(sys.modules["torch"].__path__[0], "lib")):
        has_gnu_interface = hasattr(library, "GOMP_parallel")
        if has_gnu_interface or hasattr(library, "__kmpc_fork_call"):
            bound_cores = library.omp_get_num_procs() if library.omp_get_proc_bind() else 0
            return Runtime(library, has_gnu_interface, bound_cores)
    return None
