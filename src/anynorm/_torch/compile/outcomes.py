"""What became of each norm under `torch.compile`, for `report`.

Outcomes are noted while a graph is compiled, so they cost nothing when it runs.
"""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..._plan.problem import Problem
from .. import compat
from ..records import EXCLUDED, RECORDS, Notes, Outcome, known_of, record_of

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
_SYNTAX = ("getattr", "L", "G", *compat.CHILD_REGISTRIES, "__self__")


def is_excluded(node_meta: Mapping[str, Any]) -> bool:
    # Dynamo keys the modules around a node by their `id`, with "@" and a count for later calls.
    keys = {key.partition("@")[0] for key in node_meta.get("nn_module_stack") or ()}
    records = (RECORDS.get(int(key)) for key in keys if key.isdigit())
    return any(record and record.left_because == EXCLUDED for record in records)


def note(node_meta: Mapping[str, Any], is_kernel: bool, norm: str, words: str) -> None:
    """Note the outcome for the norm at a node of Dynamo's graph."""
    outcome = Outcome(is_kernel, norm, words, _where(node_meta), node_meta.get("stack_trace") or "")
    for notes in _open_notes():
        notes.outcomes[outcome] = None


def note_graph(ends_at_break: bool, has_shared_region: bool) -> None:
    """Note that our back end has been given a graph, with norms or without."""
    for notes in _open_notes():
        notes.has_graph_break |= ends_at_break
        notes.has_shared_region |= has_shared_region


def _open_notes() -> list[Notes]:
    """The notes on whatever is being compiled."""
    found = []
    for subject, backend in compat.being_compiled():
        own = record_of(subject).compiled
        notes = next((each for each in own if each.backend == backend), None)
        if notes is None:
            own.append(notes := Notes(backend, _structure(subject)))
        notes.has_graph_break |= compat.is_behind_graph_break()
        found.append(notes)
    return found


def noted_for(compiled: compat.Compiled) -> Notes | None:
    # Dynamo gives a module the graphs of an earlier one like it, without compiling again.
    structure = _structure(compiled.subject)
    alike = [
        n for each in list(RECORDS.values()) for n in each.compiled if n.structure == structure
    ]
    for notes in (*known_of(compiled.subject).compiled, *reversed(alike)):
        if notes.backend == compiled.backend:
            return notes
    return None


def fused_into(problem: Problem) -> str:
    """What a call does beyond the norm, in the order in which it does so."""
    request, specs = problem.request, problem.specs
    steps = [name for name in ("pre_gate", "pre_add", "mask", "segments") if name in specs]
    if request.half is not None:
        steps.append("coefficients")
    if request.weight_offset:
        steps.append("weight_offset")
    if "residual" in specs:
        steps.append("residual")
    if request.activation is not None:
        steps.append(request.activation if isinstance(request.activation, str) else "activation")
    if "gate" in specs:
        steps.append("gate")
    return "with " + ", ".join(steps) if steps else "alone"


def _structure(subject: Any) -> Hashable:
    if isinstance(subject, torch.nn.Module):
        return tuple((name, id(type(module))) for name, module in subject.named_modules())
    return getattr(subject, "__code__", id(subject))


def _where(node_meta: Mapping[str, Any]) -> str:
    for path, _ in reversed((node_meta.get("nn_module_stack") or {}).values()):
        # Dynamo spells a path as Python, such as "getattr(L['self'].blocks, '0')._modules['norm']".
        words = [w for w in re.findall(r"\w+", path) if w not in _SYNTAX]
        if len(words) > 1:
            return ".".join(words[1:])
    frames = re.findall(r'File "(.+)", line (\d+)', node_meta.get("stack_trace") or "")
    for file, line in reversed(frames):
        if not file.startswith(_LIBRARIES):
            return f"{Path(file).name}:{line}"
    return "the model itself"
