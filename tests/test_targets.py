"""Processors that the suite may not run on: the same trace must compile to their vector code."""

import re

import pytest

llvm = pytest.importorskip("llvmlite.binding")

from anynorm._backends.cpu import compiled as cpu_compile  # noqa: E402
from anynorm._backends.cpu.jit.compile import optimize  # noqa: E402
from anynorm._backends.cpu.jit.processor import probe  # noqa: E402
from anynorm._plan import planner  # noqa: E402
from anynorm._plan.problem import Problem  # noqa: E402
from anynorm._plan.request import Request  # noqa: E402
from anynorm._plan.spec import dense  # noqa: E402


@pytest.mark.parametrize(
    ("triple", "cpu", "registers"),
    [("x86_64-linux-gnu", "skylake-avx512", r"%zmm\d"), ("aarch64-linux-gnu", "generic", r"\.4s")],
)
@pytest.mark.parametrize(
    ("dtype", "order"), [("bfloat16", (0, 1, 2)), ("float16", (0, 2, 1))], ids=["rows", "columns"]
)
def test_a_kernel_is_vector_code_that_calls_no_library(triple, cpu, registers, dtype, order):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    request = Request("standardize", axes=(2,), activation="gelu")
    job = Problem(request, {"x": dense((2, 40, 40), dtype, order)}).forward(keep_stats=True)
    text, _ = cpu_compile.trace_kernel(planner.plan(job).key, probe(triple, cpu, cpu))

    module, machine = optimize(text, triple, cpu, "")
    assembly = machine.emit_assembly(module)

    assert re.search(rf"(vfmadd|fmla).*{registers}", assembly)
    assert not re.search(r"\t(callq|bl)\t", assembly)
