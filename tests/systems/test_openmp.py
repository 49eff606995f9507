"""The kernels run on the threads of whichever OpenMP runtime PyTorch uses.

`ANYNORM_TEST_OPENMP` lists runtimes to preload. The default is LLVM's, if it is installed.
"""

import json
import os
import sys

import pytest

pytest.importorskip("llvmlite.binding")

from . import programs
from .emulators import run

RUNTIMES = os.environ.get("ANYNORM_TEST_OPENMP", "libomp.so.5").split(os.pathsep)

PRELOADED = """
import json, os, torch, anynorm
from anynorm._backends.cpu import threads
from anynorm._backends.cpu.runtime import openmp
from tests.systems import programs

torch.set_num_threads(3)
before = set(os.listdir("/proc/self/task"))
torch.ones(1 << 20).exp()
workers = set(os.listdir("/proc/self/task")) - before
found = {"count": anynorm.get_num_threads(), "bound": len(os.sched_getaffinity(0)) == 1}

for interface in (True, False):  # The second is the only one on Windows.
    runtime = openmp.shared_runtime()._replace(has_gnu_interface=interface)
    openmp._find = lambda: runtime
    threads._team.cache_clear()
    team = programs.team_members()
    assert set(map(str, team)) == {str(os.getpid()), *workers}, (team, workers)
    assert sorted(team.values()) == [[number, number, 3] for number in range(3)]
print(json.dumps(found | {"bits": programs.readme()}))
"""


def test_a_converted_model_trains_on_pytorchs_threads():
    found = json.loads(run(sys.executable, programs.__file__, "pytorch"))

    assert found["follows PyTorch"]
    assert found["team"] == [[number, number, 3] for number in range(3)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.parametrize("runtime", RUNTIMES, ids=os.path.basename)
def test_a_preloaded_runtime_that_binds_its_threads_is_the_one_shared(runtime, set_threads):
    if runtime.partition(".so")[0] not in run("cat", "/proc/self/maps", LD_PRELOAD=runtime):
        pytest.skip(f"needs {runtime}")
    variables = {
        "LD_PRELOAD": runtime,
        "KMP_AFFINITY": "granularity=fine,compact,1,0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    unbound = int(run(sys.executable, "-c", "import anynorm; print(anynorm.get_num_threads())"))

    found = json.loads(run(sys.executable, "-c", PRELOADED, **variables))

    assert found == {"count": unbound, "bound": True, "bits": programs.readme()}
