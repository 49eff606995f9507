"""PyTorch's private names are all in one file, and anynorm works without any one of them."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anynorm
from anynorm._torch import compat

SOURCE = Path(compat.__file__).read_text()
NAMES = re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCE)


def use_of(path):
    """The function of without_name.py that depends on it."""
    if path.endswith("compile_fx"):
        return "inductor"
    if f'_ranks_need("{path}")' in SOURCE:
        return "ranks"
    return "graphs" if f'_graphs_need("{path}")' in SOURCE or path == "torch:_check" else "eager"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("use", ["eager", "graphs", "inductor", "ranks"])
def test_without_any_one_name_results_are_right_and_at_most_one_warning_comes(use):
    paths = [path for path in NAMES if use_of(path) == use]
    program = Path(__file__).with_name("without_name.py")
    arguments = [sys.executable, program, json.dumps(dict.fromkeys(paths, use))]

    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    # A name that only buys speed goes without a word.
    warns = r'(_kernels_need|_graphs_need)\("{0}"|"{0}", missing'
    expected = {path: int(bool(re.search(warns.format(path), SOURCE))) for path in paths}
    assert paths and dict(map(json.loads, lines.splitlines())) == expected


def test_this_version_of_pytorch_has_every_name():
    assert [path for path in NAMES if compat._find(path) is None] == []


def test_modules_without_their_private_attributes_take_the_public_ways(monkeypatch):
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    norm = module[0]
    assert not compat.may_have_hooks(module)
    monkeypatch.delattr(torch.nn.modules.module, "_global_forward_hooks")
    bare = SimpleNamespace(
        named_parameters=norm.named_parameters,
        named_buffers=norm.named_buffers,
        named_children=module.named_children,
    )

    assert compat.may_have_hooks(module)
    assert compat.own_parameters(bare) == compat.own_parameters(norm)
    assert compat.own_buffers(bare) == compat.own_buffers(norm)
    assert compat.own_children(bare) == compat.own_children(module)


def test_no_other_file_names_a_private_part_of_pytorch():
    package = Path(anynorm.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    del trees[Path(compat.__file__)]
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    # Any private attribute that the package neither defines nor assigns must be another library's.
    own = {"_replace", "_asdict", "_fields", *(path.stem for path in trees)}
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", getattr(node, "id", None)))

    found = []
    for path, node in nodes:
        if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
            if node.attr not in own or ast.unparse(node).startswith("torch."):
                found.append((path.name, ast.unparse(node)))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            if re.match(r"(from|import) torch\b.*[. ]_[^_]", ast.unparse(node)):
                found.append((path.name, ast.unparse(node)))
        elif isinstance(node, ast.Constant) and re.match(r"torch(\.\w+)*\._[^_]", str(node.value)):
            found.append((path.name, node.value))

    assert found == []
