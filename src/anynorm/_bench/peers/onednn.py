"""oneDNN: the case as a sequence of its primitives, on buffers that are allocated once."""

from collections.abc import Callable
from ctypes import c_int64
from dataclasses import replace

import numpy as np

from ..cases import LEAK, MOMENTUM, Case
from ..contender import Contender, Settings, TimedCall
from ..data import Arrays, empty
from . import dnnl

# The algorithm, its two constants, and the variant that trains in place if there is one.
_ACTIVATIONS: dict[str | None, tuple[int, tuple[float, float], int | None]] = {
    "relu": (dnnl.RELU, (0.0, 0.0), dnnl.RELU_FROM_DST),
    "relu6": (dnnl.CLIP, (0.0, 6.0), dnnl.CLIP_FROM_DST),
    "leaky_relu": (dnnl.RELU, (LEAK, 0.0), dnnl.RELU_FROM_DST),
    "silu": (dnnl.SWISH, (1.0, 0.0), None),
    "gelu": (dnnl.GELU, (0.0, 0.0), None),
}

# Appends an operation's backward primitives. Takes its output's gradient, and returns its input's.
PullBack = Callable[[np.ndarray], np.ndarray]


class OneDnn(Contender):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._library = dnnl.Library(settings.onednn_library)
        self.version = self._library.version

    def forms(self, case: Case) -> list[str]:
        after = "residual" in case.fused or case.activation in _ACTIVATIONS
        fusable = after and not {"modulation", "prelu"} & set(case.fused)
        flagged = case.op.startswith("batch") and case.activation == "relu"
        # One sample's instance norm is also a batch norm, for which oneDNN has generated code in
        # layouts where its group norm has only a reference loop.
        alone = case.op == "instance" and case.shape[0] == 1
        optional = {
            "post-ops": fusable and not case.backward,
            "fused ReLU": flagged,
            "as batch norm": alone,
        }
        return ["separate", *(form for form, applies in optional.items() if applies)]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        built = _Builder(dnnl.Program(self._library), case, arrays, form)
        program, results = built.program, built.results
        if not case.updated:
            return TimedCall(program.run, lambda _: results)
        # oneDNN does not update running statistics, so NumPy does that here.
        new, running = built.statistics, np.array([arrays[n] for n in case.updated], np.float32)
        shares = np.array([[MOMENTUM], [MOMENTUM * case.correction]], np.float32)

        def run() -> None:
            program.run()
            np.add(running * (1 - MOMENTUM), new * shares, out=running)

        return TimedCall(run, lambda _: results | dict(zip(case.updated, running, strict=True)))


class _Builder:
    def __init__(self, program: dnnl.Program, case: Case, arrays: Arrays, form: str) -> None:
        self.program, self.case, self.t, self.form = program, case, arrays, form
        self.results: Arrays = {}
        self._kind = dnnl.TRAINING if case.backward or case.updated else dnnl.INFERENCE
        self._tape: list[PullBack] = []
        value = arrays["x"]
        if case.layout == "last axis strided":
            value = self._buffer()
            program.add(program.describe("reorder", arrays["x"], value), src=arrays["x"], dst=value)
        if "pre_add" in arrays:
            value = self._pre_add(value)
        value = self._norm(value)
        if "modulation" in case.fused:
            value = self._modulate(value)
        if form not in ("post-ops", "fused ReLU"):
            value = self._residual(value) if "residual" in arrays else value
            if case.activation:
                value = self._prelu(value) if "slope" in arrays else self._activate(value)
        self.results["y"] = value
        if case.backward:
            gradient = arrays["dy"]
            for pull_back in reversed(self._tape):
                gradient = pull_back(gradient)
            self.results["dx"] = gradient

    def _buffer(self) -> np.ndarray:
        return empty(self.case.shape, self.case.dtype, self.case.order("y"))

    def _binary(self, algorithm: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
        descriptor = self.program.describe("binary", algorithm, a, b, out)
        self.program.add(descriptor, src=a, src_1=b, dst=out)
        return out

    def _gradient_of(self, name: str, terms: np.ndarray) -> None:
        total = terms
        if terms.shape != self.t[name].shape:
            total = np.empty_like(self.t[name])
            descriptor = self.program.describe("reduction", dnnl.SUM, terms, total, 0.0, 0.0)
            self.program.add(descriptor, src=terms, dst=total)
        self.results[f"d{name}"] = total

    def _pre_add(self, x: np.ndarray) -> np.ndarray:
        def pull_back(ds: np.ndarray) -> np.ndarray:
            if "dsum" in self.t:
                self._binary(dnnl.ADD, ds, self.t["dsum"], ds)
            self._gradient_of("pre_add", ds)
            return ds

        self._tape.append(pull_back)
        s = self._binary(dnnl.ADD, x, self.t["pre_add"], self._buffer() if x is self.t["x"] else x)
        self.results |= {"sum": s} if self.case.returns_sum else {}
        return s

    def _norm(self, s: np.ndarray) -> np.ndarray:
        case, program, t, z = self.case, self.program, self.t, self._buffer()
        if self.form == "as batch norm":
            case = replace(case, op="batch")
        names = {} if "modulation" in case.fused else {"weight": "scale", "bias": "shift"}
        names = {name: theirs for name, theirs in names.items() if name in t}
        given = {theirs: t[name].astype(np.float32) for name, theirs in names.items()}
        flags = {"rms": dnnl.RMS, "batch eval": dnnl.GLOBAL_STATS}.get(case.op, 0)
        if "scale" in given:
            flags |= dnnl.USE_SCALE
        if "shift" in given:
            flags |= dnnl.USE_SHIFT
        kept: tuple[int, ...]
        extra: list[c_int64 | None]  # The statistics' layout, or the number of groups.
        if case.by_row:
            kind, kept, extra = "layer_normalization", case.shape[:-1], [None]
        elif case.op.startswith("batch"):
            kind, kept, extra = "batch_normalization", (case.channels,), []
        else:
            kept = case.shape[0], case.groups or case.channels
            kind, extra = "group_normalization", [c_int64(kept[1])]
        self.statistics = np.zeros((2, *kept), np.float32)
        if case.op == "batch eval":
            self.statistics[:] = t["mean"], t["var"]
        if self._kind == dnnl.TRAINING or case.op == "batch eval":
            given |= {"variance": self.statistics[1]}
            given |= {} if case.op == "rms" else {"mean": self.statistics[0]}
        post_ops: list[dnnl.PostOp] = []
        adds = {"src_1": t["residual"]} if self.form == "fused ReLU" and "residual" in t else {}
        if self.form == "fused ReLU":
            flags |= dnnl.FUSE_ADD_RELU if adds else dnnl.FUSE_RELU
        elif self.form == "post-ops":
            post_ops += [(dnnl.ADD, t["residual"])] if "residual" in t else []
            post_ops += [_ACTIVATIONS[case.activation][:2]] if case.activation else []
        options = *extra, case.eps, flags
        forward = program.describe(f"{kind}_forward", self._kind, s, z, *options, post_ops=post_ops)
        if nbytes := program.workspace_bytes(forward):
            given["workspace"] = empty((nbytes,), "uint8")
        program.add(forward, post_ops, src=s, dst=z, **given, **adds)

        def pull_back(dz: np.ndarray) -> np.ndarray:
            ds = self._buffer()
            wanted = {f"diff_{theirs}": np.empty_like(given[theirs]) for theirs in names.values()}
            self.results |= {f"d{name}": wanted[f"diff_{names[name]}"] for name in names}
            if adds:
                self.results["dresidual"] = wanted["diff_src_1"] = self._buffer()
            how = dnnl.BACKWARD if names else dnnl.BACKWARD_DATA
            backward = program.describe(f"{kind}_backward", how, ds, dz, s, *options, forward)
            program.add(backward, src=s, diff_dst=dz, diff_src=ds, **given, **wanted)
            return ds

        self._tape.append(pull_back)
        return z

    def _modulate(self, x_hat: np.ndarray) -> np.ndarray:
        program, weight, scale = self.program, self.t["weight"], np.empty_like(self.t["weight"])
        plus_one = dnnl.INFERENCE, dnnl.LINEAR, weight, scale, 1.0, 1.0
        program.add(program.describe("eltwise_forward", *plus_one), src=weight, dst=scale)
        z = self._buffer() if self.case.backward else x_hat
        shift: list[dnnl.PostOp] = [(dnnl.ADD, self.t["bias"])]
        descriptor = program.describe("binary", dnnl.MULTIPLY, x_hat, scale, z, post_ops=shift)
        program.add(descriptor, shift, src=x_hat, src_1=scale, dst=z)

        def pull_back(dz: np.ndarray) -> np.ndarray:
            self._gradient_of("bias", dz)
            self._gradient_of("weight", self._binary(dnnl.MULTIPLY, x_hat, dz, x_hat))
            return self._binary(dnnl.MULTIPLY, dz, scale, self._buffer())

        self._tape.append(pull_back)
        return z

    def _residual(self, z: np.ndarray) -> np.ndarray:
        self._tape.append(lambda dz: self.results.setdefault("dresidual", dz))
        return self._binary(dnnl.ADD, z, self.t["residual"], z)

    def _activate(self, z: np.ndarray) -> np.ndarray:
        program, (algorithm, constants, from_dst) = self.program, _ACTIVATIONS[self.case.activation]
        algorithm = from_dst if from_dst and self.case.backward else algorithm
        y = z if from_dst or not self.case.backward else self._buffer()
        forward = program.describe("eltwise_forward", self._kind, algorithm, z, y, *constants)
        program.add(forward, src=z, dst=y)

        def pull_back(dy: np.ndarray) -> np.ndarray:
            dz = self._buffer()
            backward = program.describe(
                "eltwise_backward", algorithm, dz, dy, z, *constants, forward
            )
            program.add(backward, diff_dst=dy, diff_src=dz, **{"dst" if from_dst else "src": z})
            return dz

        self._tape.append(pull_back)
        return y

    def _prelu(self, z: np.ndarray) -> np.ndarray:
        program, y, slope = self.program, self._buffer(), self.t["slope"].reshape([1] * z.ndim)
        forward = program.describe("prelu_forward", self._kind, z, slope, y)
        program.add(forward, src=z, weights=slope, dst=y)

        def pull_back(dy: np.ndarray) -> np.ndarray:
            dz, dslope = self._buffer(), np.empty_like(slope)
            backward = program.describe("prelu_backward", z, slope, dz, dslope, dy, forward)
            gradients = {"diff_dst": dy, "diff_src": dz, "diff_weights": dslope}
            program.add(backward, src=z, weights=slope, **gradients)
            self.results["dslope"] = dslope.reshape(1)
            return dz

        self._tape.append(pull_back)
        return y
