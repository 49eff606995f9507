"""The baselines: a streaming loop over the bytes that a case must move, and a plain copy."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from .._backends.cpu.jit.access import fence, load, store
from .._backends.cpu.jit.compile import load_function, once
from .._backends.cpu.jit.trace import ADDRESS, INDEX, Code, Type
from .._plan.spec import ceil_div
from .cases import Case
from .contender import Contender, Settings, TimedCall, Unsupported
from .data import Arrays, empty

_LINE = 64
# Python's threads wake slowly, so one run repeats a small case until it has moved this much.
_RUN_BYTES = 128 << 20
_LOOP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)

Passes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class _Threaded(Contender):
    version = ""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pool = ThreadPoolExecutor(self.threads)

    def shared(self, work: Callable[[int, int], object], nbytes: int) -> Callable[[], None]:
        """Give each thread an equal range of whole cache lines."""
        lines = ceil_div(nbytes, _LINE)
        ends = [lines * share // self.threads * _LINE for share in range(self.threads + 1)]
        own, *others = pairwise(ends)

        def run() -> None:
            waiting = [self._pool.submit(work, *share) for share in others]
            work(*own)
            for future in waiting:
                future.result()

        return run


class Limit(_Threaded):
    def forms(self, case: Case) -> list[str]:
        if case.quantized:
            raise Unsupported("its arrays all have one dtype")
        return ["ordinary stores", "non-temporal stores"]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        names = list(dict.fromkeys(n for reads, writes in case.passes for n in reads + writes))
        streams = {name: _filled(case.input_bytes, seed) for seed, name in enumerate(names)}
        passes = tuple(
            (tuple(map(names.index, reads)), tuple(map(names.index, writes)))
            for reads, writes in case.passes
        )
        loop = _loop(passes, form == "non-temporal stores")
        table = (ctypes.c_void_p * len(names))(*(each.ctypes.data for each in streams.values()))
        calls = ceil_div(_RUN_BYTES, case.bytes_moved)
        run = self.shared(lambda start, stop: loop(table, start, stop, calls), case.input_bytes)
        return TimedCall(run, lambda _: streams, calls)


class Copy(_Threaded):
    """The C library's `memcpy`, on the same threads."""

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        x, y = (_filled(case.input_bytes, seed) for seed in range(2))
        run = self.shared(lambda start, stop: np.copyto(y[start:stop], x[start:stop]), x.nbytes)
        return TimedCall(run, lambda _: {"x": x, "y": y})


def _filled(nbytes: int, seed: int) -> np.ndarray:
    """Whole cache lines, written once so that they do not all map to the shared zero page."""
    array = empty((ceil_div(nbytes, _LINE) * _LINE,), "uint8")
    array[:] = 1 << seed % 8
    return array


@once
def _loop(passes: Passes, non_temporal: bool) -> Callable[..., None]:
    """Each pass stores the exclusive or of the streams that it reads to those that it writes."""
    code = Code("stream", [ADDRESS, INDEX, INDEX, INDEX])
    table, start, stop, calls = code.arguments
    line = Type("i64", _LINE // 8)
    for _ in code.range(0, calls):
        for streams in passes:
            sources, targets = ([load(table.advance(i, 8), ADDRESS) for i in s] for s in streams)
            for at in code.range(start, stop, _LINE):
                value, *others = (load(source.advance(at), line) for source in sources)
                for other in others:
                    value ^= other
                for address in (target.advance(at) for target in targets):
                    if non_temporal:
                        code.do(f"store {value}, {address}, align {_LINE}, !nontemporal !{{i32 1}}")
                    else:
                        store(address, value)
    fence(code)
    return _LOOP(load_function(code.finish(), "stream"))
