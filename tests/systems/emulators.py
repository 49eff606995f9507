"""Python for Windows under Wine, and Python for Linux on Arm under QEMU.

Each is installed on first use, with micromamba and pip, into the folder that `ANYNORM_TEST_SYSTEMS`
names (by default, `systems` in the virtual environment). They take gigabytes.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.checkout import ROOT

FOLDER = Path(os.environ.get("ANYNORM_TEST_SYSTEMS", Path(sys.prefix, "systems")))
PYTHON = "3.12"
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
# pip would choose PyTorch's dependencies for the system that it runs on, CUDA among them.
TORCH_NEEDS = "filelock typing_extensions sympy mpmath==1.3.0 networkx jinja2 markupsafe fsspec"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, **variables):
    """Its output. Wine needs pipes for its standard streams."""
    options = {"input": "", "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    done = subprocess.run(command, env=os.environ | variables, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(prefix, packages, conda_platform, wheel_platforms, torch):
    if (marker := prefix / "installed").exists():
        return
    require("micromamba")
    create = "create", "--yes", "--prefix", prefix, "--channel", "conda-forge"
    run("micromamba", *create, "--platform", conda_platform, f"python={PYTHON}")
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"]
    pip += ["--target", prefix / packages, "--python-version", PYTHON]
    pip += [f"--platform={platform}" for platform in wheel_platforms]
    run(*pip, *DEPENDENCIES)
    run(*pip, "--no-deps", torch, *TORCH_NEEDS.split())
    marker.touch()


class Windows:
    def __init__(self):
        require("wine", "wineserver")
        self.prefix = FOLDER / "windows"
        install(self.prefix, "Lib/site-packages", "win-64", ["win_amd64"], "torch==2.13.0")
        # Wine 8 aborts in the query with which `platform.machine()` uses this module.
        (self.prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)
        self.variables = {
            "WINEPREFIX": str(FOLDER / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
            "WINEPATH": f"Z:{self.prefix};Z:{self.prefix}/Library/bin",
            "PYTHONPATH": f"Z:{ROOT}/src",
            "KMP_AFFINITY": "disabled",  # Wine 8 lacks a call that Intel's OpenMP makes for it.
        }
        version = r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", "/f"
        self.run("reg", "add", *version, WINEDLLOVERRIDES="mscoree,mshtml=")

    def run(self, *command, **variables):
        return run("wine", *command, **self.variables | variables)

    def python(self, *arguments, **variables):
        return self.run(self.prefix / "python.exe", *arguments, **variables)

    def close(self):
        subprocess.run(["wineserver", "--kill"], env=os.environ | self.variables, check=False)


class Arm:
    """`QEMU_CPU` names the processor."""

    def __init__(self):
        require(
            "qemu-aarch64", "aarch64-linux-gnu-gcc"
        )  # The latter brings the system's libraries.
        self.prefix, packages = FOLDER / "arm", f"lib/python{PYTHON}/site-packages"
        wheels = [f"manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
        install(self.prefix, packages, "linux-aarch64", wheels, "torch==2.9.1")
        self.variables = {
            "QEMU_CPU": "neoverse-n1",
            "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu",
            "QEMU_SET_ENV": f"LD_LIBRARY_PATH={self.prefix}/lib",
            "PYTHONPATH": str(ROOT / "src"),
        }
        # The emulated Python starts others as `sys.executable`, which must be a program of this
        # machine's. So that is a script, whose name QEMU passes on as Python's own.
        self.script = self.prefix / "bin/emulated-python"
        python = self.prefix / f"bin/python{PYTHON}"
        self.script.write_text(f'#!/bin/sh\nexec qemu-aarch64 -0 "$0" "{python}" "$@"\n')
        self.script.chmod(0o755)

    def run(self, *command, **variables):
        return run("qemu-aarch64", *command, **self.variables | variables)

    def python(self, *arguments, **variables):
        return run(self.script, *arguments, **self.variables | variables)
