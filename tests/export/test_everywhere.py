"""Every function of the C library, and other processors. Each export takes up to a minute."""

import itertools
import platform
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from anynorm._cli import main
from anynorm._export.interface import NORMS, functions
from tests.support import DTYPES

from .cases import LARGE, PATTERNS, Case, cases
from .library import Library, link_runner

pytestmark = pytest.mark.slow

ARM = "aarch64-linux-gnu"
# Between them: every norm and dtype, each elementary function, the slope, and a residual.
SELECTIONS = [
    (NORMS, "float32", None, False),
    (["group", "rms"], "bfloat16", "silu", False),
    (["batch"], "float16", "leaky_relu", False),
    (["layer"], "float64", "gelu", False),
    (["instance"], "float32", "tanh", True),
    (["rms"], "float32", None, True),
]


def describe(selection):
    return "{1}-{2}".format(*selection) + ("-residual" if selection[3] else "")


selections = pytest.mark.parametrize("selection", SELECTIONS, ids=describe)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs binutils for x86")


def export(directory, selection, *flags):
    norms, dtype, activation, residual = selection
    chosen = "--norm", *norms, "--dtype", dtype, "--activation", activation or "none"
    main(["export", "-o", str(directory), *chosen, *flags, *(["--residual"] if residual else [])])
    return functions(norms, [dtype], [activation], residual)


def hard_cases(function):
    """Values that send the kernels down their paths for a poor pivot, overflow and underflow."""
    scales = [0, 1e-6, 1e3] if function.dtype == "float16" else [0, 1e-30, 1e30]
    for layout, sizes in itertools.product((0, 1), [(3, 2, 5, 35), LARGE[0]]):
        yield Case(function, sizes, layout, mean=1e4)
        for scale in scales:
            case = Case(function, sizes, layout)
            case.arrays["x"] = (case.arrays["x"] * scale).astype(DTYPES[function.dtype])
            yield case


def check_all(library, each, shapes=LARGE):
    for function in library.functions:
        small, large = cases(function, PATTERNS, each), cases(function, shapes, each=1)
        for case in itertools.chain(small, large, hard_cases(function)):
            case.check(library)


@selections
def test_every_function_gives_pythons_bits(tmp_path, selection):
    exported = export(tmp_path, selection)
    with Library(exported, link_runner(tmp_path, exported)) as library:
        check_all(library, each=None)


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which(f"{ARM}-gcc")),
    reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)
@pytest.mark.parametrize(
    ("selection", "cpu"),
    [
        *(pytest.param(each, "generic", id=describe(each)) for each in SELECTIONS),
        pytest.param(SELECTIONS[1], "neoverse-v2", id="bfloat16-instructions"),
    ],
)
def test_aarch64_gives_the_bits_of_this_processor(tmp_path, selection, cpu):
    exported = export(tmp_path, selection, "--target", ARM, "--cpu", cpu)
    runner = link_runner(tmp_path, exported, "-static", compiler=f"{ARM}-gcc")
    with Library(exported, "qemu-aarch64", runner) as library:
        check_all(library, each=2, shapes=LARGE[:3])


def test_openmp_uses_its_threads_and_changes_no_bit(tmp_path, monkeypatch):
    exported = export(tmp_path, (["group"], "float32", None, False), "--openmp", "--cpu", "native")
    runner = link_runner(tmp_path, exported, "-fopenmp")
    for threads in (1, 2, 7):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        with Library(exported, runner) as library:
            for function in exported:
                for case in cases(function, LARGE, each=1):
                    case.check(library)
            with open(f"/proc/{library.pid}/status") as status:
                assert f"Threads:\t{threads}\n" in status.read()


def test_dx_may_replace_an_input_though_it_keeps_dz(tmp_path):
    chosen = export(tmp_path, (["group"], "float32", "silu", False))
    function = next(each for each in chosen if each.mode == "backward")

    with Library(chosen, link_runner(tmp_path, chosen)) as library:
        for layout, host in itertools.product((0, 1), ("x", "dy")):
            Case(function, LARGE[1], layout).check(library, inside={"dx": (host, 0)})


def test_one_library_holds_several_dtypes_and_activations(tmp_path):
    dtypes, activations = ["float32", "float16"], ["none", "leaky_relu"]
    flags = "--norm", "rms", "--dtype", *dtypes, "--activation", *activations
    main(["export", "-o", str(tmp_path), *flags])
    exported = functions(["rms"], dtypes, [None, "leaky_relu"])

    with Library(exported, link_runner(tmp_path, exported)) as library:
        for function in exported:
            (case := Case(function, (3, 2, 5, 35), 1)).check(library)
        steep = case.scalars | {"negative_slope": float("inf")}
        assert library.call(case.function, case.arrays, steep)[0] == 6


@pytest.fixture(scope="module", params=SELECTIONS, ids=describe)
def avx512(request, tmp_path_factory):
    path, target = tmp_path_factory.mktemp("avx512"), "x86_64-linux-gnu"
    return path, export(path, request.param, "--target", target, "--cpu", "x86-64-v4")


@on_x86
def test_every_kernel_for_avx512_computes_in_512_bit_registers(avx512):
    listing = subprocess.check_output(["objdump", "-d", avx512[0] / "libanynorm.a"], text=True)

    kernel = r"<(?:forward|backward|moments)_\w+>:\n(.*?)(?:\n\n|\Z)"
    kernels = re.findall(kernel, listing, re.DOTALL)
    assert len(kernels) > 20
    assert all(re.search(r"(vfmadd|vmul|vadd).*%zmm", each) for each in kernels)


@on_x86
@pytest.mark.skipif(not find_spec("bochscpu"), reason="needs bochscpu-python 0.3.1")
def test_avx512_gives_the_bits_of_this_processor(avx512):
    (path, exported), here = avx512, Path(__file__).parent
    bare = "-ffreestanding", "-fno-stack-protector", "-static", "-nostdlib", "-Wl,--entry=main"
    runner = link_runner(path, exported, here / "bare.c", *bare)
    with Library(exported, sys.executable, here / "bochs.py", runner) as library:
        check_all(library, each=2, shapes=LARGE[:2])
