"""The checksum of an array that exists already, on the kernels' threads."""

from array import array

from ..._frameworks.protocol import Framework
from ..._plan.spec import ceil_div
from . import compiled, threads
from .jit.compile import host, load_function, once
from .kernels.checksum import trace_checksum
from .kernels.frame import HEADER
from .runtime.builtin import HEAD

# Fewer words do not repay waking a thread, or releasing the GIL.
_SHARE_WORDS = 1 << 15


def checksum(address: int, words: int, word_bytes: int, framework: Framework) -> int:
    is_large = words >= 2 * _SHARE_WORDS
    team, parallel = threads.team(framework) if is_large else (1, 0)
    shares = max(1, min(team, words // _SHARE_WORDS))
    header = dict.fromkeys(HEADER, 0)
    header |= {"kernel": _kernel(word_bytes), "parallel": parallel, "team": team}
    header["shares.MAIN"] = shares
    geometry = array("Q", [*header.values(), address, words, ceil_div(words, shares), 0])
    if compiled.invoke()(HEAD.pack(compiled.driver(), is_large), (geometry,)):
        raise MemoryError("anynorm could not allocate a kernel's scratch memory")
    return memoryview(geometry).cast("B").cast("i")[-2]


@once
def _kernel(word_bytes: int) -> int:
    text = trace_checksum(word_bytes, len(HEADER), host().instruction_set)
    return load_function(text, "checksum")
