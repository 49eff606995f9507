"""What a probe has found out about a norm class, and the forward that is built from that."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...classes import Forward
from ...compat import parameter
from ...masks.lookup import refuse_mask
from ...records import note_words
from ..modules import fusing, shortcuts
from .forms import Form

# The dtypes of the input, the weight (or else the bias) and the gate. None stands for absence.
Operands = tuple[torch.dtype, torch.dtype | None, torch.dtype | None]


class Outcome(NamedTuple):
    """What a class does with one combination of dtypes."""

    dtype: torch.dtype  # The output's.
    has_autocast_rule: bool = False  # Under autocast it gives another dtype, or other values.
    # Whether it keeps these tensors themselves for backward. If not, the model may write to them.
    keeps_contiguous_input: bool = True
    keeps_permuted_input: bool = True
    keeps_gate: bool = True


Dtypes = tuple[tuple[Operands, Outcome], ...]


class Gate(NamedTuple):
    """What a forward does with its second argument."""

    keyword: str  # "gate" or "pre_gate".
    activation: str | None


class Blueprint(NamedTuple):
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
    dtypes: Dtypes = ()  # The combinations in which the class has this formula.
    # Whether the class returns whatever dtype PyTorch's norm function gives, without casting back.
    follows_autocast: bool = False
    is_for_cpu: bool = False  # The class asks for its input's device, and the probe saw only one.
    # The settings that the new forward reads on each call, with the types that they may take.
    free_settings: tuple[tuple[str, tuple[type, ...]], ...] = ()

    @property
    def name(self) -> str:
        additions = ["1 + weight"] if self.offset else []
        if self.gate:
            place = "before" if self.gate.keyword == "pre_gate" else "after"
            additions.append(f"a {self.gate.activation or 'plain'} gate {place} it")
        return f"{self.form.name} with {' and '.join(additions)}" if additions else self.form.name

    def reference_forward(self, combinations: Iterable[Operands]) -> Forward:
        """A forward for the probe, which needs no compilation. It raises to fall back."""

        def refuse_fallback(*args: Any) -> None:
            raise LookupError

        dtypes = tuple((operands, Outcome(operands[0])) for operands in combinations)
        return self._replace(dtypes=dtypes).forward(refuse_fallback, backend="reference")

    def forward(self, stock: Forward, **fixed: Any) -> Forward:
        """Build a forward that replaces `stock`, and passes the options `fixed` on every call.

        It falls back to `stock` for any call that the probe did not cover.
        """
        run, per_channel, is_frozen = self.form.run, self.form.has_channels, self.form.is_frozen
        names, ranks, weight_rank, tail = self.arguments, self.ranks, self.weight_rank, self.tail
        eps, weight_name, bias_name = self.eps, self.weight, self.bias
        dtypes, follows_autocast = dict(self.dtypes), self.follows_autocast
        gate_keyword, gate_activation = self.gate or (None, None)
        is_for_cpu, free_names = self.is_for_cpu, {name for name, _ in self.free_settings}
        fits = self.form.fits
        if self.offset:
            fixed["weight_offset"] = self.offset

        def forward(self: Any, /, *args: Any, then: Any = None, **by_name: Any) -> Any:
            """`then` is an activation that follows a norm which has no tail of its own."""
            layers = [getattr(self, name) for name in tail] if then is None else [then]
            if len(args) == 1 and not by_name:
                x, gate = args[0], None
            else:
                x, gate = _input_and_gate(names, args, by_name)
            weight = None if weight_name is None else parameter(self, weight_name)
            bias = None if bias_name is None else parameter(self, bias_name)
            operand = bias if weight is None else weight
            outcome = None
            if isinstance(x, Tensor):
                operand_dtype = None if operand is None else operand.dtype
                outcome = dtypes.get((x.dtype, operand_dtype, None if gate is None else gate.dtype))
            if (
                outcome is None
                or (outcome.has_autocast_rule and _is_any_autocast_on())
                or (is_for_cpu and not x.is_cpu)
                or (bias is not None and weight is not None and not _are_alike(weight, bias))
                or (ranks is not None and x.dim() not in ranks)
                or (weight is not None and weight.dim() != weight_rank)
                or (fits is not None and not fits(x))
                or (not fits and weight is not None and weight_rank > 1 and not _fits(weight, x))
                or (is_frozen and _has_unusual_statistics(self, operand))
            ):
                refuse_mask(self, "the probe covered no such input")
                note_words(self, "its stock forward: the probe covered no such input")
                shortcuts.forbid()
                y = stock(self, *args, **by_name)
                return y if then is None else then(y)
            options, dtype = dict(fixed), outcome.dtype
            if torch.is_grad_enabled():
                if not is_frozen:
                    options["copies_input"] = _copies_input(outcome, x, per_channel)
                if gate is not None and not (outcome.keeps_gate and gate.requires_grad):
                    gate = gate.clone()
            if gate is not None:
                options.update({str(gate_keyword): gate, "gate_activation": gate_activation})
                options["out_dtype"] = dtype
            elif not follows_autocast and not (dtype is x.dtype is torch.float32):
                options["out_dtype"] = dtype
            # In the formula, an activation precedes a gate.
            fused = None if "gate" in options else _fused_tail(layers, per_channel, is_frozen)
            if fused is not None:
                options.update(fused)
                fusing.leave_out(layers)
            if not is_dynamo_compiling() and not vars(self).keys() >= free_names:
                shortcuts.forbid()  # It would not notice a change of the class's attribute.
            own_eps = getattr(self, eps) if isinstance(eps, str) else eps
            y = run(self, x, weight, bias, own_eps, **options)
            for layer in layers if fused is None else ():
                y = layer(y)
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


def _is_any_autocast_on() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _copies_input(outcome: Outcome, x: Tensor, per_channel: bool) -> bool:
    """Whether the stock forward may keep only a copy of `x`, or what it has computed from it."""
    if x.is_contiguous():
        # Written-out operators keep no input that needs no gradient. PyTorch's functions do.
        return not (outcome.keeps_contiguous_input and (per_channel or x.requires_grad))
    # Group norm takes channels-last as it is, which the probe has tried, and copies other orders.
    if per_channel and not x.movedim(1, -1).is_contiguous():
        return True
    return not (outcome.keeps_permuted_input and (per_channel or x.requires_grad))


def _fused_tail(layers: list[Any], per_channel: bool, is_frozen: bool) -> dict[str, Any] | None:
    """The options that do what the `layers` after the norm do, or None if none do."""
    if not all(fusing.is_no_op(layer) for layer in layers[:-1]):
        return None
    if not layers or fusing.is_no_op(layers[-1]):
        return {}
    fused = fusing.activation_options(layers[-1], per_channel)
    return fusing.without_more_memory(layers[-1], fused) if fused and is_frozen else fused


def _fits(weight: Tensor, x: Tensor) -> bool:
    """Whether the weight broadcasts to the input's shape, and does not enlarge the result."""
    axes = range(-weight.dim(), 0)
    return weight.dim() <= x.dim() and all(weight.shape[a] in (1, x.shape[a]) for a in axes)


def _are_alike(weight: Tensor, bias: Tensor) -> bool:
    return weight.dtype is bias.dtype and weight.shape == bias.shape


def _has_unusual_statistics(module: Any, operand: Tensor | None) -> bool:
    """Written-out frozen batch norms give their statistics a gradient, and promote their dtypes."""
    mean, var = parameter(module, "running_mean"), parameter(module, "running_var")
    is_mixed = operand is not None and not (mean.dtype is var.dtype is operand.dtype)
    return is_mixed or mean.requires_grad or var.requires_grad
