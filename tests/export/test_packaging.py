"""The example is built with CMake and with pkg-config, from a folder that has been moved."""

import os
import shlex
import shutil
import subprocess

import pytest

from anynorm import __version__
from anynorm._cli import main
from tests.support.checkout import ROOT, blocks

from .library import link

EXAMPLE = ROOT / "examples/group_norm.c"
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
needs_pkg_config = pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")


def output(*command, **environment):
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def moved(exported, parent):
    for path in exported.iterdir():
        if path.suffix in (".pc", ".cmake"):
            assert str(exported) not in path.read_text()
    return shutil.copytree(exported, parent / "third party" / "norms")


def with_cmake(library, project, language="C"):
    """The manual's own project."""
    (text,) = blocks(ROOT / "docs/c.md", "cmake")
    source = {"C": "group_norm.c", "CXX": "group_norm.cpp"}[language]
    text = text.replace("LANGUAGES C", f"LANGUAGES {language}").replace("group_norm.c", source)
    project.mkdir()
    (project / "CMakeLists.txt").write_text(text)
    shutil.copy(EXAMPLE, project / source)
    output("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={library}")
    output("cmake", "--build", project / "build")
    return output(project / "build/group_norm")


def with_pkg_config(library, program):
    flags = output("pkg-config", "--cflags", "--libs", "anynorm", PKG_CONFIG_PATH=str(library))
    output("cc", EXAMPLE, *shlex.split(flags), "-o", program)
    return output(program)


@needs_cmake
def test_cmake_builds_the_example(exported, tmp_path):
    library = moved(exported, tmp_path)
    assert with_cmake(library, tmp_path / "project") == output(link(library, EXAMPLE))


@needs_pkg_config
def test_pkg_config_builds_the_example(exported, tmp_path):
    library = moved(exported, tmp_path)
    assert with_pkg_config(library, tmp_path / "program") == output(link(library, EXAMPLE))
    version = output("pkg-config", "--modversion", "anynorm", PKG_CONFIG_PATH=str(library))
    assert version.strip() == __version__


@needs_cmake
def test_cmake_compares_versions_and_may_find_the_package_again(exported, tmp_path):
    wanted = {"": 1, "0.0.1": 1, f"{__version__} EXACT": 1, f"0...{__version__}": 1}
    wanted |= {"99": 0, "0.0.1 EXACT": 0, "0...0.0.1": 0, f"0...<{__version__}": 0}
    lines = ["cmake_minimum_required(VERSION 3.19)", "project(versions LANGUAGES NONE)"]
    for version in wanted:
        lines.append(f'find_package(anynorm {version} QUIET PATHS "{exported}")')
        lines.append('message(STATUS "found ${anynorm_FOUND}")')
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))

    said = output("cmake", "-S", tmp_path, "-B", tmp_path / "build").splitlines()

    assert [int(line[-1]) for line in said if line.startswith("-- found")] == [*wanted.values()]


@pytest.mark.slow
@needs_cmake
@needs_pkg_config
def test_both_bring_openmp_along(tmp_path):
    main(["export", "-o", str(tmp_path / "first"), "--norm", "group", "--openmp"])
    library = moved(tmp_path / "first", tmp_path)
    shutil.rmtree(tmp_path / "first")
    expected = output(link(library, EXAMPLE, "-fopenmp"))

    assert with_pkg_config(library, tmp_path / "program") == expected
    for language in ("C", "CXX"):
        assert with_cmake(library, tmp_path / language, language) == expected
