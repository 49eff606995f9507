"""The forwards of PyTorch Geometric's norms, whose `batch` vector gives each node's graph.

Each graph is a segment. The functions here get `offsets`, which is None where `batch` was.
"""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .... import functional
from ...._stats import Stats
from ...classes import Forward
from ...compat import parameter
from ...guards import is_autocast_on
from ...records import note_words
from .batch_vectors import is_batch_vector, offsets_of, sorted_rows, unsorted_rows
from .call import run_module_norm
from .coefficients import root

Options = dict[str, Any]


class GraphNormKind(NamedTuple):
    """What one class computes."""

    name: str
    run: Callable[[Any, Tensor, Tensor | None, Options], Tensor]
    tensors: tuple[str, ...] = ()  # The parameters and buffers that its forward reads.
    takes: Callable[[Any], bool] = lambda module: True  # Whether `run` knows these settings.
    reads_batch: Callable[[Any], bool] = lambda module: True

    def forward(self, stock: Forward, **fixed: Any) -> Forward:
        """Build a forward that replaces `stock`, and passes the options `fixed` on every call."""
        run, names, takes, reads_batch = self.run, self.tensors, self.takes, self.reads_batch

        def forward(self: Any, x: Tensor, batch: Any = None, batch_size: Any = None) -> Tensor:
            options = dict(fixed)
            reason = _choose_dtype(self, names, x, options)
            if reason is None and not takes(self):
                reason = "its settings are unusual"
            if reason is None and batch is None:
                return run(self, x, None, options)
            if reason is None and not is_batch_vector(batch, batch_size, x):
                reason = "its batch is no plain vector with an int64 for each row"
            if reason is None and not reads_batch(self):
                return run(self, x, batch, options)
            if reason is None and is_dynamo_compiling():
                if batch_size is not None:
                    in_order, offsets, order = sorted_rows(x, batch, batch_size)
                    y = run(self, in_order, offsets, options | {"copies_input": False})
                    return unsorted_rows(y, order)
                from ...untraced import untraced  # Dynamo really runs an import that it meets.
                from .compiling import captures_scalars

                if not captures_scalars():
                    # The stock forward breaks the graph too, to count the graphs.
                    return untraced(forward, self, x, batch)
            elif reason is None:
                found = offsets_of(batch, batch_size)
                if isinstance(found, Tensor):
                    return run(self, x, found, options)
                reason = found
            note_words(self, f"its stock forward: {reason}")
            return stock(self, x, batch, batch_size)

        return forward


def _choose_dtype(module: Any, names: tuple[str, ...], x: Any, options: Options) -> str | None:
    """Put the stock result's dtype into `options`, or tell why the call needs the stock forward."""
    if not isinstance(x, Tensor) or x.dim() != 2 or x.numel() == 0:
        return "its input is no matrix of nodes and channels"
    try:
        tensors = [parameter(module, name) for name in names]
    except AttributeError:  # The stock forward may not read that one.
        return "a parameter or buffer has been deleted"
    dtype = x.dtype
    for tensor in tensors:
        if tensor is not None:
            if tensor.shape != x.shape[1:]:
                return "a parameter or buffer has not one value for each channel"
            if tensor.dtype is not dtype:
                return "its input and its parameters differ in dtype"
    if dtype is not torch.float32:
        if is_autocast_on(x.device):
            return f"its input is {dtype} under autocast"
        options["out_dtype"] = dtype
    return None


def _over_nodes(
    module: Any, x: Tensor, offsets: Tensor | None, weight: Any, bias: Any, options: Options
) -> Any:
    """A norm of each channel of each graph. Its statistics are shaped (graphs, C), or else (C,)."""
    options = {"weight": weight, "bias": bias, "copies_input": True} | options
    if offsets is None:
        return run_module_norm(module, functional.standardize, x, 0, **options)
    return run_module_norm(module, functional.instance_norm, x, segments=offsets, **options)


def _affine(module: Any) -> tuple[Tensor | None, Tensor | None]:
    """The library applies a weight and a bias only if it has both."""
    weight, bias = parameter(module, "weight"), parameter(module, "bias")
    return (None, None) if weight is None or bias is None else (weight, bias)


def _graph_norm(module: Any, x: Tensor, offsets: Tensor | None, options: Options) -> Tensor:
    mean_scale, eps = parameter(module, "mean_scale"), module.eps

    def coefficients(stats: Stats[Tensor]) -> tuple[Tensor, Tensor]:
        center = stats.mean * mean_scale
        rest = stats.mean - center
        return center, (torch.addcmul(stats.var, rest, rest) + eps).rsqrt()

    options["coefficients"] = coefficients
    return _over_nodes(module, x, offsets, *_affine(module), options)


def _has_all_parameters(module: Any) -> bool:
    return all(parameter(module, name) is not None for name in GRAPH_NORM.tensors)


def _instance_norm(module: Any, x: Tensor, offsets: Tensor | None, options: Options) -> Tensor:
    mean, var = parameter(module, "running_mean"), parameter(module, "running_var")
    uses_own = _uses_own_statistics(module)
    if offsets is None:
        operands = mean, var, parameter(module, "weight"), parameter(module, "bias")
        arguments = x.t().unsqueeze(0), *operands, uses_own, module.momentum, module.eps
        y = run_module_norm(module, functional.instance_norm, *arguments, **options)
        return y.squeeze(0).t()
    if not uses_own:
        arguments = x, mean, var, *_affine(module), False, 0.0, module.eps
        return run_module_norm(
            module, functional.batch_norm, *arguments, copies_input=True, **options
        )
    options["eps"] = module.eps
    if mean is None:
        return _over_nodes(module, x, offsets, *_affine(module), options)
    copies_input = options.pop("copies_input", torch.is_grad_enabled())
    options |= {"copies_input": False, "return_sum": copies_input, "return_stats": True}
    y, *_, stats = _over_nodes(module, x, offsets, *_affine(module), options)
    # The library averages over all graphs, with zeros for an empty one, and makes new buffers.
    counts, momentum = offsets.diff().unsqueeze(1), module.momentum
    unbiased = stats.var.detach() * counts / (counts - 1).clamp_min(1)
    module.running_mean = mean.detach().lerp(stats.mean.detach().mean(0).to(x.dtype), momentum)
    module.running_var = var.detach().lerp(unbiased.mean(0).to(x.dtype), momentum)
    return y


def _uses_own_statistics(module: Any) -> bool:
    return bool(module.training or not module.track_running_stats)


def _has_usual_statistics(module: Any) -> bool:
    mean, var = parameter(module, "running_mean"), parameter(module, "running_var")
    if not isinstance(module.momentum, Real):
        return False
    if mean is None or var is None:
        return mean is None and var is None and _uses_own_statistics(module)
    return True


def _layer_norm(module: Any, x: Tensor, offsets: Tensor | None, options: Options) -> Tensor:
    eps = module.eps
    if module.mode == "node":
        operands = parameter(module, "weight"), parameter(module, "bias")
        arguments: tuple[Any, ...] = x, module.in_channels, *operands, eps
        options["copies_input"] = not x.is_contiguous()
        return run_module_norm(module, functional.layer_norm, *arguments, **options)
    options = {"copies_input": True} | options
    if offsets is not None:
        arguments = x, 1, *_affine(module), eps
        return run_module_norm(
            module, functional.group_norm, *arguments, segments=offsets, **options
        )
    options["coefficients"] = lambda stats: (stats.mean, 1 / (root(stats.var) + eps))
    return run_module_norm(module, functional.standardize, x, None, *_affine(module), **options)


def _pair_norm(module: Any, x: Tensor, offsets: Tensor | None, options: Options) -> Tensor:
    scale, eps, width = module.scale, module.eps, x.shape[1]

    def for_graph(stats: Stats[Tensor]) -> tuple[Tensor, Tensor]:
        return stats.mean, scale * (stats.var.sum(-1, keepdim=True) + eps).rsqrt()

    def only_centre(stats: Stats[Tensor]) -> tuple[Tensor, float]:
        return stats.mean, 1.0

    def for_node(stats: Stats[Tensor]) -> tuple[float, Tensor]:
        return 0.0, scale / (root(stats.var * width) + eps)

    if not module.scale_individually:
        return _over_nodes(module, x, offsets, None, None, options | {"coefficients": for_graph})
    centered = _over_nodes(module, x, offsets, None, None, options | {"coefficients": only_centre})
    options |= {"center": False, "coefficients": for_node, "copies_input": False}
    return run_module_norm(module, functional.standardize, centered, 1, **options)


GRAPH_NORM = GraphNormKind(
    "graph norm", _graph_norm, ("weight", "bias", "mean_scale"), _has_all_parameters
)
INSTANCE_NORM = GraphNormKind(
    "instance norm of graphs",
    _instance_norm,
    ("weight", "bias", "running_mean", "running_var"),
    _has_usual_statistics,
    _uses_own_statistics,
)
LAYER_NORM = GraphNormKind(
    "layer norm of graphs or nodes",
    _layer_norm,
    ("weight", "bias"),
    takes=lambda module: module.mode in ("graph", "node"),
    reads_batch=lambda module: module.mode == "graph",
)
PAIR_NORM = GraphNormKind(
    "pair norm", _pair_norm, takes=lambda module: isinstance(module.scale, Real)
)
