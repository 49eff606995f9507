"""The backward kernel.

dz = dy * activation'(z)        g = dz * weight
dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat))
"""

from functools import partial

from ..jit.spans import Span, spans
from ..jit.trace import Type, Value
from . import formula
from .frame import Frame, PartialSums, Step
from .places import Position, Total
from .sweep import Factors, Sweep

_COLLECTED = Type("float64", 16)


def backward(sweep: Sweep) -> None:
    operands = sweep.frame.operands
    center, gradients = sweep.formula.center, sweep.key.parameter_gradients
    crosswise = sweep.key.crosswise
    needs_dx = "dx" in operands or "dpre_add" in operands
    takes_means = needs_dx and not sweep.formula.constant
    # Where the weight is constant along the loop summed first, the sums behind its gradient and
    # the bias's give the two means as well. Otherwise the means have sums of their own.
    sum_g, sum_gx = ("g", "gx") if crosswise else ("dbias", "dweight")
    sums = {"g": sum_g, "gx": sum_gx} if center else {"gx": sum_gx}
    if not takes_means and "sum_gx" not in operands:
        sums = {}
    names = list(dict.fromkeys([*sums.values(), *(() if crosswise else gradients)]))

    def terms(at: Position) -> dict[str, Factors]:
        x_hat = formula.standardized(sweep, at, formula.summed_input(sweep, at))
        dz = dslope = at["dy"]
        if (activation := sweep.formula.activation) is not None:
            z = formula.before_activation(sweep, at, x_hat)
            dz, dslope = formula.evaluate(sweep, at, activation.gradient, z=z, dy=dz)
        weight = formula.scale(sweep, at)
        g = dz if weight is None else dz * weight
        return {
            "g": (g,),
            "gx": (g, x_hat),
            "dbias": (dz,),
            "dweight": (dz, x_hat),
            "dslope": (dslope,),
        }

    def summed(at: Position) -> list[Factors]:
        found = terms(at)
        return [tuple(map(at.masked, found[name])) for name in names]

    def write(at: Position) -> list[Factors]:
        found = terms(at)
        if needs_dx:
            dx = _input_gradient(sweep, at, found["gx"], takes_means or "mean_gx" in at)
            for name in ("dx", "dpre_add"):
                if name in at:
                    at[name] = dx
        if "dresidual" in at:
            at["dresidual"] = at.masked(found["dbias"][0])
        return [tuple(map(at.masked, found[name])) for name in gradients if crosswise]

    scale = partial(formula.scale, sweep)
    formula.fetch(sweep, statistics=True)
    formula.derive(sweep)
    if names:
        sweep.sums(summed, names, scale)
    with sweep.finishing():
        if names:
            sweep.finish_sums(names, scale)
        formula.publish(sweep, {f"sum_{term}": Total(name) for term, name in sums.items()})
        if takes_means:
            _take_means(sweep, sums)
        if needs_dx or "dresidual" in operands or (crosswise and gradients):
            sweep.apply(write)


def _take_means(sweep: Sweep, sums: dict[str, str]) -> None:
    for entry in sweep.entries():
        # Under a mask, a count of 0 gives NaN to positions that are all set to 0 anyway.
        share = (
            1 / entry[Total("count")]
            if sweep.has_mask
            else sweep.frame.number("per_count", "float64")
        )
        for term, name in sums.items():
            entry[f"mean_{term}"] = entry[Total(name)] * share


def _input_gradient(sweep: Sweep, at: Position, factors: Factors, means: bool) -> Value:
    g, x_hat = factors
    if means:
        g = sweep.code.fma(-x_hat, at["mean_gx"], g - at["mean_g"] if sweep.formula.center else g)
    if "dsum" in at:
        return sweep.code.fma(at.masked(g), at.masked(at["rstd"]), at["dsum"])
    return at.masked(g * at["rstd"])


def clear_and_collect(frame: Frame, sums: PartialSums) -> None:
    """The steps before and after the sweep: zero the partial sums, and add up their copies."""
    code, width = frame.code, _COLLECTED.lanes
    with code.when(frame.step.equals(Step.CLEAR)):
        size = sums.copies * sums.size * len(sums.names)
        for start in code.range(*frame.portion(size, width), width):
            sums.memory.store(Span(start, width), code.constant(_COLLECTED, 0))
    with code.when(frame.step.equals(Step.COLLECT)):
        for _, span in spans(code, *frame.portion(sums.size, width), width, paired=False):
            for name in sums.names:
                total = code.variable(0, _COLLECTED)
                for copy in code.range(0, sums.copies, full=True):
                    part = sums.first(name).plus(sums.offset(copy)).load(span)
                    total.value += part.to("float64")
                frame.operand(name).store(span, total.value)
