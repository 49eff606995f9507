"""Other systems give this one's bits, in emulators. The manual says what the tests need."""

import json
import platform
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.checkout import ROOT

from .emulators import Arm, Windows, require, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86"
    ),
]

PROGRAMS = Path(__file__).with_name("programs.py")
APPLE = "arm64-apple-darwin23.0.0"
LIKE_APPLE = "max,pauth=off,sve=off"  # QEMU's processor.


@pytest.fixture(scope="module")
def windows():
    system = Windows()
    yield system
    system.close()


@pytest.fixture(scope="module")
def arm():
    return Arm()


@pytest.fixture(params=["windows", "arm"])
def system(request):
    return request.getfixturevalue(request.param)


@cache
def here(program):
    return json.loads(run(sys.executable, PROGRAMS, program))


def check_kernels(system, *pretended, **variables):
    for program, expected in (("kernels", "kernels"), ("second_process", "readme")):
        output = system.python(PROGRAMS, program, *pretended, **variables)
        assert json.loads(output) == here(expected)


@pytest.mark.parametrize("cpu", ["native", "haswell", "alderlake", "skylake-avx512"])
def test_windows_gives_the_same_bits(windows, cpu):
    if "avx512" in cpu and "avx512bw" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs AVX-512")

    check_kernels(windows, ANYNORM_CPU=cpu)


@pytest.mark.parametrize("cpu", ["cortex-a72", "max"])
def test_linux_on_arm_gives_the_same_bits(arm, cpu):
    check_kernels(arm, QEMU_CPU=cpu)


def test_mach_o_code_for_a_mac_gives_the_same_bits(arm):
    check_kernels(arm, APPLE, "apple-m1", QEMU_CPU=LIKE_APPLE)


def test_a_converted_model_trains_on_pytorchs_threads(system):
    assert json.loads(system.python(PROGRAMS, "pytorch")) == here("pytorch")


def test_mach_o_code_runs_on_pytorchs_threads(arm):
    output = arm.python(PROGRAMS, "pytorch", APPLE, "apple-m1", QEMU_CPU=LIKE_APPLE)

    assert json.loads(output) == here("pytorch")


def test_info_bench_and_cache_work(system, tmp_path):
    def command(*arguments):
        return system.python("-m", "anynorm", *arguments, ANYNORM_CACHE_DIR=str(tmp_path))

    results = tmp_path / "results.json"
    race = "--case", "layer 64x512", "--rounds", "1", "--peers", "eager", "--output", results
    report = command("bench", *race)
    (row,) = json.loads(results.read_text())["rows"]

    assert "64x512" in report
    assert "failure" not in json.dumps(row)
    assert {"anynorm", "eager", "limit"} <= set(row["contenders"])
    assert "≥" in command("bench", "--show", ROOT / "benchmarks/results/avx512.json")
    assert "vector width" in (info := command("info"))
    assert "(0 files" not in info
    assert command("cache", "clear").startswith("Removed")
    assert not list(tmp_path.glob("kernels/*"))


@pytest.fixture(scope="module")
def example_here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    run(sys.executable, "-m", "anynorm", "export", "-o", folder, "--norm", "group")
    return run(link("cc", folder))


def link(compiler, folder):
    source, program = ROOT / "examples/group_norm.c", folder / "example.exe"
    run(compiler, source, f"-I{folder}", f"-L{folder}", "-lanynorm", "-lm", "-o", program)
    return program


def test_a_library_exported_on_arm_runs_there(arm, tmp_path, example_here):
    arm.python("-m", "anynorm", "export", "-o", tmp_path, "--norm", "group")

    assert arm.run(link("aarch64-linux-gnu-gcc", tmp_path)) == example_here


@pytest.mark.parametrize("flags", [[], ["--target", "x86_64-w64-mingw32"]], ids=["own", "mingw"])
def test_a_library_exported_on_windows_runs_there(windows, tmp_path, example_here, flags):
    require(compiler := "x86_64-w64-mingw32-gcc")
    windows.python("-m", "anynorm", "export", "-o", tmp_path, "--norm", "group", *flags)

    assert windows.run(link(compiler, tmp_path)) == example_here


def test_info_says_why_an_x86_without_fma_runs_no_kernel():
    require("qemu-x86_64")

    info = run("qemu-x86_64", "-cpu", "SandyBridge", sys.executable, "-m", "anynorm", "info")

    assert "no kernel can run, since this processor (sandybridge) lacks FMA or F16C" in info
