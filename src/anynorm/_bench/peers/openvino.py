"""OpenVINO: the case as a model for its CPU device, with constant parameters and bound arrays."""

import sys
from functools import partial
from typing import Any

import numpy as np

from ..cases import LEAK, MOMENTUM, Case, Shape
from ..contender import Contender, TimedCall, Unsupported
from ..data import Arrays, empty
from .written import statistics_view

# OpenVINO imports its model converter if it can, and that reports each import to its makers over
# the network. This entry makes that import fail, in a process that holds nothing but this peer.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

_TYPES = {
    "float32": openvino.Type.f32,
    "bfloat16": openvino.Type.bf16,
    "float16": openvino.Type.f16,
}


class OpenVino(Contender):
    version = openvino.__version__.partition("-")[0]

    def forms(self, case: Case) -> list[str]:
        if case.backward:
            raise Unsupported("it has no backward pass")
        if case.dtype not in _TYPES:
            raise Unsupported(f"it does not compute in {case.dtype}")
        if case.op in ("batch", "rms"):
            # No operator gives a batch's statistics. The RMS operator is not public: the compiler
            # puts it in place of the formula.
            return ["written out"]
        return ["operator", "written out"]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        graph = _Graph(case, arrays)
        outputs = graph.forward(form)
        model = openvino.Model(list(outputs.values()), list(graph.streams.values()))
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": True,  # Otherwise it may use fewer threads than the others.
            # By default it computes a float32 model in bfloat16, where the processor has that.
            "INFERENCE_PRECISION_HINT": graph.element,
        }
        request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
        results = {
            name: empty(case.operands.get(name, case.shape), case.dtype, case.order(name))
            for name in outputs
        }
        for index, (name, node) in enumerate(graph.streams.items()):
            request.set_input_tensor(index, graph.tensor(name, arrays[name], node))
        for index, (name, node) in enumerate(outputs.items()):
            request.set_output_tensor(index, graph.tensor(name, results[name], node))
        request.arrays = arrays  # Keep them alive: it holds only their addresses.
        return TimedCall(partial(request.infer, share_outputs=True), lambda _: results)


class _Graph:
    """Builds a case's nodes. Inputs and outputs have their axes in memory order."""

    def __init__(self, case: Case, arrays: Arrays) -> None:
        self.case, self.arrays, self.element = case, arrays, _TYPES[case.dtype]
        self.streams: dict[str, Any] = {
            name: ops.parameter(arrays[name].transpose(case.order(name)).shape, self.element)
            for name in ("x", "pre_add", "residual")
            if name in arrays
        }
        self._running: dict[str, Any] = {}

    def tensor(self, name: str, array: np.ndarray, node: Any) -> Any:
        """A tensor in the shape of `node` that shares the memory of `array`."""
        bits = array.transpose(self.case.order(name)).view(f"u{array.itemsize}")
        return openvino.Tensor(bits, node.shape, self.element)

    def forward(self, form: str) -> dict[str, Any]:
        """The node of each result."""
        case, s = self.case, self.streams["x"]
        if case.layout == "last axis strided":
            s = ops.transpose(s, np.argsort(case.order("x")))
        if "pre_add" in self.streams:
            s = ops.add(s, self.streams["pre_add"])
        z = self._operator(s) if form == "operator" else self._written_out(s)
        if "residual" in self.streams:
            z = ops.add(z, _reshape(self.streams["residual"], tuple(z.shape)))
        return {"y": self._activation(z)} | ({"sum": s} if case.returns_sum else {}) | self._running

    def _constant(self, values: Any) -> Any:
        return ops.constant(np.asarray(values, np.float32), self.element)

    def _affine(self, z: Any, shape: Shape) -> Any:
        if "weight" in self.arrays:
            weight = self.arrays["weight"].astype(np.float32) + ("modulation" in self.case.fused)
            z = ops.multiply(z, self._constant(weight.reshape(shape)))
        if "bias" in self.arrays:
            z = ops.add(z, self._constant(self.arrays["bias"].reshape(shape)))
        return z

    def _operator(self, s: Any) -> Any:
        case, rank = self.case, len(self.case.shape)
        if case.by_row:
            z = ops.mvn(s, np.array([rank - 1]), True, case.eps, "inside_sqrt")
            return self._affine(z, statistics_view(case).parameter)
        # These operators take their channels first.
        last, order = case.layout == "channels_last", case.order("y")
        s = ops.transpose(s, np.argsort(order)) if last else s
        if case.op == "instance":
            z = ops.mvn(s, np.arange(2, rank), True, case.eps, "inside_sqrt")
            z = self._affine(z, (-1, *[1] * (rank - 2)))
        else:
            weight = self._constant(self.arrays.get("weight", np.ones(case.channels)))
            bias = self._constant(self.arrays.get("bias", np.zeros(case.channels)))
            if case.op == "group":
                z = ops.group_normalization(s, weight, bias, case.groups, case.eps)
            else:
                mean, var = (self._constant(self.arrays[name]) for name in ("mean", "var"))
                z = ops.batch_norm_inference(s, weight, bias, mean, var, case.eps)
        return ops.transpose(z, np.array(order)) if last else z

    def _written_out(self, s: Any) -> Any:
        case, (shape, axes, parameter) = self.case, statistics_view(self.case)
        z, over, statistics = _reshape(s, shape), np.array(axes), {}
        if case.op == "batch eval":
            for name in ("mean", "var"):
                statistics[name] = self._constant(self.arrays[name].reshape(parameter))
            z = ops.subtract(z, statistics["mean"])
        else:
            if case.op != "rms":
                statistics["mean"] = ops.reduce_mean(z, over, keep_dims=True)
                z = ops.subtract(z, statistics["mean"])
            squares = ops.power(z, self._constant(2))
            statistics["var"] = ops.reduce_mean(squares, over, keep_dims=True)
        deviation = ops.sqrt(ops.add(statistics["var"], self._constant(case.eps)))
        z = ops.multiply(z, ops.power(deviation, self._constant(-1)))
        for name in case.updated:
            share = self._constant(MOMENTUM * (case.correction if name == "var" else 1))
            moved = ops.multiply(_reshape(statistics[name], (case.channels,)), share)
            self._running[name] = ops.add(moved, self._constant((1 - MOMENTUM) * self.arrays[name]))
        return self._affine(z, parameter)

    def _activation(self, z: Any) -> Any:
        match self.case.activation:
            case "relu":
                return ops.relu(z)
            case "relu6":
                return ops.clamp(z, 0.0, 6.0)
            case "leaky_relu" | "prelu":
                return ops.prelu(z, self._constant(self.arrays.get("slope", [LEAK])))
            case "silu":
                return ops.swish(z, self._constant(1))
            case "gelu":
                return ops.gelu(z, "erf")
        return z


def _reshape(node: Any, shape: Shape) -> Any:
    return node if tuple(node.shape) == shape else ops.reshape(node, np.array(shape), False)
