"""The Triton source that people read: its names, and the files that it is dumped to."""

import re
import runpy

import pytest
import torch

from anynorm import layer_norm
from anynorm._backends.triton import device
from anynorm._backends.triton.codegen.readable import rewrite
from tests.support import noise

from .counted import ALL, Case


def codes(case):
    return [kernel.code for kernel, _ in case.kernels(device.H100_PROCESSORS)]


def test_a_kernel_reads_like_its_formula():
    forward, backward, _ = codes(Case("layer", (16, 512, 128), None, "bfloat16"))

    assert "    x_hat = centered * rstd\n" in forward.text
    assert "    y = tl.fma(x_hat, weight, bias)\n" in forward.text
    assert "    g = dz * weight\n" in backward.text


@pytest.mark.parametrize("case", ALL[::3], ids=str)
def test_every_value_has_a_name_of_its_own(case):
    for code in codes(case):
        # An accumulator is the only value that is assigned again, and then from itself.
        names = re.findall(r"^ +(\w+) = (?!\1 \+|tl\.maximum\(\1,)", code.text, re.MULTILINE)
        names += [parameter.variable for parameter in code.parameters]

        assert len(names) == len(set(names))
        assert not re.search(r"\bv\d+\b", code.text)


def test_equal_kernels_have_equal_text_however_often_they_are_traced():
    """Python rewrites the bytecode of a function that is called often."""
    cases = [Case("layer", (rows, 512, 768), None, "float32") for rows in range(16, 48)]

    assert len({code.text for case in cases for code in codes(case)[:2]}) == 2


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("v1 = a + b; v2 = v1 * c", "y = (a + b) * c"),
        ("v1 = a + b; v2 = c + v1", "y = c + (a + b)"),
        ("v1 = a + b; v2 = v1 * v1", "a_2 = a + b; y = a_2 * a_2"),
        ("v1 = -a; v3 = -b; v2 = v3 - v1", "a_2 = -a; y = -b - a_2"),
        ("v1 = -a; for v2 in b:;     f(v1)", "a_2 = -a; for y in b:;     f(a_2)"),
    ],
)
def test_a_value_is_written_where_it_is_used_only_if_no_operation_moves(statements, expected):
    text = rewrite(statements.replace("; ", "\n"), {"v2": "y"}, ["a", "b", "c"])

    assert text == expected.replace("; ", "\n")


@pytest.mark.only("triton")
@pytest.mark.interpreter
def test_each_distinct_kernel_is_dumped_once_as_a_module(
    backend, fresh_calls, monkeypatch, tmp_path
):
    def private_activation(private_value, m):
        private_product = 1.7 * private_value
        return private_value * m.sigmoid(private_product)  # Neither name may reach the kernel.

    monkeypatch.setenv("ANYNORM_DUMP_DIR", str(tmp_path))
    for name in ("_function", "_load"):  # Other tests may have compiled these kernels.
        monkeypatch.setattr(device, name, getattr(device, name).__wrapped__)
    for rows, dtype in ((3, torch.float32), (5, torch.float32), (3, torch.float16)):
        x = backend.array(noise((rows, 24))).to(dtype)
        backend(layer_norm, x, 24, activation=private_activation)

    files = sorted(tmp_path.glob("*.triton.py"))
    assert [file.name.split(".")[:3] for file in files] == [
        ["forward", "float16", "x+y"],
        ["forward", "float32", "x+y"],
    ]
    for file in files:
        assert "anynorm_forward" in runpy.run_path(file)
        assert "private" not in file.read_text()
