"""The forward kernel: reduce, finish, apply."""

from functools import partial

from ...._plan.operands import STATISTICS
from ..jit.trace import Value
from ..tiling.costs import is_costly_gate, is_sum_rounded
from . import formula, moments, scales
from .places import Position, Total
from .stash import Stash
from .sweep import Factors, Sweep


def forward(sweep: Sweep) -> None:
    constant = sweep.formula.constant
    stash = _stash(sweep) if sweep.formula.step == "forward" and not constant else Stash()

    def source(at: Position) -> Value:
        s = formula.summed_input(sweep, at)
        stash.put(at, s)
        return s

    def results(absorbed: formula.Standardize | None, at: Position) -> tuple[Value, Value]:
        """s and y."""
        s = stash.get(at, lambda: formula.summed_input(sweep, at))
        x_hat = absorbed(at, s) if absorbed else formula.standardized(sweep, at, s)
        z = formula.before_activation(sweep, at, x_hat, absorbed is not None)
        return s, at.masked(formula.gated(sweep, at, "gate", formula.activated(sweep, at, z)))

    def write(absorbed: formula.Standardize | None, at: Position) -> list[Factors]:
        s, y = results(absorbed, at)
        if "sum" in at:
            at["sum"] = s
        at["y"] = scales.divide(sweep, at, y)
        return []

    if not constant:
        sweep.moments(source)
    with sweep.finishing():
        if not constant:
            _finish(sweep)
        if sweep.formula.step == "forward":
            formula.fetch(sweep, statistics=constant)
            formula.derive(sweep)
            absorbed = formula.absorb_parameters(sweep)
            if "row_scale" in sweep.frame.operands:
                scales.measure_rows(sweep, lambda at: results(absorbed, at)[1])
            sweep.apply(partial(write, absorbed))


def _stash(sweep: Sweep) -> Stash:
    """A place for s, if that is costly."""
    if is_sum_rounded(sweep.key):
        return sweep.stash(sweep.formula.sum_dtype)
    return sweep.stash(sweep.compute) if is_costly_gate(sweep.key, "pre_gate") else Stash()


def _finish(sweep: Sweep) -> None:
    names = (*STATISTICS, "count") if sweep.has_mask else STATISTICS
    tables = {name: Total(name) for name in names}
    sweep.merge(list(tables.values()), moments.merge, carried=[Total("lost")])
    sweep.fold(list(tables.values()))
    formula.publish(sweep, tables)
