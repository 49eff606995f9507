"""Without the calls that only Linux has, the package loses speed and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anynorm
from tests.support import assert_same_bits, noise

LINUX_ONLY = r"madvise|MADV_|sched_[gs]et|_at_fork|malloc_trim|futex|pthread_|\"/(proc|sys)/"

ELSEWHERE = """
import ctypes, mmap, os, pathlib, sys, llvmlite.binding, numpy as np
import concurrent.futures.thread, random, subprocess, tempfile  # They ask for the real system.

sys.platform = "freebsd14"
del os.sched_getaffinity, os.fork, os.register_at_fork, mmap.MADV_HUGEPAGE, ctypes.CDLL
pathlib.Path.glob = lambda *arguments: []

import anynorm, anynorm._cli

anynorm.set_num_threads(3)
np.save(sys.argv[1], anynorm.layer_norm(np.load(sys.argv[1]), 1024))
"""


def test_they_are_all_in_one_file():
    package = Path(anynorm.__file__).parent
    sources = {path: path.read_text("utf-8") for path in package.rglob("*.py")}
    users = [path for path, source in sources.items() if re.search(LINUX_ONLY, source)]

    assert users == [package / "_system.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="takes them from Linux")
def test_a_large_threaded_call_gives_the_same_bits_without_them(tmp_path):
    np.save(path := tmp_path / "x.npy", x := noise((2048, 1024)))

    subprocess.run([sys.executable, "-c", ELSEWHERE, path], check=True)

    assert_same_bits(np.load(path), anynorm.layer_norm(x, 1024))
