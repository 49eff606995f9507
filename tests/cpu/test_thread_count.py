"""The default thread count, and the limits of `set_num_threads`."""

import builtins
import ctypes
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import anynorm
from anynorm import _system

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks and cgroups")


@pytest.fixture
def machine(monkeypatch, tmp_path, set_threads):
    """A Linux machine of 16 cores. Give it files under /sys/fs/cgroup, and variables."""
    real_open, real_exists = open, os.path.exists

    def moved(path):
        is_cgroup = str(path).startswith("/sys/fs/cgroup/")
        return tmp_path / str(path).removeprefix("/sys/fs/cgroup/") if is_cgroup else path

    monkeypatch.setattr(builtins, "open", lambda path, *a, **k: real_open(moved(path), *a, **k))
    monkeypatch.setattr(os.path, "exists", lambda path: real_exists(moved(path)))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    for name in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT", "LOKY_MAX_CPU_COUNT"):
        monkeypatch.delenv(name, raising=False)

    def count(files=(), **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        set_threads(None)
        return anynorm.get_num_threads()

    return count


@linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_respects_a_containers_quota(machine, files, expected):
    assert machine(files) == expected


@linux
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": " 4,2"}, 4),
        ({"OMP_NUM_THREADS": "20"}, 20),
        ({"OMP_NUM_THREADS": "99999"}, 1024),
        ({"PYTHON_CPU_COUNT": "3"}, 3),
        ({"PYTHON_CPU_COUNT": "3", "OMP_NUM_THREADS": "5"}, 3),
        ({"LOKY_MAX_CPU_COUNT": "6"}, 6),
        ({"LOKY_MAX_CPU_COUNT": "1.5"}, 16),
        ({"PYTHON_CPU_COUNT": "default"}, 16),
        *(({"OMP_NUM_THREADS": text}, 16) for text in ("", "0", "-2", "1.5", "many")),
    ],
)
def test_the_default_respects_the_usual_variables(machine, variables, expected):
    assert machine(**variables) == expected


@linux
def test_calls_on_arrays_take_the_default_and_a_chosen_count_overrides_it(machine, set_threads):
    x = np.ones((512, 1024), np.float32)

    machine(OMP_NUM_THREADS="3")
    assert "on 3 thread" in str(anynorm.explain(anynorm.layer_norm, x, 1024))
    set_threads(4)
    assert "on 4 thread" in str(anynorm.explain(anynorm.layer_norm, x, 1024))


@linux
def test_the_default_follows_a_change_of_affinity(machine, monkeypatch):
    assert machine() == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {2, 3})

    assert anynorm.get_num_threads() == 2


@linux
@pytest.mark.parametrize(("facts", "expected"), [({b"hw.perflevel0.logicalcpu": 12}, 12), ({}, 16)])
def test_a_mac_counts_only_its_performance_cores(machine, monkeypatch, facts, expected):
    size_t = ctypes.c_size_t
    parameters = ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(size_t), ctypes.c_void_p, size_t

    @ctypes.CFUNCTYPE(ctypes.c_int, *parameters)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name not in facts:
            return -1
        ctypes.c_int32.from_address(value).value, size[0] = facts[name], 4
        return 0

    machine()
    monkeypatch.setattr(_system, "sys", SimpleNamespace(platform="darwin", byteorder="little"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))

    assert machine() == expected


@pytest.mark.parametrize(
    "count",
    [1025, 2**31, 2**63, np.uint64(2**63), 10**5000, -(10**5000)],
    ids=["1025", "2**31", "2**63", "NumPy", "unprintable", "negative"],
)
def test_an_absurd_count_is_refused_and_changes_nothing(set_threads, count):
    set_threads(1024)

    with pytest.raises(ValueError, match="at least 1 and at most 1024"):
        set_threads(count)
    assert anynorm.get_num_threads() == 1024


def test_an_array_of_counts_is_refused(set_threads):
    with pytest.raises(TypeError, match="must be an integer or None"):
        set_threads(np.array([1, 2]))
