"""`anynorm.zscore` against SciPy's on 45 MB of float32: time, temporary memory and error."""

import argparse
import statistics
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import scipy.stats

import anynorm

# Each shape has 11.25 million values. They are taken along each axis, and along these further ones.
SHAPES = {
    (3000, 3750): [None],  # A table.
    (180, 250, 250): [(1, 2), (0, 2)],  # A film, or a volume.
    (1500, 2500, 3): [(0, 1)],  # A colour image.
    (3, 1500, 2500): [],
}
# The share of values that are NaN, and the policy.
COLUMNS = {
    "no NaN": (0, "propagate"),
    "no NaN, omit": (0, "omit"),
    "1% NaN": (0.01, "propagate"),
    "1% NaN, omit": (0.01, "omit"),
}


def data(shape, missing, mean):
    generator = np.random.default_rng(0)
    x = generator.standard_normal(shape, np.float32) + np.float32(mean)
    x.flat[generator.integers(x.size, size=int(missing * x.size))] = np.nan
    return x


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(theirs, ours, rounds):
    """The median times, over rounds in which the two take turns."""
    ours()
    times = [(seconds(theirs), seconds(ours)) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def temporary_bytes(call):
    """The peak of NumPy's memory during a call, apart from its result."""
    anynorm.empty_cache()
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - result.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mean", type=float, default=100, help="of the data, whose deviation is 1")
    parser.add_argument("--threads", type=int, default=anynorm.get_num_threads())
    arguments = parser.parse_args()
    anynorm.set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")  # SciPy's, about slices with few values.

    print("Each cell: SciPy's time over ours (ours in ms). Last: our most temporary memory.\n")
    print(f"| Shape | Axis | {' | '.join(COLUMNS)} | MB |\n|---|---|{'--:|' * (len(COLUMNS) + 1)}")
    for shape, further in SHAPES.items():
        inputs = {missing: data(shape, missing, arguments.mean) for missing, _ in COLUMNS.values()}
        for axis in [*range(len(shape)), *further]:
            cells, most = [], 0
            for missing, policy in COLUMNS.values():
                calls = [
                    partial(module.zscore, inputs[missing], axis, nan_policy=policy)
                    for module in (scipy.stats, anynorm)
                ]
                theirs, ours = race(*calls, arguments.rounds)
                cells.append(f"{theirs / ours:.1f}x ({ours * 1e3:.1f})")
                most = max(most, temporary_bytes(calls[1]))
            name = "x".join(map(str, shape))
            print(f"| {name} | {axis} | {' | '.join(cells)} | {most / 1e6:.1f} |", flush=True)

    x = data((3000, 3750), 0, arguments.mean)
    exact = scipy.stats.zscore(x.astype(np.float64))
    print("\nAlong axis 0 of the table:")
    for module in (scipy.stats, anynorm):
        error, peak = (
            abs(module.zscore(x) - exact).max(),
            temporary_bytes(partial(module.zscore, x)),
        )
        print(f"{module.__name__}: largest error {error:.1e}, temporary memory {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
