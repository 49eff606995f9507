"""ONNX Runtime: the case as a graph, with constant parameters and bound inputs and outputs."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from ..cases import LEAK, MOMENTUM, Case, Shape
from ..contender import Contender, TimedCall, Unsupported
from ..data import Arrays, dtype_of, empty
from .written import statistics_view

_OPSETS = {"": 22, "com.microsoft": 1}
_ROW_OPERATORS = {"layer": "LayerNormalization", "rms": "SimplifiedLayerNormalization"}
_IR_VERSION = 10
_FATAL = 4  # A log level that silences errors, which are reported with the results instead.


class OnnxRuntime(Contender):
    version = onnxruntime.__version__

    def forms(self, case: Case) -> list[str]:
        if case.backward:
            raise Unsupported("it has no backward pass")
        skips = case.by_row and case.returns_sum and len(case.shape) <= 3
        skips &= "modulation" not in case.fused
        return (
            ["operator", "skip operator", "written out"] if skips else ["operator", "written out"]
        )

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        graph = _Graph(case, arrays)
        graph.forward(form)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, _FATAL
        results = {
            name: empty(case.operands.get(name, case.shape), case.dtype, case.order(name))
            for name in graph.results
        }
        inputs = {name: arrays[name].transpose(case.order(name)) for name in graph.streams}
        outputs = {graph.results[n]: a.transpose(case.order(n)) for n, a in results.items()}
        outputs[graph.results["y"]] = outputs[graph.results["y"]].reshape(graph.y_shape)
        try:
            model = graph.model(inputs, outputs)
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            raise Unsupported(f"it has no CPU kernel for this in {case.dtype}") from None
        binding = session.io_binding()
        for bind, bound in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in bound.items():
                bind(name, "cpu", 0, graph.element, array.shape, array.ctypes.data)
        binding.arrays = inputs, outputs  # Keep them alive: it holds only their addresses.
        return TimedCall(partial(session.run_with_iobinding, binding), lambda _: results)


class _Graph:
    def __init__(self, case: Case, arrays: Arrays) -> None:
        self.case, self.arrays = case, arrays
        self.element = helper.np_dtype_to_tensor_dtype(dtype_of(case.dtype))
        self.streams: list[str] = [name for name in ("x", "pre_add", "residual") if name in arrays]
        self.y_shape = tuple(case.shape[axis] for axis in case.order("y"))
        self.results: dict[str, str] = {}
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def model(self, inputs: Arrays, outputs: Arrays) -> bytes:
        ends = (
            [helper.make_tensor_value_info(n, self.element, a.shape) for n, a in each.items()]
            for each in (inputs, outputs)
        )
        graph = helper.make_graph(self._nodes, "case", next(ends), next(ends), self._constants)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return model.SerializeToString()

    def forward(self, form: str) -> None:
        case, s = self.case, "x"
        if case.layout == "last axis strided":
            s = self.op("Transpose", s, perm=np.argsort(case.order("x")).tolist())
        if form == "skip operator":
            z, s = self._skip_operator(s)
        else:
            s = self.op("Add", s, "pre_add") if "pre_add" in self.arrays else s
            z = self._operator(s) if form == "operator" else self._written_out(s)
        if "residual" in self.arrays:
            z = self.op("Add", z, self.reshape("residual", self.y_shape))
        self.results |= {"y": self._activation(z)} | ({"sum": s} if case.returns_sum else {})

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [f"node{len(self._nodes)}.{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def constant(self, values: Any, dtype: str | None = None) -> str:
        array = np.asarray(values, dtype_of(dtype or self.case.dtype))
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def reshape(self, value: str, shape: Shape) -> str:
        return self.op("Reshape", value, self.constant(shape, "int64"))

    def _parameters(self) -> list[str]:
        """One weight and bias for each channel, which the operators require."""
        given = self.arrays if "modulation" not in self.case.fused else {}
        defaults = {"weight": np.ones(self.case.channels), "bias": np.zeros(self.case.channels)}
        names = ["weight"] if self.case.op == "rms" else list(defaults)
        return [self.constant(given.get(name, defaults[name])) for name in names]

    def _affine(self, z: str, shape: Shape) -> str:
        offsets = {"weight": float("modulation" in self.case.fused), "bias": 0}
        for name, kind in {"weight": "Mul", "bias": "Add"}.items():
            if name in self.arrays:
                z = self.op(
                    kind, z, self.constant(self.arrays[name].reshape(shape) + offsets[name])
                )
        return z

    def _skip_operator(self, x: str) -> list[str]:
        case = self.case
        kind = "Skip" + _ROW_OPERATORS[case.op]
        options = {"epsilon": case.eps, "domain": "com.microsoft"}
        z, _, _, s = self.ops(kind, 4, x, "pre_add", *self._parameters(), **options)
        self._nodes[-1].output[1:3] = "", ""  # The statistics are not wanted.
        return [z, s]

    def _operator(self, s: str) -> str:
        case, eps = self.case, self.case.eps
        if case.by_row:
            z = self.op(_ROW_OPERATORS[case.op], s, *self._parameters(), axis=-1, epsilon=eps)
            return self._affine(z, case.operands["weight"]) if "modulation" in case.fused else z
        # These operators take their channels first.
        last, order = case.layout == "channels_last", case.order("y")
        s = self.op("Transpose", s, perm=np.argsort(order).tolist()) if last else s
        if case.op.startswith("batch"):
            inputs = (
                s,
                *self._parameters(),
                *(self.constant(self.arrays[n]) for n in ("mean", "var")),
            )
            options = {"momentum": 1 - MOMENTUM, "training_mode": int(bool(case.updated))}
            z, *moved = self.ops(
                "BatchNormalization", 1 + len(case.updated), *inputs, epsilon=eps, **options
            )
            if moved:
                # The operator updates with the biased variance, so that is corrected here.
                old = (1 - MOMENTUM) * self.arrays["var"].astype(np.float64)
                var = self.op("Mul", moved[1], self.constant(case.correction))
                var = self.op("Add", var, self.constant(old * (1 - case.correction)))
                self.results |= {"mean": moved[0], "var": var}
        elif case.groups in (None, case.channels):
            z = self.op("InstanceNormalization", s, *self._parameters(), epsilon=eps)
        else:
            # As PyTorch exports it: the runtime has no group norm kernel for the CPU.
            units = (self.constant(np.full(case.groups or 0, value)) for value in (1, 0))
            s = self.reshape(s, (case.shape[0], case.groups or 0, -1))
            z = self.reshape(self.op("InstanceNormalization", s, *units, epsilon=eps), case.shape)
            z = self._affine(z, (-1, *[1] * (len(case.shape) - 2)))
        return self.op("Transpose", z, perm=order) if last else z

    def _written_out(self, s: str) -> str:
        case, (shape, axes, parameter) = self.case, statistics_view(self.case)
        # The result stays in this shape: reshaping a graph's output would copy it.
        z, self.y_shape = self.reshape(s, shape), shape
        if case.op == "batch eval":
            mean, var = (self.arrays[name].astype(np.float64) for name in ("mean", "var"))
            scale = self.arrays.get("weight", 1) / np.sqrt(var + case.eps)
            shift = self.arrays.get("bias", 0) - mean * scale
            z = self.op("Mul", z, self.constant(scale.reshape(parameter)))
            z = self.op("Add", z, self.constant(shift.reshape(parameter)))
            return z
        over, new = self.constant(axes, "int64"), {}
        if case.op != "rms":
            new["mean"] = self.op("ReduceMean", z, over)
            z = self.op("Sub", z, new["mean"])
        new["var"] = self.op("ReduceMean", self.op("Mul", z, z), over)
        deviation = self.op("Sqrt", self.op("Add", new["var"], self.constant(case.eps)))
        z = self.op("Mul", z, self.op("Reciprocal", deviation))
        for name in case.updated:
            share = self.constant(MOMENTUM * (case.correction if name == "var" else 1))
            moved = self.op("Mul", self.reshape(new[name], (-1,)), share)
            old = self.constant((1 - MOMENTUM) * self.arrays[name])
            self.results[name] = self.op("Add", moved, old)
        return self._affine(z, parameter)

    def _activation(self, z: str) -> str:
        match self.case.activation:
            case "relu" | "gelu" as name:
                return self.op(name.title(), z)
            case "relu6":
                return self.op("Clip", z, self.constant(0), self.constant(6))
            case "leaky_relu":
                return self.op("LeakyRelu", z, alpha=LEAK)
            case "prelu":
                return self.op("PRelu", z, self.constant(self.arrays["slope"]))
            case "silu":
                return self.op("Mul", z, self.op("Sigmoid", z))  # The runtime fuses the two.
        return z
