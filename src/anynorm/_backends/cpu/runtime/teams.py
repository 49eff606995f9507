"""The driver's `parallel` on a team of OpenMP's threads, through either of its two interfaces."""

import ctypes

from ..jit.access import load, row
from ..jit.trace import ADDRESS, INDEX, INT, Code, Type, Value
from .builtin import at
from .driver import Find


class _Location(ctypes.Structure):
    """The `ident_t` with which Intel's interface is told where a parallel region is."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_KMP_IDENT_KMPC = 2
_LOCATION = _Location((0, _KMP_IDENT_KMPC, 0, 0), b";anynorm;parallel;0;0;;")


def trace_gnu(find: Find) -> str:
    """The LLVM text of `parallel` for GNU's interface."""
    code = Code("openmp", [ADDRESS, ADDRESS, INDEX])
    *words, team = code.arguments
    member = code.define("member", lambda: _member(find, [ADDRESS]))
    arguments = member, row(code, words), team.to("i32"), code.constant(INT, 0)
    code.call(None, find(code, "GOMP_parallel"), *arguments)
    return code.finish()


def trace_intel(find: Find) -> str:
    """The same for Intel's interface, in this process."""
    code = Code("openmp", [ADDRESS, ADDRESS, INDEX])
    *words, team = code.arguments
    location = at(code, ctypes.addressof(_LOCATION))
    thread = code.call(INT, find(code, "__kmpc_global_thread_num"), location)
    code.call(None, find(code, "__kmpc_push_num_threads"), location, thread, team.to("i32"))
    # The runtime puts two arguments of its own before ours.
    member = code.define("member", lambda: _member(find, [ADDRESS] * 3))
    fork, count = find(code, "__kmpc_fork_call"), code.constant(INT, 1)
    assert isinstance(fork, Value)
    arguments = f"{location}, {count}, {member}, {row(code, words)}"
    code.do(f"call void (ptr, i32, ptr, ...) {fork.name}({arguments})")
    return code.finish()


def _member(find: Find, parameters: list[Type]) -> str:
    """What each thread of the team runs. Its last argument points to `work` and `state`."""
    code = Code("member", parameters)
    work, state = (load(code.arguments[-1].advance(word, 8), ADDRESS) for word in range(2))
    names = "omp_get_thread_num", "omp_get_num_threads"
    code.call(None, work, state, *(code.call(INT, find(code, n)).to("i64") for n in names))
    return code.finish()
