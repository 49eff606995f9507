"""The generated code that runs a kernel's steps, so that Python makes one foreign call."""

from .frame import HEADER, Step
from .trace import ADDRESS, INDEX, Code, Type, Value
from .vector import VECTOR_BYTES, load, store

# What the threads of a step share: the kernel's first three arguments, and the next free share.
_CALL, _SCRATCH, _STEP, _TICKET = range(4)


def _header(call: Value, name: str, type: Type = INDEX, plus: Value | int = 0) -> Value:
    return load(load(call, ADDRESS).advance(HEADER.index(name), 8).advance(plus, 8), type)


def _work() -> str:
    """Threads take shares by ticket, so the runtime may send fewer than were asked for."""
    code = Code("work", [ADDRESS])
    (state,) = code.arguments
    call, scratch = (load(state.advance(word, 8), ADDRESS) for word in (_CALL, _SCRATCH))
    step = load(state.advance(_STEP, 8), INDEX)
    for again in code.repeat():
        share = code.emit(INDEX, f"atomicrmw add {state.advance(_TICKET, 8)}, i64 1 monotonic")
        again.value = share < _header(call, "shares.CLEAR", plus=step)
        with code.when(again.value):
            code.call(None, _header(call, "kernel", ADDRESS), call, scratch, step, share)
    return code.finish()


def trace_driver() -> str:
    """Returns 0, or 1 if there was no memory for the scratch."""
    code = Code("run", [ADDRESS], INDEX)
    (call,) = code.arguments
    state, work = code.emit(ADDRESS, "alloca [4 x i64]"), code.define("work", _work)
    memory = code.call(ADDRESS, "malloc", _header(call, "scratch") + VECTOR_BYTES)
    failed = memory.to("i64").equals(0)
    with code.when(~failed):
        store(state.advance(_CALL, 8), call)
        store(state.advance(_SCRATCH, 8), memory.advance((0 - memory.to("i64")) % VECTOR_BYTES))
        for step in code.range(0, len(Step), full=True):
            store(state.advance(_STEP, 8), step)
            store(state.advance(_TICKET, 8), code.constant(INDEX, 0))
            for parallel in code.branch(_header(call, "shares.CLEAR", plus=step) > 1):
                if parallel:
                    # Always the whole team: GNU OpenMP ends the threads that a smaller one omits.
                    team, flags = _header(call, "team").to("i32"), code.constant(Type("i32"), 0)
                    code.call(None, _header(call, "parallel", ADDRESS), work, state, team, flags)
                else:
                    code.call(None, work, state)
        code.call(None, "free", memory)
    return code.finish(failed.to("i64"))
