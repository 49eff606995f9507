"""The workloads' kernels compile for real GPUs, and `make gpu-check` works, with no GPU at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = {
    *("forward", "moments", "merge_moments", "apply", "update"),
    *("backward", "backward_sums", "backward_apply", "merge_sums"),
}
SUM_A_SAMPLE = {"forward", "moments", "merge_moments", "backward", "backward_sums"}
SHARED_BYTES = 48 << 10  # What every target gives a program.


def run(*command):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90",
        "gfx942 --one-per-tile",
        pytest.param("sm_80", marks=pytest.mark.slow),
        pytest.param("gfx942", marks=pytest.mark.slow),
        pytest.param("sm_90 --counted", marks=pytest.mark.slow),
        pytest.param("sm_80 --counted", marks=pytest.mark.slow),
        pytest.param("gfx942 --counted", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_with_128_bit_accesses_and_no_spills(arguments):
    output = run(sys.executable, HERE / "compiling.py", *arguments.split())
    kernels = [json.loads(line) for line in output.splitlines()]

    assert {kernel["kernel"].removeprefix("anynorm_") for kernel in kernels} == KERNELS
    assert sum(kernel["aligned"] and "x" in kernel["bits"] for kernel in kernels) > len(kernels) / 3
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES, kernel
        for name, widths in kernel["bits"].items() if kernel["aligned"] else ():
            # One load of the input fetches only the pivots.
            reads_pivot = name in ("x", "pre_add") and len(widths) > 1
            reads_pivot &= kernel["kernel"] in ("anynorm_forward", "anynorm_moments")
            assert set(sorted(widths)[reads_pivot:]) == {128}, kernel


def test_the_compiler_sums_a_sample_in_one_order_whatever_the_batch():
    workloads = ["modulation", "instance 1x64x128x128 channels_last"]
    output = run(sys.executable, HERE / "compiling.py", "sm_90", "--batches", *workloads)
    orders = {}
    for kernel in map(json.loads, output.splitlines()):
        # The others sum nothing of a sample's, or sum parameter gradients as well.
        if (name := kernel["kernel"].removeprefix("anynorm_")) in SUM_A_SAMPLE:
            orders.setdefault(name, {})[kernel["batch"]] = kernel["order"]

    assert orders.keys() == SUM_A_SAMPLE
    for name, by_batch in orders.items():
        assert by_batch[1] and by_batch[1] == by_batch[67], name


@pytest.mark.slow
def test_the_gpu_check_can_be_rehearsed(tmp_path):
    path = tmp_path / "result.json"
    options = f"--rehearse --workers 1 --tests sizes_may_be_odd --cases 8x2048x7x7 --output {path}"

    output = run(
        "make", "-C", HERE.parents[1], "gpu-check", f"PYTHON={sys.executable}", f"ARGS={options}"
    )

    result = json.loads(path.read_text())
    assert (result["format"], result["rehearsal"]) == (1, True)
    assert result["tests"] == {"passed": 4, "skipped": [], "unfinished": [], "failed": {}}
    assert [row["scale"] for row in result["workloads"]] == ["listed", "filled"]
    for row in result["workloads"]:
        assert set(row["device_us"]) == {"anynorm", "eager", "compile", "copy"}
        # Forward moves x, residual and y, backward x, residual, dy, dx and dresidual; and there
        # are two parameters, their gradients and two running statistics.
        assert row["bytes"] == 4 * (8 * (2 * 8 * 2 * 2) + 6 * 8)
        assert row["case"] in output


def test_the_gpu_check_keeps_its_outcomes_when_a_test_outlasts_the_deadline(tmp_path):
    (tmp_path / "tests/gpu").mkdir(parents=True)
    (tmp_path / "tests/conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "tests/test_late.py").write_text(
        "import pytest, signal\n"
        "@pytest.mark.parametrize('late', [0, 1], ids=['triton-torch-0', 'triton-torch-1'])\n"
        "def test(late):\n"
        "    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0\n"
        "    if late:\n"
        "        signal.raise_signal(signal.SIGALRM)\n"
    )
    script = (
        f"import sys, time, pathlib; sys.path.insert(0, {str(HERE.parents[1] / 'benchmarks')!r})\n"
        f"import gpu_check; gpu_check.ROOT = pathlib.Path({str(tmp_path)!r})\n"
        "outcomes = gpu_check.run_tests((0, 1, ''), 'cpu', time.time() + 1000)\n"
        "print(*(outcome for outcome, _ in outcomes.values()))"
    )

    assert run(sys.executable, "-c", script).split() == ["passed", "unfinished"]
