"""The forward kernel: reduce, finish, apply."""

from functools import partial

from ...._plan.operands import STATISTICS
from . import formula, moments
from .places import Position, Total
from .sweep import Factors, Sweep


def forward(sweep: Sweep) -> None:
    constant, activation = sweep.formula.constant, sweep.formula.activation

    def write(absorbed: formula.Standardize | None, at: Position) -> list[Factors]:
        s = formula.summed_input(sweep, at)
        x_hat = absorbed(at, s) if absorbed else formula.standardized(sweep, at, s)
        y = formula.before_activation(sweep, at, x_hat, absorbed is not None)
        if activation:
            (y,) = formula.evaluate(sweep, at, activation.value, z=y)
        if "sum" in at:
            at["sum"] = s
        at["y"] = at.masked(y)
        return []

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
    names = (*STATISTICS, "count") if sweep.has_mask else STATISTICS
    tables = {name: Total(name) for name in names}
    sweep.merge(list(tables.values()), moments.merge)
    sweep.fold(list(tables.values()))
    formula.publish(sweep, tables)
