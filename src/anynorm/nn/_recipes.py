"""The formulas that other libraries' norm classes compute, and forwards that run them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional
from .._frameworks.torch.compat import parameter
from . import _fusing
from ._classes import Forward
from ._modules import as_nchw_parameter, batch_norm
from ._runs import normalize, note_words, refuse_mask


def _layer(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    return normalize(module, functional.layer_norm, x, x.shape[-1], weight, bias, eps, **options)


def _rms(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    return normalize(module, functional.rms_norm, x, x.shape[-1], weight, eps, **options)


def _permuted(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    """Layer norm over the channels of an image, by permuting them to the last axis and back."""
    return _layer(module, x.permute(0, 2, 3, 1), *operands, **options).permute(0, 3, 1, 2)


def _written_out(axis: int, center: bool) -> Forward:
    """The form of a norm over `axis` that a class writes out in elementwise operators.

    Such operators keep the input's memory order, and so does `standardize`.
    """

    def run(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
        if axis == 1:
            weight, bias = as_nchw_parameter(weight), as_nchw_parameter(bias)
        return normalize(
            module, functional.standardize, x, axis, weight, bias, eps, center=center, **options
        )

    return run


def _group(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    return normalize(module, functional.group_norm, x, module.num_groups, *operands, **options)


def _batch(module: Any, x: Tensor, *operands: Any, **options: Any) -> Tensor:
    return batch_norm(module, x, **options)


def _frozen(module: Any, x: Tensor, weight: Any, bias: Any, eps: Any, **options: Any) -> Tensor:
    """Batch norm that always uses its running statistics, even in training."""
    mean, var = module.running_mean, module.running_var
    return normalize(
        module, functional.batch_norm, x, mean, var, weight, bias, False, 0.0, eps, **options
    )


def _has_trained_statistics(module: Any) -> bool:
    """Written-out frozen batch norms give their statistics a gradient, which kernels do not."""
    return module.running_mean.requires_grad or module.running_var.requires_grad


class Form(NamedTuple):
    """One kind of norm that a class may turn out to compute."""

    name: str
    run: Forward  # Called as `run(module, x, weight, bias, eps, **options)`.
    axis: int  # The axis of the channels.
    rank: int | None = None  # The number of axes that the input must have; None allows any.
    needs: str | None = None  # An attribute of the module that this form reads, and others do not.

    @property
    def has_channels(self) -> bool:
        """Whether it is a batch or a group norm, whose statistics span the spatial axes."""
        return self.run in (_group, _batch, _frozen)


# The probe takes the first that matches. Forms of one name differ in the result's memory order.
FORMS = (
    Form("RMS norm", _written_out(-1, center=False), -1),
    Form("RMS norm", _rms, -1),
    Form("layer norm", _layer, -1),
    Form("layer norm", _written_out(-1, center=True), -1),
    Form("layer norm over channels", _permuted, 1, 4),
    Form("layer norm over channels", _written_out(1, center=True), 1, 4),
    Form("RMS norm over channels", _written_out(1, center=False), 1, 4),
    Form("group norm", _group, 1, needs="num_groups"),
    Form("batch norm", _batch, 1, 4, needs="momentum"),
    Form("frozen batch norm", _frozen, 1, 4, needs="running_mean"),
)

Dtypes = tuple[tuple[tuple[torch.dtype, torch.dtype | None], torch.dtype], ...]


class Recipe(NamedTuple):
    """All that the probe has found out about a class, from which its new forward is built."""

    form: Form
    eps: str  # The name of the attribute that holds eps.
    has_weight: bool  # Whether the attribute exists; it may still be None.
    has_bias: bool
    has_tail: bool  # The children `drop` and `act` follow the norm, as in timm.
    offset: float = 0.0  # Added to the weight.
    weight_rank: int = (
        1  # That of the probe's weight, which is a guess if the module's was sharded.
    )
    dtypes: Dtypes = ()  # The output's dtype for each pair of the input's and the weight's.
    # Whether the class returns whatever dtype PyTorch's norm function gives, without casting back.
    follows_autocast: bool = False

    @property
    def name(self) -> str:
        return f"{self.form.name} with 1 + weight" if self.offset else self.form.name

    def forward(self, stock: Forward, **fixed: Any) -> Forward:
        """Build a forward that replaces `stock`, and passes the options `fixed` on every call.

        It falls back to `stock` for any input that the probe did not cover.
        """
        run, rank, eps = self.form.run, self.form.rank, self.eps
        has_weight, has_bias, has_tail = self.has_weight, self.has_bias, self.has_tail
        dtypes, follows_autocast = dict(self.dtypes), self.follows_autocast
        per_channel = self.form.has_channels
        weight_rank, is_frozen = self.weight_rank, self.form.run is _frozen
        if self.offset:
            fixed["weight_offset"] = self.offset

        def forward(self: Any, x: Any = None, /, **by_name: Any) -> Any:
            if x is None and len(by_name) == 1:
                (x,) = by_name.values()
            weight = parameter(self, "weight") if has_weight else None
            dtype = dtypes.get((x.dtype, None if weight is None else weight.dtype))
            if (
                dtype is None
                or (rank is not None and x.dim() != rank)
                or (weight is not None and weight.dim() != weight_rank)
                or (is_frozen and _has_trained_statistics(self))
            ):
                refuse_mask(self, "the probe covered no such input")
                note_words(self, "its stock forward: the probe covered no such input")
                return stock(self, x)
            options = dict(fixed)
            if not follows_autocast and not (dtype is x.dtype is torch.float32):
                options["out_dtype"] = dtype
            fused = None
            if has_tail and _fusing.is_no_op(self.drop):
                fused = _fusing.activation_options(self.act, per_channel)
                if fused and run is _frozen:
                    fused = _fusing.without_more_memory(self.act, fused)
                options.update(fused or {})
            y = run(
                self,
                x,
                weight,
                parameter(self, "bias") if has_bias else None,
                getattr(self, eps),
                **options,
            )
            return self.act(self.drop(y)) if has_tail and not fused else y

        return forward
