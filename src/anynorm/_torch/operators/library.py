"""Defining the operators.

They write to no argument, so running statistics and `out` are written by stock operators after
them.

There are three pairs of forward and backward. The second has the counts as a further result, which
would slow the first. The third works across ranks, and is declared to have an effect; otherwise a
compiler might drop or reorder its collectives, and do so differently on a rank with other sizes.
A seventh operator serves inference. It has no gradient and returns no statistics, which halves the
cost of a call. An eighth makes the output from the statistics, so that backward can repeat it. The
forward operator then gives a receipt for it in place of `y`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from . import fake, real
from .arguments import BACKWARD_OPERANDS, FORWARD_OPERANDS


class Pair(NamedTuple):
    forward: Any
    backward: Any


LIBRARY = torch.library.Library("anynorm", "DEF")
# The kernels take any strides. Without the first tag, Inductor would copy each operand back from
# the layout that it has chosen, such as channels-last around convolutions, to that of eager mode.
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)


def _define(
    name: str, schema: str, on_real: Callable[..., Any], on_fake: Callable[..., Any]
) -> Any:
    """`torch.library.custom_op` would do, but its checks cost more than a small norm."""
    LIBRARY.define(name + schema, tags=_TAGS)
    LIBRARY.impl(name, on_real, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.anynorm, name).default
    torch.library.register_fake(operator, on_fake, lib=LIBRARY)
    return operator


def _define_pair(suffix: str, results: int, ordered: bool = False) -> Pair:
    schema = (
        f"(str request, {_parameters(FORWARD_OPERANDS)}) -> ({', '.join(['Tensor'] * results)})"
    )
    forward = _define("forward" + suffix, schema, real.forward, fake.forward)
    schema = f"(str request, bool[] wanted, {_parameters(BACKWARD_OPERANDS)}) -> Tensor[]"
    backward = _define("backward" + suffix, schema, real.backward, fake.backward)
    if ordered:
        compat.keep_in_order(forward)
        compat.keep_in_order(backward)
    return Pair(forward, backward)


def _parameters(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor {n}" if n in ("x", "dy") else f"Tensor? {n}" for n in names)


# The results are y, the sum, the mean and the variance, and perhaps the counts.
_PLAIN = _define_pair("", 4)
_COUNTED = _define_pair("_counted", 5)
_ACROSS_RANKS = _define_pair("_across_ranks", 5, ordered=True)
PAIRS = _PLAIN, _COUNTED, _ACROSS_RANKS
INFERENCE = _define(
    "inference",
    f"(str request, {_parameters(FORWARD_OPERANDS)}) -> Tensor[]",
    real.forward,
    fake.inference,
)
OUTPUT = _define(
    "output",
    f"(str request, Tensor receipt, {_parameters(FORWARD_OPERANDS)}) -> Tensor",
    real.output,
    fake.output,
)


def pair_for(group: str | None, counted: bool) -> Pair:
    if group is not None:
        return _ACROSS_RANKS
    return _COUNTED if counted else _PLAIN
