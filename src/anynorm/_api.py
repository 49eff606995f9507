"""The public functions that take a norm function, and then its arguments."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from ._arrays import pytorch
from ._arrays.protocol import AnyArray, ArrayT
from ._dispatch import cache, explicit
from ._dispatch.entry import is_compiling
from ._dispatch.explanation import explanation
from ._dispatch.functions import FUNCTIONS, Function, named
from ._dispatch.prepared import prepared_function
from ._stats import Grads, Stats

P = ParamSpec("P")
T = TypeVar("T")

Field = Literal[
    "input", "weight", "bias", "residual", "pre_add", "negative_slope", "gate", "pre_gate"
]


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` from tracing the planner and the code generator."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_compiling():
            return pytorch().leave_trace(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


@outside_graphs
def backward(
    fn: Callable[..., Any],
    grad_output: ArrayT,
    *args: Any,
    saved: Stats[Any] | None = None,
    grad_sum: AnyArray | None = None,
    wrt: Field | Iterable[Field] | None = None,
    **kwargs: Any,
) -> Grads[ArrayT]:
    """Compute the gradients of `fn(*args, **kwargs)` without autograd. Running statistics stay.

    Args:
        fn: One of the norm functions, such as `anynorm.layer_norm`.
        grad_output: The gradient of its result.
        *args: Its positional arguments.
        saved: The `Stats` that it returned. They spare a pass over the input, and change no bit.
            Those of another count, such as a sum over tiles, are refused.
        grad_sum: The gradient of the sum that `return_sum` gives.
        wrt: The fields of `Grads` that are wanted; by default, those of every operand given.
        **kwargs: Its keyword arguments.

    Returns:
        A `Grads`, with each gradient in the shape and dtype of its operand.

    Example:
        >>> import anynorm, numpy as np
        >>> x, weight = np.array([[1.0, 3.0]]), np.ones(2)
        >>> y, stats = anynorm.layer_norm(x, 2, weight, return_stats=True)
        >>> grads = anynorm.backward(anynorm.layer_norm, np.ones_like(y), x, 2, weight, saved=stats)
        >>> grads.weight.round(3).tolist(), grads.bias
        ([-1.0, 1.0], None)
    """
    function, args = _function("backward", fn), _input_first(args, kwargs)
    if wrt is not None and not isinstance(wrt, str) and isinstance(wrt, Iterable):
        wrt = tuple(wrt)
    owner, values = ("backward", fn, len(args)), (*args, grad_output, saved, grad_sum, wrt)
    try:
        return cache.try_run(owner, values, kwargs) or explicit.backward(
            owner, function, values, kwargs
        )
    except (TypeError, ValueError) as error:
        raise named(function.name, error) from None


@outside_graphs
def moments(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Stats[Any]:
    """Compute the statistics that `fn(*args, **kwargs)` would use, and no output.

    Those of an array's tiles add up to the whole array's, which `stats=` then applies to each tile.
    Running statistics stay.

    Args:
        fn: One of the norm functions, such as `anynorm.group_norm`.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        A `Stats`.

    Example:
        >>> import anynorm, numpy as np
        >>> tiles = np.array([[[1.0, 2.0]]]), np.array([[[3.0, 6.0]]])
        >>> whole = sum(anynorm.moments(anynorm.instance_norm, tile) for tile in tiles)
        >>> whole.count, whole.mean.tolist(), whole.var.tolist()
        (4, [[3.0]], [[3.5]])
    """
    function, args = _function("moments", fn), _input_first(args, kwargs)
    owner = "moments", fn, len(args)
    try:
        return cache.try_run(owner, args, kwargs) or explicit.moments(owner, function, args, kwargs)
    except (TypeError, ValueError) as error:
        raise named(function.name, error) from None


@outside_graphs
def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Tell how `fn(*args, **kwargs)` would run. Nothing is compiled or written.

    Args:
        fn: One of the norm functions, such as `anynorm.batch_norm`.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        Text with the loops, kernel, schedule, copies and bytes moved, and the schedule and copies
        of a backward pass for every operand; or why the call is refused.

    Example:
        >>> import anynorm, numpy as np
        >>> x = np.zeros((8, 64), np.float32)
        >>> print(anynorm.explain(anynorm.layer_norm, x, 64))
        layer_norm of float32, shape (8, 64), strides (64, 1)
          backend:     cpu, on cpu
          loops:       outer 8, run 1, lane 64
          ...
        >>> anynorm.explain(anynorm.layer_norm, x, 32)
        'refused: layer_norm: normalized_shape=(32,) must be the last one or more sizes of ...'
    """
    function = _function("explain", fn)
    try:
        return explanation(function, function.arguments(*args, **kwargs))
    except (TypeError, ValueError) as error:
        return f"refused: {named(function.name, error)}"


@outside_graphs
def prepare(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Check and compile `fn(*args, **kwargs)` now, without running it.

    Args:
        fn: One of the norm functions, such as `anynorm.rms_norm`.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        A function that takes `fn`'s arguments, with arrays of the same shapes, strides and dtypes.
        Any but the input may be left out, and stay as given here. If all its positional arguments
        are arrays, they replace the arrays given here, in order.

    Example:
        >>> import anynorm, numpy as np
        >>> norm = anynorm.prepare(anynorm.rms_norm, np.zeros((1, 2)), 2, np.array([1.0, 5.0]))
        >>> norm(np.array([[2.0, -2.0]])).round(3).tolist()
        [[1.0, -5.0]]
    """
    function = _function("prepare", fn)
    try:
        return prepared_function(function, function.arguments(*args, **kwargs), list(kwargs))
    except (TypeError, ValueError) as error:
        raise named(function.name, error) from None


def _function(caller: str, fn: Any) -> Function:
    function = FUNCTIONS.get(getattr(fn, "__name__", ""))
    if function is None or function.public is not fn:
        raise TypeError(f"{caller}: fn={fn!r} must be one of anynorm's {', '.join(FUNCTIONS)}")
    return function


def _input_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The cache expects the input among the positional arguments, so move it out of `kwargs`."""
    return (kwargs.pop("input"),) if not args and "input" in kwargs else args
