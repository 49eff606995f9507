"""The generated code that runs a kernel's steps, so that Python makes one foreign call.

Threads come from `parallel(work, state, team)`, which has each of up to `team` threads call
`work(state, number, count)`. The caller is number 0.
"""

from collections.abc import Callable

from ..jit.access import load, row, store
from ..jit.trace import ADDRESS, INDEX, INT, Code, Type, Value
from ..jit.vector import VECTOR_BYTES
from ..kernels.frame import HEADER, Step

# What the threads of a step share: the kernel's first three arguments.
_CALL, _SCRATCH, _STEP = range(3)


def _header(call: Value, name: str, type: Type = INDEX, plus: Value | int = 0) -> Value:
    return load(load(call, ADDRESS).advance(HEADER.index(name), 8).advance(plus, 8), type)


def _work() -> str:
    """A thread takes the share of its number, as in PyTorch's operators, and so finds in its own
    caches what it has written in the last of those."""
    code = Code("work", [ADDRESS, INDEX, INDEX])
    state, number, count = code.arguments
    call, scratch = (load(state.advance(word, 8), ADDRESS) for word in (_CALL, _SCRATCH))
    step = load(state.advance(_STEP, 8), INDEX)
    for share in code.range(number, _header(call, "shares.CLEAR", plus=step), count):
        code.call(None, _header(call, "kernel", ADDRESS), call, scratch, step, share)
    return code.finish()


def trace_driver() -> str:
    """Returns 0, or 1 if there was no memory for the scratch."""
    code = Code("run", [ADDRESS], INDEX)
    (call,) = code.arguments
    state, work = code.emit(ADDRESS, "alloca [3 x i64]"), code.define("work", _work)
    memory = code.call(ADDRESS, "malloc", _header(call, "scratch") + VECTOR_BYTES)
    failed = memory.to("i64").equals(0)
    with code.when(~failed):
        store(state.advance(_CALL, 8), call)
        store(state.advance(_SCRATCH, 8), memory.advance((0 - memory.to("i64")) % VECTOR_BYTES))
        for step in code.range(0, len(Step), full=True):
            store(state.advance(_STEP, 8), step)
            for parallel in code.branch(_header(call, "shares.CLEAR", plus=step) > 1):
                if parallel:
                    # Always the whole team: GNU OpenMP ends the threads that a smaller one omits.
                    team = _header(call, "team")
                    code.call(None, _header(call, "parallel", ADDRESS), work, state, team)
                else:
                    code.call(None, work, state, code.constant(INDEX, 0), code.constant(INDEX, 1))
        code.call(None, "free", memory)
    return code.finish(failed.to("i64"))


def trace_openmp(find: Callable[[Code, str], Value | str]) -> str:
    """The `parallel` of an OpenMP runtime, whose functions `find` gives by name."""

    def member() -> str:
        code = Code("member", [ADDRESS])
        work, state = (load(code.arguments[0].advance(word, 8), ADDRESS) for word in range(2))
        names = "omp_get_thread_num", "omp_get_num_threads"
        code.call(None, work, state, *(code.call(INT, find(code, n)).to("i64") for n in names))
        return code.finish()

    code = Code("openmp", [ADDRESS, ADDRESS, INDEX])
    *words, team = code.arguments
    arguments = (
        code.define("member", member),
        row(code, words),
        team.to("i32"),
        code.constant(INT, 0),
    )
    code.call(None, find(code, "GOMP_parallel"), *arguments)
    return code.finish()
