"""What `convert` or `torch.compile` did to a model, and what has run since."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from .. import compat
from ..classes import checked, stock_class
from ..compile import outcomes
from ..convert.adapters import has_own_adapter
from ..convert.conversion import adapter_of, replacement
from ..convert.modules.blocks import FusingBlock
from ..convert.modules.norms import LayerNorm2d
from ..records import Notes, known_of

# For each title, the places of the norms under it, by their kind and description.
Sections = dict[str, dict[tuple[str, str], list[str]]]

_NOT_RUN = (
    "has not run eagerly; calls under torch.compile are not recorded here, but in the report on "
    "what it returned"
)
_NOTHING_COMPILED = (
    "No norm of this model has been compiled by anynorm. That happens at a model's first call, if "
    'it is converted or compiled with backend="anynorm", and Dynamo can trace its norms.'
)
_NONE_FOUND = "The back end has found no norm that it knows in the model's graphs."
_GRAPH_BREAK = (
    "The model has a graph break, so these counts may be too low. Code behind a break is compiled "
    "once for all the modules that run it, and is listed once; norms that Dynamo runs uncompiled "
    "are not listed. torch.compile(..., fullgraph=True) shows the first break."
)
_SHARED_REGION = "A norm in a nested compile region is listed once for all calls of that region."


def report(model: Callable[..., Any]) -> str:
    """Tell which norms are converted and what they have run on, and why the others are not.

    For what `torch.compile` has returned, it also tells which norms were compiled to kernels and
    what was fused into them, and which were left to stock operators and why. That is known once
    the model has been called. If graph breaks make the counts incomplete, the text says so.

    Args:
        model: Any `torch.nn.Module`, converted or not, or a module or function that
            `torch.compile` has returned.

    Returns:
        Text with a line for each group of norms that have the same class and outcome.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LayerNorm(8))
        >>> y = anynorm.convert(model)(torch.randn(2, 8))
        >>> print(anynorm.report(model))
        converted: 2
          2 LayerNorm (0, ...): ran on cpu
        skipped: 0
    """
    compiled = compat.as_compiled(model)
    if compiled is None:
        return _text(_conversion(checked("report", cast(nn.Module, model)), _NOT_RUN))
    notes = outcomes.noted_for(compiled)
    sections = _compilation(notes)
    has_outcomes = any(sections.values())
    if isinstance(compiled.subject, nn.Module):
        conversion = _conversion(compiled.subject, "has not run eagerly")
        # The back end needs no `convert`, so it is no news that a model has not had one.
        if conversion["converted"] or not has_outcomes:
            sections |= conversion
    if notes is None:
        return f"{_NOTHING_COMPILED}\n{_text(sections)}"
    lines = [_text(sections)] if has_outcomes else [_NONE_FOUND, _text(sections)]
    if notes.has_graph_break:
        lines.append(_GRAPH_BREAK)
    if notes.has_shared_region:
        lines.append(_SHARED_REGION)
    return "\n".join(lines)


def _conversion(model: nn.Module, not_run: str) -> Sections:
    modules = dict(model.named_modules())
    converted, skipped = defaultdict(list), defaultdict(list)
    for name, module in modules.items():
        cls, where = type(module), name or "the model itself"
        if isinstance(module, nn.Sequential) and not has_own_adapter(module):
            continue  # The lines of its norms tell what is fused.
        if _is_block_without_norm(module):
            continue
        if stock_class(module) or cls is LayerNorm2d:
            parent = modules.get(name.rpartition(".")[0])
            converted[cls.__name__, _describe_converted(module, parent, not_run)].append(where)
        elif found := replacement(module):
            why = found if isinstance(found, str) else "convert has not been called on it"
            skipped[cls.__name__, known_of(module).left_because or why].append(where)
    return {"converted": converted, "skipped": skipped}


def _is_block_without_norm(module: nn.Module) -> bool:
    """Its norm may be excluded, or folded into a convolution, as by Ultralytics' `fuse`."""
    return isinstance(module, FusingBlock) and not any(map(stock_class, module.children()))


def _compilation(notes: Notes | None) -> Sections:
    sections: Sections = {"fused": defaultdict(list), "left": defaultdict(list)}
    for outcome in notes.outcomes if notes else ():
        groups = sections["fused" if outcome.is_kernel else "left"]
        groups[outcome.norm, outcome.words].append(outcome.where)
    return sections


def _text(sections: Sections) -> str:
    lines = []
    for title, groups in sections.items():
        lines.append(f"{title}: {sum(map(len, groups.values()))}")
        for (kind, description), places in groups.items():
            where = places[0] if len(places) == 1 else f"{places[0]}, ..."
            lines.append(f"  {len(places)} {kind} ({where}): {description}")
    return "\n".join(lines)


def _describe_converted(module: nn.Module, parent: nn.Module | None, not_run: str) -> str:
    """What the report says about a converted module."""
    adapter = adapter_of(module)
    if adapter is not None and adapter.base is FusingBlock:
        return adapter.name
    if ran := sorted(known_of(module).ran):
        description = "ran on " + " and on ".join(ran)
    elif isinstance(parent, nn.TransformerEncoderLayer):
        description = "has not run; in inference its layer's fast path never calls it"
    else:
        description = not_run
    return f"{adapter.name}; {description}" if adapter else description
