"""The generated code that runs all the steps of a kernel, so that Python makes one foreign call.

Each step is divided into shares, which are independent of each other. Threads come from a function
`parallel(work, state, team)`, which is that of `teams` or of `pool`. It makes `count` threads, at
most `team`, call `work(state, number, count)`. The calling thread has number 0.
"""

from collections.abc import Callable
from functools import partial

from ..jit.access import load, store
from ..jit.instruction_sets import InstructionSet
from ..jit.trace import ADDRESS, INDEX, Code, Type, Value
from ..jit.vector import VECTOR_BYTES
from ..tiling.geometry import HEADER, Step

# How generated code reaches a function of the C library or of OpenMP, given its name. Code that a
# linker will see uses the name itself, and code for this process an address.
Find = Callable[[Code, str], Value | str]

# The words of `state`: the kernel's first three arguments, and the caller's floating-point mode.
_CALL, _SCRATCH, _STEP, _MODE = range(4)


def _header(call: Value, name: str, type: Type = INDEX, plus: Value | int = 0) -> Value:
    """Load the word `name` of the call's header, or the one that is `plus` words after it."""
    return load(load(call, ADDRESS).advance(HEADER.index(name), 8).advance(plus, 8), type)


def _work(instruction_set: InstructionSet) -> str:
    """The LLVM text of `work`, which runs one thread's shares of a step.

    Thread i takes share i, as in PyTorch's operators. So the part of the input that it reads is
    likely to be the part that it wrote in the previous operator, and still in its own caches.

    The other threads take on the caller's floating-point mode meanwhile. A setting such as
    `torch.set_flush_denormal` reaches only one thread, and would make results depend on the shares.
    """
    code = Code("work", [ADDRESS, INDEX, INDEX])
    state, number, count = code.arguments
    call, scratch = (load(state.advance(word, 8), ADDRESS) for word in (_CALL, _SCRATCH))
    step = load(state.advance(_STEP, 8), INDEX)
    own_mode = code.variable(0, INDEX)
    with code.when(number > 0):
        own_mode.value = instruction_set.float_mode(code)
        instruction_set.set_float_mode(load(state.advance(_MODE, 8), INDEX))
    for share in code.range(number, _header(call, "shares.CLEAR", plus=step), count):
        code.call(None, _header(call, "kernel", ADDRESS), call, scratch, step, share)
    with code.when(number > 0):
        instruction_set.set_float_mode(own_mode.value)
    return code.finish()


def by_name(code: Code, name: str) -> str:
    return name


def trace_driver(find: Find, instruction_set: InstructionSet) -> str:
    """The LLVM text of `run(call)`, which allocates the scratch memory and runs each step.

    `run` returns 0, or 1 if the allocation failed. `find` gives `malloc` and `free`.
    """
    code = Code("run", [ADDRESS], INDEX)
    (call,) = code.arguments
    state = code.emit(ADDRESS, "alloca [4 x i64]")
    work = code.define("work", partial(_work, instruction_set))
    memory = code.call(ADDRESS, find(code, "malloc"), _header(call, "scratch") + VECTOR_BYTES)
    failed = memory.to("i64").equals(0)
    with code.when(~failed):
        store(state.advance(_CALL, 8), call)
        store(state.advance(_SCRATCH, 8), memory.advance((0 - memory.to("i64")) % VECTOR_BYTES))
        for step in code.range(0, len(Step), full=True):
            store(state.advance(_STEP, 8), step)
            for parallel in code.branch(_header(call, "shares.CLEAR", plus=step) > 1):
                if parallel:
                    store(state.advance(_MODE, 8), instruction_set.float_mode(code))
                    # Always ask for the whole team, even for fewer shares, because GNU OpenMP ends
                    # the threads that a smaller team leaves out.
                    team = _header(call, "team")
                    code.call(None, _header(call, "parallel", ADDRESS), work, state, team)
                else:
                    code.call(None, work, state, code.constant(INDEX, 0), code.constant(INDEX, 1))
        code.call(None, find(code, "free"), memory)
    return code.finish(failed.to("i64"))
