"""Installs into fresh environments outside the checkout. They need the package index.

    ANYNORM_TEST_PYTHONS=a/bin/python:b/bin/python pytest -m slow tests/package/test_install.py

The default is the Python that runs the tests. Each must have PyTorch, and lends its packages to the
one environment that needs it: a fresh copy could be gigabytes of CUDA.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.checkout import ROOT, blocks

pytestmark = pytest.mark.slow

PYTHONS = os.environ.get("ANYNORM_TEST_PYTHONS", sys.executable).split(os.pathsep)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXAMPLES = blocks(ROOT / "README.md", "python")

# Every step of a call that a dependency's version could break.
KERNELS = """
import importlib.resources, ml_dtypes, numpy as np, anynorm
assert "site-packages" in anynorm.__file__
assert importlib.resources.files(anynorm).joinpath("py.typed").is_file()
assert importlib.resources.files(anynorm).joinpath("functional.pyi").is_file()
anynorm.set_num_threads(2)
for dtype in np.float32, np.float16, ml_dtypes.bfloat16:
    x = np.random.default_rng(0).standard_normal((3, 30, 61, 30)).astype(dtype)
    for axis in 1, -1:
        results = [
            (anynorm.group_norm(x, 3, **options, backend=backend),
             anynorm.backward(anynorm.group_norm, x, x, 3, **options, backend=backend).input)
            for options in [{"activation": "silu", "channel_axis": axis, "mask": x > -2}]
            for backend in ("cpu", "reference")
        ]
        anynorm.testing.assert_close(results[0][0], results[1][0])
        anynorm.testing.assert_close(results[0][1], results[1][1], gradient=True)
"""
TRAINING = """
import copy, torch, anynorm
nn = torch.nn
stock = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.GroupNorm(2, 8))
x, dy = torch.randn(4, 3, 34, 34), torch.randn(4, 8, 32, 32)
converted = anynorm.convert(copy.deepcopy(stock))
compiled = torch.compile(copy.deepcopy(stock), backend="anynorm")
results = [
    (y := model(x), torch.autograd.grad(y, next(model.parameters()), dy), list(model.buffers()))
    for model in (stock, converted, compiled)
]
for result in results[1:]:
    torch.testing.assert_close(result, results[0], rtol=1e-3, atol=1e-3)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, path, python):
        self.path = path
        run(python, "-m", "venv", path / "venv")

    def run(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return run(self.path / "venv/bin" / program, *arguments, cwd=self.path, env=variables)

    def install(self, *requirements):
        self.run("pip", "install", "--no-compile", *requirements)

    def check(self, has_torch):
        info = self.run("anynorm", "info")
        print(info)
        assert bool(re.search("torch +not installed", info)) != has_torch
        examples = [each for each in EXAMPLES if has_torch or "import torch" not in each]
        for program in "\n".join(examples), KERNELS, *[TRAINING] * has_torch:
            self.run("python", "-c", program)
        peers = ["eager"] * has_torch
        bench = "--quick", "--rounds", "1", "--case", "layer 64x256", "--peers", *peers
        assert "64x256" in self.run("anynorm", "bench", *bench)

    def check_export(self):
        self.run("python", "-m", "anynorm", "export", "-o", "c", "--norm", "group")
        source = ROOT / "examples/group_norm.c"
        run("cc", source, "-Ic", "-Lc", "-lanynorm", "-lm", "-o", "example", cwd=self.path)
        assert "dweight" in run(self.path / "example")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit of its own, so that building leaves nothing in the checkout."""
    path = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"]:
        run("git", *command, cwd=path)
    return path


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    path = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", path, repository)
    return next(path.glob("anynorm-*-py3-none-any.whl"))


def test_the_readme_has_an_example_for_numpy_alone_and_one_for_pytorch():
    assert {"import torch" in example for example in EXAMPLES} == {False, True}


@pytest.mark.parametrize("python", PYTHONS)
def test_the_wheel_works_with_numpy_alone(tmp_path, wheel, python):
    environment = Environment(tmp_path, python)
    environment.install(wheel)
    environment.check(has_torch=False)
    environment.check_export()


def test_a_git_url_works_with_the_oldest_dependencies(tmp_path, repository):
    environment = Environment(tmp_path, PYTHONS[0])
    oldest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    environment.install(f"git+{repository.as_uri()}", *oldest)
    environment.check(has_torch=False)
    environment.check_export()


def test_the_wheel_works_with_the_flax_extra_and_with_dask(tmp_path, wheel):
    environment = Environment(tmp_path, PYTHONS[0])
    environment.install(f"{wheel}[flax]", "dask[array]", "xarray")
    for page in ("jax.md", "zscore.md"):
        program = "\n".join(blocks(ROOT / "docs" / page, "python"))
        environment.run("python", "-W", "error::RuntimeWarning", "-c", program)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_git_url_works_with_pytorch(tmp_path, repository, python):
    environment = Environment(tmp_path, python)
    (packages,) = environment.path.glob("venv/lib/*/site-packages")
    lent = run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))")
    (packages / "lent.pth").write_text(lent)
    environment.install(f"git+{repository.as_uri()}")
    environment.check(has_torch=True)
