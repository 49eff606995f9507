"""Imports, threads, forks and the command line, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest


def python(*arguments):
    # With PyTorch's default wait policy, as users have it.
    environment = {name: text for name, text in os.environ.items() if name != "OMP_WAIT_POLICY"}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, env=environment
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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("imports", "wrap"),
    [
        ("anynorm", "np.asarray"),
        ("torch, anynorm", "torch.from_numpy"),
        ("anynorm, torch", "np.asarray"),
    ],
)
def test_a_child_forked_after_threaded_work_gives_the_same_result(imports, wrap):
    status = script(f"""
        import {imports}
        import os, signal, numpy as np

        anynorm.set_num_threads(3)
        x = {wrap}(np.random.default_rng(0).random((1024, 1024), np.float32))
        run = lambda: np.asarray(anynorm.layer_norm(x, 1024))
        before = run()
        if (child := os.fork()) == 0:
            signal.alarm(60)  # A child that hangs must not outlive the test.
            os._exit(0 if np.array_equal(run(), before) else 1)
        print(os.waitpid(child, 0)[1], np.array_equal(run(), before))
    """)

    assert status == "0 True"


@pytest.mark.parametrize(
    ("imports", "wrap"), [("sys", "np.asarray"), ("torch", "torch.from_numpy")]
)
def test_many_python_threads_may_call_at_once_from_the_first_call_on(imports, wrap):
    same = script(f"""
        import {imports}, threading, numpy as np, anynorm
        from concurrent.futures import ThreadPoolExecutor

        anynorm.set_num_threads(2)
        # One shape, so the threads share a call; one statistic, so it needs scratch memory.
        rng = np.random.default_rng(0)
        inputs = [rng.random((1, 4, 100_000), np.float32) + i for i in range(8)]
        start = threading.Barrier(len(inputs))

        def run(x):
            y, stats = anynorm.group_norm({wrap}(x), 1, return_stats=True)
            dx = anynorm.backward(anynorm.group_norm, y, {wrap}(x), 1, saved=stats).input
            return np.asarray(y).tobytes(), np.asarray(dx).tobytes()

        def hammer(x):
            start.wait()
            return {{run(x) for _ in range(10)}}

        with ThreadPoolExecutor(len(inputs)) as pool:
            print(list(pool.map(hammer, inputs)) == [{{run(x)}} for x in inputs])
    """)

    assert same == "True"


def test_info_tells_the_machine_and_the_versions():
    lines = {line[:14].strip(): line[14:] for line in python("-m", "anynorm", "info").splitlines()}

    assert lines["vector width"] in ("128 bits", "256 bits", "512 bits")
    assert int(lines["threads"]) >= 1
    assert all(lines[label] for label in ("anynorm", "CPU", "GPU", "numpy", "llvmlite", "torch"))
