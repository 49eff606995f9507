"""`help()` is enough to use the library: every public name has its arguments and an example."""

import doctest
import importlib.util
import inspect
import re
import subprocess
import sys
from typing import get_args

import pytest

import anynorm
import anynorm.flax
from anynorm._dispatch.request import ActivationName, AllOptions
from anynorm._plan import activations

HAS_PYTORCH = importlib.util.find_spec("torch") is not None


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "anynorm"


def public_objects():
    """Each public function, class and method, by name.

    Doctest's own finder would miss those that set `__module__` or are imported lazily.
    """
    found = {}
    for name in sorted({*anynorm.__all__, *dir(anynorm)}):
        if name.startswith("_"):
            continue
        thing = getattr(anynorm, name)
        if inspect.ismodule(thing):
            found |= {f"{name}.{each}": getattr(thing, each) for each in thing.__all__}
        else:
            found[name] = thing
    for name, cls in list(found.items()):
        if inspect.isclass(cls):
            for attribute, method in inspect.getmembers(cls, inspect.isroutine):
                if not attribute.startswith("_") and is_ours(method):
                    found[f"{name}.{attribute}"] = method
    # An object with several names, such as an inherited method, keeps its shortest.
    names = {}
    for name in sorted(found, key=len):
        names.setdefault(found[name], name)
    return {name: thing for thing, name in names.items()}


PUBLIC = public_objects()


def test_the_search_finds_every_kind_of_public_name():
    expected = {"group_norm", "Stats", "Stats.from_rstd", "testing.assert_close"}
    if HAS_PYTORCH:
        expected |= {"verify", "nn.register", "nn.LayerNorm", "nn.LayerNorm.forward"}
    assert expected <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_every_parameter(name):
    thing = PUBLIC[name]
    prose, _, _ = (thing.__doc__ or "").partition("Example:")
    if inspect.isclass(thing) and not is_ours(thing.__init__):
        # It may refer to the class of PyTorch or Flax whose constructor it inherits.
        library = "flax.nnx" if name.startswith("flax.") else "torch.nn"
        assert any(f"`{library}.{base.__name__}`" in prose for base in thing.__mro__[1:])
        return
    headings = re.findall(r"^ +([\w*, ]+):", prose, re.MULTILINE)
    explained = {*re.findall(r"\w+", " ".join(headings)), *re.findall(r"`(\w+)`", prose)}
    assert set(inspect.signature(thing).parameters) - {"self"} <= explained


@pytest.mark.parametrize("name", anynorm.functional.__all__)
def test_each_of_the_six_functions_explains_every_option(name):
    explained = re.findall(r"^ +(\w+):", PUBLIC[name].__doc__, re.MULTILINE)
    assert AllOptions.__optional_keys__ <= set(explained)


@pytest.mark.parametrize("name", ["anynorm", *PUBLIC])
def test_a_docstring_has_an_example_that_runs(name, monkeypatch):
    # The examples must leave no setting behind for other tests.
    monkeypatch.setattr("anynorm._backends.cpu.runtime.thread_count.chosen", None)
    text = PUBLIC.get(name, anynorm).__doc__ or ""
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0)
    output = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    results = runner.run(example, out=output.append)
    assert results.attempted, "there is no example"
    assert not results.failed, "".join(output)


@pytest.mark.skipif(not HAS_PYTORCH, reason="needs PyTorch")
def test_dir_lists_the_names_that_need_pytorch_before_they_are_imported():
    program = """
import sys, anynorm
assert {"convert", "revert", "report", "verify", "nn"} <= set(dir(anynorm))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_help_works_without_pytorch():
    program = """
import sys
sys.modules["torch"] = None  # Importing it now fails, as if it were not installed.
import anynorm
assert "convert" not in dir(anynorm)
help(anynorm)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "num_groups:" in run.stdout


def test_the_annotation_and_the_help_name_the_built_in_activations():
    assert set(get_args(ActivationName)) == set(activations.BUILT_IN)
    assert set(activations.BUILT_IN) <= set(re.findall(r'"(\w+)"', anynorm.group_norm.__doc__))
