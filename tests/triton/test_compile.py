"""The workloads' kernels compile for real GPUs, with no GPU at hand."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.checkout import ROOT

KERNELS = {
    *("forward", "moments", "merge_moments", "apply", "update"),
    *("backward", "backward_sums", "backward_apply", "merge_sums"),
}
SUM_A_SAMPLE = {"forward", "moments", "merge", "backward", "backward_sums"}
SHARED_BYTES = 48 << 10  # What every target gives a program.


def run(*command, status=0):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, capture_output=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90 --one-per-tile",
        pytest.param("sm_90", marks=pytest.mark.slow),
        pytest.param("sm_80", marks=pytest.mark.slow),
        pytest.param("gfx942", marks=pytest.mark.slow),
        pytest.param("sm_90 --counted", marks=pytest.mark.slow),
        pytest.param("sm_80 --counted", marks=pytest.mark.slow),
        pytest.param("gfx942 --counted", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_with_128_bit_accesses_and_no_spills(arguments):
    kernels = compiled(*arguments.split())

    names = {kernel["kernel"].removeprefix("anynorm_") for kernel in kernels}
    assert names - {"merge_apply"} == KERNELS
    assert sum(kernel["aligned"] and "x" in kernel["bits"] for kernel in kernels) > len(kernels) / 3
    assert_wide_and_unspilled(kernels)


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90 --packed 1",
        *(
            pytest.param(f"{each} --packed 7", marks=pytest.mark.slow)
            for each in ("sm_80", "gfx942")
        ),
    ],
)
@pytest.mark.slow
def test_the_kernels_of_segments_compile_likewise(arguments):
    kernels = compiled(*arguments.split())

    names = {kernel["kernel"].removeprefix("anynorm_") for kernel in kernels}
    assert {"merge_segments", "merge_segment_sums", "sum_blocks"} <= names
    assert all(kernel["aligned"] for kernel in kernels)
    assert_wide_and_unspilled(kernels)


@pytest.mark.slow
def test_the_compiler_sums_a_segment_in_one_order_alone_and_in_a_batch():
    orders = {}
    for kernel in compiled("sm_90", "--packed", "7", "--alone"):
        if kernel["order"] and kernel["kernel"] not in ("anynorm_merge_sums", "anynorm_sum_blocks"):
            case, segments = re.fullmatch(r"(.*)segments=(\d+).*", kernel["case"]).groups()
            by_kernel = orders.setdefault((case, kernel["kernel"]), {})
            by_kernel.setdefault(segments, set()).add(str(kernel["order"]))

    assert len(orders) > 20
    for where, by_segments in orders.items():
        alone, batch = by_segments.pop("1"), by_segments.popitem()[1] if by_segments else set()
        assert batch <= alone, where  # Alone, even shared parameters are merged by segment.


def compiled(*arguments):
    output = run(sys.executable, "-m", "tests.triton.compiling", *arguments)
    return [json.loads(line) for line in output.splitlines()]


def assert_wide_and_unspilled(kernels):
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES, kernel
        for name, widths in kernel["bits"].items() if kernel["aligned"] else ():
            # A thread stores the 8-bit outputs of the values that it has loaded together.
            is_narrow = name == "y" and re.search("bfloat16.*(int8|float8)", kernel["case"])
            assert set(widths) == {64 if is_narrow else 128}, (name, kernel)


@pytest.mark.slow
def test_the_compiler_sums_a_sample_in_one_order_whatever_the_batch():
    workloads = ["modulation", "instance 1x64x128x128 channels_last"]
    orders = {}
    for kernel in compiled("sm_90", "--batches", *workloads):
        name = kernel["kernel"].removeprefix("anynorm_")
        # A small batch merges at the start of `apply`, and a large one in a kernel of its own.
        name = "merge" if name in ("merge_apply", "merge_moments") else name
        # The others sum nothing of a sample's, or sum parameter gradients as well.
        if name in SUM_A_SAMPLE:
            orders.setdefault(name, {})[kernel["batch"]] = kernel["order"]

    assert orders.keys() == SUM_A_SAMPLE
    for name, by_batch in orders.items():
        assert by_batch[1] and by_batch[1] == by_batch[67], name


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_the_checksum_and_constants_given_at_run_time_compile(target):
    output = run(sys.executable, "-m", "tests.triton.compiling_extras", target)

    assert output.split() == ["add_checksum"] * 2 + ["anynorm_forward"]
