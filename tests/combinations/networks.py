"""The models: a few blocks, each a norm with its neighbours between two linear layers."""

import importlib
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional as F

import anynorm

from .formulas import masked_norm, takes_a_mask

SHAPE = (3, 6, 4, 5)  # No two sizes are equal, so that a mistaken axis shows.
CHANNELS = SHAPE[1]
EPS = 1e-3
# Where a block hands a tensor to the features that have a method of this name, and takes it back.
PLACES = ("before_norm", "after_norm", "after_activation", "at_block_end")

ACTIVATIONS = {
    None: nn.Identity,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}
WITH_A_KINK = ("relu", "leaky_relu")


class WrittenRMSNorm(nn.Module):
    """Llama's formula, or with `adds_one` Gemma's."""

    def __init__(self, width, eps=EPS):
        super().__init__()
        self.weight, self.eps, self.adds_one = nn.Parameter(torch.ones(width)), eps, False

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return (normalized * (1 + self.weight if self.adds_one else self.weight)).to(x.dtype)


class WrittenLayerNorm(nn.Module):
    """Cohere's formula."""

    def __init__(self, width, eps=EPS):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        centered = wide - wide.mean(-1, keepdim=True)
        normalized = centered * torch.rsqrt(centered.pow(2).mean(-1, keepdim=True) + self.eps)
        return (normalized * self.weight).to(x.dtype)


class OverNodes(nn.Module):
    """One of PyTorch Geometric's norms, for which each sample is a graph of its tokens."""

    def __init__(self, name):
        super().__init__()
        self.norm = getattr(_library("torch_geometric.nn"), name)(CHANNELS, eps=EPS)

    def forward(self, x):
        nodes = x.flatten(0, -2)
        batch = torch.arange(len(nodes)) // (len(nodes) // len(x))
        return self.norm(nodes, batch, len(x)).view(x.shape).clone()


def _registered(cls):
    anynorm.nn.register(cls)
    return cls


def _library(name):
    importlib.import_module("examples.model_libraries")
    return importlib.import_module(name)


IMAGE_NORMS = {
    "batch": lambda: nn.BatchNorm2d(CHANNELS, EPS),
    "instance": lambda: nn.InstanceNorm2d(CHANNELS, EPS, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, CHANNELS, EPS),
    "frozen": lambda: _library("torchvision.ops").FrozenBatchNorm2d(CHANNELS, EPS),
}
TOKEN_NORMS = {
    "layer": lambda: nn.LayerNorm(CHANNELS, EPS),
    "rms": lambda: nn.RMSNorm(CHANNELS, EPS),
    "written rms": lambda: _registered(WrittenRMSNorm)(CHANNELS),
    "written layer": lambda: _registered(WrittenLayerNorm)(CHANNELS),
    "diffusers rms": lambda: _library("diffusers.models.normalization").RMSNorm(CHANNELS, EPS),
    "graph": lambda: OverNodes("GraphNorm"),
    "graph layer": lambda: OverNodes("LayerNorm"),
    "response": lambda: _library("timm.layers.grn").GlobalResponseNorm(CHANNELS, EPS),
}
# Each of these is given the class of its activation.
NORMS_WITH_ACTIVATION = {
    "timm": lambda activation: _library("timm.layers").BatchNormAct2d(
        CHANNELS, EPS, act_layer=activation, inplace=False
    ),
    "torchvision": lambda activation: _library("torchvision.ops").Conv2dNormActivation(
        CHANNELS, CHANNELS, 1, activation_layer=activation, inplace=None
    ),
}
NORMS_WITH_A_FUNCTION = ("batch", "instance", "group", "layer", "rms")


@dataclass(frozen=True)
class Design:
    """What one block is made of."""

    norm: str
    activation: str | None = None
    pre_add: bool = False
    residual: bool = False
    gate: bool = False
    channels_last: bool = False

    def smooth(self):
        return replace(self, activation="silu") if self.activation in WITH_A_KINK else self


class Call(nn.Module):
    """A user's module around one call of a norm function, with all that the call can fuse.

    Until `uses_anynorm` is set, it computes the same in stock operators.
    """

    def __init__(self, design):
        super().__init__()
        self.design, self.uses_anynorm = design, False
        self.is_packed = self.has_gain = False
        self.state = (IMAGE_NORMS | TOKEN_NORMS)[design.norm]()
        self.activation = ACTIVATIONS[design.activation]()

    def forward(self, x, pre_add, residual, gate, mask):
        mask = mask if takes_a_mask(self.state) else None
        if self.uses_anynorm:
            fused = {"pre_add": pre_add, "residual": residual, "gate": gate}
            mask = None if mask is None else mask.unsqueeze(1)
            call = self._packed if self.is_packed else self._function
            return call(x, activation=self.design.activation, mask=mask, **fused)
        x = x if pre_add is None else x + pre_add
        y = self.state(x) if mask is None else masked_norm(self.state, x, mask)
        y = self._with_gain(y) if self.has_gain else y
        y = self.activation(y if residual is None else y + residual)
        y = y if gate is None else y * F.silu(gate)
        # The functions' outputs may be written to, which that of a stock ReLU may not.
        return y.clone() if mask is None else torch.where(mask.unsqueeze(1), y, 0)

    def _with_gain(self, y):
        bias = getattr(self.state, "bias", y.new_zeros(()))
        bias = bias if self.design.norm in TOKEN_NORMS else bias.view(-1, 1, 1)
        return ((y - bias) * self.state.weight.mean() + bias).to(y.dtype)

    def _coefficients(self, stats):
        return stats.mean, self.state.weight.mean() * (stats.var + self.state.eps).rsqrt()

    def _packed(self, x, activation, **operands):
        """The rows of all images one after another, and an empty segment at the end."""
        axis = 1 if self.design.norm in TOKEN_NORMS else 2
        samples, rows = len(x), x.shape[axis]
        x, *packed = (
            each if each is None else each.movedim(axis, 1).flatten(0, 1)
            for each in (x, *operands.values())
        )
        offsets = (torch.arange(samples + 2) * rows).clamp(max=len(x))
        options = dict(zip(operands, packed, strict=True))
        y = self._function(x, activation=activation, segments=offsets, **options)
        return y.unflatten(0, (samples, rows)).movedim(1, axis).clone()

    def _function(self, x, **options):
        norm, name = self.state, self.design.norm
        if self.has_gain:
            options["coefficients"] = self._coefficients
        if name == "rms":
            return anynorm.rms_norm(x, CHANNELS, norm.weight, norm.eps, **options)
        if name == "layer":
            return anynorm.layer_norm(x, CHANNELS, norm.weight, norm.bias, norm.eps, **options)
        if name == "group":
            return anynorm.group_norm(x, 2, norm.weight, norm.bias, norm.eps, **options)
        momentum = norm.momentum
        if name == "batch" and norm.training:
            norm.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1 / int(norm.num_batches_tracked) if name == "batch" else 0.0
        function = anynorm.batch_norm if name == "batch" else anynorm.instance_norm
        operands = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return function(x, *operands, norm.training, momentum, norm.eps, **options)


class Block(nn.Module):
    def __init__(self, design, features, calls_functions):
        super().__init__()
        self.design, self.calls_functions = design, calls_functions
        self.visitors = {
            place: [each for each in features if hasattr(each, place)] for place in PLACES
        }
        self.has_tokens = design.norm in TOKEN_NORMS
        self.in_place = False
        self.plainly_masked = []  # In a masked stock model, the norms that need the mask.
        self.first, self.last = (
            nn.Linear(CHANNELS, CHANNELS) if self.has_tokens else nn.Conv2d(CHANNELS, CHANNELS, 1)
            for _ in range(2)
        )
        activation = ACTIVATIONS[design.activation]
        self.activation = nn.Identity()
        if calls_functions:
            self.norm = Call(design)
        elif design.norm in NORMS_WITH_ACTIVATION:
            self.norm = NORMS_WITH_ACTIVATION[design.norm](activation)
        else:
            self.norm, self.activation = (IMAGE_NORMS | TOKEN_NORMS)[design.norm](), activation()

    @property
    def keeps_norm_output(self):
        """Whether the stock norm's backward may read its output, which forbids a write."""
        return self.design.norm in NORMS_WITH_ACTIVATION and self.design.activation != "silu"

    def forward(self, x, mask):
        for norm in self.plainly_masked:
            norm.mask = mask
        design = self.design
        x = x.movedim(1, -1) if self.has_tokens else x
        is_channels_last = design.channels_last and not self.has_tokens
        order = torch.channels_last if is_channels_last else torch.contiguous_format
        h = self.first(x).clone(memory_format=order)
        # Each operand is a tensor of its own, which no other operator keeps.
        pre_add = h.flip(0) if design.pre_add else None
        residual = h.flip(1) if design.residual else None
        gate = h.flip(2) if design.gate else None

        if pre_add is not None and not self.calls_functions:
            h = h.add_(pre_add) if self.in_place else h + pre_add
        h = self._visit("before_norm", h)
        y = self.norm(h, pre_add, residual, gate, mask) if self.calls_functions else self.norm(h)
        y = self._visit("after_norm", y)
        if not self.calls_functions:
            if residual is not None:
                y = y.add_(residual) if self.in_place else y + residual
            y = self.activation(y)
            y = y if gate is None else y * F.silu(gate)
        y = self.last(self._visit("after_activation", y))
        y = self._visit("at_block_end", y, h, residual) + x
        return y.movedim(-1, 1) if self.has_tokens else y

    def _visit(self, place, tensor, *others):
        """The loop is not in `forward`, since Dynamo gives up a frame that breaks in a loop."""
        for feature in self.visitors[place]:
            tensor = getattr(feature, place)(self, tensor, *others)
        return tensor


class Network(nn.Module):
    def __init__(self, designs, features, calls_functions):
        super().__init__()
        self.blocks = nn.ModuleList(Block(each, features, calls_functions) for each in designs)
        self.checkpoint = None  # A function that calls a block, given that and its arguments.

    def forward(self, x, mask):
        for block in self.blocks:
            x = block(x, mask) if self.checkpoint is None else self.checkpoint(block, x, mask)
        return x

    def norms(self):
        """The modules that hold the norms' settings and weights."""
        return [module for module in self.modules() if hasattr(module, "eps")]

    def mask_plainly(self):
        """Give the stock norms the masked formula.

        A block hands them its own argument, so that a recomputation cannot get another mask.
        """
        for block in self.blocks:
            if not block.calls_functions:
                block.plainly_masked = list(filter(takes_a_mask, block.norm.modules()))
            for norm in block.plainly_masked:
                norm.forward = _masked_forward.__get__(norm)


def _masked_forward(norm, x):
    if norm.mask is None:
        return type(norm).forward(norm, x)
    y = masked_norm(norm, x, norm.mask)
    return norm.act(norm.drop(y)) if hasattr(norm, "act") else y
