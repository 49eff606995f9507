"""The workloads: their inputs, and the same computation in anynorm and in eager PyTorch."""

import csv
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import anynorm
from anynorm.testing import assert_close

ACTIVATIONS = {
    "relu": F.relu_,
    "relu6": lambda z: F.relu6(z, inplace=True),
    "leaky_relu": F.leaky_relu_,
    "silu": F.silu,
    "gelu": F.gelu,
}


@dataclass(frozen=True)
class Case:
    set: str
    size: str
    source: str
    op: str
    shape: tuple[int, ...]
    groups: int | None
    layout: str
    dtype: str
    affine: bool
    fused: tuple[str, ...]
    backward: bool

    def __str__(self):
        words = [self.op, "x".join(map(str, self.shape)), self.layout, self.dtype, *self.fused]
        return " ".join([*words, "both" if self.backward else "forward"])

    def inputs(self, device="cpu", seed=0):
        """The tensors by name; `dy` and `dsum` are the outputs' gradients."""
        generator = torch.Generator(device).manual_seed(seed)
        dtype, shape = getattr(torch, self.dtype), self.shape
        by_row = self.op in ("layer", "rms")
        channels = shape[-1] if by_row else shape[1]

        def noise(*shape):
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        def like_output():
            if self.layout != "channels_last":
                return noise(*shape)
            return noise(shape[0], *shape[2:], channels).movedim(-1, 1)

        t = {"x": like_output()}
        if self.layout == "last axis strided":
            t["x"] = noise(shape[0], channels, *shape[1:-1]).movedim(1, -1)
        if self.affine:
            t["weight"] = 1 + noise(channels) / 4
            if self.op != "rms":
                t["bias"] = noise(channels) / 4
        if "modulation" in self.fused:
            t["weight"], t["bias"] = (noise(shape[0], 1, channels) / 4 for _ in range(2))
        if "residual" in self.fused:
            t["residual"] = like_output()
        if "broadcast" in self.fused:
            t["pre_add"] = noise(*shape[:2], *[1] * (len(shape) - 2))
        elif "pre_add" in self.fused:
            t["pre_add"] = like_output()
        if "prelu" in self.fused:
            t["slope"] = noise(1).abs() / 4
        if self.backward:
            t = {name: tensor.requires_grad_() for name, tensor in t.items()}
            t |= {name: like_output() for name in ("dy", "dsum")[: 1 + self.returns_sum]}
        if self.op.startswith("batch"):
            t["mean"], t["var"] = noise(channels) / 4, 1 + noise(channels).abs()
        return t

    @property
    def returns_sum(self):
        return "pre_add" in self.fused and "broadcast" not in self.fused

    @property
    def activation(self):
        return next((word for word in self.fused if word in ACTIVATIONS), None)

    def norm(self, library, t, x, weight, bias, **options):
        """The norm alone, from `anynorm` or `torch.nn.functional`."""
        if self.op == "layer":
            return library.layer_norm(x, self.shape[-1:], weight, bias, **options)
        if self.op == "rms":
            return library.rms_norm(x, self.shape[-1:], weight, 1e-6, **options)
        if self.op == "group":
            return library.group_norm(x, self.groups, weight, bias, **options)
        if self.op == "instance":
            return library.instance_norm(x, None, None, weight, bias, **options)
        training = self.op == "batch"
        return library.batch_norm(x, t["mean"], t["var"], weight, bias, training, **options)

    def ours(self, t, **options):
        """The outputs, as a tuple, from one anynorm call."""
        options |= {name: t[name] for name in ("residual", "pre_add") if name in t}
        if self.activation:
            options["activation"] = self.activation
        if "slope" in t:
            options |= {"activation": "leaky_relu", "negative_slope": t["slope"]}
        if "modulation" in self.fused:
            options["weight_offset"] = 1.0
        if self.returns_sum:
            options["return_sum"] = True
        result = self.norm(anynorm, t, t["x"], t.get("weight"), t.get("bias"), **options)
        return result if self.returns_sum else (result,)

    def eager(self, t):
        """The outputs, as a tuple, the way that models write it."""
        s = t["x"] + t["pre_add"] if "pre_add" in t else t["x"]
        if "modulation" in self.fused:
            y = self.norm(F, t, s, None, None) * (1 + t["weight"]) + t["bias"]
        else:
            y = self.norm(F, t, s, t.get("weight"), t.get("bias"))
        if "residual" in t:
            y += t["residual"]
        if self.activation:
            y = ACTIVATIONS[self.activation](y)
        if "slope" in t:
            y = F.prelu(y, t["slope"])
        return (y, s) if self.returns_sum else (y,)

    def step(self, function, t):
        """The outputs of `function(t)`, and in a backward case the gradients after them."""
        outputs = function(t)
        if not self.backward:
            return outputs
        leaves = [tensor for tensor in t.values() if tensor.requires_grad]
        seeds = [t[name] for name in ("dy", "dsum") if name in t]
        return (*outputs, *torch.autograd.grad(outputs, leaves, seeds))

    def validate(self, t, **options):
        """Raise unless anynorm's results are those of the float64 reference."""
        if self.backward and (self.activation or "slope" in t):
            # Either derivative is right at a kink, so no gradient may arrive near one.
            with torch.no_grad():
                weight, bias = t.get("weight"), t.get("bias")
                adds = {name: t[name] for name in ("residual", "pre_add") if name in t}
                z = self.norm(anynorm, t, t["x"], weight, bias, **adds, **options)
                t = t | {"dy": t["dy"].clone().masked_fill_((z % 6).abs() < 1e-4, 0)}
                t["dy"].masked_fill_((-z % 6).abs() < 1e-4, 0)
        actual = self.step(lambda t: self.ours(t, **options), t)
        expected = self.step(lambda t: self.ours(t, backend="reference"), t)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if index > self.returns_sum:
                assert_close(*pair, gradient=True)
            else:
                terms = [
                    t[name].detach().abs().max() for name in ("weight", "residual") if name in t
                ]
                assert_close(*pair, scale=float(max(terms, default=1)))


def load():
    with (Path(__file__).parent / "workloads.csv").open() as file:
        return [
            Case(
                *(row[name] for name in ("set", "size", "source", "op")),
                shape=tuple(map(int, row["shape"].split("x"))),
                groups=int(row["groups"]) if row["groups"] else None,
                layout=row["layout"],
                dtype=row["dtype"],
                affine=row["affine"] == "yes",
                fused=tuple(row["fused"].split()),
                backward=row["pass"] == "both",
            )
            for row in csv.DictReader(file)
        ]
