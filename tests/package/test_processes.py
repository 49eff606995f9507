"""Imports, threads, forks and the command line, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from anynorm import layer_norm
from tests.support import noise

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def python(*arguments, timeout=300):
    # With PyTorch's default wait policy, as users have it.
    environment = {name: text for name, text in os.environ.items() if name != "OMP_WAIT_POLICY"}
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(source):
    return python("-c", textwrap.dedent(source)).strip()


def test_numpy_arrays_need_neither_pytorch_nor_triton():
    imported = script("""
        import sys, numpy as np
        from anynorm import *

        x = np.arange(400_000, dtype=np.float32).reshape(2, -1)
        testing.assert_close(layer_norm(x, 200_000), layer_norm(x, 200_000, backend="reference"))
        backward(layer_norm, x, x, 200_000)
        print(sorted({"torch", "triton"} & set(sys.modules)))
    """)

    assert imported == "[]"


def test_ml_dtypes_is_imported_only_for_a_bfloat16_array():
    output = script("""
        import sys, numpy as np, anynorm

        x = anynorm.layer_norm(np.ones((2, 8), np.float32), 8)
        print("ml_dtypes" in sys.modules, anynorm.layer_norm(x, 8, out_dtype="bfloat16").dtype)
    """)

    assert output == "False bfloat16"


def under_load(program, modules, **options):
    return python(
        Path(__file__).parents[1] / "support/under_load.py", program, *modules.split(), **options
    )


@linux
@pytest.mark.parametrize("modules", ["anynorm", "torch anynorm", "anynorm torch"])
@pytest.mark.slow
def test_threads_fork_spawn_ctrl_c_and_exit_change_no_bit_and_never_hang(modules):
    outcomes = dict(map(str.split, under_load("life", modules).splitlines()))

    assert outcomes == dict.fromkeys(["threads", "fork", "spawn", "interrupts", "exit"], "True")


@linux
def test_running_out_of_memory_is_an_ordinary_error_and_spoils_nothing(monkeypatch):
    # Otherwise glibc goes on in the address space that it reserved for the compiler's thread.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    *errors, right_at_last = under_load("starved", "anynorm").splitlines()

    assert any("scratch memory" in error for error in errors)
    assert any("for an array" in error for error in errors)
    assert right_at_last == "True"


def test_a_first_call_may_come_after_the_main_thread_has_ended():
    output = script("""
        import threading, numpy as np, anynorm

        def late():
            threading.main_thread().join()
            print(anynorm.layer_norm(np.ones((64, 1024), np.float32), 1024).max())

        threading.Thread(target=late).start()
    """)

    assert output == "0.0"


def test_a_process_ends_only_once_a_daemon_thread_has_left_the_compiler():
    output = script("""
        import atexit, os, threading, time

        # This runs after the handlers that are registered later, and needs the thread to go on.
        atexit.register(lambda: [entered.acquire() for _ in range(3)])
        os.environ["ANYNORM_CACHE_DIR"] = ""
        import llvmlite.binding as llvm, numpy as np, anynorm

        x, entered = np.ones((2, 8), np.float32), threading.Semaphore(0)
        anynorm.layer_norm(x, 8)
        emit = llvm.TargetMachine.emit_object

        def emit_slowly(machine, module):
            os.write(1, b"(")
            entered.release()
            time.sleep(0.2)
            data = emit(machine, module)
            os.write(1, b")")
            return data

        def compile_for_ever():
            for terms in range(1, 500):
                anynorm.layer_norm(x, 8, activation=lambda z, m: sum([z] * terms))

        llvm.TargetMachine.emit_object = emit_slowly
        threading.Thread(target=compile_for_ever, daemon=True).start()
    """)

    assert output.startswith("()()()")
    assert output.endswith(")")


@linux
@pytest.mark.slow
def test_a_loaded_kernel_keeps_less_than_200_kb():
    kept = script("""
        import gc, os, numpy as np, anynorm

        def resident_after(gains):
            for gain in gains:  # One kernel and one launcher each.
                x = np.ones((2, 8, 8, 8), np.float32)
                activation = lambda z, m: sum([z] * gain)
                options = {"channel_axis": (1, -1)[gain % 2], "activation": activation}
                anynorm.group_norm(x, 2, **options)
            gc.collect()
            anynorm.empty_cache()
            _, resident, of_files = map(int, open("/proc/self/statm").read().split()[:3])
            return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")

        os.environ["ANYNORM_CACHE_DIR"] = ""
        # The median leaves out what the compiler takes once.
        readings = [resident_after(range(gain, gain + 4)) for gain in range(2, 26, 4)]
        print(int(np.median(np.diff(readings)) / 4))
    """)

    assert int(kept) < 200_000


@pytest.mark.only("cpu")
def test_an_output_too_large_to_allocate_raises_its_librarys_error(backend):
    x = backend.array(noise((1, 64)))
    x = x.expand(1 << 50, 64) if backend.is_torch else np.broadcast_to(x, (1 << 50, 64))

    with pytest.raises(RuntimeError if backend.is_torch else MemoryError, match="allocate"):
        backend(layer_norm, x, 64)


@pytest.mark.slow
@linux
def test_a_million_calls_over_ever_new_shapes_leave_memory_flat():
    output = under_load("million", "torch anynorm", timeout=3600)
    print(output)  # For `pytest -rP`.
    readings = np.array(output.split(), int).reshape(5, 2)

    # 6,144 new shapes and 614,400 calls follow the second reading.
    blocks, nbytes = readings.max(0) - readings[1]
    assert blocks < 6144
    assert nbytes < 614_400


def test_info_tells_the_machine_and_the_versions():
    lines = {line[:14].strip(): line[14:] for line in python("-m", "anynorm", "info").splitlines()}

    assert lines["vector width"] in ("128 bits", "256 bits", "512 bits")
    assert int(lines["threads"]) >= 1
    assert all(
        lines[label] for label in ("anynorm", "CPU", "cache", "GPU", "numpy", "llvmlite", "torch")
    )


def test_a_first_call_leaves_the_names_of_semaphores_alone():
    output = script("""
        from multiprocessing.synchronize import SemLock

        before = dict(vars(SemLock))
        import numpy as np, anynorm

        anynorm.layer_norm(np.ones((64, 1024), np.float32), 1024)
        print(anynorm.get_num_threads() > 0, dict(vars(SemLock)) == before)
    """)

    assert output == "True True"


@linux
def test_only_a_process_that_a_fork_has_made_counts_as_one():
    output = script("""
        import os

        if child := os.fork():
            os.waitpid(child, 0)
        from anynorm import _system

        print(_system.forks)
    """)

    assert output.split() == ["1", "0"]
