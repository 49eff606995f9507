"""`ANYNORM_CPU` names the processor that code is generated for."""

import os
import platform
import subprocess
import sys

import pytest

llvm = pytest.importorskip("llvmlite.binding")

from anynorm._backends.cpu.jit import instruction_sets as sets  # noqa: E402
from anynorm._backends.cpu.jit import processor  # noqa: E402

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


@pytest.mark.parametrize(
    ("triple", "cpu", "expected"),
    [
        ("x86_64-linux-gnu", "haswell", sets.AVX2),
        ("x86_64-linux-gnu", "alderlake", sets.AVX2),
        ("x86_64-linux-gnu", "x86-64-v4", sets.AVX512),
        ("x86_64-linux-gnu", "cooperlake", sets.AVX512),
        ("x86_64-linux-gnu", "icelake-server", sets.AVX512_VBMI),
        ("x86_64-pc-windows-msvc", "sapphirerapids", sets.AVX512_BF16),
        ("x86_64-apple-darwin", "znver4", sets.AVX512_BF16),
        ("aarch64-linux-gnu", "neoverse-n1", sets.NEON),
        ("aarch64-linux-gnu", "neoverse-v2", sets.NEON_BF16),
    ],
)
def test_a_name_gives_its_instruction_set(triple, cpu, expected):
    assert processor.probe(triple, cpu, "the setting") is expected


@on_x86
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pentium17", "must be LLVM's name of a processor"),
        ("apple-m1", "must be LLVM's name of a processor"),
        ("help", "must be LLVM's name of a processor"),
        ("nehalem", "must have FMA and F16C"),
        ("znver4", "needs AVX-512 with bfloat16 instructions, but this processor .* has only AVX2"),
    ],
)
def test_a_processor_that_the_host_cannot_stand_in_for_is_refused(monkeypatch, name, message):
    monkeypatch.setenv("ANYNORM_CPU", name)
    monkeypatch.setattr(processor, "runnable_instruction_sets", lambda: [sets.AVX2])

    with pytest.raises(ValueError, match=f"ANYNORM_CPU={name} {message}"):
        processor.choose_processor()


@on_x86
def test_extensions_that_the_host_lacks_are_never_used():
    # Excavator has XOP, FMA4 and TBM, and no processor since has any of them.
    script = """
import anynorm, numpy as np
from anynorm._backends.cpu.jit.compile import host
y = anynorm.layer_norm(np.array([[1, 3] * 20], np.float16), 40, eps=0, activation="relu")
print(host().cpu, host().vector_bits, y.tolist() == [[0, 1] * 20])
"""
    environment = os.environ | {"ANYNORM_CPU": "bdver4"}

    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert output.split() == ["bdver4", "256", "True"]
