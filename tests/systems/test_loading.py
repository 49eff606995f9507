"""Code for other systems, compiled here, has nothing on which LLVM's loader would abort there."""

import ctypes
import json
import platform
import struct
import sys
from inspect import unwrap

import numpy as np
import pytest

llvm = pytest.importorskip("llvmlite.binding")

import anynorm  # noqa: E402
from anynorm._backends import why_no_cpu_kernels  # noqa: E402
from anynorm._backends.cpu.jit import compile, processor  # noqa: E402
from anynorm._backends.cpu.jit.instruction_sets import AVX2, NEON  # noqa: E402
from anynorm._backends.cpu.runtime import openmp  # noqa: E402
from anynorm._backends.cpu.store import compiled  # noqa: E402
from anynorm._cli import main  # noqa: E402
from anynorm._plan import planner  # noqa: E402
from anynorm._plan.problem import Problem  # noqa: E402
from anynorm._plan.request import Request  # noqa: E402
from anynorm._plan.spec import dense  # noqa: E402
from tests.support.checkout import ROOT  # noqa: E402

from . import programs  # noqa: E402
from .emulators import run  # noqa: E402

WINDOWS = "x86_64-pc-windows-msvc", processor.Processor("alderlake", "", AVX2)
MAC = "arm64-apple-darwin23.0.0", processor.Processor("apple-m1", "", NEON)
ARM = "aarch64-unknown-linux-gnu", processor.Processor("neoverse-n1", "", NEON)
ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86"
)


def undefined_symbols(data):
    """The names that an ELF or a Mach-O object file leaves to its loader."""
    if data.startswith(ELF):
        sections = {s.name(): s.data() for s in llvm.ObjectFileRef.from_data(data).sections()}
        names, symbols = sections[b".strtab"], struct.iter_unpack("<I2xH16x", sections[b".symtab"])
    else:
        assert data.startswith(MACH_O), "LLVM loads no other format safely"
        at, symbol_table = 32, 2  # The end of the header, and the number of LC_SYMTAB.
        while (command := struct.unpack_from("<6I", data, at))[0] != symbol_table:
            at += command[1]
        _, _, start, count, strings, _ = command
        names, symbols = data[strings:], struct.iter_unpack("<IxB10x", data[start:][: 16 * count])
    undefined = [names[name:].partition(b"\0")[0] for name, section in symbols if not section]
    return [name.decode() for name in undefined if name]


@pytest.fixture
def pretend(monkeypatch):
    """Compile for another system, and collect the object files in place of loading them."""
    objects = []

    def switch(triple, target):
        compile.host()
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        monkeypatch.setenv("ANYNORM_CACHE_DIR", "")
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        for module in (compile, compiled):
            monkeypatch.setattr(module, "host", lambda: target)
            monkeypatch.setattr(module, "load_object", lambda code: objects.append(code) or 1)
        monkeypatch.setattr(compiled, "kernel", compile.once(unwrap(compiled.kernel)))
        monkeypatch.setattr(compiled, "_pool_states", {})
        return objects

    return switch


class AnyLibrary:
    def __getitem__(self, name):
        return ctypes.c_void_p(1 << 46)


def compile_everything():
    """The whole runtime, and kernels with every conversion that a processor might lack."""
    request = Request("standardize", axes=(2,), activation="gelu")
    for dtype, order in (("float16", (0, 1, 2)), ("bfloat16", (0, 2, 1))):
        problem = Problem(request, {"x": dense((2, 40, 40), dtype, order)})
        unwrap(compiled.launcher)(planner.plan(problem.forward(keep_stats=True)).key)
    unwrap(compiled.update)(("float16", "bfloat16"), True)
    unwrap(compiled.invoke)()
    unwrap(compiled.driver)()
    unwrap(compiled.pool)(0)
    for has_gnu_interface in (True, False):
        unwrap(compiled.openmp)(openmp.Runtime(AnyLibrary(), has_gnu_interface, 0))


@pytest.mark.parametrize(
    "system", [pytest.param(WINDOWS, marks=on_x86_linux), MAC, ARM], ids=["Windows", "Mac", "Arm"]
)
def test_the_format_is_loadable_and_nothing_is_called_by_name(pretend, system):
    objects = pretend(*system)
    compile_everything()

    assert len(objects) == 11
    assert {code.data[:4] for code in objects} == {MACH_O if system is MAC else ELF}
    assert [name for code in objects for name in undefined_symbols(code.data)] == []


@pytest.mark.parametrize(("system", "name"), [(MAC, "_free"), (ARM, "free")], ids=["Mac", "Arm"])
def test_a_call_by_name_would_be_noticed(pretend, system, name):
    pretend(*system)
    text = "declare void @free(ptr) define void @f(ptr %p) { call void @free(ptr %p) ret void }"

    assert undefined_symbols(compile.compile_function(text, "f").data) == [name]


@on_x86_linux
def test_a_windows_function_with_a_large_frame_runs_through_the_stack_probe(monkeypatch):
    large_frame = """define i64 @f(i64 %a, i64 %bytes) {
        %frame = alloca i8, i64 %bytes
        store volatile i64 %a, ptr %frame
        %b = load volatile i64, ptr %frame
        %sum = add i64 %b, %bytes
        ret i64 %sum
    }"""
    caller = """define i64 @f(ptr %f, i64 %a, i64 %b) {
        %result = call win64cc i64 %f(i64 %a, i64 %b)
        ret i64 %result
    }"""
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(compile.load_function(caller, "f"))
    monkeypatch.setattr(llvm, "get_process_triple", lambda: WINDOWS[0])
    code = compile.compile_function(large_frame, "f")
    address, sizes = compile.load_object(code), [8, 4096, 4097, 100_000]

    assert b"__chkstk" in code.data
    assert [call(address, 5, nbytes) - 5 for nbytes in sizes] == sizes


@on_x86_linux
def test_mach_o_code_loads_and_gives_the_same_bits(set_threads):
    # An Intel Mac has Linux's calling convention, so its code runs here.
    mac = "x86_64-apple-darwin23.0.0", "haswell"

    output = run(sys.executable, programs.__file__, "readme", *mac, ANYNORM_CPU="")

    assert json.loads(output) == programs.readme()


@pytest.mark.parametrize(
    ("triple", "features", "reason"),
    [
        ("x86_64-unknown-linux-gnu", {"avx": True, "f16c": True, "fma": False}, "lacks FMA"),
        ("aarch64-pc-windows-msvc", {}, "need an x64 build of Python"),
    ],
)
def test_where_no_kernel_can_run_calls_and_info_say_why(
    monkeypatch, request, capsys, triple, features, reason
):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    why_no_cpu_kernels.cache_clear()
    request.addfinalizer(why_no_cpu_kernels.cache_clear)

    main(["info"])

    assert reason in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=reason):
        processor.choose_processor()
    y = anynorm.layer_norm(np.array([1.0, 3.0]), 2, eps=0, backend="reference")
    assert y.tolist() == [-1, 1]


def test_the_report_of_the_benchmark_survives_a_pipe_of_windows():
    results = ROOT / "benchmarks/results/avx512.json"

    output = run(
        sys.executable, "-m", "anynorm", "bench", "--show", results, PYTHONIOENCODING="cp932"
    )

    assert "µs" in output
