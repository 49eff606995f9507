"""The scripts that count the kernels' cost and that check a GPU, run with no GPU at hand."""

import json
import re
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import suite
from tests.support.checkout import ROOT

from .test_compile import run

FORMAT_1 = Path(__file__).with_name("check_format_1.json")


def costs(*arguments, status=0):
    return run(sys.executable, "-m", "benchmarks.gpu.cost", *arguments, status=status)


@pytest.mark.slow
def test_a_few_cases_keep_the_bounds_on_their_cost():
    output = costs(
        "layer 16384x5120 bfloat16 both",
        "batch 256x64x56x56 channels_last float32 masked",
        "group 2x320x64x64 groups=32 bfloat16 silu",
        "layer 16384x4096 bfloat16 ranks=8",
    )

    assert "0 bounds are broken" in output
    assert re.findall(r"launches: (\d+)", output) == [*"1212", *"33", *"22", *"33"]
    # Each statistic is finished in float64, so a counter that finds none is blind.
    assert all(float(each) > 0 for each in re.findall(r"for each value: ([\d.]+)", output))


@pytest.mark.slow
def test_a_broken_bound_is_named_and_fails_the_count():
    output = costs("layer 4194304x4 float32", "--target", "sm_89", status=1)

    assert re.search(r"BROKEN layer 4194304x4 .* float64 operations for each value", output)


@pytest.mark.slow
def test_all_the_listed_cases_keep_the_bounds():
    assert "0 bounds are broken" in costs()


def test_a_result_with_only_the_first_fields_of_format_1_still_opens():
    output = run(sys.executable, "-m", "benchmarks.gpu.check", "--show", FORMAT_1)

    assert "Tests: 4 passed, 0 failed" in output
    assert "| batch 2x8x2x2 contiguous float32 residual relu both |" in output


@pytest.mark.slow
def test_the_gpu_check_can_be_rehearsed(tmp_path):
    path = tmp_path / "result.json"
    tests = "sizes_may_be_odd or (trains_as_the_stock and backend_recompute)"
    options = f"--rehearse --workers 1 --tests '{tests}' --cases 8x2048x7x7 --output {path}"

    output = run("make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={options}")

    result = json.loads(path.read_text())
    assert (result["format"], result["rehearsal"], result["complete"]) == (2, True, True)
    # Whole files are skipped if they need a library that is not installed.
    assert all(name.endswith(".py") for name in result["tests"].pop("skipped"))
    assert result["tests"] == {"passed": 5, "left_out": 0, "unfinished": [], "failed": {}}
    (row,) = result["bench"]["rows"]
    assert all(row["contenders"][name]["host"] for name in ("anynorm", "eager", "compile", "copy"))
    assert row["case"] in output
    assert run(sys.executable, "-m", "benchmarks.gpu.check", "--show", path) in output


# It stands for PyTorch, so that a process starts at once, and has a device that a test can spoil.
MOCK_TORCH = """
from types import SimpleNamespace
is_spoiled = False
device = lambda name: SimpleNamespace(type=name)
ones = lambda size, device: SimpleNamespace(item=lambda: 1)

class cuda:
    def synchronize():
        if is_spoiled:
            raise RuntimeError("an illegal memory access")
"""
HEAD = """
import os, time, pytest, torch
pytestmark = pytest.mark.parametrize("backend", ["triton-torch"])
"""


@pytest.fixture
def run_suite(tmp_path, monkeypatch):
    """Runs the tests in a text as the check does, in one process at a time."""
    (tmp_path / "torch.py").write_text(MOCK_TORCH)
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(suite, "POLL_SECONDS", 0.05)
    monkeypatch.chdir(tmp_path)

    def run_suite(text):
        (tmp_path / "test_it.py").write_text(HEAD + text)
        return suite.run([tmp_path, "--device=cuda"], 1, time.time() + 600)

    return run_suite


def names(tests):
    return sorted(re.search(r"::(\w+)", test)[1] for test in tests)


def test_a_fault_fails_its_own_test_and_no_other(run_suite):
    *_, found = run_suite(
        "def test_spoils(backend): torch.is_spoiled = True\n"
        "def test_crashes(backend): os._exit(9)\n"
        "def test_is_wrong(backend): assert 1 == 2\n"
        "def test_needs_more(backend): import an_absent_library\n"
        "@pytest.mark.parametrize('size', range(20))\n"
        "def test_is_right(backend, size): torch.cuda.synchronize()\n"
    )

    assert (found["passed"], found["left_out"], found["unfinished"]) == (20, 0, [])
    assert names(found["skipped"]) == ["test_needs_more"]
    assert names(found["failed"]) == ["test_crashes", "test_is_wrong", "test_spoils"]
    crashes, is_wrong, spoils = (text for _, text in sorted(found["failed"].items()))
    assert "status 9" in crashes and "1 == 2" in is_wrong and "illegal memory access" in spoils


def test_outcomes_are_known_while_a_test_hangs_and_the_rest_run_after_it(run_suite, monkeypatch):
    outcomes = run_suite(
        "@pytest.mark.parametrize('size', range(5))\n"
        "def test_sizes(backend, size): pass\n"
        "def test_hangs(backend):\n"
        "    open('hangs', 'w').close()\n"
        "    time.sleep(600)\n"
    )

    next(each for each in outcomes if Path("hangs").exists())
    meanwhile = next(outcomes)
    with monkeypatch.context() as patch:
        patch.setattr(suite, "HANG_SECONDS", 0)
        next(outcomes)
    *_, found = outcomes

    # Only one size is required, and the others wait for all that is.
    assert "test_hangs" in names(meanwhile["unfinished"]) and meanwhile["left_out"] == 4
    assert found["passed"] == 5 and names(found["failed"]) == ["test_hangs"]


def test_a_suite_that_cannot_start_fails_the_check(run_suite, tmp_path):
    (tmp_path / "conftest.py").write_text("raise OSError('no driver')")

    *_, found = run_suite("")

    assert "no driver" in found["failed"]["pytest"]
