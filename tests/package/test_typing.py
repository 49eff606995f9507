"""What a type checker tells a user about a program that calls anynorm."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anynorm

pytest.importorskip("mypy")
pytest.importorskip("torch")

from tests.support.checkout import ROOT

PREAMBLE = """\
from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import anynorm
from anynorm import Grads, Stats

Array = NDArray[np.float32]

class Model(torch.nn.Module): ...

array: Array
wide: NDArray[np.float64]
tensor: Tensor
parameter: torch.nn.Parameter
flag: bool
"""

# Each function, with the arguments that it requires after the input.
CALLS = {
    "batch_norm": ", None, None",
    "instance_norm": "",
    "group_norm": ", 2",
    "layer_norm": ", 4",
    "rms_norm": ", 4",
    "standardize": ", (0, 1)",
}
RESULTS = {
    "": "{0}",
    ", return_sum=True": "tuple[{0}, {0}]",
    ", return_stats=True": "tuple[{0}, Stats[{0}]]",
    ", return_sum=True, return_stats=True": "tuple[{0}, {0}, Stats[{0}]]",
}
INPUTS = {"array": "Array", "tensor": "Tensor"}

ACCEPTED = [
    *(
        f"assert_type(anynorm.{function}({x}{arguments}{options}), {result.format(kind)})"
        for function, arguments in CALLS.items()
        for options, result in RESULTS.items()
        for x, kind in INPUTS.items()
    ),
    "assert_type(anynorm.backward(anynorm.layer_norm, array, array, 4), Grads[Array])",
    "assert_type(anynorm.backward(anynorm.layer_norm, tensor, tensor, 4), Grads[Tensor])",
    "assert_type(anynorm.backward(anynorm.rms_norm, tensor, tensor, 4).weight, Tensor | None)",
    "assert_type(anynorm.layer_norm(tensor, 4, return_stats=True)[1].rstd(1e-5), Tensor)",
    "assert_type(anynorm.convert(Model()), Model)",
    "assert_type(anynorm.revert(Model()), Model)",
    "assert_type(anynorm.report(Model()), str)",
    "assert_type(anynorm.nn.GroupNorm(2, 4), anynorm.nn.GroupNorm)",
    "assert_type(anynorm.nn.GroupNorm(2, 4).forward(tensor), Tensor)",
    "stock: torch.nn.GroupNorm = anynorm.nn.GroupNorm(2, 4)",
    "assert_type(anynorm.layer_norm(tensor, 4, parameter, parameter), Tensor)",
    "assert_type(anynorm.layer_norm(tensor, tensor.shape[1:]), Tensor)",
    "assert_type(anynorm.layer_norm(array, array.shape[1:], wide), Array)",
    "assert_type(anynorm.group_norm(tensor, 2, activation='silu', backend='cpu'), Tensor)",
    "assert_type(anynorm.rms_norm(tensor, [4], activation=lambda z, ops: z * z), Tensor)",
    "assert_type(anynorm.rms_norm(tensor, 4, residual=tensor, out_dtype=torch.half), Tensor)",
    "anynorm.layer_norm(tensor, 4, return_stats=flag)",
    "anynorm.testing.assert_close(array, wide)",
]

# Each line, with the error codes that mypy may give it.
BAD_CALL = {"call-overload", "arg-type", "type-var"}
REFUSED = {
    "anynorm.grup_norm(tensor)": {"attr-defined"},
    "anynorm.nn.GrupNorm(2, 4)": {"attr-defined"},
    "anynorm.group_norm(tensor, 2, activation='sliu')": BAD_CALL,
    "anynorm.group_norm(tensor, 2, backend='cuda')": BAD_CALL,
    "anynorm.group_norm(tensor, 2, activaton='silu')": {"call-overload", "call-arg"},
    "anynorm.layer_norm([1.0, 2.0], 2)": BAD_CALL,
    "anynorm.backward(anynorm.layer_norm, array, array, 4, wrt='wieght')": BAD_CALL,
    "anynorm.convert(tensor)": BAD_CALL,
    "anynorm.nn.GroupNorm('2', 4)": BAD_CALL,
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The code and message of each error in one run of mypy, by the text of its line."""
    lines = [*PREAMBLE.splitlines(), *ACCEPTED, *REFUSED]
    program = tmp_path_factory.mktemp("typing") / "program.py"
    program.write_text("\n".join(lines) + "\n")
    # With the project's directory and settings, mypy finds PyTorch in the cache of `make lint`.
    run = subprocess.run(
        [sys.executable, "-m", "mypy", str(program)],
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": os.path.relpath(Path(anynorm.__file__).parents[1], ROOT)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1, run.stdout + run.stderr  # 2 means that mypy could not check it.
    found = {}
    pattern = r"program\.py:(\d+): error: (.*?) +\[([\w-]+)\]$"
    for number, message, code in re.findall(pattern, run.stdout, re.MULTILINE):
        found.setdefault(lines[int(number) - 1], {})[code] = message
    return found


def test_a_type_checker_accepts_everyday_calls_and_finds_mistakes(errors):
    # One test, so that mypy runs once however the suite is divided among processes.
    assert {line: found for line, found in errors.items() if line not in REFUSED} == {}
    for line, codes in REFUSED.items():
        assert codes & set(errors.get(line, ())), (line, errors.get(line))


def signatures(path):
    """The name of each function in a file, with its parameters and their defaults."""
    found = set()
    for function in ast.parse(path.read_text()).body:
        if isinstance(function, ast.FunctionDef):
            arguments = function.args
            keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            own = [(k.arg, ast.unparse(v)) for k, v in keywords if not k.arg.startswith("return_")]
            names = [each.arg for each in arguments.args]
            found.add((function.name, *names, *map(ast.unparse, arguments.defaults), *own))
    return found


def test_every_overload_in_the_stub_has_the_parameters_of_its_function():
    source = Path(anynorm.functional.__file__)

    assert signatures(source.with_suffix(".pyi")) == signatures(source) != set()
