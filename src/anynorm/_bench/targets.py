"""The project's speed targets, and whether a run meets them."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from .._plan.operands import GATES
from .cases import OUTPUTS
from .results import Results, Row, like_for_like, seconds, speedup

# The least mean lead of each set. The peers gain more from 512-bit vectors than anynorm does.
_MEAN_LEADS_512_BITS = {"plain": 1.8, "fused": 2.6}
_MEAN_LEADS_NARROWER = {"plain": 2.2, "fused": 3.0}
# The rows that have one of some fusions, and their least lead over eager PyTorch.
_LANGUAGE_LEADS = (("Gated", GATES, 3.0), ("8-bit output", OUTPUTS, 4.0))
_LANGUAGE_LEAD_OVER_COMPILE = 1.5


class Target(NamedTuple):
    text: str
    bound: float
    at_least: bool  # Otherwise the bound is an upper one.
    covers: Callable[[Row], bool]
    figure: Callable[[Row], float | None]  # None if the run lacks a time that it needs.
    mean: bool = False  # The bound is on the geometric mean. Otherwise it is on every row.


class Outcome(NamedTuple):
    target: Target
    figures: dict[str, float]  # By case.
    unmeasured: int  # The number of covered rows without a figure.

    @property
    def worst(self) -> str:
        return (min if self.target.at_least else max)(self.figures, key=self.figures.__getitem__)

    @property
    def figure(self) -> float:
        mean = self.target.mean
        return geometric_mean(self.figures.values()) if mean else self.figures[self.worst]

    def meets_bound(self, figure: float) -> bool:
        return figure >= self.target.bound if self.target.at_least else figure <= self.target.bound


def targets_for(vector_bits: int) -> list[Target]:
    mean_leads = _MEAN_LEADS_512_BITS if vector_bits >= 512 else _MEAN_LEADS_NARROWER
    return [
        *(
            Target(
                f"`{name}` rows: mean lead",
                bound,
                at_least=True,
                covers=partial(_is_large_and_in, name),
                figure=partial(speedup, allocator="warm"),
                mean=True,
            )
            for name, bound in mean_leads.items()
        ),
        *(
            Target(
                f"{title}: lead over {peer}",
                bound,
                at_least=True,
                covers=partial(_has_any, words),
                figure=partial(speedup, allocator="warm", over=peer),
            )
            for title, words, over_eager in _LANGUAGE_LEADS
            for peer, bound in (("eager", over_eager), ("compile", _LANGUAGE_LEAD_OVER_COMPILE))
        ),
        Target(
            "Cache- and memory-sized: lead, like for like",
            1.0,
            at_least=True,
            covers=lambda row: row["size"] != "tiny",
            figure=partial(like_for_like, allocator="warm"),
        ),
        Target(
            "Memory-sized: time with the default allocator over the warm one",
            1.1,
            at_least=False,
            covers=lambda row: row["size"] == "memory",
            figure=_default_over_warm,
        ),
    ]


def _is_large_and_in(set_name: str, row: Row) -> bool:
    return row["set"] == set_name and row["size"] != "tiny"


def _has_any(words: tuple[str, ...], row: Row) -> bool:
    return row["size"] != "tiny" and any(word in row["fused"] for word in words)


def _default_over_warm(row: Row) -> float | None:
    default, warm = seconds(row, "anynorm", "default"), seconds(row, "anynorm", "warm")
    return default / warm if default and warm else None


def outcomes(results: Results) -> Iterator[Outcome]:
    """The outcome of each target that covers at least one row of the run."""
    for target in targets_for(results["machine"]["vector_bits"]):
        figures = [
            (row["case"], target.figure(row)) for row in filter(target.covers, results["rows"])
        ]
        if figures:
            measured = {case: figure for case, figure in figures if figure}
            yield Outcome(target, measured, sum(not figure for _, figure in figures))
