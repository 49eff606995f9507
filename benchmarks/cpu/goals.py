"""Print the project's speed goals, and whether a run of `anynorm bench --output FILE` meets them.

python -m benchmarks.cpu.goals FILE
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from anynorm._bench import report
from anynorm._bench.cases import OUTPUTS
from anynorm._bench.results import Results, Row, like_for_like, seconds, speedup
from anynorm._plan.operands import GATES

# The least mean lead of each set. The peers gain more from 512-bit vectors than anynorm does.
_MEAN_LEADS_512_BITS = {"plain": 1.8, "fused": 2.6}
_MEAN_LEADS_NARROWER = {"plain": 2.2, "fused": 3.0}
# The rows that have one of some fusions, and their least lead over eager PyTorch.
_LANGUAGE_LEADS = (("Gated", GATES, 3.0), ("8-bit output", OUTPUTS, 4.0))
_LANGUAGE_LEAD_OVER_COMPILE = 1.5


class Goal(NamedTuple):
    text: str
    bound: float
    at_least: bool  # Otherwise the bound is an upper one.
    covers: Callable[[Row], bool]
    figure: Callable[[Row], float | None]  # None if the run lacks a time that it needs.
    mean: bool = False  # The bound is on the geometric mean. Otherwise it is on every row.


class Outcome(NamedTuple):
    goal: Goal
    figures: dict[str, float]  # By case.
    unmeasured: int  # The number of covered rows without a figure.

    @property
    def worst(self) -> str:
        return (min if self.goal.at_least else max)(self.figures, key=self.figures.__getitem__)

    @property
    def figure(self) -> float:
        mean = self.goal.mean
        return geometric_mean(self.figures.values()) if mean else self.figures[self.worst]

    def meets_bound(self, figure: float) -> bool:
        return figure >= self.goal.bound if self.goal.at_least else figure <= self.goal.bound


def goals_for(vector_bits: int) -> list[Goal]:
    mean_leads = _MEAN_LEADS_512_BITS if vector_bits >= 512 else _MEAN_LEADS_NARROWER
    return [
        *(
            Goal(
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
            Goal(
                f"{title}: lead over {peer}",
                bound,
                at_least=True,
                covers=partial(_has_any, words),
                figure=partial(speedup, allocator="warm", over=peer),
            )
            for title, words, over_eager in _LANGUAGE_LEADS
            for peer, bound in (("eager", over_eager), ("compile", _LANGUAGE_LEAD_OVER_COMPILE))
        ),
        Goal(
            "Cache- and memory-sized: lead, like for like",
            1.0,
            at_least=True,
            covers=lambda row: row["size"] != "tiny",
            figure=partial(like_for_like, allocator="warm"),
        ),
        Goal(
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
    """The outcome of each goal that covers at least one row of the run."""
    for goal in goals_for(results["machine"]["vector_bits"]):
        figures = [(row["case"], goal.figure(row)) for row in filter(goal.covers, results["rows"])]
        if figures:
            measured = {case: figure for case, figure in figures if figure}
            yield Outcome(goal, measured, sum(not figure for _, figure in figures))


def table(results: Results) -> str:
    rows = [list(_cells(outcome)) for outcome in outcomes(results)]
    return report.table(["Goal", "Bound:", "Measured:", "Outcome", "Rows", "Worst row"], rows)


def _cells(outcome: Outcome) -> Iterator[str]:
    goal, figures = outcome.goal, outcome.figures.values()
    yield from (goal.text, f"{'≥' if goal.at_least else '≤'} {goal.bound:g}x")
    if not figures:
        yield from ("", "not measured", "", "")
        return
    yield f"{outcome.figure:.2f}x"
    met = "incomplete" if outcome.unmeasured else "met"
    yield met if outcome.meets_bound(outcome.figure) else "missed"
    rows = str(len(figures))
    if not goal.mean:
        rows = f"{sum(map(outcome.meets_bound, figures))} of {rows}"
    yield f"{rows}, {outcome.unmeasured} not measured" if outcome.unmeasured else rows
    yield outcome.worst


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    try:
        results = report.load_of_cpu(parser.parse_args(argv).results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(table(results) or "No goal covers a case of this run.")


if __name__ == "__main__":
    main()
