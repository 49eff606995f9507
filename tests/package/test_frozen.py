"""Tools that freeze an application find modules by their import statements."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import anynorm

PACKAGE = Path(anynorm.__file__).parent

APPLICATION = """
import anynorm, numpy as np
print(anynorm.layer_norm(np.array([[1.0, 3.0]]), 2).round().tolist())
"""


def test_the_library_imports_none_of_its_modules_by_a_string():
    sources = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    found = {path for path, text in sources.items() if re.search("import_module|__import__", text)}

    # The benchmark starts its workers with `python -m`, which a frozen application lacks anyway.
    assert found <= {PACKAGE / "_bench/worker.py"}


@pytest.mark.slow
def test_an_application_frozen_by_pyinstaller_runs(tmp_path):
    pytest.importorskip("PyInstaller")
    (tmp_path / "app.py").write_text(APPLICATION)
    unused = "torch", "triton", "jax", "scipy", "onnx", "onnxruntime", "setuptools", "PIL", "mypy"
    options = [f"--paths={PACKAGE.parent}", *(f"--exclude-module={name}" for name in unused)]
    freeze = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", *options, "app.py"]
    subprocess.run(freeze, cwd=tmp_path, check=True)

    output = subprocess.check_output([tmp_path / "dist/app/app"], text=True)

    assert output.strip() == "[[-1.0, 1.0]]"
