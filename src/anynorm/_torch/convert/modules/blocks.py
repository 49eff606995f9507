"""Blocks that call their layers in a fixed order, with each norm and its activation as one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ...activations import BY_MODULE
from ...compat import has_hook_on_last_node
from ...records import RECORDS
from . import fusing, shortcuts
from .base import Converted, runs_only_forward
from .call import was_refused
from .routing import premises_hold


class FusingBlock(Converted):
    """The first base of a converted block of layers, whose norms each choose their own route."""

    _has_shortcuts = False

    def _takes_kernels(self: Any, x: Any) -> bool:
        return not has_hook_on_last_node(self)


def sequence(self: Any, input: Any) -> Any:
    """`Sequential.forward`, with each norm fused with the activation that follows it."""
    return _run_layers(list(iter(self)), input, is_dynamo_compiling())


class Sequential(FusingBlock, nn.Sequential, stock=nn.Sequential):
    """What `convert` makes of a `torch.nn.Sequential` in which an activation follows a norm."""

    __module__ = "anynorm.nn"  # Pickles name it there.
    forward = sequence


def convolution_block(self: Any, x: Any) -> Any:
    """The forward of Ultralytics' `Conv`."""
    return _run_layers([self.conv, self.bn, self.act], x, is_dynamo_compiling())


def activation_after(layers: Sequence[Any], start: int) -> int | None:
    """The place of an activation from `start` on, if only dropouts and identities precede it."""
    for index in range(start, len(layers)):
        if type(layers[index]) in BY_MODULE:
            return index
        if type(layers[index]) not in (nn.Identity, *fusing.DROPOUTS):
            break
    return None


def _run_layers(layers: list[Any], x: Any, is_traced: bool) -> Any:
    """The caller tells whether Dynamo is at work.

    After a graph break in a loop, Dynamo runs this frame as plain Python, but still traces those
    below it. A shortcut would hide the norm from it.
    """
    index = 0
    while index < len(layers):
        layer, y = layers[index], None
        index += 1
        if isinstance(layer, Converted) and layer._fuses:
            record = None if is_traced else RECORDS.get(id(layer))
            try:
                for run, settings, count in () if record is None else record.fused:
                    y = run((layer, x, *layers[index : index + count]), settings)
                    if y is not None:
                        break
            except ValueError:
                pass  # The long way has the message, or gives the call to the stock forward.
            if y is None and (place := activation_after(layers, index)) is not None:
                count = place + 1 - index
                y = _fused(layer, x, layers[index : index + count], is_traced)
        if y is None:
            x = layer(x)
        else:
            x, index = y, index + count
    return x


def _fused(norm: Any, x: Any, followers: list[Any], is_traced: bool) -> Any:
    """The result of `norm` and its `followers`, or None if they must be called one by one."""
    *between, activation = followers
    if not ("_stock" in type(norm).__dict__ and fusing.is_unmodified(norm)):
        return None
    # This comes before the layers are read, whose parameters a tracer may have replaced.
    if not (premises_hold(norm) and norm._takes_kernels(x) and norm._can_fuse(x)):
        return None
    options = fusing.activation_options(activation, per_channel=norm._fuses == "channels")
    if options is None or not all(fusing.is_no_op(layer) for layer in between):
        return None
    if is_traced:
        return _long_way(norm, x, followers, options)
    may_repeat = norm._has_shortcuts and runs_only_forward(norm)
    long_way = partial(_long_way, norm, x, followers, options)
    try:
        return shortcuts.watching(norm, x, followers, long_way, may_repeat)
    except (TypeError, ValueError) as error:
        if not was_refused(norm, error):
            raise
        return None  # Called by itself, the norm may give such a call to its stock forward.


def _long_way(norm: Any, x: Any, followers: list[Any], options: dict[str, Any]) -> Any:
    if hasattr(norm, "_adapter"):
        fusing.leave_out(followers[:-1])
        return norm._adapted_forward(x, then=followers[-1])
    fusing.leave_out(followers)
    return norm._normalize(x, **options)
