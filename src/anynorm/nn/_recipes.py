"""What a probe has found out about a norm class, and the forward that is built from that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._frameworks.torch.compat import parameter
from . import _fusing
from ._classes import Forward
from ._forms import Form
from ._runs import note_words, refuse_mask

# The dtypes of the input, the weight and the gate. None stands for one that is absent.
Operands = tuple[torch.dtype, torch.dtype | None, torch.dtype | None]
Dtypes = tuple[tuple[Operands, torch.dtype], ...]


class Gate(NamedTuple):
    """What a forward does with its second argument."""

    keyword: str  # "gate" or "pre_gate".
    activation: str | None


class Recipe(NamedTuple):
    """All that the probe has found out about a class, from which its new forward is built."""

    form: Form
    arguments: tuple[str, ...]  # The names of the forward's, the input's first.
    eps: str | float  # The name of the attribute that holds it, or the literal in the forward.
    weight: str | None  # The name of the attribute, which may still hold None.
    bias: str | None
    tail: tuple[str, ...]  # The children that follow the norm, as timm's `drop` and `act` do.
    offset: float = 0.0  # Added to the weight.
    gate: Gate | None = None
    weight_rank: int = 1  # That of the probe's weight: a guess, if the module's was sharded.
    ranks: tuple[int, ...] | None = None  # The numbers of axes that an input may have, or any.
    dtypes: Dtypes = ()  # The output's dtype, for each combination that the class accepts.
    # Whether the class returns whatever dtype PyTorch's norm function gives, without casting back.
    follows_autocast: bool = False

    @property
    def name(self) -> str:
        additions = ["1 + weight"] if self.offset else []
        if self.gate:
            place = "before" if self.gate.keyword == "pre_gate" else "after"
            additions.append(f"a {self.gate.activation or 'plain'} gate {place} it")
        return f"{self.form.name} with {' and '.join(additions)}" if additions else self.form.name

    def forward(self, stock: Forward, **fixed: Any) -> Forward:
        """Build a forward that replaces `stock`, and passes the options `fixed` on every call.

        It falls back to `stock` for any call that the probe did not cover.
        """
        run, per_channel, is_frozen = self.form.run, self.form.has_channels, self.form.is_frozen
        names, ranks, weight_rank, tail = self.arguments, self.ranks, self.weight_rank, self.tail
        eps, weight_name, bias_name = self.eps, self.weight, self.bias
        dtypes, follows_autocast = dict(self.dtypes), self.follows_autocast
        gate_keyword, gate_activation = self.gate or (None, None)
        if self.offset:
            fixed["weight_offset"] = self.offset

        def forward(self: Any, /, *args: Any, **by_name: Any) -> Any:
            if len(args) == 1 and not by_name:
                x, gate = args[0], None
            else:
                x, gate = _input_and_gate(names, args, by_name)
            weight = None if weight_name is None else parameter(self, weight_name)
            dtype = None
            if isinstance(x, Tensor):
                weight_dtype = None if weight is None else weight.dtype
                dtype = dtypes.get((x.dtype, weight_dtype, None if gate is None else gate.dtype))
            if (
                dtype is None
                or (ranks is not None and x.dim() not in ranks)
                or (weight is not None and weight.dim() != weight_rank)
                or (weight is not None and weight_rank > 1 and not _fits(weight, x))
                or (is_frozen and _has_trained_statistics(self))
            ):
                refuse_mask(self, "the probe covered no such input")
                note_words(self, "its stock forward: the probe covered no such input")
                return stock(self, *args, **by_name)
            options = dict(fixed)
            if gate is not None:
                options.update({str(gate_keyword): gate, "gate_activation": gate_activation})
                options["out_dtype"] = dtype
            elif not follows_autocast and not (dtype is x.dtype is torch.float32):
                options["out_dtype"] = dtype
            fused = None
            if tail and "gate" not in options:  # In the formula, an activation precedes a gate.
                fused = _fused_tail(self, tail, per_channel, is_frozen)
                options.update(fused or {})
            y = run(
                self,
                x,
                weight,
                None if bias_name is None else parameter(self, bias_name),
                getattr(self, eps) if isinstance(eps, str) else eps,
                **options,
            )
            for name in () if fused else tail:
                y = getattr(self, name)(y)
            return y

        return forward


def _input_and_gate(
    names: tuple[str, ...], args: tuple[Any, ...], by_name: dict[str, Any]
) -> tuple[Any, Tensor | None]:
    """The first two arguments. The input is None if the others are anything but that one gate."""
    is_bound = len(args) <= len(names) and all(name in names[len(args) :] for name in by_name)
    values = [*args, *[by_name.get(name) for name in names[len(args) :]], None]
    x, gate, others = values[0], values[1], values[2:]
    if not is_bound or any(other is not None for other in others):
        return None, None
    is_like_x = isinstance(x, Tensor) and isinstance(gate, Tensor) and gate.shape == x.shape
    return (x, gate) if gate is None or is_like_x else (None, None)


def _fused_tail(
    module: Any, tail: tuple[str, ...], per_channel: bool, is_frozen: bool
) -> dict[str, Any] | None:
    """The options that do what the children `tail` do, if there are any."""
    if len(tail) > 1 and not _fusing.is_no_op(getattr(module, tail[0])):
        return None
    activation = getattr(module, tail[-1])
    fused = _fusing.activation_options(activation, per_channel)
    return _fusing.without_more_memory(activation, fused) if fused and is_frozen else fused


def _fits(weight: Tensor, x: Tensor) -> bool:
    """Whether the weight broadcasts to the input's shape, and does not enlarge the result."""
    axes = range(-weight.dim(), 0)
    return weight.dim() <= x.dim() and all(weight.shape[a] in (1, x.shape[a]) for a in axes)


def _has_trained_statistics(module: Any) -> bool:
    """Written-out frozen batch norms give their statistics a gradient, which kernels do not."""
    return module.running_mean.requires_grad or module.running_var.requires_grad
