"""Processors that the suite may not run on: the same trace must compile to their vector code."""

import re

import pytest

llvm = pytest.importorskip("llvmlite.binding")

from anynorm._backends.cpu.jit.compile import optimize  # noqa: E402
from anynorm._backends.cpu.jit.processor import probe  # noqa: E402
from anynorm._backends.cpu.store import compiled as cpu_compile  # noqa: E402
from anynorm._plan import planner  # noqa: E402
from anynorm._plan.problem import Problem  # noqa: E402
from anynorm._plan.request import Request  # noqa: E402
from anynorm._plan.spec import dense  # noqa: E402

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


def assembly_for(triple, cpu, dtype, order):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    request = Request("standardize", axes=(2,), activation="gelu")
    job = Problem(request, {"x": dense((2, 40, 40), dtype, order)}).forward(keep_stats=True)
    text, _ = cpu_compile.trace_kernel(planner.plan(job).key, probe(triple, cpu, cpu))
    module, machine = optimize(text, triple, cpu, "")
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("triple", "cpu", "registers"), [(X86, "skylake-avx512", r"%zmm\d"), (ARM, "generic", r"\.4s")]
)
@pytest.mark.parametrize(
    ("dtype", "order"), [("bfloat16", (0, 1, 2)), ("float16", (0, 2, 1))], ids=["rows", "columns"]
)
def test_a_kernel_is_vector_code_that_calls_no_library(triple, cpu, registers, dtype, order):
    assembly = assembly_for(triple, cpu, dtype, order)

    assert re.search(rf"(vfmadd|fmla).*{registers}", assembly)
    assert not re.search(r"\t(callq|bl)\t", assembly)


@pytest.mark.parametrize(
    ("triple", "cpu", "used", "unused"),
    [
        (X86, "haswell", ["vpblendw", "vpmaskmovd"], "zmm"),
        (X86, "skylake-avx512", [r"vpermw.*\{z\}", r"vmovdqu16\t%zmm.*\{%k"], "bf16"),
        (X86, "sapphirerapids", [r"vpermb.*\{z\}", "vcvtne2ps2bf16", "vfpclassps"], "vpmaskmov"),
        (ARM, "neoverse-n1", ["shll2", "uzp2"], "bfcvt"),
        (ARM, "neoverse-v2", ["shll2", "bfcvtn2"], "uqsub"),
    ],
)
def test_bfloat16_moves_in_the_targets_own_instructions(triple, cpu, used, unused):
    assembly = assembly_for(triple, cpu, "bfloat16", (0, 1, 2))

    assert [pattern for pattern in used if not re.search(pattern, assembly)] == []
    assert unused not in assembly
