"""The activations of PyTorch that a norm can apply: as modules, in graphs and in autograd."""

from typing import Any, NamedTuple

from torch import nn


class StockActivation(NamedTuple):
    function: str  # Its name in `torch.nn.functional`, and in a graph also that of a method.
    module: type[nn.Module] | None
    ours: str  # The value of our `activation`, before any setting is considered.
    # The function's arguments after the input, with their defaults. The module has attributes of
    # these names, and the autograd node has saved them.
    settings: dict[str, Any]
    nodes: tuple[str, ...] = ()  # The classes of its autograd nodes, if `recompute` repeats it.
    keeps_output: bool = False  # Whether backward needs nothing but its output.
    keeps_output_in_place: bool = False  # The same, but only where it works in place.
    maps_zero_to_zero: bool = True
    is_gate: bool = False  # Whether it is fused as the activation of a gate.

    def options(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """The options that make a norm apply it with these `settings`, or None if none do."""
        if self.function == "gelu" and settings["approximate"] != "none":
            return {"activation": "gelu_tanh"}
        if self.function == "hardtanh" and (settings["min_val"], settings["max_val"]) != (0, 6):
            return None
        if self.ours == "leaky_relu":
            slope = settings["weight" if self.function == "prelu" else "negative_slope"]
            return {"activation": self.ours, "negative_slope": slope}
        return {"activation": self.ours}

    def keeps_only_output(self, in_place: bool) -> bool:
        return self.keeps_output or (in_place and self.keeps_output_in_place)


_TABLE = (
    StockActivation(
        "relu", nn.ReLU, "relu", {}, ("ReluBackward0",), keeps_output=True, is_gate=True
    ),
    StockActivation("relu6", None, "relu6", {}),  # Its node is that of hardtanh.
    # The module `ReLU6` calls hardtanh, with bounds that a user may change.
    StockActivation(
        "hardtanh", nn.ReLU6, "relu6", {"min_val": -1.0, "max_val": 1.0}, ("HardtanhBackward0",)
    ),
    StockActivation("silu", nn.SiLU, "silu", {}, ("SiluBackward0",), is_gate=True),
    StockActivation("hardswish", nn.Hardswish, "hardswish", {}, ("HardswishBackward0",)),
    StockActivation(
        "sigmoid",
        nn.Sigmoid,
        "sigmoid",
        {},
        keeps_output=True,
        maps_zero_to_zero=False,
        is_gate=True,
    ),
    StockActivation("tanh", nn.Tanh, "tanh", {}, keeps_output=True, is_gate=True),
    StockActivation("gelu", nn.GELU, "gelu", {"approximate": "none"}, ("GeluBackward0",)),
    StockActivation(
        "leaky_relu",
        nn.LeakyReLU,
        "leaky_relu",
        {"negative_slope": 0.01},
        ("LeakyReluBackward0", "LeakyReluBackward1"),
        keeps_output_in_place=True,
    ),
    StockActivation("prelu", nn.PReLU, "leaky_relu", {"weight": None}),
)

BY_FUNCTION: dict[str | None, StockActivation] = {each.function: each for each in _TABLE}
BY_MODULE = {each.module: each for each in _TABLE if each.module is not None}
BY_NODE = {node: each for each in _TABLE for node in each.nodes}
# The names of those that depend on nothing but their input.
WITHOUT_SETTINGS = tuple(each.function for each in _TABLE if not each.settings)
GATES = tuple(each.function for each in _TABLE if each.is_gate)
