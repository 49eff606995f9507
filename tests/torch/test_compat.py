"""PyTorch's private names are all in one package, and results are right without them."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anynorm
from anynorm._torch import compat
from anynorm.testing import assert_close

FOLDER = Path(compat.__file__).parent
SOURCE = "".join(path.read_text() for path in sorted(FOLDER.glob("*.py")))
REQUIRED, OPTIONAL = (
    re.findall(rf'{lookup}\(\s*"(torch[\w.]*:[\w.]+)"', SOURCE) for lookup in ("require", "find")
)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_without_private_names_results_are_right_and_at_most_one_warning_comes():
    one = "torch._C._dynamo.guards:TensorGuards"
    cases = [OPTIONAL, [one], REQUIRED + OPTIONAL]
    arguments = [sys.executable, Path(__file__).with_name("without_name.py"), json.dumps(cases)]

    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    with_substitutes, without_one, without_any = map(json.loads, lines.splitlines())
    assert with_substitutes == {"warnings": [], "ranks": None}
    for outcome in (without_one, without_any):
        assert isinstance(outcome, dict), outcome
        assert len(outcome["warnings"]) == 1
        assert "this version of PyTorch lacks torch." in outcome["ranks"]
    assert "TensorGuards" in without_one["warnings"][0]


def test_without_inductor_a_graph_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(compat.compiler, "find", lambda path: None)
    x = torch.linspace(-1, 2, 40).reshape(5, 8) ** 2
    options = {"inductor": True}
    compiled = torch.compile(lambda x: anynorm.layer_norm(x, 8), backend="anynorm", options=options)
    compat.warn_once.cache_clear()

    with pytest.warns(RuntimeWarning, match="without Inductor"):
        assert_close(compiled(x), torch.nn.functional.layer_norm(x.double(), (8,)))


def test_this_version_of_pytorch_has_every_required_name():
    assert REQUIRED and compat.MISSING == []


def private_attributes_of_pytorch():
    graph = torch.fx.symbolic_trace(torch.nn.ReLU())
    owners = (
        *(torch.Tensor, torch.UntypedStorage, torch.nn.BatchNorm1d(1), torch.nn.InstanceNorm1d(1)),
        *(torch.nn.SyncBatchNorm(1), torch.autograd.Function, graph, graph.graph, torch.fx.Node),
    )
    return {name for owner in owners for name in dir(owner) if re.match(r"_[^_]", name)}


def private_uses(trees):
    """Each use of a private name that is PyTorch's, or that these files do not define."""
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    own = {"_replace", "_asdict", "_make", "_fields", "_field_defaults", "_getframe"}  # Python's.
    own.add("_meta")  # Dask documents it as the way to learn the type of an array's chunks.
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", getattr(node, "id", None)))

    theirs, found = private_attributes_of_pytorch(), []
    for name, node in nodes:
        if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
            text = ast.unparse(node)
            # A name of PyTorch's may be an attribute of our own class, but of no other object.
            is_theirs = node.attr in theirs and text != f"self.{node.attr}"
            if is_theirs or node.attr not in own or text.startswith("torch."):
                found.append((name, text))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            if re.match(r"(from|import) torch\b.*[. ]_[^_]", ast.unparse(node)):
                found.append((name, ast.unparse(node)))
        elif isinstance(node, ast.Constant) and (
            node.value in theirs or re.match(r"torch(\.\w+)*\._[^_]", str(node.value))
        ):
            found.append((name, node.value))
    return found


def test_no_other_file_names_a_private_part_of_pytorch():
    package = Path(anynorm.__file__).parent
    paths = [path for path in package.rglob("*.py") if path.parent != FOLDER]
    trees = {str(path.relative_to(package)): ast.parse(path.read_text()) for path in paths}

    assert private_uses(trees) == []


@pytest.mark.parametrize("use", ["tensor._version", "getattr(module, '_buffers')"])
def test_a_private_name_is_found_even_if_the_package_defines_it_too(use):
    assert private_uses({"file": ast.parse(f"_version = _buffers = 0\n{use}")})
