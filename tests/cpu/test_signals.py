"""Signals, forks and the end of the process, while a kernel is being compiled."""

import signal
import subprocess
import sys
import textwrap
from contextvars import ContextVar

import pytest

from anynorm._backends.cpu.jit.helper_thread import once

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals and fork")

# `hold_compiler(send)` makes the next compilation send a signal, and go on only once `release` is
# set. So a handler that had to wait for the compiler would never run.
PRELUDE = """
import atexit, faulthandler, gc, os, signal, sys, tempfile, threading
os.environ["ANYNORM_CACHE_DIR"] = ""
import llvmlite.binding as llvm, numpy as np, anynorm

faulthandler.dump_traceback_later(100, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
x, release = np.random.default_rng(0).standard_normal((3, 8), np.float32), threading.Event()

def check(fn=anynorm.layer_norm):
    anynorm.testing.assert_close(fn(x, 8), fn(x.astype(float), 8, backend="reference"))
    print("right", flush=True)

def hold_compiler(*signals):
    emit = llvm.TargetMachine.emit_object

    def emit_later(machine, module):
        llvm.TargetMachine.emit_object = emit
        for number in signals:
            os.kill(os.getpid(), number)
        release.wait()
        return emit(machine, module)

    llvm.TargetMachine.emit_object = emit_later
"""


def run(source, status=0):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == status, done.stderr
    return done.stdout.split()


@posix
def test_handlers_run_during_a_compilation_and_none_is_lost_or_replaced():
    output = run("""
        handled = []
        signal.signal(signal.SIGTERM, lambda *_: handled.append("SIGTERM"))
        log = tempfile.TemporaryFile()
        faulthandler.register(signal.SIGTERM, log, chain=True)  # This handler is written in C.
        hold_compiler(signal.SIGINT, signal.SIGTERM)
        try:
            check()
        except KeyboardInterrupt:
            print("interrupted")
        release.set()
        check()
        before = log.tell()
        signal.raise_signal(signal.SIGTERM)
        print(*handled, log.tell() > before)
    """)

    assert output == ["interrupted", "right", "SIGTERM", "SIGTERM", "True"]


@posix
def test_a_handler_may_call_a_norm_and_fork_during_a_compilation():
    output = run("""
        def handler(*_):
            global child
            release.set()
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                signal.alarm(100)  # A child that hangs must not outlive the test.
            check(anynorm.rms_norm)

        signal.signal(signal.SIGUSR1, handler)
        hold_compiler(signal.SIGUSR1)
        check()
        os._exit(0)
    """)

    assert output == ["right"] * 4


@posix
def test_a_handler_may_call_a_norm_while_the_first_call_imports_the_back_end():
    output = run("""
        def interrupt_the_import(event, arguments):
            if event == "import" and arguments[0].endswith("store.compiled"):
                os.kill(os.getpid(), signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, lambda *_: check())
        sys.addaudithook(interrupt_the_import)
        check()
    """)

    assert output == ["right"] * 2


@posix
def test_ctrl_c_ends_the_process_without_waiting_for_the_compiler():
    assert run("hold_compiler(signal.SIGINT); check()", status=-signal.SIGINT) == []


def test_exit_handlers_and_the_last_finalizers_may_compile():
    output = run("""
        class Garbage:
            def __del__(self):
                print(sys.is_finalizing())
                check(anynorm.rms_norm)

        def leave_garbage():
            gc.set_threshold(0)  # Only the collection that Python makes as it ends will find it.
            cycle = Garbage()
            cycle.itself = cycle

        atexit.register(leave_garbage)
        atexit.register(check)
    """)

    assert output == ["right", "True", "right"]


def test_a_job_sees_its_callers_context_and_raises_its_errors_there():
    variable = ContextVar("variable")

    with pytest.raises(LookupError):
        once(variable.get)()
    variable.set("the caller's")
    assert once(variable.get)() == "the caller's"
