"""Compile a share of the benchmark's cases, so that the timing finds them in the caches on disk.

python -m benchmarks.gpu.precompile DEVICE CASE ...
"""

import sys

from anynorm._bench import cases
from anynorm._bench.contender import Settings
from anynorm._bench.truth import Sample
from anynorm._bench.worker import GpuServer


def main(device, *texts):
    settings = Settings(threads=1, rounds=1, peers=None, onednn=None, quick=True, device=device)
    servers = {name: GpuServer() for name in ("anynorm", "compile")}
    for name, server in servers.items():
        server.start(name, settings, warm=False)
    for case in map(cases.parse, texts):
        for server in servers.values():
            # What fails here fails again in the benchmark, which reports it.
            server.prepare(Sample(case, [], []), server.contender.forms(case)[0])
            server.release(trim=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
