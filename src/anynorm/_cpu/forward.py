"""The forward kernel: reduce, finish, apply."""

from functools import partial

from .._plan.job import STATISTICS
from . import formula, moments
from .sweep import Factors, Position, Sweep

_TOTALS = [f"total_{name}" for name in STATISTICS]


def forward(sweep: Sweep) -> None:
    constant, activation = sweep.formula.constant, sweep.formula.activation

    def write(absorbed: bool, at: Position) -> list[Factors]:
        s = formula.summed_input(sweep, at)
        y = formula.before_activation(sweep, at, formula.standardized(sweep, at, s), absorbed)
        if activation:
            (y,) = formula.evaluate(sweep, at, activation.value, z=y)
        if "sum" in at:
            at["sum"] = s
        at["y"] = y
        return []

    for _ in sweep.tiles():
        if not constant:
            sweep.moments(lambda at: formula.summed_input(sweep, at))
        with sweep.finishing():
            if not constant:
                _finish(sweep)
            if sweep.formula.step == "forward":
                formula.fetch(sweep, statistics=constant)
                formula.derive(sweep)
                sweep.apply(partial(write, formula.absorb_parameters(sweep)))


def _finish(sweep: Sweep) -> None:
    sweep.merge(_TOTALS, moments.merge)
    sweep.fold(_TOTALS, moments.merge)
    if "mean" in sweep.frame.operands:
        with sweep.publishing():
            for entry in sweep.placed_entries(STATISTICS):
                for name, total in zip(STATISTICS, _TOTALS, strict=True):
                    entry.memory(name).store(entry.span, entry[total])
