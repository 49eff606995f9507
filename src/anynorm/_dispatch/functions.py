"""The table of the public norm functions, and the naming of their errors."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

Values = tuple[Any, ...]  # Arguments by position.
Arguments = dict[str, Any]  # Arguments by keyword.

_OPTIONS_HELP = """
Options:
    With s = input * gate_activation(pre_gate) + pre_add, the result is
    activation((s - mean) * rstd * (weight + weight_offset) + bias + residual)
    * gate_activation(gate).

    activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish",
        "sigmoid", "tanh", or a function such as `lambda z, m: z * m.sigmoid(1.702 * z)`.
    negative_slope: For "leaky_relu"; 0.01 by default. An array of one value, or shaped like
        the weight, makes it PReLU.
    residual: Added after the norm and before the activation. It broadcasts.
    pre_add: Added before the norm. It broadcasts.
    gate: Its activation multiplies the result. It broadcasts.
    pre_gate: Its activation multiplies the input. It broadcasts.
    gate_activation: That of both gates, "silu" by default. Any that `activation` takes, or
        None for a plain product.
    weight_offset: Added to the weight; 1.0 gives Gemma's RMS norm.
    mask: Boolean, and broadcasts. Where it is false, values count for nothing and the result
        is 0.
    segments: The offsets at which a packed input, shaped (rows, C, ...), is cut into samples:
        from 0 to len(input), as PyTorch Geometric's `ptr`. Instance and group norm then take each
        segment's statistics. In those and in layer and RMS norm, a weight or bias may be shaped
        (segments, C).
    out: Where the result goes. It may be the input or the residual.
    out_dtype: The result's dtype; by default that of s. float8_e4m3fn, float8_e5m2, their
        `fnuz` forms and int8 store the result over `out_scale`, rounded and saturated, and have
        no gradient.
    out_scale: A number, or an array of one value. In layer and RMS norm, "row" gives each row
        its own scale, and returns those in float32.
    stats: A `Stats` to use, as constants, in place of the input's own.
    coefficients: A function from the call's `Stats` to `(center, scale)`, which take the place
        of `mean` and `rstd`. Each is a number, or broadcasts against `stats.mean`. Autograd
        differentiates it, and `eps` is not used.
    return_sum: Return s too.
    return_stats: Return the `Stats` too. Extra results come in the order (y, sum, stats,
        row scales).
    process_group: A `torch.distributed` group, on whose other ranks the reduced axes continue.
    backend: "cpu", "triton" or "reference"; by default the input's device decides.
"""


class Function(NamedTuple):
    public: Callable[..., Any]
    signature: inspect.Signature
    keywords: tuple[str, ...]  # Its named parameters, without the options that they all share.
    positional: int  # How many of those may be passed by position.
    defaults: Arguments

    @property
    def name(self) -> str:
        return self.public.__name__

    def arguments(self, *args: Any, **kwargs: Any) -> Arguments:
        """All the arguments of such a call by keyword, the defaults of `keywords` included."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        options = bound.arguments.pop("options")
        return bound.arguments | options

    def split(self, arguments: Arguments) -> tuple[Values, Arguments]:
        """The inverse of `arguments`."""
        first = self.keywords[: self.positional]
        rest = {keyword: value for keyword, value in arguments.items() if keyword not in first}
        return tuple([arguments[keyword] for keyword in first]), rest


FUNCTIONS: dict[str, Function] = {}


def public(function: F) -> F:
    """Enter a norm function in the table, and add the shared options to its help."""
    signature = inspect.signature(function)
    keywords = tuple(name for name in signature.parameters if name != "options")
    positional = function.__code__.co_argcount
    parameters = signature.parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    FUNCTIONS[function.__name__] = Function(function, signature, keywords, positional, defaults)
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n{_OPTIONS_HELP}"
    return function


def named(function: str, error: Exception) -> Exception:
    """`error`, with the function's name in front of its message."""
    # A tensor subclass sends a call through its function twice.
    if not str(error).startswith(f"{function}: "):
        error.args = (f"{function}: {error}",)
    return error
