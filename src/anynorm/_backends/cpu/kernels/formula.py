"""The steps that forward and backward have in common."""

from collections.abc import Callable, Mapping
from functools import partial

from ...._plan.operands import COEFFICIENTS, MEANS, PARAMETERS, STATISTIC_GRADIENTS, STATISTICS
from ...._plan.programs import Program
from ..jit.trace import Type, Value
from ..jit.vector import rounded
from ..tiling.costs import is_costly
from .elementary import operations
from .places import Entry, Position, Total
from .sweep import Sweep

Standardize = Callable[[Position, Value], Value]


def fetch(sweep: Sweep, statistics: bool) -> None:
    """Bring the tile's parameters, where they are per lane, and its statistics into the tables."""
    operands = sweep.frame.operands
    parameters: dict[str, str | Total] = {
        name: name for name in PARAMETERS if name in operands and operands[name].access == "strided"
    }
    given: dict[str, str | Total] = {}
    if statistics:
        wide = (*STATISTICS, "count", *COEFFICIENTS, *STATISTIC_GRADIENTS)
        given |= {name: Total(name) for name in wide if name in operands}
        given |= {name: name for name in MEANS if name in operands}
    # The parameters have a loop of their own, because they can be loaded as vectors even where
    # several lanes share a statistic.
    for tables in filter(None, (parameters, given)):
        for entry in sweep.placed_entries(list(tables)):
            for name, table in tables.items():
                entry[table] = entry.memory(name).load(entry.span)


def publish(sweep: Sweep, tables: Mapping[str, Total]) -> None:
    """Write tables to the operands that they are keyed by, as far as those are asked for."""
    if names := [name for name in tables if name in sweep.frame.operands]:
        with sweep.publishing():
            for entry in sweep.placed_entries(names):
                for name in names:
                    entry.memory(name).store(entry.span, entry[tables[name]])


def derive(sweep: Sweep) -> None:
    """From the statistics to the tables that `standardized` reads."""
    code, compute, eps = sweep.code, sweep.compute, sweep.geometry.eps
    for entry in sweep.statistic_entries():
        if sweep.formula.is_l2:
            length = l2_length(sweep, entry)
            entry["rstd"] = 1 / code.where(length < eps, eps, length)
            continue
        if "scale" in sweep.frame.operands:
            center, rstd = Total("center"), entry[Total("scale")]
        else:
            center, rstd = Total("mean"), 1 / code.intrinsic("sqrt", entry[Total("var")] + eps)
        entry["rstd"] = rstd
        if sweep.formula.center:
            # The mean as a high and a low part: x - high is exact when the two are close.
            entry["high"] = high = entry[center].to(compute)
            low = (high.to("float64") - entry[center]) * rstd
            entry["low"] = low if compute == "float32" else code.like(0, low.type)


def l2_length(sweep: Sweep, entry: Entry) -> Value:
    """The root of the sum of squares. That sum itself may overflow."""
    root, var = partial(sweep.code.intrinsic, "sqrt"), entry[Total("var")]
    return root(var) * root(count(sweep, entry))


def count(sweep: Sweep, entry: Entry) -> Value:
    """The number of values behind a statistic, here and in any other tiles or ranks."""
    if "count" in sweep.frame.operands or sweep.has_mask:
        return entry[Total("count")]
    return sweep.geometry.count


def absorb_parameters(sweep: Sweep) -> Standardize | None:
    """A `standardized` that applies the weight and bias too, if they allow it.

    That saves a third of the loads in columns, and of the arithmetic in rows. The mean is still
    subtracted first: as part of the bias it would cancel, and cost accuracy.
    """
    operands, code = sweep.frame.operands, sweep.code
    if "weight" not in operands or not sweep.formula.center:
        return None

    def absorbed(at: Position | Entry) -> tuple[Value, Value]:
        factor = effective_weight(sweep, at)
        bias = at["bias"] if "bias" in operands else 0
        return at["rstd"] * factor, code.fma(at["low"], factor, bias)

    if operands["weight"].access == "strided":
        for entry in sweep.entries():
            entry["rstd"], entry["low"] = absorbed(entry)
        return partial(standardized, sweep)
    accesses = {operands[name].access for name in ("weight", "bias") if name in operands}
    if sweep.key.sweep == "rows" and accesses == {"uniform"}:
        return lambda at, s: code.fma(
            s - at["high"], *at.line.scope.once((absorbed, at.span.width), lambda: absorbed(at))
        )
    return None


def summed_input(sweep: Sweep, at: Position) -> Value:
    """s = x * gate_activation(pre_gate) + pre_add."""
    if "pre_add" not in at:
        return gated(sweep, at, "pre_gate", at["x"])
    if "pre_gate" not in at:
        return rounded(at["x"] + at["pre_add"], sweep.formula.sum_dtype)
    s = sweep.code.fma(at["x"], _gate(sweep, at, "pre_gate"), at["pre_add"])
    return rounded(s, sweep.formula.sum_dtype)


def gated(sweep: Sweep, at: Position, name: str, value: Value) -> Value:
    """`value`, multiplied by the activation of the gate `name` if there is one."""
    return value * _gate(sweep, at, name) if name in at else value


def _gate(sweep: Sweep, at: Position, name: str) -> Value:
    if (activation := sweep.formula.gate_activation) is None:
        return at[name]
    return evaluate(sweep, at, activation.value, z=at[name])[0]


def activated(sweep: Sweep, at: Position, z: Value) -> Value:
    activation = sweep.formula.activation
    return z if activation is None else evaluate(sweep, at, activation.value, z=z)[0]


def standardized(sweep: Sweep, at: Position, s: Value) -> Value:
    """x_hat = (s - mean) * rstd."""
    if not sweep.formula.center:
        return s * at["rstd"]
    return sweep.code.fma(s - at["high"], at["rstd"], at["low"])


def effective_weight(sweep: Sweep, at: Position | Entry) -> Value | None:
    """weight + offset, if there is a weight."""
    if "weight" not in sweep.frame.operands:
        return None
    if sweep.formula.has_offset:
        weight = at["weight"]
        return weight + sweep.frame.number(sweep.geometry.offset, sweep.compute, weight.type.lanes)
    return at["weight"]


def before_activation(sweep: Sweep, at: Position, x_hat: Value, absorbed: bool = False) -> Value:
    """z = x_hat * weight + bias + residual. If `absorbed`, `x_hat` has the first two already."""
    if absorbed:
        z = x_hat
    elif (weight := effective_weight(sweep, at)) is None:
        z = x_hat + at["bias"] if "bias" in at else x_hat
    else:
        z = sweep.code.fma(x_hat, weight, at["bias"]) if "bias" in at else x_hat * weight
    return z + at["residual"] if "residual" in at else z


def evaluate(sweep: Sweep, at: Position, program: Program, **inputs: Value) -> list[Value]:
    """Run an activation, or its gradient, at a position."""
    geometry, number, vector = (
        sweep.geometry,
        sweep.frame.number,
        Type(sweep.compute, at.span.width),
    )
    slope = at["slope"] if "slope" in at else number(geometry.slope, *vector)
    constants = {name: number(geometry.constants[name], *vector) for name in program.constant_names}
    inputs = {"slope": slope, **constants, **inputs}
    if at.span.width <= sweep.width or is_costly(program):
        return _run(program, inputs, vector)
    # LLVM would join the mask registers of two vectors, only to take them apart again.
    halves = {name: value.halves() for name, value in inputs.items()}
    half = Type(sweep.compute, at.span.width // 2)
    low, high = (_run(program, {n: pair[i] for n, pair in halves.items()}, half) for i in (0, 1))
    return [a.join(b) for a, b in zip(low, high, strict=True)]


def _run(program: Program, inputs: Mapping[str, Value], vector: Type) -> list[Value]:
    code = inputs["z"].code
    ops = operations(code, vector.element, [inputs[name] for name in program.constant_names])
    return [code.like(result, vector) for result in program.run(ops, **inputs)]
