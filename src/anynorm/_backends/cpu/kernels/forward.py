"""The forward kernel: reduce, finish, apply."""

from functools import partial

from ...._plan.dtypes import HALVES
from ...._plan.operands import STATISTICS
from ..jit.trace import Value
from . import formula, moments
from .places import Position, Total
from .stash import Stash
from .sweep import Factors, Sweep


def forward(sweep: Sweep) -> None:
    constant, activation = sweep.formula.constant, sweep.formula.activation

    # Rounding a sum to a half type takes more instructions than all the rest.
    rounds = "pre_add" in sweep.frame.operands and sweep.formula.sum_dtype in HALVES
    has_two_passes = sweep.formula.step == "forward" and not constant
    stash = sweep.stash(sweep.formula.sum_dtype) if rounds and has_two_passes else Stash()

    def source(at: Position) -> Value:
        s = formula.summed_input(sweep, at)
        stash.put(at, s)
        return s

    def write(absorbed: formula.Standardize | None, at: Position) -> list[Factors]:
        s = stash.get(at, lambda: formula.summed_input(sweep, at))
        x_hat = absorbed(at, s) if absorbed else formula.standardized(sweep, at, s)
        y = formula.before_activation(sweep, at, x_hat, absorbed is not None)
        if activation:
            (y,) = formula.evaluate(sweep, at, activation.value, z=y)
        if "sum" in at:
            at["sum"] = s
        at["y"] = at.masked(y)
        return []

    if not constant:
        sweep.moments(source)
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
