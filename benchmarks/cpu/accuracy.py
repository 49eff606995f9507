"""Plot the error of float32 norms against the ratio of mean to spread.

python -m benchmarks.cpu.accuracy        # needs the `bench` extra and matplotlib
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from onnx import TensorProto, helper
from torch.nn import functional as F

import anynorm

EPS, PROMISE = 1e-5, 2e-6
RATIOS = np.logspace(0, 7, 29)
# A title, the norm, the shape, the reduced axes, and whether the channels are last in memory.
CASES = [
    ("Layer norm", "layer", (64, 768), (1,), False),
    ("Instance norm", "instance", (2, 16, 32, 32), (2, 3), False),
    ("Batch norm, channels-last", "batch", (8, 16, 32, 32), (0, 2, 3), True),
]


def functional(library, norm, x):
    if norm == "layer":
        return library.layer_norm(x, x.shape[1:], eps=EPS)
    if norm == "instance":
        return library.instance_norm(x, eps=EPS)
    return library.batch_norm(x, None, None, training=True, eps=EPS)


def onnx_runtime(norm, x, axes):
    ones, zeros = np.ones(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    inputs, outputs, options = {"x": x, "weight": ones, "bias": zeros}, ["y"], {"epsilon": EPS}
    if norm == "batch":
        inputs |= {"mean": zeros.copy(), "var": ones.copy()}
        outputs += ["new_mean", "new_var"]
        options["training_mode"] = 1
    node = helper.make_node(f"{norm.title()}Normalization", inputs, outputs, **options)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", 22)]
    model = helper.make_model(
        helper.make_graph([node], norm, *ends), opset_imports=opsets, ir_version=10
    )
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], inputs)[0]


def with_jax(algorithm):
    standardize = jax.jit(jax.nn.standardize, static_argnames=("axis", "algorithm"))
    return lambda norm, x, axes: standardize(x, axis=axes, epsilon=EPS, algorithm=algorithm)


# The package, the line's style, and a function of the norm, the input and the reduced axes.
LIBRARIES = {
    "anynorm": ("anynorm", "#1f6feb -", lambda norm, x, axes: functional(anynorm, norm, x)),
    "PyTorch": ("torch", "#d1493b -", lambda norm, x, _: functional(F, norm, torch.from_numpy(x))),
    "ONNX Runtime": ("onnxruntime", "#c98a00 --", onnx_runtime),
    "JAX, fast": ("jax", "#2e8b57 -", with_jax("fast")),
    "JAX, stable": ("jax", "#2e8b57 :", with_jax("stable")),
}


def errors(norm, shape, axes, channels_last):
    """For each library, the largest error at each ratio, in the measure of the promise."""
    found = {name: [] for name in LIBRARIES}
    z = np.random.default_rng(0).standard_normal(shape)
    for ratio in RATIOS:
        x = (ratio + z).astype(np.float32)
        if channels_last:
            x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
        deviation = x - x.mean(axes, np.float64, keepdims=True)
        truth = deviation / np.sqrt(deviation.var(axes, keepdims=True) + EPS)
        for name, (_, _, run) in LIBRARIES.items():
            error = np.abs(np.asarray(run(norm, x, axes)) - truth) / np.maximum(np.abs(truth), 1)
            found[name].append(error.max())
    return {name: np.array(each) for name, each in found.items()}


def plot(results):
    figure = Figure((9, 3.3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for panel, (title, found) in zip(panels, results.items(), strict=True):
        for name, (package, style, _) in LIBRARIES.items():
            colour, dashes = style.split()
            label = f"{name} ({version(package).partition('+')[0]})"
            panel.loglog(RATIOS, found[name], dashes, color=colour, label=label)
        panel.axhline(PROMISE, color="grey", linewidth=0.8)
        panel.text(RATIOS[-1], 1.4 * PROMISE, "the promise", color="grey", ha="right")
        panel.set(title=title, xlabel="mean / spread", xlim=RATIOS[[0, -1]], ylim=(3e-8, 1e3))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e6e8eb")
        panel.minorticks_off()
    panels[0].set_ylabel("largest error")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(LIBRARIES), frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(__file__).parents[2] / "docs/accuracy.svg"
    parser.add_argument("--output", type=Path, default=default, help="its suffix sets the format")
    output = parser.parse_args().output
    results = {f"{title}\n{case[1]}": errors(*case) for title, *case in CASES}
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "anynorm"}):
        plot(results).savefig(output, dpi=150, metadata={"Date": None})
    worst = max(found["anynorm"].max() for found in results.values())
    print(f"anynorm's largest error: {worst:.1e}")


if __name__ == "__main__":
    main()
