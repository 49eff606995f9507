"""Activations as small programs, traced from Python functions and differentiated symbolically.

A back end runs a `Program` by implementing its operations; it never sees an activation's name.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from .derivatives import break_ties_to_the_left, differentiate
from .programs import LimitError, Node, Program, Tape

Function = Callable[[Any, Any], Any]
# A tape's steps and the index of its result: only tuples, strings and numbers.
Recording = tuple[tuple[tuple[str, tuple[Any, ...]], ...], int]

MAX_OPERATIONS = 512  # A kernel with this many already takes several seconds to compile.

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # The least number that rounds to float32's infinity.


class Activation(NamedTuple):
    value: Program  # From z and slope to y.
    gradient: Program  # From z, slope and dy to the gradients of z and slope.
    # The same function as `value`, in the form that `gradient` was derived from. Autograd gets the
    # same derivative at a kink from it, if ties in maximum and minimum go to the second argument.
    differentiable: Program

    def check_constants(self, compute: str) -> None:
        """Refuse a constant that would become infinite in the dtype that a call computes in."""
        if compute == "float32" and (numbers := beyond_float32(self.value)):
            raise ValueError(
                f"activation has the constant {numbers[0]!r}, but this call computes in float32, "
                f"whose largest value is {_FLOAT32_OVERFLOW:.4g}"
            )

    def without_values(self) -> "Activation":
        """What a kernel is compiled from."""
        return Activation(*(program.without_values() for program in self))


def beyond_float32(program: Program) -> list[float]:
    """The constants that float32 cannot hold. A symbol never stands for such a one."""
    numbers = [value for _, value in program.constants if isinstance(value, float)]
    return [number for number in numbers if abs(number) >= _FLOAT32_OVERFLOW]


def _function(op: str, arity: int) -> Callable[..., Node]:
    def method(self: "_Math", *args: Any) -> Node:
        if len(args) != arity:
            raise TypeError(f"m.{op} takes {arity} argument(s), not {len(args)}")
        return self.tape.apply(op, *args)

    return method


class _Math:
    """The `m` of an activation function."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    exp, tanh = _function("exp", 1), _function("tanh", 1)
    sigmoid, erf = _function("sigmoid", 1), _function("erf", 1)
    maximum, minimum = _function("maximum", 2), _function("minimum", 2)
    where = _function("where", 3)


def _clamp(z: Any, m: Any, low: float, high: float) -> Any:
    return m.minimum(m.maximum(z, low), high)


def _gelu_tanh(z: Any, m: Any) -> Any:
    # The gate has long saturated at 10; unclamped, the cube overflows and its gradient is NaN.
    c = _clamp(z, m, -10, 10)
    scale = 2 * math.sqrt(2 / math.pi)
    return z * m.sigmoid(c * (scale + scale * 0.044715 * (c * c)))


KEYWORDS = ("activation", "gate_activation")  # The arguments that take one.

BUILT_IN: dict[str, Function] = {
    "relu": lambda z, m: m.maximum(z, 0),
    "relu6": lambda z, m: _clamp(z, m, 0, 6),
    "leaky_relu": lambda z, m: m.where(z > 0, z, z * z.tape.input("slope")),
    "silu": lambda z, m: z * m.sigmoid(z),
    "gelu": lambda z, m: z * (0.5 + 0.5 * m.erf(z * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "hardswish": lambda z, m: z * (_clamp(z + 3, m, 0, 6) * (1 / 6)),
    "sigmoid": lambda z, m: m.sigmoid(z),
    "tanh": lambda z, m: m.tanh(z),
}


def trace(function: Function, keyword: str = "activation") -> Program:
    """Equal formulas give equal programs, so a lambda written inside a loop compiles once.

    Formulas that differ in their constants have the same steps, and so share their kernels.
    """
    return _program(function, keyword).with_constants_as_inputs(keyword)


def record(function: Function, keyword: str = "activation") -> Recording:
    """Trace `function` into plain data, which can be an argument of a node in an FX graph.

    Unlike `trace`, this can itself be traced by TorchDynamo, where a constant may be symbolic.
    """
    result = _run(function, keyword)
    return tuple(result.tape.steps), result.index


def replay(recording: Recording) -> Function:
    """A function of (z, m) that traces to the same program as the one that was recorded."""
    steps, result = recording
    return lambda z, m: z.tape.replay(steps)[result]


def _program(function: Function, keyword: str) -> Program:
    result = _run(function, keyword)
    return result.tape.program(result)


def _run(function: Function, keyword: str) -> Node:
    tape = Tape(MAX_OPERATIONS)
    try:
        result = tape.node(function(tape.input("z"), _Math(tape)))
        if result.is_condition:
            raise TypeError("it returns a comparison")
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"{keyword}={function!r} must be a name such as 'silu', or a function of (z, m) made "
            f"of arithmetic and m.exp, tanh, sigmoid, erf, maximum, minimum and where: {error}"
        ) from error
    except LimitError as error:
        raise ValueError(f"{keyword}={function!r} cannot be compiled: {error}") from None
    except RecursionError:
        raise ValueError(
            f"{keyword}={function!r} recurses too deeply for Python to run it; "
            f"it may have at most {MAX_OPERATIONS} operations"
        ) from None
    return result


@lru_cache(maxsize=256)
def define(activation: str | Program, keyword: str = "activation") -> Activation:
    """The programs for a built-in activation's name, or for the result of `trace`."""
    if isinstance(activation, Program):
        differentiable = break_ties_to_the_left(activation)
        return Activation(activation, differentiate(differentiable), differentiable)
    if activation not in BUILT_IN:
        raise ValueError(
            f"{keyword}={activation!r} must be None, a function of (z, m), or one of "
            + ", ".join(BUILT_IN)
        )
    # These are written so that their ties fall as those of PyTorch's own activations do.
    program = _program(BUILT_IN[activation], keyword)
    return Activation(program, differentiate(program), program)
