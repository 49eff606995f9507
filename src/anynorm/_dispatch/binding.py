"""What happens on a miss of the cache: writing the routine for calls like this one."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from .._arrays import framework_of, pytorch
from .._arrays.protocol import Arrays, Variables
from .._backends import missing_backend
from .._backends.executor import Executor
from .._plan import activations
from .._plan.operands import argument
from .._plan.problem import Problem, Specs
from .._plan.request import Request
from .._plan.spec import TensorSpec
from .._symbolic.routine import Variable
from . import cache
from .call import Call
from .functions import Arguments, Values
from .guard import Guard, is_plain
from .request import (
    OPERAND_BY_KEYWORD,
    RELAY,
    counts_of,
    describe,
    field_of,
    is_operand,
    plain_value,
    read_arrays,
    read_request,
)


def fallback_reason(arrays: Arrays, backend: str | None) -> str | None:
    """Why these arrays cannot go to a kernel. NumPy arrays always can."""
    x = arrays["x"]
    reason = framework_of(x, "input").fallback_reason(arrays)
    return reason or missing_backend(getattr(x, "device", "cpu"), backend)


def read_for_kernels(
    function: str, arguments: Arguments, more: Arrays | None = None
) -> tuple[Request, Arrays]:
    """The request and arrays of a call that has no fallback. It may read `more` arrays too."""
    arrays = read_arrays(function, arguments)
    request = read_request(function, arguments, arrays)
    if reason := fallback_reason(arrays | (more or {}), request.backend):
        raise ValueError(f"no kernel can run, since {reason}; the plain call uses stock operators")
    return request, arrays


class Binding:
    """One example call on its way to becoming an entry of the cache.

    Inside `with binding.tracing()`, guard the arguments, make a `call`, and have that write its
    passes. Then `run` finishes the routine, runs it on the example, and stores it.
    """

    def __init__(
        self,
        keywords: Sequence[str],
        values: Values,
        options: Arguments,
        examples: Arrays,
        backend: str | None,
        static: bool = False,
    ) -> None:
        """`keywords` names the values. `examples` are the arrays among them and the options."""
        self.values, self.options, self.examples = values, options, examples
        self.arguments = dict(zip(keywords, values, strict=True)) | options
        self.framework, self.descriptions = framework_of(examples["x"], "input"), describe(examples)
        self.executor = Executor(backend, self.framework, self.descriptions["x"].device, static)
        self.routine = routine = self.executor.routine
        self.guard = Guard(routine)
        # The routine's variables: for each argument, and once they are guarded, for each operand.
        self.variables = dict(zip(keywords, routine.unpack(len(values), "values"), strict=True))
        self.variables |= {keyword: routine.read("options[{}]", keyword) for keyword in options}
        routine.name(self.variables)
        self.arrays: Variables = {}

    def tracing(self) -> AbstractContextManager[None]:
        return self.routine.trace.active()

    def guard_arguments(self, request: Request) -> tuple[Request, dict[str, TensorSpec]]:
        """Guard the arguments of a public function. Give the request and specs, made symbolic."""
        guard, operands, sizes = self.guard, {}, {}
        for keyword, value in self.arguments.items():
            variable = self.variables[keyword]
            if is_operand(keyword, value):
                operands[OPERAND_BY_KEYWORD[keyword]] = variable
            elif keyword in ("stats", "saved") and value is not None:
                operands |= self._guard_stats(variable, value)
                if keyword == "stats" and "count" in self.examples:
                    operands["count"] = self.routine.read("{}({})", counts_of, variable)
            elif keyword in ("num_groups", "normalized_shape") and _is_integers(value):
                sizes[keyword] = variable, value
            elif keyword in ("momentum", RELAY):
                continue  # Each call reads and checks its own.
            elif keyword == "coefficients" and value is not None:
                self.routine.require("callable({})", variable)
            elif is_plain(value) or keyword == "out_dtype":
                guard.require_value(variable, value)
            elif keyword in activations.KEYWORDS:
                # The variables that it closes over may change, so it is traced on every call.
                program = guard.activation(keyword, variable, getattr(request, keyword))
                request = request._replace(**{keyword: program})
            else:
                # It may change in place, so it is read again on every call.
                guard.require_type(variable, value)
                meaning = getattr(request, field_of(keyword))
                self.routine.require("{}({}, {}) == {}", plain_value, keyword, variable, meaning)
        specs = self._guard_arrays(operands)
        if "num_groups" in sizes:
            request = request._replace(num_groups=guard.integer(*sizes["num_groups"]))
        if "normalized_shape" in sizes:
            shape = guard.trailing_sizes(*sizes["normalized_shape"])
            request = request._replace(normalized_shape=shape)
        return request._replace(momentum=None), specs  # An entry must keep no tensor alive.

    def guard_operands(self) -> dict[str, TensorSpec]:
        """Guard arguments that are named as operands, and are arrays or None. Give their specs."""
        for name, value in self.arguments.items():
            if value is None:
                self.guard.require_value(self.variables[name], None)
        return self._guard_arrays(self.variables)

    def call(self, request: Request, specs: Specs) -> Call:
        """Check the request against the specs."""
        call = self.bind(Problem(request, specs))
        for name in call.written:
            if not self.descriptions[name].readable:
                raise ValueError(
                    f"{argument(name)} is byte-swapped, negated or strided by part of an element, "
                    "but is written to, so it must be a plain array"
                )
        return call

    def bind(self, problem: Problem) -> Call:
        self.executor.in_model = problem.request.in_model
        if problem.group is None:
            return Call(problem, self.executor)
        return pytorch().DistributedCall(problem, self.executor)

    def run(self, owner: Hashable | None, label: str, result: Any) -> Any:
        """Run the routine, which returns `result`, on the example. Cache it for `owner`, if any."""
        profile = partial(self.framework.profile, f"anynorm.{label}")
        is_profiling = self.framework.is_profiling(self.routine)
        finish = partial(self.routine.function, result, label, when=is_profiling, context=profile)
        entry = finish(guarded=True)
        vars(entry)["draft"] = cache.Draft(self.routine, result, is_profiling, {})
        fits = True
        try:
            found = entry(self.values, self.options)
            fits = found is not None
        finally:
            # A guard raises nothing, so an example whose routine fails has passed it.
            if fits and owner is not None:
                cache.add(owner, self.values, self.options, entry, self.executor.needs_static)
        # Even the example fails the guard if its activation gives another formula each time.
        return found if fits else finish(guarded=False)(self.values, self.options)

    def _guard_arrays(self, variables: Variables) -> dict[str, TensorSpec]:
        self.routine.name({name: variables[name] for name in self.descriptions})
        specs = self.guard.arrays(self.framework, variables, self.examples, self.descriptions)
        for name, description in self.descriptions.items():
            self.arrays[name] = variables[name]
            if not description.readable:
                self.arrays[name] = self.routine.call(self.framework.plain, variables[name])
        return specs

    def _guard_stats(self, variable: Variable, stats: Any) -> Variables:
        """Guard a `Stats`, and give the variables of its fields, which are named as operands."""
        self.guard.require_type(variable, stats)
        self.routine.require("bool({}.centered) is {}", variable, bool(stats.centered))
        fields = {n: self.routine.read(f"{{}}.{n}", variable) for n in ("mean", "var", "count")}
        self.guard.require_type(fields["count"], stats.count)
        return fields


def check_now(function: str, arguments: Arguments) -> tuple[Binding, Call]:
    """Run every check of a call, for the very sizes of its arrays, and nothing else of it."""
    request, arrays = read_for_kernels(function, arguments)
    keywords, values = tuple(arguments), tuple(arguments.values())
    binding = Binding(keywords, values, {}, arrays, request.backend, static=True)
    call = binding.call(*binding.guard_arguments(request))
    call.check_writes(binding.arrays)
    call.executor.check_offsets(binding.arrays, call.problem.norm.input_shape)
    binding.run(None, f"{function}_check", result=True)
    return binding, call


def _is_integers(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return all(type(item) is int for item in items)
