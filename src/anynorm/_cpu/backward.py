"""The backward kernel.

dz = dy * activation'(z)        g = dz * weight
dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat))
"""

from functools import partial

from . import formula
from .frame import Frame, Step
from .sweep import Factors, Position, Sweep
from .trace import Type, Value
from .vector import Span, spans

_COLLECTED = Type("float64", 16)


def backward(sweep: Sweep) -> None:
    operands = sweep.frame.operands
    center, gradients = sweep.formula.center, sweep.variant.parameter_gradients
    crosswise = sweep.variant.crosswise
    needs_dx = "dx" in operands or "dpre_add" in operands
    needs_means = needs_dx and not sweep.formula.constant
    # Where the weight is constant along the loop summed first, the sums behind its gradient and
    # the bias's give the two means as well. Otherwise the means have sums of their own.
    sum_g, sum_gx = ("g", "gx") if crosswise else ("dbias", "dweight")
    means = [sum_g] * (needs_means and center) + [sum_gx] * needs_means
    names = list(dict.fromkeys([*means, *(() if crosswise else gradients)]))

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
        return [found[name] for name in names]

    def write(at: Position) -> list[Factors]:
        found = terms(at)
        if needs_dx:
            dx = _input_gradient(sweep, at, found["gx"], needs_means)
            for name in ("dx", "dpre_add"):
                if name in at:
                    at[name] = dx
        if "dresidual" in at:
            at["dresidual"] = found["dbias"][0]
        return [found[name] for name in gradients if crosswise]

    scale = partial(formula.scale, sweep)
    for _ in sweep.tiles():
        formula.fetch(sweep, statistics=True)
        formula.derive(sweep)
        if names:
            sweep.sums(summed, names, scale)
        with sweep.finishing():
            if names:
                sweep.finish_sums(names, scale)
            for entry in sweep.entries():
                for name, table in zip(reversed(means), ("mean_gx", "mean_g"), strict=False):
                    entry[table] = entry[f"total_{name}"] * sweep.frame.number(
                        "per_count", "float64"
                    )
            if needs_dx or "dresidual" in operands or crosswise:
                sweep.apply(write)


def _input_gradient(sweep: Sweep, at: Position, factors: Factors, means: bool) -> Value:
    g, x_hat = factors
    if means:
        g = sweep.code.fma(-x_hat, at["mean_gx"], g - at["mean_g"] if sweep.formula.center else g)
    return sweep.code.fma(g, at["rstd"], at["dsum"]) if "dsum" in at else g * at["rstd"]


def clear_and_collect(frame: Frame, gradients: tuple[str, ...]) -> None:
    """The steps around the sweep. Partial sums lie as (slot, gradient, parameter)."""
    code, parameters = frame.code, frame["parameters"]
    partials, slot_size = frame.shared("gradients"), parameters * len(gradients)
    width = _COLLECTED.lanes
    with code.when(frame.step.equals(Step.CLEAR)):
        for start in code.range(*frame.portion(frame["slots"] * slot_size, width), width):
            partials.store(Span(start, width), code.constant(_COLLECTED, 0))
    with code.when(frame.step.equals(Step.COLLECT)):
        for _, span in spans(code, *frame.portion(parameters, width), width, paired=False):
            for which, name in enumerate(gradients):
                total = code.variable(0, _COLLECTED)
                for slot in code.range(0, frame["slots"], full=True):
                    total.value += partials.plus(slot * slot_size + which * parameters).load(span)
                frame.operand(name).store(span, total.value)
