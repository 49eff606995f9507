"""The checksum of an array that exists already, on the kernels' threads."""

import struct
from collections.abc import Callable
from functools import cache, partial

from ..._arrays.protocol import Framework
from ..._plan.spec import ceil_div
from . import threads
from .jit.compile import dump_function, host, load_function, once
from .kernels.checksum import trace_checksum
from .runtime.builtin import HEAD
from .store import compiled
from .tiling.geometry import HEADER

# Fewer words do not repay waking a thread, or releasing the GIL.
_SHARE_WORDS = 1 << 15
_ARGUMENTS = struct.Struct("3Qi")  # The rest of the geometry, as `trace_checksum` describes it.


def checksum(address: int, words: int, word_bytes: int, framework: Framework) -> int:
    is_large = words >= 2 * _SHARE_WORDS
    team, parallel = threads.team(framework) if is_large else (1, 0)
    shares = max(1, min(team, words // _SHARE_WORDS))
    run, header = _prepared(word_bytes, team, parallel, shares, is_large)
    geometry = bytearray(header + _ARGUMENTS.pack(address, words, ceil_div(words, shares), 0))
    if run((geometry,)):
        raise MemoryError("anynorm could not allocate a kernel's scratch memory")
    return _ARGUMENTS.unpack_from(geometry, len(header))[-1]


@cache
def _prepared(
    word_bytes: int, team: int, parallel: int, shares: int, releases_gil: bool
) -> tuple[Callable[[tuple[bytearray]], int], bytes]:
    """The way into the driver, and the start of the geometry."""
    given = {"kernel": _kernel(word_bytes), "parallel": parallel, "team": team}
    words = dict.fromkeys(HEADER, 0) | given | {"shares.MAIN": shares}
    run = partial(compiled.invoke(), HEAD.pack(compiled.driver(), releases_gil))
    return run, struct.pack(f"{len(words)}Q", *words.values())


@once
def _kernel(word_bytes: int) -> int:
    trace = partial(trace_checksum, word_bytes, len(HEADER), host().instruction_set)
    dump_function("checksum", trace)
    return load_function(trace(), "checksum")
