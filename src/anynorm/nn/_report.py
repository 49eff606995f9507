"""What `convert` did to a model, and what has run since."""

from collections import defaultdict

from torch import nn

from ._classes import stock_class
from ._convert import adapter_of, checked, replacement
from ._fusing import Block
from ._modules import LayerNorm2d
from ._runs import left_because, runs


def report(model: nn.Module) -> str:
    """Tell which norms are converted and what they have run on, and why the others are not.

    Only eager calls are recorded, not those under `torch.compile`.

    Args:
        model: Any `torch.nn.Module`, converted or not.

    Returns:
        Text with a line for each group of modules that have the same class and outcome.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LayerNorm(8))
        >>> y = anynorm.convert(model)(torch.randn(2, 8))
        >>> print(anynorm.report(model))
        converted: 2
          2 LayerNorm (0, ...): ran on cpu
        skipped: 0
    """
    modules = dict(checked("report", model).named_modules())
    # The modules' names, by whether they are converted, their class and their description.
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for name, module in modules.items():
        cls = type(module)
        if stock_class(module) or cls is LayerNorm2d:
            parent = modules.get(name.rpartition(".")[0])
            groups[True, cls.__name__, _describe_converted(module, parent)].append(name)
        elif found := replacement(module):
            why = found if isinstance(found, str) else "convert has not been called on it"
            why = left_because(module) or why
            groups[False, cls.__name__, why].append(name)
    lines = []
    for converted, title in ((True, "converted"), (False, "skipped")):
        rows = [(*key[1:], names) for key, names in groups.items() if key[0] == converted]
        lines.append(f"{title}: {sum(len(names) for *_, names in rows)}")
        for cls_name, description, names in rows:
            where = names[0] or "the model itself"
            if len(names) > 1:
                where += ", ..."
            lines.append(f"  {len(names)} {cls_name} ({where}): {description}")
    return "\n".join(lines)


def _describe_converted(module: nn.Module, parent: nn.Module | None) -> str:
    """What the report says about a converted module."""
    adapter = adapter_of(module)
    if adapter is not None and adapter.base is Block:
        return adapter.name
    if ran := runs(module):
        description = "ran on " + " and on ".join(ran)
    elif isinstance(parent, nn.TransformerEncoderLayer):
        description = "has not run; in inference its layer's fast path never calls it"
    else:
        description = "has not run eagerly; calls under torch.compile are not recorded"
    return f"{adapter.name}; {description}" if adapter else description
