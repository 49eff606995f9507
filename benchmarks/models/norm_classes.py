"""Build every norm class of the installed model libraries, and tell what `convert` does with it.

    python -m benchmarks.models.norm_classes [--all] [LIBRARY ...]

A class counts if it is a module named like a norm, or derived from one of PyTorch's, and its own
code takes a statistic. Blocks that leave this to a child do not count. Each class that `convert`
takes is then verified against its stock self, on other weights and inputs than the probe's, and
again with each of its switches flipped. Then each of its attributes is changed after `convert`,
which must have its stock effect. The exit status is 1 if a class is wrong.

PyTorch Geometric is examined only if it is named, as `torch_geometric`.
"""

import argparse
import ast
import contextlib
import copy
import importlib
import importlib.util
import inspect
import itertools
import logging
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import nn

import anynorm
import examples.model_libraries  # noqa: F401 (it makes most of them importable)
from anynorm._torch.convert.probe.examples import example

LIBRARIES = ("transformers", "diffusers", "timm", "torchvision", "monai")
NAMED_LIKE_A_NORM = re.compile(r"[Nn]orm(?!al)|RMS|GRN")
TAKES_A_STATISTIC = re.compile(
    r"(?<!self)\.(rsqrt|sqrt_?|var|(vector_)?norm|normalize)\(|(?<!self\.)\b\w+_(norm|rms|std)(2d)?\("
    r"|pow\(\w+, -0\.5\)"
)
# These divide by something else than the deviation, root mean square or L2 norm of their input.
OTHER_FORMULAS = {
    "EvoNorm": "it divides one function of the input by a statistic of another",
    "CumulativeGroupNorm": "each step has the statistics of all the steps up to it",
    "HYV4.*UnweightedRMSNorm": "it returns only the reciprocal of the root mean square",
}
TAKEN, LEFT, OTHER, WRONG = "taken", "left", "of another formula", "WRONG"
DELETED = object()
CHANGES = Counter()  # How many were tried, and how many the converted module ignored.


def norm_classes(library):
    """Only the files that define such a class are imported."""
    root = Path(importlib.util.find_spec(library).origin).parent
    for path in sorted(root.rglob("*.py")):
        names = [
            name
            for name, bases in re.findall(r"^class (\w+)\((.*)\):", path.read_text("utf-8"), re.M)
            if NAMED_LIKE_A_NORM.search(name + bases)
        ]
        # Transformers generates its models from the modular files, which no model imports.
        if not names or path.name.startswith("modular_"):
            continue
        dotted = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        try:
            module = importlib.import_module(dotted)
        except Exception as error:
            print(f"{dotted} needs more than is installed: {error}"[:150], file=sys.stderr)
            continue
        for cls in (getattr(module, name) for name in names):
            if inspect.isclass(cls) and issubclass(cls, nn.Module) and computes_a_norm(cls):
                yield cls


def computes_a_norm(cls):
    if cls.forward is nn.Module.forward:
        return False
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if base.__module__.startswith("torch.nn."):
            return bool(NAMED_LIKE_A_NORM.search(base.__name__))
        methods = [each for each in vars(base).values() if inspect.isfunction(each)]
        for method in methods:
            if method.__name__ in ("forward", "_norm"):
                code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(method))))
                if TAKES_A_STATISTIC.search(code):
                    return True
    return False


def examine(cls):
    """The category of the class's default module, unless another is wrong, and words on it."""
    variants = [{}]
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        if isinstance(parameter.default, bool):
            variants.append({name: not parameter.default})
        elif name == "data_format":
            variants.append({name: "channels_first"})
    found = [examine_module(cls, given) for given in variants]
    return next((each for each in found if each[0] == WRONG), found[0])


def examine_module(cls, given):
    torch.manual_seed(0)
    stock = example(cls, **given)
    ours = stock and anynorm.convert(copy.deepcopy(stock))
    if type(ours) is cls or stock is None:
        for pattern, words in OTHER_FORMULAS.items():
            if re.search(pattern, cls.__name__):
                return OTHER, words
        if stock is None:
            return LEFT, "this script cannot build it"
        skipped = anynorm.report(ours).partition("skipped")[2]
        words = re.search(r"\(the model itself\): (.*)", skipped)
        return LEFT, words[1] if words else "it has children that a plain norm has not"
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    for inputs in accepted_inputs(stock):
        ours = anynorm.convert(copy.deepcopy(stock))
        ours(*inputs)
        if words := re.search(r"\): (.*); ran on cpu", anynorm.report(ours)):
            try:
                anynorm.verify(stock, *inputs)
            except AssertionError as error:
                return WRONG, str(error)
            if ignored := ignored_changes(stock, inputs):
                return WRONG, f"it ignores a later change of {', '.join(ignored)}"
            return TAKEN, words[1]
    return LEFT, "it is converted, but took its stock forward on every input that was tried"


def ignored_changes(stock, inputs):
    """The changes after which a converted module and the stock one give different results."""
    attributes = {n: v for n, v in vars(stock).items() if n not in vars(nn.Module())}
    attributes |= stock._parameters | stock._buffers | stock._modules
    ignored = []
    for name, value in ({"weight": None, "bias": None} | attributes).items():
        for other in (*other_values(value), *([DELETED] if name in attributes else [])):
            modules = copy.deepcopy(stock), anynorm.convert(copy.deepcopy(stock))
            expected, found = (result_after(each, name, other, inputs) for each in modules)
            CHANGES["tried"] += 1
            if not are_alike(found, expected):
                CHANGES["ignored"] += 1
                ignored.append(f"{name} to {'nothing' if other is DELETED else other!r:.30}")
    return ignored


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value * 2]
    if isinstance(value, float):
        return [value + 0.25, None]
    if isinstance(value, str):
        return [each for each in ("channels_first", "channels_last", "sigmoid") if each != value]
    if isinstance(value, tuple | list):
        return [type(value)([5, *value])]
    if isinstance(value, torch.Tensor):
        doubled = value.detach() * 2
        return [None, nn.Parameter(doubled) if isinstance(value, nn.Parameter) else doubled]
    if isinstance(value, nn.Module):
        return [None, nn.Softsign()]
    return [nn.Parameter(torch.linspace(1, 2, 64))] if value is None else []


def result_after(module, name, value, inputs):
    """The output after the change, or None if the module refuses that or the call."""
    try:
        if value is DELETED:
            delattr(module, name)
        else:
            setattr(module, name, copy.deepcopy(value))
        with torch.no_grad():
            return module(*inputs)
    except Exception:
        return None


def are_alike(found, expected):
    if found is None or expected is None:
        return found is expected
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def accepted_inputs(stock):
    """Arguments on which the stock module runs, with a gate first. Values span eight decades."""
    shapes = [(6, 5, 64), (6, 64, 5), (6, 4, 4, 64), (6, 64, 5, 3), (6, 64, 3, 5, 2)]
    if "batch" in inspect.signature(stock.forward).parameters:  # Its rows are the nodes of graphs.
        batch = torch.arange(6).repeat_interleave(5)
        x = torch.randn(30, 64) * torch.logspace(-6, 2, 6)[batch, None]
        yield [x.requires_grad_(), batch]
    for shape, second in itertools.product(shapes, ("gate", None, "embedding")):
        sizes = torch.logspace(-6, 2, 6).view(6, *[1] * (len(shape) - 1))
        others = {"gate": [torch.randn(shape)], "embedding": [torch.randn(6, 64)], None: []}[second]
        inputs = [each.requires_grad_() for each in (torch.randn(shape) * sizes, *others)]
        with contextlib.suppress(Exception):
            copy.deepcopy(stock)(*inputs).sum().backward()
            yield inputs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("libraries", nargs="*", default=LIBRARIES, metavar="LIBRARY")
    parser.add_argument("--all", action="store_true", help="name every class that is taken too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)  # One of MONAI's norms logs every call.
    found = {category: defaultdict(list) for category in (TAKEN, LEFT, OTHER, WRONG)}
    for library in arguments.libraries:
        for cls in norm_classes(library):
            category, words = examine(cls)
            found[category][words].append(f"{library}.{cls.__name__}")
        print(library, sys.modules[library].__version__)
    counts = {category: sum(map(len, groups.values())) for category, groups in found.items()}
    for category, groups in found.items():
        print(f"\n{category}: {counts[category]}")
        for words, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            if category == TAKEN and not arguments.all and len(names) > 2:
                names = [*names[:2], "..."]
            print(f"  {len(groups[words])} {words}: {', '.join(names)}")
    taken, total = counts[TAKEN], sum(counts.values())
    norms = total - counts[OTHER]
    print(f"\nTaken: {taken} of the {norms} classes that compute a norm, or {taken / norms:.1%}.")
    print(f"With those of another formula: {taken} of {total}, or {taken / total:.1%}.")
    print(f"Changes after convert: {CHANGES['tried']} tried, {CHANGES['ignored']} ignored.")
    print(f"Wrong: {counts[WRONG]}.")
    sys.exit(1 if counts[WRONG] else 0)


if __name__ == "__main__":
    main()
