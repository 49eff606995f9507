"""The z-score of a Dask array. A *column* is the chunks that share their slices.

Each chunk is needed twice: for its column's summary, and then to be standardized. A scheduler
would hold it in between, and so hold the whole column. A large column is therefore computed twice.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.utils import parse_bytes

from .blocks import sample, with_mask_of, zscore_in_blocks
from .rereading import computed_again
from .summary import Options, Summary, apply, as_numbers, finish, merge, summarize

_MERGED_AT_ONCE = 4  # Where chunks are thin, a summary is larger than its chunk.
_SAMPLES = 16

Place = tuple[int, ...]  # A chunk's index along each axis.


class _FirstPass(NamedTuple):
    summary: Summary
    samples: dict[Place, np.ndarray]  # By these the second pass knows each chunk again.


def zscore_of_chunks(array: da.Array, options: Options) -> da.Array:
    # The empty example of a chunk tells Dask the result's type and dtype.
    meta = with_mask_of(array._meta, np.empty(array._meta.shape, options.dtype))
    if all(array.numblocks[axis] == 1 for axis in options.axes):
        return array.map_blocks(_whole_slices, options=options, meta=meta, dtype=options.dtype)

    is_held = _column_bytes(array, options) <= parse_bytes(dask.config.get("array.chunk-size"))
    token = tokenize(array.name, options, is_held)
    name, first_layer = f"zscore-{token}", f"statistics-{token}"
    tasks, finished = _first_pass(array, options, token)
    graph = HighLevelGraph.from_collections(first_layer, tasks, [array])  # type: ignore[list-item]
    after = {(array.name, *place): task for place, task in finished.items()}
    again = None if is_held else computed_again(array, graph, first_layer, after)
    source, graph = (array.name, graph) if again is None else (again.name, again.dask)

    tasks = {
        (name, *at): Task((name, *at), _standardize, TaskRef((source, *at)), task, at, options)
        for at, task in finished.items()
    }
    layers, dependencies = {**graph.layers, name: tasks}, {name: {source, first_layer}}
    graph = HighLevelGraph(layers, {**graph.dependencies, **dependencies})
    return da.Array(graph, name, array.chunks, meta=meta)


def _first_pass(
    array: da.Array, options: Options, token: str
) -> tuple[dict[Any, Task], dict[Place, TaskRef]]:
    """Its tasks, and for each chunk the one that finishes its column's summary."""
    tasks: dict[Any, Task] = {}
    finished: dict[Place, TaskRef] = {}

    def add(key: tuple[Any, ...], *call: Any) -> TaskRef:
        tasks[key] = Task(key, *call)
        return TaskRef(key)

    for number, column in enumerate(_columns(array.numblocks, options.axes)):
        parts = [
            add((f"summarize-{token}", *at), _summarize, TaskRef((array.name, *at)), at, options)
            for at in column
        ]
        while (count := len(parts)) > 1:
            groups = [parts[i : i + _MERGED_AT_ONCE] for i in range(0, count, _MERGED_AT_ONCE)]
            parts = [
                add((f"merge-{token}", number, count, index), _merge, List(*group))
                for index, group in enumerate(groups)
            ]
        last = add((f"finish-{token}", number), _finish, parts[0], options)
        finished |= dict.fromkeys(column, last)
    return tasks, finished


def _column_bytes(array: da.Array, options: Options) -> float:
    """Of the largest column. It is NaN if the sizes of the chunks are not known."""
    return array.dtype.itemsize * prod(
        sum(sizes) if axis in options.axes else max(sizes)
        for axis, sizes in enumerate(array.chunks)
    )


def _columns(counts: Sequence[int], axes: Sequence[int]) -> list[list[Place]]:
    columns: dict[Place, list[Place]] = {}
    for place in product(*map(range, counts)):
        kept = tuple(index for axis, index in enumerate(place) if axis not in axes)
        columns.setdefault(kept, []).append(place)
    return list(columns.values())


def _whole_slices(chunk: Any, options: Options) -> np.ndarray:
    return zscore_in_blocks(np.asanyarray(chunk), options)


def _summarize(chunk: np.ndarray, place: Place, options: Options) -> _FirstPass:
    return _FirstPass(summarize(chunk, options), {place: _sample(chunk, options)})


def _merge(parts: Sequence[_FirstPass]) -> _FirstPass:
    samples = {place: values for part in parts for place, values in part.samples.items()}
    return _FirstPass(merge([part.summary for part in parts]), samples)


def _finish(whole: _FirstPass, options: Options) -> _FirstPass:
    return whole._replace(summary=finish(whole.summary, options))


def _standardize(
    chunk: np.ndarray, finished: _FirstPass, place: Place, options: Options
) -> np.ndarray:
    if not _are_alike(finished.samples[place], _sample(chunk, options)):
        raise RuntimeError(
            f"zscore: chunk {place} had other values when it was computed a second time. "
            "An array that does not repeat itself must be persisted or stored first."
        )
    out = np.empty_like(np.asarray(chunk), options.dtype)
    apply(chunk, finished.summary, options, out)
    return with_mask_of(chunk, out)


def _sample(chunk: np.ndarray, options: Options) -> np.ndarray:
    values = as_numbers(sample(np.asarray(chunk), _SAMPLES), options.dtype)
    return np.where(sample(np.ma.getmaskarray(chunk), _SAMPLES), 0, values.astype(np.clongdouble))


@np.errstate(all="ignore")
def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """A threaded sum may round otherwise from run to run, and that much is allowed."""
    if first.shape != second.shape:
        return False
    finite = first[np.isfinite(first)]
    spread = abs(finite - finite[:1]).max(initial=0)
    return np.allclose(first, second, rtol=1e-6, atol=1e-3 * spread, equal_nan=True)
