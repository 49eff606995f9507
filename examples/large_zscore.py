"""The z-score of a Dask array that is far larger than the memory that it is computed in."""

import argparse
import resource
import sys
import time

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client

import anynorm

FRAME, FRAMES_IN_A_CHUNK = (250, 250), 64  # A chunk has 16 MB.


def read(block_id):
    """It stands for reading a file. The frames drift, so no chunk's own statistics would do."""
    frames = np.arange(FRAMES_IN_A_CHUNK, dtype=np.float32) + block_id[0] * FRAMES_IN_A_CHUNK
    return frames[:, None, None] + np.linspace(1e3, 1e4, FRAME[0] * FRAME[1], dtype="f4").reshape(
        FRAME
    )


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def run(gigabytes):
    chunks = ((FRAMES_IN_A_CHUNK,) * round(gigabytes * 1000 / 16), *FRAME)
    film = da.map_blocks(read, chunks=chunks, meta=np.empty((0, 0, 0), np.float32))
    z = anynorm.zscore(film, axis=0)

    start = time.perf_counter()
    (pixel,) = dask.compute(z.max(axis=(1, 2)))
    print(f"{film.nbytes / 1e9:.1f} GB in {time.perf_counter() - start:.1f} s")
    frames = np.arange(len(film))
    print(f"largest error: {abs(pixel - (frames - frames.mean()) / frames.std()).max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument(
        "--scheduler", choices=["threads", "synchronous", "cluster"], default="threads"
    )
    arguments = parser.parse_args()
    if arguments.scheduler != "cluster":
        with dask.config.set(scheduler=arguments.scheduler, num_workers=2):
            run(arguments.gigabytes)
        print(f"peak memory: {peak_megabytes():.0f} MB")
        return
    # The workers may not spill to disk, so they would be ended if they held on to the chunks.
    no_spilling = {
        f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")
    }
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(no_spilling), Client(**workers, **addresses) as client:
        run(arguments.gigabytes)
        print(f"peak memory: {max(client.run(peak_megabytes).values()):.0f} MB in a worker")


if __name__ == "__main__":
    main()
