"""The C library, as far as one norm shows it. `test_everywhere.py` has the rest."""

import math
import os
import re
import subprocess

import numpy as np
import pytest

import anynorm
from anynorm._cli import main
from anynorm._export.header import header
from anynorm._export.interface import NORMS, functions
from anynorm._export.target import Target, find_target
from tests.support import assert_same_bits
from tests.support.checkout import ROOT, blocks

from .cases import LARGE, PATTERNS, Case, cases
from .conftest import GROUP_NORM
from .library import WARNINGS, link

FORWARD, BACKWARD = GROUP_NORM
SIZES = 3, 2, 5, 35
both = pytest.mark.parametrize("function", GROUP_NORM, ids=["forward", "backward"])


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_example_prints_the_bits_that_python_computes(exported):
    example = ROOT / "examples/group_norm.c"
    x, dy = (np.arange(2 * 35 * 6).reshape(2, 35, 6) * k % 101 / np.float32(8) for k in (37, 59))
    x, dy, weight = x.astype("f4") + 1000, dy.astype("f4") - 6, 1 + np.arange(6, dtype="f4") / 4
    arguments = x, 2, weight, -weight
    y, stats = anynorm.group_norm(*arguments, channel_axis=-1, return_stats=True)
    saved = anynorm.Stats.from_rstd(stats.mean, stats.rstd(1e-5), 1e-5)
    grads = anynorm.backward(anynorm.group_norm, dy, *arguments, channel_axis=-1, saved=saved)

    lines = [line.split() for line in output(link(exported, example)).splitlines()]

    expected = {"y": y, "dx": grads.input, "dweight": grads.weight, "dbias": grads.bias}
    assert [name for name, *_ in lines] == list(expected)
    for name, *numbers in lines:
        assert_same_bits(np.array(numbers, np.float32), expected[name].ravel(), name)


@both
def test_sizes_of_1_and_null_operands_give_pythons_bits(library, function):
    for case in cases(function, PATTERNS, each=3):
        case.check(library)


@both
def test_large_sizes_are_cut_as_python_cuts_them(library, function):
    for case in cases(function, LARGE, each=1):
        case.check(library)


@both
@pytest.mark.parametrize("sizes", [(0, 2, 5, 35), (3, 2, 0, 35), (3, 2, 5, 0)])
def test_an_empty_input_gives_what_python_gives_and_may_be_null(library, function, sizes):
    case = Case(function, sizes, 0)
    case.check(library)
    del case.arrays["x"]
    assert library.call(function, case.arrays, case.scalars)[0] == 0


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("function", "name", "host"),
    [(FORWARD, "y", "x"), (BACKWARD, "dx", "x"), (BACKWARD, "dx", "dy")],
)
def test_a_result_may_replace_an_input(library, function, name, host, layout):
    Case(function, LARGE[1], layout).check(library, inside={name: (host, 0)})


@both
@pytest.mark.parametrize(
    ("status", "wrong"),
    [
        *((2, {name: -1}) for name in ("batch", "channels", "size")),
        (2, {"batch": -(2**63)}),
        (2, {"batch": 2**32, "size": 2**32}),  # The product wraps around to 0.
        (2, {"batch": 0, "size": 2**62}),
        *((3, {"groups": groups}) for groups in (0, -2, 3, 20)),
        (3, {"channels": 0, "groups": 2**62}),
        *((4, {"layout": layout}) for layout in (-1, 2)),
        *((5, {"eps": eps}) for eps in (-1e-5, 0, 9e-17, math.inf, math.nan)),
    ],
    ids=str,
)
def test_a_bad_number_is_refused_before_anything_is_written(library, function, status, wrong):
    case = Case(function, SIZES, 0)
    assert library.call(function, case.arrays, case.scalars | wrong)[0] == status


@both
def test_the_least_eps_gives_pythons_bits(library, function):
    Case(function, SIZES, 0, eps=1e-16).check(library)


@pytest.mark.parametrize(
    ("function", "name"),
    [(FORWARD, "x"), (FORWARD, "y"), *((BACKWARD, name) for name in ("x", "dy", "mean", "rstd"))],
)
def test_a_missing_array_is_refused(library, function, name):
    case = Case(function, SIZES, 0)
    del case.arrays[name]
    assert library.call(function, case.arrays, case.scalars)[0] == 1


@pytest.mark.parametrize(
    ("function", "inside"),
    [
        (FORWARD, {"y": ("x", 4)}),
        (FORWARD, {"y": ("x", -4)}),
        (FORWARD, {"rstd": ("mean", 0)}),
        (FORWARD, {"weight": ("y", 4 * math.prod(SIZES) - 4)}),
        (BACKWARD, {"dweight": ("weight", 0)}),
        (BACKWARD, {"dbias": ("dweight", 36)}),
    ],
)
def test_an_overlap_is_refused(library, function, inside):
    case = Case(function, SIZES, 0)
    assert library.call(function, case.arrays, case.scalars, inside=inside)[0] == 7


@both
def test_any_allocation_may_fail_and_nothing_is_written_or_leaked(library, function):
    case = Case(function, SIZES, 1, absent=("mean", "rstd"))
    found = [library.call(function, case.arrays, case.scalars, mallocs=n)[0] for n in range(4)]
    assert found == ([8, 8, 0, 0] if function is FORWARD else [8, 8, 8, 0])


def test_only_the_functions_are_public_and_only_libc_is_needed(exported):
    lines = output("nm", "--extern-only", exported / "libanynorm.a").splitlines()
    kinds = {name: kind for *_, kind, name in (line.split() for line in lines if " " in line)}

    assert {name for name in kinds if kinds[name] != "U"} == {FORWARD.name, BACKWARD.name}
    assert {name for name in kinds if kinds[name] == "U"} <= {"malloc", "free", "memset", "memcpy"}


def test_the_library_links_into_a_shared_one_from_cpp_and_unused_kernels_drop_out(exported):
    (exported / "user.cpp").write_text(f'#include "anynorm.h"\nauto f = {FORWARD.name};')
    flags = (
        "-shared",
        "-fPIC",
        "-Wl,--no-undefined,--fatal-warnings,--gc-sections,--exclude-libs=ALL",
    )
    files = exported / "user.cpp", exported / "libanynorm.a"

    output("c++", *WARNINGS[1:], *flags, *files, "-o", exported / "user.so")

    assert "forward_rows" in (symbols := output("nm", exported / "user.so"))
    assert "backward" not in symbols


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "i686-linux-gnu"], "--target i686-linux-gnu must be a 64-bit triple"),
        (["--target", "arm64-macos"], "--target arm64-macos must be a 64-bit triple"),
        (["--target", "x86_64-linux-gnu", "--cpu", "zen"], "--cpu zen must be LLVM's name"),
        (["--target", "aarch64-linux-gnu", "--cpu", "haswell"], "--cpu haswell must be LLVM's"),
        (["--target", "x86_64-linux-gnu", "--cpu", "ivybridge"], "must have FMA and F16C"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["export", "-o", str(tmp_path / "out"), *flags])
    assert not os.listdir(tmp_path)


def test_the_manual_declares_what_the_header_does(tmp_path):
    declarations = "\n".join(blocks(ROOT / "docs/c.md", "c"))
    declared = functions(NORMS, ["float32"], [None, "relu"], residual=True)
    text = header(declared, Target("any", "any"), openmp=False)
    (tmp_path / "both.c").write_text(text + declarations)

    output("cc", *WARNINGS, "-fsyntax-only", tmp_path / "both.c")

    assert all(f"int {name}(" in text for name in re.findall(r"int (\w+)\(", declarations))


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("aarch64-linux-gnu", "ELF"),
        ("arm64-apple-macosx12.0", "MachO"),
        ("x86_64-w64-mingw32", "COFF"),
    ],
)
def test_a_triple_as_compilers_spell_it_gives_its_systems_object_format(triple, expected):
    assert find_target(triple, None).object_format == expected
