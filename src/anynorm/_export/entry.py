"""A public C function: check the arguments, make the temporary arrays, and launch the kernels."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import combinations

from .._backends.cpu.jit.access import load, row
from .._backends.cpu.jit.numbers import REAL
from .._backends.cpu.jit.trace import ADDRESS, INDEX, INT, Code, Type, Value
from .._backends.cpu.jit.vector import Memory, Span
from .._backends.cpu.kernels.running import trace_update
from .._plan.dtypes import ITEMSIZE
from .._plan.operands import RUNNING
from . import plans
from .interface import LAYOUTS, MOST_ELEMENTS, Array, Function, Status
from .launcher import OPERANDS

_TYPES = {"int64_t": INDEX, "anynorm_layout": INT, "double": REAL}

# A function that defines a global array of pointers to templates. In memory, a template is the
# address of its launcher, followed by its numbers.
Table = Callable[[Code, list[plans.PlanTemplate | None]], Value]


def trace_entry(function: Function, table: Table) -> str:
    """The LLVM text of `function`."""
    entry = _Entry(function, table)
    return entry.code.finish(entry.run())


class _Entry:
    """Traces one C function. Its methods emit code, and run none."""

    def __init__(self, function: Function, table: Table) -> None:
        self.function, self.table = function, table
        types = {array.name: ADDRESS for array in function.arrays}
        types |= {name: _TYPES[type] for name, type in function.scalars.items()}
        self.code = code = Code(function.name, list(types.values()), INT)
        self.null = Value(code, ADDRESS, "null")
        self.arguments = dict(zip(types, code.arguments, strict=True))
        self._check_scalars()
        batch, channels, size = (self.arguments[name] for name in ("batch", "channels", "size"))
        groups = self.arguments.get("groups", channels)
        members = channels // groups if function.norm == "group" else code.constant(INDEX, 1)
        self.factors = {"batch": batch, "groups": groups, "members": members, "size": size}
        kept = size if function.norm in ("layer", "rms") else groups
        self.extents = {
            "input": batch * channels * size,
            "channels": channels,
            "statistics": channels if function.norm == "batch" else batch * kept,
        }

    def run(self) -> Value:
        """Emit the function's body, and give the status that it returns if nothing has failed."""
        code, backward = self.code, self.function.mode == "backward"
        template = self._template("backward" if backward else "forward")
        self._refuse(Status.ERROR_SIZE, _is_null(template))
        self._check_arrays()
        operands, temporary = self._operands()
        failed = code.variable(0, INDEX)
        for empty in code.branch(self.extents["input"].equals(0)):
            if empty:
                self._zero_outputs()
            elif backward:
                failed.value = self._backward(template, operands)
            else:
                failed.value = self._launch(template, operands)
                if self.function.mode == "train":
                    with code.when(failed.value.equals(0)):
                        self._move_running_statistics(operands)
        code.call(None, "free", temporary)
        self._refuse(Status.ERROR_MEMORY, ~failed.value.equals(0))
        if self.function.mode in ("forward", "train"):
            eps, rstd = self.arguments["eps"], self.arguments["rstd"]
            with code.when(self._given("rstd")):
                self._convert(rstd, rstd, lambda var: 1 / code.intrinsic("sqrt", var + eps))
        return code.constant(INT, Status.SUCCESS)

    def _check_scalars(self) -> None:
        code, given = self.code, self.arguments
        layout, eps = given["layout"], given["eps"]
        self._refuse(Status.ERROR_LAYOUT, (layout < 0) | (layout >= len(LAYOUTS)))
        elements = code.constant(REAL, 1)  # A float, so that the product cannot wrap around.
        for name in ("batch", "channels", "size"):
            self._refuse(Status.ERROR_SIZE, given[name] < 0)
            elements *= code.max(given[name], 1).to(REAL.element)
        self._refuse(Status.ERROR_SIZE, elements > MOST_ELEMENTS)
        if "groups" in given:
            self._refuse(Status.ERROR_GROUPS, given["groups"] < 1)
            self._refuse(Status.ERROR_GROUPS, given["channels"] % given["groups"] > 0)
            # With 0 channels any number of groups passes that check, yet each has statistics.
            statistics = given["batch"].to(REAL.element) * given["groups"].to(REAL.element)
            self._refuse(Status.ERROR_GROUPS, statistics > MOST_ELEMENTS)
        self._refuse(Status.ERROR_EPS, ~((eps >= self.function.least_eps) & (eps < math.inf)))
        if "negative_slope" in given:
            self._refuse(Status.ERROR_NEGATIVE_SLOPE, ~(abs(given["negative_slope"]) < math.inf))
        if "momentum" in given:
            self._refuse(Status.ERROR_MOMENTUM, ~(abs(given["momentum"]) < math.inf))

    def _check_arrays(self) -> None:
        function = self.function
        for array in function.arrays:
            if array.required:
                self._refuse(Status.ERROR_NULL, ~self._given(array.name) & (self._bytes(array) > 0))
        if function.mode == "backward" and function.center:
            self._refuse(Status.ERROR_NULL, self._given("mean") ^ self._given("rstd"))
        clash = self.code.constant(Type("bool"), 0)
        for pair in combinations(function.arrays, 2):
            if pair[1].written:
                clash |= self._overlap(*pair)
        self._refuse(Status.ERROR_OVERLAP, clash)

    def _overlap(self, first: Array, second: Array) -> Value:
        """Whether two arrays share memory in a way that is not allowed."""
        code = self.code
        a, b = (self.arguments[array.name].to(INDEX.element) for array in (first, second))
        ends = a + self._bytes(first), b + self._bytes(second)
        shared = self._given(first.name) & self._given(second.name)
        shared &= code.min(*ends) > code.max(a, b)
        # Working exactly in place is allowed, as no kernel reads a position after writing it.
        may_replace = first.extent == second.extent == "input" and not first.written
        return shared & ~a.equals(b) if may_replace else shared

    def _operands(self) -> tuple[dict[str, Value], Value]:
        """The address of each operand, and the allocation that holds those the caller left out."""
        code, function, given = self.code, self.function, self.arguments
        operands = {name: given.get(name, self.null) for name in OPERANDS}
        if function.mode == "eval":
            running = {name: given[f"running_{name}"] for name in ("mean", "var")}
            return operands | running, self.null
        # Forward writes the variance into rstd, where it is then converted.
        operands["var"] = self.null if function.mode == "backward" else given["rstd"]
        wanted = dict.fromkeys(("mean", "var"), self.extents["statistics"] * 8)
        neutral = [name for name in plans.NEUTRAL if name in given and function.mode == "backward"]
        wanted |= dict.fromkeys(neutral, self.extents["channels"] * ITEMSIZE[function.dtype])
        total, offsets = code.constant(INDEX, 0), {}
        for name, size in wanted.items():
            offsets[name] = total
            total += code.where(_is_null(operands[name]), size, 0)
        temporary = code.call(ADDRESS, "malloc", total + 1)  # malloc(0) may give null.
        self._refuse(Status.ERROR_MEMORY, _is_null(temporary))
        for name, offset in offsets.items():
            own = temporary.advance(offset)
            operands[name] = code.where(_is_null(operands[name]), own, operands[name])
        for name in neutral:
            with code.when(~self._given(name)):
                value = code.constant(REAL, plans.NEUTRAL[name])
                for index in code.range(0, self.extents["channels"]):
                    Memory(operands[name], function.dtype).store(Span(index), value)
        return operands, temporary

    def _backward(self, template: Value, operands: dict[str, Value]) -> Value:
        """Recover the variance from rstd, or else recompute the statistics, and run backward."""
        code, failed = self.code, self.code.variable(0, INDEX)

        def variance(rstd: Value) -> Value:
            var = 1 / (rstd * rstd) - self.arguments["eps"]
            return code.where(var < 0, 0, var)

        wanted = [self._given(array.name) for array in self.function.arrays if array.written]
        with code.when(reduce(operator.or_, wanted)):
            for saved in code.branch(self._given("rstd")):
                if saved:
                    self._convert(self.arguments["rstd"], operands["var"], variance)
                else:
                    failed.value = self._launch(self._template("moments"), operands)
            with code.when(failed.value.equals(0)):
                failed.value = self._launch(template, operands)
        return failed.value

    def _move_running_statistics(self, operands: dict[str, Value]) -> None:
        """Run the kernel that Python runs, on the variance before it has become rstd."""
        code, given, dtype = self.code, self.arguments, self.function.dtype
        one, batch, size = code.constant(INDEX, 1), given["batch"], given["size"]
        instances, values = (one, batch * size) if self.function.norm == "batch" else (batch, size)
        correction = values.to(REAL.element) / (values - 1).to(REAL.element)
        words = [instances, given["channels"], one, one, correction, given["momentum"]]
        words += [operands["mean"], operands["var"], *(given[name] for name in RUNNING)]
        update = code.define("update", lambda: trace_update((dtype, dtype), counted=False))
        code.call(None, update, row(code, words))

    def _template(self, step: str) -> Value:
        """The address of the template that suits the arguments, or null if they are refused."""
        code = self.code
        answers = {name: ~factor.equals(1) for name, factor in self.factors.items()}
        answers["last"] = self.arguments["layout"].equals(LAYOUTS.index("ANYNORM_CHANNELS_LAST"))
        answers["few_pixels"] = plans.has_few_pixels(self.factors)
        case = code.constant(INDEX, 0)
        for name in plans.conditions(self.function, step):
            case = case * 2 + (answers[name] if name in answers else self._given(name)).to("i64")
        table = self.table(code, plans.templates(self.function, step))
        return load(table.advance(case, 8), ADDRESS)

    def _launch(self, template: Value, operands: dict[str, Value]) -> Value:
        """Call the template's launcher. The result is 0 unless it ran out of memory."""
        code = self.code
        products = row(code, [code.like(each, INDEX) for each in plans.products(self.factors)])
        slope = self.arguments.get("negative_slope", code.constant(REAL, 0))
        addresses = row(code, [operands[name] for name in OPERANDS])
        arguments = template.advance(8), products, addresses, self.arguments["eps"], slope
        return code.call(INDEX, load(template, ADDRESS), *arguments)

    def _zero_outputs(self) -> None:
        for array in self.function.arrays:
            if array.written and array.name not in RUNNING:
                with self.code.when(self._given(array.name)):
                    address, zero = self.arguments[array.name], self.code.constant(INT, 0)
                    self.code.call(ADDRESS, "memset", address, zero, self._bytes(array))

    def _convert(self, source: Value, target: Value, formula: Callable[[Value], Value]) -> None:
        """Store `formula` of each statistic at `source` in `target`, which may be the same."""
        for index in self.code.range(0, self.extents["statistics"]):
            span = Span(index)
            Memory(target, "float64").store(span, formula(Memory(source, "float64").load(span)))

    def _refuse(self, status: Status, condition: Value) -> None:
        """Return `status` from the C function if `condition` holds."""
        with self.code.when(condition):
            self.code.do(f"ret {self.code.constant(INT, status)}")

    def _given(self, name: str) -> Value:
        return ~_is_null(self.arguments.get(name, self.null))

    def _bytes(self, array: Array) -> Value:
        return self.extents[array.extent] * ITEMSIZE[array.dtype]


def _is_null(address: Value) -> Value:
    return address.to(INDEX.element).equals(0)
