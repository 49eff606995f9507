"""The workloads: what each computes, its operands, and the bytes that it must move."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import resources
from math import prod
from typing import Any

from .._plan.dtypes import FLOATS, ITEMSIZE
from .._plan.operands import DIFFERENTIABLE, GATES

OPS = ("batch", "batch eval", "instance", "group", "layer", "rms")
LAYOUTS = ("contiguous", "channels_last", "last axis strided")
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "gelu", "prelu")
# A gate has SiLU. An 8-bit output has a scale for each row.
OUTPUTS = ("float8_e4m3fn", "int8")
FUSIONS = ("broadcast", "pre_add", "modulation", "residual", *GATES, *OUTPUTS, *ACTIVATIONS)
MOMENTUM, LEAK = 0.1, 0.01  # The defaults of anynorm and PyTorch, for peers that have others.

# A case is tiny below this many values, and memory-sized from this many bytes of input.
_TINY_VALUES, _MEMORY_BYTES = 100_000, 32 << 20
_FILLED_BYTES = 128 << 20  # An input that keeps every multiprocessor busy, and outgrows any L2.

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """One workload. As in PyTorch the channels are second, or last for layer and RMS norm."""

    set: str
    size: str
    source: str
    op: str
    shape: Shape
    groups: int | None
    layout: str
    dtype: str
    affine: bool
    fused: tuple[str, ...]
    backward: bool

    def __str__(self) -> str:
        """Words that `parse` reads back."""
        words = [self.op, "x".join(map(str, self.shape))]
        if self.groups:
            words.append(f"groups={self.groups}")
        if not self.affine:
            words.append("no_affine")
        words += [self.layout, self.dtype, *self.fused]
        return " ".join([*words, "both" if self.backward else "forward"])

    @property
    def by_row(self) -> bool:
        return self.op in ("layer", "rms")

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.by_row else 1]

    @property
    def eps(self) -> float:
        return 1e-6 if self.op == "rms" else 1e-5

    @property
    def returns_sum(self) -> bool:
        return "pre_add" in self.fused and "broadcast" not in self.fused

    @property
    def activation(self) -> str | None:
        return next((word for word in self.fused if word in ACTIVATIONS), None)

    @property
    def quantized(self) -> str | None:
        """The output's dtype, if that has 8 bits."""
        return next((word for word in self.fused if word in OUTPUTS), None)

    @property
    def is_for_pytorch_only(self) -> bool:
        """Whether it has a gate or an 8-bit output, which the other peers are not taught."""
        return any(word in self.fused for word in (*GATES, *OUTPUTS))

    @property
    def operands(self) -> dict[str, Shape]:
        """The inputs' shapes. `dy` and `dsum` are the outputs' gradients."""
        shape, fused, per_channel = self.shape, self.fused, (self.channels,)
        modulated = "modulation" in fused
        parameter = (shape[0], 1, self.channels) if modulated else per_channel
        added = (*shape[:2], *[1] * (len(shape) - 2)) if "broadcast" in fused else shape
        candidates = {
            "x": (shape, True),
            "weight": (parameter, self.affine or modulated),
            "bias": (parameter, (self.affine or modulated) and self.op != "rms"),
            "residual": (shape, "residual" in fused),
            "pre_add": (added, "pre_add" in fused),
            **{name: (shape, name in fused) for name in GATES},
            "slope": ((1,), "prelu" in fused),
            "dy": (shape, self.backward),
            "dsum": (shape, self.backward and self.returns_sum),
            "mean": (per_channel, self.op.startswith("batch")),
            "var": (per_channel, self.op.startswith("batch")),
        }
        return {name: shape for name, (shape, present) in candidates.items() if present}

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "sum") if self.returns_sum else ("y",)

    @property
    def seeds(self) -> tuple[str, ...]:
        """The gradients of the outputs, which the backward pass starts from."""
        return tuple(f"d{name}" for name in self.outputs if self.backward)

    @property
    def leaves(self) -> tuple[str, ...]:
        """The operands that get a gradient. That of `x` is named `dx`, and so on."""
        return tuple(name for name in DIFFERENTIABLE if name in self.operands and self.backward)

    @property
    def updated(self) -> tuple[str, ...]:
        """The running statistics that a call updates."""
        return ("mean", "var") if self.op == "batch" else ()

    @property
    def correction(self) -> float:
        """Bessel's correction, n / (n - 1), which the running variance is updated with."""
        return 1 / (1 - self.channels / prod(self.shape))

    def order(self, name: str) -> Shape:
        """The axes of an operand or an output, outermost in memory first."""
        first, *rest = range(len(self.operands.get(name, self.shape)))
        if self.layout == "channels_last":
            return (first, *rest[1:], *rest[:1])
        if self.layout == "last axis strided" and name == "x":
            return (first, rest[-1], *rest[:-1])
        return (first, *rest)

    @property
    def input_bytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def passes(self) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """For each pass, the input-sized arrays that it must read, and those it must write."""
        inputs = ["x"]
        if self.returns_sum:
            inputs.append("pre_add")
        if "residual" in self.fused:
            inputs.append("residual")
        extras = [name for name in GATES if name in self.fused]
        forward = (*inputs, *extras), self.outputs
        if not self.backward:
            return [forward]
        reads = ("sum" if self.returns_sum else "x", *self.seeds)
        # Without an activation, the residual is not read again, and its gradient is dy itself.
        if "residual" in self.fused and self.activation:
            extras.append("residual")
        return [forward, ((*reads, *extras), ("dx", *("d" + name for name in extras)))]

    @property
    def bytes_moved(self) -> int:
        moved = self.input_bytes * sum(len(reads + writes) for reads, writes in self.passes)
        return moved - self.input_bytes + prod(self.shape) if self.quantized else moved

    def norm(self, library: Any, t: dict[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function of `anynorm` or `torch.nn.functional`, and its arguments after the input."""
        weight, bias, width = t.get("weight"), t.get("bias"), self.shape[-1:]
        if self.op == "layer":
            return library.layer_norm, (width, weight, bias)
        if self.op == "rms":
            return library.rms_norm, (width, weight, self.eps)
        if self.op == "group":
            return library.group_norm, (self.groups, weight, bias)
        if self.op == "instance":
            return library.instance_norm, (None, None, weight, bias)
        return library.batch_norm, (t["mean"], t["var"], weight, bias, self.op == "batch")

    def fusions(self, t: dict[str, Any]) -> dict[str, Any]:
        """anynorm's keyword arguments for the operations that are fused with the norm."""
        names = ("residual", "pre_add", *GATES)
        options: dict[str, Any] = {name: t[name] for name in names if name in t}
        if self.quantized:
            options |= {"out_dtype": self.quantized, "out_scale": "row"}
        if self.activation == "prelu":
            options |= {"activation": "leaky_relu", "negative_slope": t["slope"]}
        elif self.activation:
            options["activation"] = self.activation
        if "modulation" in self.fused:
            options["weight_offset"] = 1.0
        if self.returns_sum:
            options["return_sum"] = True
        return options


def load() -> list[Case]:
    with resources.files(__package__).joinpath("workloads.csv").open() as file:
        return [
            Case(
                set=row["set"],
                size=row["size"],
                source=row["source"],
                op=row["op"],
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


def select(words: list[str]) -> list[Case]:
    """The workloads whose set, size, source and description have all of `words`, as whole words."""

    def has(case: Case, word: str) -> bool:
        return f" {word} ".lower() in f" {case.set} {case.size} {case.source} {case} ".lower()

    return [case for case in load() if all(has(case, word) for word in words)]


def filled(case: Case) -> Case | None:
    """The case with a batch that keeps a whole GPU busy, unless it has one."""
    factor = _FILLED_BYTES // case.input_bytes
    if factor < 2:
        return None
    return replace(case, size="filled", shape=(factor * case.shape[0], *case.shape[1:]))


def parse(text: str) -> Case:
    """A case from words like those of its description, in any order."""
    words = re.findall(r"batch eval|last axis strided|\S+", text)

    def take(pattern: str, default: str = "") -> str:
        found = [word for word in words if re.fullmatch(pattern, word)]
        if len(found) > 1:
            raise ValueError(f"{text!r} has both {found[0]!r} and {found[1]!r}")
        return words.pop(words.index(found[0])) if found else default

    op, sizes = take("|".join(OPS)), take(r"[1-9]\d*(x[1-9]\d*)+")
    layout = take("|".join(LAYOUTS), "contiguous")
    dtype = take("|".join(FLOATS), "float32")
    groups, backward = take(r"groups=[1-9]\d*"), take("forward|both") == "both"
    affine = not take("no_affine")
    fused = tuple(filter(None, map(take, [*FUSIONS[: -len(ACTIVATIONS)], "|".join(ACTIVATIONS)])))
    if words:
        known = ", ".join([*OPS, *LAYOUTS, *FUSIONS, "groups=N", "no_affine", "forward", "both"])
        raise ValueError(f"{words[0]!r} is not a shape, a float dtype or one of {known}")
    if not op or not sizes:
        raise ValueError(f"{text!r} must name a norm and a shape, as 'layer 8x197x768' does")
    shape = tuple(map(int, sizes.split("x")))
    size = "memory" if prod(shape) * ITEMSIZE[dtype] >= _MEMORY_BYTES else "cache"
    is_language = not {*GATES, *OUTPUTS}.isdisjoint(fused)
    case = Case(
        set="language" if is_language else "fused" if fused else "plain",
        size="tiny" if prod(shape) < _TINY_VALUES else size,
        source="",
        op=op,
        shape=shape,
        groups=int(groups.removeprefix("groups=")) if groups else None,
        layout=layout,
        dtype=dtype,
        affine=affine,
        fused=fused,
        backward=backward,
    )
    for rule, broken in _rules(case).items():
        if broken:
            raise ValueError(f"{text!r}: {rule}")
    return case


def _rules(case: Case) -> dict[str, bool]:
    """Each rule, and whether the case breaks it."""
    op, fused, rank = case.op, case.fused, len(case.shape)
    reduced = {"batch": prod(case.shape) // case.channels, "instance": prod(case.shape[2:])}
    return {
        "group norm, and no other, takes groups=N": (op == "group") != bool(case.groups),
        "groups must divide the channels": case.channels % (case.groups or 1) > 0,
        "a statistic needs more than one value": reduced.get(op) == 1,
        "channels_last is not for layer or RMS norm": case.layout == LAYOUTS[1] and case.by_row,
        "last axis strided is for layer and RMS norm with three axes or more": (
            case.layout == LAYOUTS[2] and not (case.by_row and rank > 2)
        ),
        "modulation is for layer norm with three axes": (
            "modulation" in fused and (op, rank) != ("layer", 3)
        ),
        "an 8-bit output is for the forward of layer and RMS norm, and there is only one": (
            bool(case.quantized) and (case.backward or not case.by_row or set(OUTPUTS) <= {*fused})
        ),
        "pre_gate does not go with pre_add": "pre_gate" in fused and "pre_add" in fused,
        "broadcast goes with pre_add, and not with layer or RMS norm": (
            "broadcast" in fused and ("pre_add" not in fused or case.by_row)
        ),
    }
