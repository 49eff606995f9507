"""Fixtures for the Triton back end's own tests."""

import numpy as np
import pytest

from anynorm._backends.triton.tuning import merges, segments, split, whole


@pytest.fixture
def small_tiles(monkeypatch, fresh_calls):
    """Tiles so small that arrays of a few thousand values are split, looped over and merged."""
    small = {
        whole: {
            "MOST_VALUES": 256,
            "HELD_IN_PROGRAM": 640,
            "THREADS": (32,),
            "RESIDENT_THREADS": 64,
        },
        split: {
            "STREAM_THREADS": 32,
            "STREAM_PROGRAMS": 1,
            "MOMENTS_ROWS": 16,
            "MOMENTS_COLUMNS": 4,
            "POOLED_PIXELS": 16,
            "POOLED_ODD_PIXELS": 8,
        },
        merges: {
            "MOMENTS_MERGE_TILE": 32,
            "MOMENTS_MERGE_STATISTICS": 2,
            "MERGE_THREADS": 32,
            "MERGE_PER_THREAD": 4,
            "MERGE_PARTIAL_SUMS": 2,
            "MOST_PARTIAL_SUMS": 8,
            "BLOCK_ROWS": 2,
            "BLOCK_STEPS": 2,
        },
        segments: {
            "LEAST_THREADS": 32,
            "STEPS": 2,
            "MERGES": tuple(segments.MergeTile(chunks, 8, 32, 1) for chunks in (1, 2, 0)),
        },
    }
    for module, numbers in small.items():
        for name, number in numbers.items():
            monkeypatch.setattr(module, name, number)
    monkeypatch.setattr("anynorm._backends.triton.device.processors", lambda device: 2)


@pytest.fixture
def launched(request, monkeypatch, fresh_calls):
    """The names of the kernels that were launched. In the interpreter, every access is checked.

    An access must lie inside the array that it names. The interpreter runs one program after
    another, so it shows no race by itself: here no address may be written twice, or be written by
    one program and read by another, unless the fixture's parameter is "may race".
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    from anynorm._backends.triton import device

    names, accesses = [], {"load": [], "store": []}
    if request.config.getoption("device") != "cpu":
        compiled = device._compiled

        def recording(sequence, place):
            launch = compiled(sequence, place)

            def record(*arguments):
                names.extend(map(short_name, sequence.kernels))
                launch(*arguments)

            return record

        monkeypatch.setattr(device, "_compiled", recording)
        return names

    def watch(kind, mask_position):
        method = getattr(builder, f"create_masked_{kind}")

        def watched(*args):
            addresses = args[0].data[np.broadcast_to(args[mask_position].data, args[0].data.shape)]
            inside = any(((low <= addresses) & (addresses <= high)).all() for low, high in spans)
            assert inside, f"a {kind} leaves its array"
            accesses[kind].append((addresses, np.full(addresses.size, builder.grid_idx[0])))
            return method(*args)

        monkeypatch.setattr(builder, f"create_masked_{kind}", watched)

    def interpret(kernel, arrays, last):
        spans[:] = [span(arrays[name]) for name in kernel.arrays]
        run(kernel, arrays, last)
        if getattr(request, "param", None) != "may race":
            assert_no_race(accesses["load"], accesses["store"])
        names.append(short_name(kernel))
        for found in accesses.values():
            found.clear()

    spans, run = [], device._interpret
    watch("load", 1)
    watch("store", 2)
    monkeypatch.setattr(device, "_interpret", interpret)
    return names


def assert_no_race(loads, stores):
    """Each access is its addresses, and for each of those the program."""
    if not any(addresses.size for addresses, _ in stores):  # A merge may find no segment to merge.
        return
    (read, readers), (written, writers) = (
        map(np.concatenate, zip(*found, strict=True)) for found in (loads, stores)
    )
    order = np.argsort(written)
    assert np.diff(written[order]).all(), "an address is written twice"
    nearest = order[np.searchsorted(written[order], read).clip(max=written.size - 1)]
    assert not ((written[nearest] == read) & (writers[nearest] != readers)).any(), "a race"


def short_name(kernel):
    return kernel.code.name.removeprefix("anynorm_")


def span(tensor):
    """The addresses of the first and the last element."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize
