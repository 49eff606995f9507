"""Generated code can be read: in `ANYNORM_DUMP_DIR`, and in tracebacks."""

import gc
import linecache
import re
import traceback
from inspect import unwrap

import numpy as np
import pytest

import anynorm
from anynorm._symbolic.routine import Routine
from tests.support import assert_same_bits, noise


@pytest.fixture
def run_anew(monkeypatch, fresh_calls):
    """Make a call as a new process would, which finds its kernel on disk if it is there."""
    pytest.importorskip("llvmlite")
    from anynorm._backends.cpu.jit.compile import once
    from anynorm._backends.cpu.store import compiled

    def run():
        monkeypatch.setattr(compiled, "kernel", once(unwrap(compiled.kernel)))
        fresh_calls()
        return anynorm.layer_norm(noise((3, 40)), 40, noise(40), noise(40))

    return run


def routine_of(*constants, names=()):
    """A routine that divides 1 by its first value, and returns that with the `constants`."""
    routine = Routine(static=True)
    values = routine.unpack(max(len(names), 1), "values")
    routine.name(dict(zip(names or ["divisor"], values, strict=True)))
    result = routine.evaluate("int(1 / {})", values[0]), *values[1:], *constants
    return routine.function(result, "divide")


def text_of(function):
    return "".join(linecache.getlines(function.__code__.co_filename))


def test_a_stored_kernel_is_dumped_too_and_each_text_only_once(run_anew, tmp_path, monkeypatch):
    folder = tmp_path / "new/dump"
    monkeypatch.setenv("ANYNORM_CACHE_DIR", str(tmp_path / "cache"))
    expected = run_anew()
    monkeypatch.setenv("ANYNORM_DUMP_DIR", str(folder))

    assert_same_bits(run_anew(), expected)
    run_anew()

    assert len(list(folder.iterdir())) == 3
    [routine], [text] = folder.glob("*.py"), folder.glob("forward.rows.float32.*.ll")
    assert re.search(r"invoke\(words, \(bias, weight, x, y\)\)", routine.read_text())
    assert not re.search(r"\b[vc]\d+\b", routine.read_text())
    for name in ("%x_hat.", "%mean.", "%weight.", "\nchunks.loop."):
        assert name in text.read_text()
    assert not re.search(r"%v\d+\b", text.read_text())
    assert "chunks.loop" in text.with_suffix(".s").read_text()


def test_names_change_no_machine_instruction():
    pytest.importorskip("llvmlite")
    from anynorm._backends.cpu.jit import compile, names
    from anynorm._backends.cpu.store.compiled import trace_kernel
    from anynorm._plan import planner
    from anynorm._plan.problem import Problem
    from anynorm._plan.request import Request
    from anynorm._plan.spec import dense

    problem = Problem(Request("standardize", axes=(2,)), {"x": dense((2, 40, 40), "float32")})
    key = planner.plan(problem.forward(keep_stats=True)).key
    cpu, features, instruction_set = compile.host()

    def machine_code():
        text, _ = trace_kernel(key, instruction_set)
        module, machine = compile.optimize(text, compile.loadable_triple(), cpu, features)
        return machine.emit_object(module)

    with names.wanted():
        named = machine_code()
    assert named == machine_code()


def test_a_bad_folder_is_refused_by_name_before_anything_is_written(
    tmp_path, monkeypatch, fresh_calls
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYNORM_DUMP_DIR", str(tmp_path / "file/dump"))
    out = np.zeros((3, 40), np.float32)

    with pytest.raises(OSError, match=r"ANYNORM_DUMP_DIR is .*file.dump"):
        anynorm.rms_norm(noise((3, 40)), 40, out=out)
    assert not out.any()


def test_a_traceback_shows_a_routines_line_and_its_label():
    with pytest.raises(ZeroDivisionError) as caught:
        routine_of()([0], {})

    last = traceback.extract_tb(caught.tb)[-1]
    assert last.filename.startswith("<anynorm divide.")
    assert last.line.endswith("= int(1 / divisor)")


def test_a_text_is_kept_only_as_long_as_a_routine_has_it():
    first, second = routine_of(24), routine_of(24)
    file_name = first.__code__.co_filename

    del first
    gc.collect()
    assert "24" in text_of(second)
    del second
    assert file_name not in linecache.cache


def test_a_users_text_stays_out_of_a_routine():
    class UsersClass:
        pass

    constants = "users_string", UsersClass, UsersClass(), lambda: 0, np.dtype([("users", "f")])
    function = routine_of(*constants)

    assert function([1], {}) == (1, *constants)
    assert "users" not in text_of(function).lower()


def test_a_name_hides_nothing_that_the_routine_needs():
    names = ["int", "values", "None", "two words", "MISFITS", "c0"]

    assert routine_of(float, names=names)([1, 2, 3, 4, 5, 6], {}) == (1, 2, 3, 4, 5, 6, float)


def test_numbers_reach_a_routine_exactly():
    numbers = 0.1, -0.0, 5e-324, float("inf"), float("nan"), (), (3,), (1, (2.5, None)), 1 << 70

    assert repr(routine_of(*numbers)([1], {})) == repr((1, *numbers))


def test_a_routine_is_named_after_its_function_and_has_the_names_of_its_parameters():
    x = noise((3, 40))
    out = np.empty_like(x)
    anynorm.rms_norm(x, 40, eps=0.25, out=out)
    out.flags.writeable = False

    with pytest.raises(ValueError) as caught:
        anynorm.rms_norm(x, 40, eps=0.25, out=out)

    frames = traceback.extract_tb((caught.value.__context__ or caught.value).__traceback__)
    [file_name] = [each.filename for each in frames if each.filename.startswith("<anynorm ")]
    assert file_name.startswith("<anynorm rms_norm.")
    assert "eps == 0.25" in "".join(linecache.getlines(file_name))
