"""Instance norm of a memory-mapped volume, four times larger than the process may allocate.

It needs Linux, where RLIMIT_DATA covers all private memory, and disk space for the volume.
"""

import argparse
import os
import resource
import tempfile

# Each thread's stack and buffers count towards the limit, and nothing here needs BLAS.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

import anynorm

MB = 1 << 20
CHANNELS, SIDE = 2, 256


def slabs(volume, depth=2):
    return (volume[:, :, at : at + depth] for at in range(0, volume.shape[2], depth))


def normalize(volume):
    """All that this example is about: one pass for the statistics, and one to apply them."""
    stats = sum(anynorm.moments(anynorm.instance_norm, slab) for slab in slabs(volume))
    for slab in slabs(volume):
        anynorm.instance_norm(slab, stats=stats, out=slab)
    return stats


def layers(volume):
    """Each quarter of the volume repeats one slab of noise, on a large offset of its own."""
    noise = np.random.default_rng(0).standard_normal(next(slabs(volume)).shape, np.float32)
    quarters = np.split(volume, 4, axis=2)
    return [(quarter, noise + np.float32(1e4 + 3 * at)) for at, quarter in enumerate(quarters)]


def check(volume):
    """Compare every value with NumPy's result in float64."""
    distinct = np.concatenate([x for _, x in layers(volume)], axis=2)
    over = {"axis": (2, 3, 4), "keepdims": True, "dtype": np.float64}
    mean, var = distinct.mean(**over), distinct.var(**over)
    for quarter, x in layers(volume):
        first = next(slabs(quarter))
        anynorm.testing.assert_close(first, (x - mean) / np.sqrt(var + 1e-5))
        assert all(np.array_equal(slab, first) for slab in slabs(quarter))
    print("Every value is within the accuracy promise.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=256, help="the limit, in MB")
    parser.add_argument("--folder", help="where the volume's temporary file goes")
    options = parser.parse_args()
    limit = options.memory * MB
    anynorm.set_num_threads(2)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    shape = (1, CHANNELS, 4 * limit // (4 * CHANNELS * SIDE * SIDE), SIDE, SIDE)
    with tempfile.TemporaryFile(dir=options.folder) as file:
        volume = np.memmap(file, np.float32, "w+", shape=shape)
        for quarter, x in layers(volume):
            for slab in slabs(quarter):
                slab[...] = x
        print(
            f"The volume has {volume.nbytes // MB} MB, and this process may use {limit // MB} MB."
        )
        try:
            np.array(volume)
        except MemoryError as error:
            print(f"Loading it fails: {error}.")
        else:
            raise SystemExit("This system does not enforce the limit.")
        stats = normalize(volume)
        print(f"Each channel has {stats.count:,} values, and the means are {stats.mean[0]}.")
        check(volume)


if __name__ == "__main__":
    main()
