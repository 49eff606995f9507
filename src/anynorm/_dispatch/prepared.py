"""Prepared functions, which accept only the call that they were prepared for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._arrays import find_framework, find_staging
from .._plan.operands import argument
from .._plan.problem import Specs
from .._plan.spec import TensorSpec
from .binding import check_now
from .call import Call
from .entry import dispatch
from .functions import Arguments, Function


class _Signature(NamedTuple):
    """What must be the same in every call of a prepared function."""

    specs: Specs
    rest: tuple[Any, ...]

    @classmethod
    def of(cls, call: Call) -> "_Signature":
        executor = call.executor
        request = call.problem.request._replace(backend=executor.name, momentum=None)
        return cls(call.problem.specs, (request, executor.framework, executor.device))

    def check(self, call: Call) -> None:
        other = _Signature.of(call)
        for name in (*self.specs, *other.specs):
            if self.specs.get(name) != other.specs.get(name):
                found, expected = _in_words(other.specs.get(name)), _in_words(self.specs.get(name))
                raise ValueError(
                    f"{argument(name)} is {found}, but the call was prepared for {expected}"
                )
        if self.rest != other.rest:
            raise ValueError(
                "the options, device and kind of array must be those that the call was prepared for"
            )


def prepared_function(
    function: Function, prepared: Arguments, given_by_keyword: Sequence[str]
) -> Callable[..., Any]:
    if find_staging(prepared["input"]):
        raise TypeError("input is a JAX array, so jax.jit takes the place of prepare")
    if prepared.get("coefficients") is not None:
        raise ValueError("prepare cannot take coefficients, since it would have to run them")
    binding, call = check_now(function.name, prepared)
    # Writing a pass compiles its kernels. This routine never runs.
    keep_stats = call.framework.needs_gradient(binding.examples)
    call.forward(binding.arrays, binding.variables.get("momentum"), keep_stats)
    signature, name, keywords = _Signature.of(call), function.name, function.keywords

    def check(found: Call) -> None:  # The cache knows this prepared function by it.
        signature.check(found)

    in_order = dict.fromkeys((*keywords, *given_by_keyword))
    array_keywords = [keyword for keyword in in_order if find_framework(prepared[keyword])]
    kept = {keyword: value for keyword, value in prepared.items() if keyword != "input"}
    other_values = tuple(kept[keyword] for keyword in keywords[1:])
    kept_options = {keyword: value for keyword, value in kept.items() if keyword not in keywords}

    def run(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:  # Only the input is new, as is usual.
            return dispatch(name, args + other_values, kept_options, check)
        names = array_keywords if all(map(find_framework, args)) else keywords
        if len(args) > len(names):
            raise TypeError(f"{name}: was prepared for the arrays {', '.join(array_keywords)} only")
        # PyTorch 2.7's Dynamo cannot trace a `zip` of unequal lengths.
        by_position = {names[index]: value for index, value in enumerate(args)}
        options = {**kept, **by_position, **kwargs}
        if "input" not in options:
            raise TypeError(f"{name}: missing a required argument: 'input'")
        values = tuple([options.pop(keyword) for keyword in keywords])
        return dispatch(name, values, options, check)

    return run


def _in_words(spec: TensorSpec | None) -> str:
    return f"{spec.dtype} of shape {spec.shape} and strides {spec.strides}" if spec else "None"
