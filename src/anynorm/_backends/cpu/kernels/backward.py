"""The backward kernel.

dz = dy * gate_activation(gate) * activation'(z)        g = dz * weight
ds = rstd * (g - mean(g) - x_hat * mean(g * x_hat))
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from ...._plan.operands import IN_SUM
from ..jit.spans import Span, spans
from ..jit.trace import Type, Value
from ..tiling.costs import exponentials_in_dz
from ..tiling.geometry import Step
from . import coefficients, formula
from .frame import Frame, PartialSums
from .places import Entry, Position, Total
from .stash import Stash
from .sweep import Factors, Sweep, add_term

_COLLECTED = Type("float64", 16)


def backward(sweep: Sweep) -> None:
    operands, gradients = sweep.frame.operands, sweep.key.parameter_gradients
    needs_ds = any("d" + name in operands for name in IN_SUM)
    takes_means = needs_ds and not sweep.formula.constant
    means = _sums_for_means(sweep) if takes_means or "sum_gx" in operands else {}
    # The gradients of crosswise parameters are summed in the apply pass, and others before it.
    applied = gradients if sweep.key.crosswise else ()
    of_coefficients = coefficients.sums(sweep)
    per_statistic = [*means.values(), *of_coefficients.values()]
    reduced = list(dict.fromkeys([*per_statistic, *(n for n in gradients if n not in applied)]))
    applies = needs_ds or "dresidual" in operands or "dgate" in operands or bool(applied)
    is_worth_keeping = reduced and applies and exponentials_in_dz(sweep.key)
    stash = sweep.stash(sweep.compute) if is_worth_keeping else Stash()

    def reduce(at: Position) -> list[Factors]:
        dz = _activation_gradient(sweep, at, "z")
        terms = _terms(sweep, at, dz, reduced)
        stash.put(at, dz)  # This comes last, since dx may be the very array that dy is.
        return terms

    def write(at: Position) -> list[Factors]:
        dz = stash.get(at, lambda: _activation_gradient(sweep, at, "z"))
        # Everything is read before anything is written, since an output may overwrite an input.
        terms = _terms(sweep, at, dz, applied)
        outputs: dict[str, Value] = {}
        if needs_ds:
            ds = _sum_gradient(sweep, at, dz, takes_means or "mean_gx" in at)
            outputs |= _gradients_from_sum(sweep, at, ds)
        if "dresidual" in at:
            outputs["dresidual"] = at.masked(dz)
        if "dgate" in at:
            dfactor = at["dy"] * formula.activated(sweep, at, _z(sweep, at))
            outputs["dgate"] = at.masked(_gate_gradient(sweep, at, "gate", dfactor))
        for name, value in outputs.items():
            at[name] = value
        return terms

    weight_at = partial(formula.effective_weight, sweep)
    formula.fetch(sweep, statistics=True)
    formula.derive(sweep)
    if reduced:
        sweep.sums(reduce, reduced, weight_at)
    with sweep.finishing():
        if reduced:
            sweep.finish_sums(reduced, weight_at)
        formula.publish(sweep, {f"sum_{term}": Total(name) for term, name in means.items()})
        if of_coefficients:
            coefficients.publish_gradients(sweep, of_coefficients)
        if "dvar" in operands:
            coefficients.derive_moments_gradient(sweep)
        if takes_means or "mean_gx" in operands:
            _derive_correction(sweep, means if takes_means else None)
        if applies:
            sweep.apply(write)


def _sums_for_means(sweep: Sweep) -> dict[str, str]:
    """Which sums give the means of g ("g") and of g * x_hat ("gx").

    Where the weight is constant along the loop that is summed first, the sums behind the gradients
    of the bias and the weight do, once they are multiplied by the weight.
    """
    sum_g, sum_gx = ("g", "gx") if sweep.key.crosswise else ("dbias", "dweight")
    return {"g": sum_g, "gx": sum_gx} if sweep.formula.center else {"gx": sum_gx}


def _activation_gradient(sweep: Sweep, at: Position, of: Literal["z", "slope"]) -> Value:
    """The gradient of one of the activation's two arguments."""
    dy = formula.gated(sweep, at, "gate", at["dy"])
    if sweep.formula.activation is None:
        return dy
    z = at["output"] if "output" in at else _z(sweep, at)
    dz, dslope = formula.evaluate(sweep, at, sweep.formula.activation.gradient, z=z, dy=dy)
    return dz if of == "z" else dslope


def _z(sweep: Sweep, at: Position) -> Value:
    x_hat = formula.standardized(sweep, at, formula.summed_input(sweep, at))
    return formula.before_activation(sweep, at, x_hat)


def _gate_gradient(sweep: Sweep, at: Position, name: str, dfactor: Value) -> Value:
    """From the gradient of a gate's activation to that of the gate."""
    if (activation := sweep.formula.gate_activation) is None:
        return dfactor
    return formula.evaluate(sweep, at, activation.gradient, z=at[name], dy=dfactor)[0]


def _gradients_from_sum(sweep: Sweep, at: Position, ds: Value) -> dict[str, Value]:
    """Those that are wanted of the operands that make up s."""
    found = {"dx": ds, "dpre_add": ds}
    if "pre_gate" in at:
        products = {"dx": formula.gated(sweep, at, "pre_gate", ds)}
        if "dpre_gate" in at:
            products["dpre_gate"] = _gate_gradient(sweep, at, "pre_gate", ds * at["x"])
        # Where the mask is false, ds is 0 unless the sum has a gradient, but a factor may be NaN.
        found |= products if "dsum" in at else {n: at.masked(v) for n, v in products.items()}
    return {name: value for name, value in found.items() if name in at}


def _terms(sweep: Sweep, at: Position, dz: Value, names: Sequence[str]) -> list[Factors]:
    """What a position adds to each of the sums `names`."""
    if not names:
        return []
    x_hat = formula.standardized(sweep, at, formula.summed_input(sweep, at))
    weight = formula.effective_weight(sweep, at)
    g = dz if weight is None else dz * weight
    terms: dict[str, Factors] = {
        "g": (g,),
        "gx": (g, x_hat),
        "dbias": (dz,),
        "dweight": (dz, x_hat),
    }
    if "gd" in names or "dz_d" in names:
        deviation = coefficients.deviation(sweep, at)
        terms |= {"gd": (g, deviation), "dz_d": (dz, deviation)}
    if "dslope" in names:
        terms["dslope"] = (_activation_gradient(sweep, at, "slope"),)
    return [tuple(map(at.masked, terms[name])) for name in names]


def _derive_correction(sweep: Sweep, sums: dict[str, str] | None) -> None:
    """Fill the tables with which -mean(g) - x_hat * mean(g * x_hat) = (s - high) * tilt + shift.

    The means are taken from `sums`, or else they were given.
    """

    def mean(entry: Entry, term: str) -> Value:
        if sums is None:
            return entry[f"mean_{term}"]
        # A count of 0 gives NaN, but only to positions that are all set to 0 anyway.
        per_count = 1 / entry[Total("count")] if sweep.has_mask else sweep.geometry.per_count
        return (entry[Total(sums[term])] * per_count).to(sweep.compute)

    for entry in sweep.statistic_entries():
        mean_gx = mean(entry, "gx")
        if sweep.formula.is_l2:
            is_clamped = formula.l2_length(sweep, entry) < sweep.geometry.eps
            mean_gx *= sweep.code.where(is_clamped, 0, formula.count(sweep, entry)).to(
                sweep.compute
            )
        entry["tilt"] = -mean_gx * entry["rstd"]
        if sweep.formula.center:
            entry["shift"] = -sweep.code.fma(mean_gx, entry["low"], mean(entry, "g"))


def _sum_gradient(sweep: Sweep, at: Position, dz: Value, has_means: bool) -> Value:
    code, weight = sweep.code, formula.effective_weight(sweep, at)
    g = (dz,) if weight is None else (dz, weight)
    if not has_means:
        corrected = dz if weight is None else dz * weight
    elif sweep.formula.center:
        centered = formula.summed_input(sweep, at) - at["high"]
        corrected = add_term(code.fma(centered, at["tilt"], at["shift"]), g)
    else:
        corrected = add_term(formula.summed_input(sweep, at) * at["tilt"], g)
    if "dvar" in at:
        ds = at.masked(coefficients.with_moments_gradient(sweep, at, corrected * at["rstd"]))
        return ds + at["dsum"] if "dsum" in at else ds
    if "dsum" in at:
        return code.fma(at.masked(corrected), at.masked(at["rstd"]), at["dsum"])
    return at.masked(corrected * at["rstd"])


def clear_and_collect(frame: Frame, sums: PartialSums) -> None:
    """The steps before and after the sweep: zero the partial sums, and add up their copies."""
    code, width = frame.code, _COLLECTED.lanes
    with code.when(frame.step.equals(Step.CLEAR)):
        size = sums.copies * sums.size * len(sums.names)
        for start in code.range(*frame.portion(size, width), width):
            sums.memory.store(Span(start, width), code.constant(_COLLECTED, 0))
    with code.when(frame.step.equals(Step.COLLECT)):
        for span in spans(code, *frame.portion(sums.size, width), width, paired=False):
            for name in sums.names:
                total = code.variable(0, _COLLECTED)
                for copy in code.range(0, sums.copies, full=True):
                    part = sums.first(name).plus(sums.offset(copy)).load(span)
                    total.value += part.to("float64")
                frame.operand(name).store(span, total.value)
