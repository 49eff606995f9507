"""The scripts that count the kernels' cost and that check a GPU, run with no GPU at hand."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.checkout import ROOT

from .test_compile import run

FORMAT_1 = Path(__file__).with_name("check_format_1.json")


def costs(*arguments, status=0):
    return run(sys.executable, "-m", "benchmarks.gpu.cost", *arguments, status=status)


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
    options = f"--rehearse --workers 1 --tests sizes_may_be_odd --cases 8x2048x7x7 --output {path}"

    output = run("make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={options}")

    result = json.loads(path.read_text())
    assert (result["format"], result["rehearsal"]) == (1, True)
    nothing = {"left_out": 0, "skipped": [], "unfinished": [], "failed": {}}
    assert result["tests"] == {"passed": 4} | nothing
    assert result["training"]["passed"], result["training"]
    assert [row["scale"] for row in result["workloads"]] == ["listed", "filled"]
    for row in result["workloads"]:
        assert set(row["device_us"]) == {"anynorm", "eager", "compile", "copy"}
        # Forward moves x, residual and y, backward x, residual, dy, dx and dresidual; and there
        # are two parameters, their gradients and two running statistics.
        assert row["bytes"] == 4 * (8 * (2 * 8 * 2 * 2) + 6 * 8)
        assert row["case"] in output


def test_the_gpu_check_keeps_its_outcomes_when_a_test_outlasts_the_deadline(tmp_path):
    (tmp_path / "tests/contract").mkdir(parents=True)
    (tmp_path / "tests/conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "tests/contract/test_late.py").write_text(
        "import pytest, signal\n"
        "@pytest.mark.parametrize('late', [0, 1], ids=['triton-torch-0', 'triton-torch-1'])\n"
        "def test(late):\n"
        "    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0\n"
        "    if late:\n"
        "        signal.raise_signal(signal.SIGALRM)\n"
    )
    script = (
        "import time, pathlib; from benchmarks.gpu import check\n"
        f"check.ROOT, check.TEST_FOLDERS = pathlib.Path({str(tmp_path)!r}), ['contract']\n"
        "outcomes = check.run_tests((check.ROOT, None, ''), 'cpu', time.time() + 1000)\n"
        "print(*(outcome for outcome, _ in outcomes.values()))"
    )

    assert run(sys.executable, "-c", script).split() == ["passed", "unfinished"]
