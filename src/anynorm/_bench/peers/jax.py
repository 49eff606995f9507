"""JAX: the formula under `jit`, on arrays whose axes are in the order of the case's memory."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..cases import LEAK, MOMENTUM, Case
from ..contender import Contender, Settings, TimedCall
from ..data import Arrays, logical
from .written import statistics_view

Values = dict[str, jax.Array]

_ACTIVATIONS: dict[str | None, Any] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=LEAK),
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


class Jax(Contender):
    version = jax.__version__

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Handing each call to another thread only adds latency when its result is waited for.
        jax.config.update("jax_cpu_enable_async_dispatch", False)

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        t = {name: jnp.asarray(array.transpose(case.order(name))) for name, array in arrays.items()}
        function = jax.jit(partial(_both if case.backward else _forward, case))

        def run() -> Values:
            results = function(t)
            results["y"].block_until_ready()  # They are all ready together.
            return results

        def read(results: Values) -> Arrays:
            orders = {name: case.order(name.removeprefix("d")) for name in results}
            return {name: logical(np.asarray(results[name]), orders[name]) for name in results}

        return TimedCall(run, read)


def _forward(case: Case, t: Values) -> Values:
    s, dtype = t["x"], t["x"].dtype
    results: Values = {}
    wide = partial(jnp.asarray, dtype=jnp.promote_types(dtype, jnp.float32))
    if case.layout == "last axis strided":
        s = jnp.moveaxis(s, 1, -1)
    if "pre_add" in t:
        s = s + t["pre_add"]
        results |= {"sum": s} if case.returns_sum else {}
    shape, axes, parameter = statistics_view(case)
    z = wide(s).reshape(shape)
    if case.op == "batch eval":
        mean, var = (wide(t[name]).reshape(parameter) for name in ("mean", "var"))
    else:
        # In one pass, which is faster than two and less accurate.
        mean = jnp.zeros((), z.dtype) if case.op == "rms" else z.mean(axes, keepdims=True)
        var = jnp.maximum((z * z).mean(axes, keepdims=True) - mean * mean, 0)
    if case.updated:
        for name, new in {"mean": mean, "var": var * case.correction}.items():
            results[name] = ((1 - MOMENTUM) * wide(t[name]) + MOMENTUM * new.ravel()).astype(dtype)
    scale = jax.lax.rsqrt(var + case.eps)
    if "weight" in t:
        scale *= wide(t["weight"]).reshape(parameter) + ("modulation" in case.fused)
    z = (z - mean) * scale
    if "bias" in t:
        z += wide(t["bias"]).reshape(parameter)
    z = z.reshape(s.shape)
    if "residual" in t:
        z += wide(t["residual"])
    if "slope" in t:
        z = jnp.where(z > 0, z, z * wide(t["slope"]))
    elif case.activation:
        z = _ACTIVATIONS[case.activation](z)
    return results | {"y": z.astype(dtype)}


def _both(case: Case, t: Values) -> Values:
    def differentiated(leaves: Values) -> tuple[list[jax.Array], Values]:
        results = _forward(case, t | leaves)
        return [results.pop(name) for name in case.outputs], results

    leaves = {name: t[name] for name in case.leaves}
    outputs, pull_back, running = jax.vjp(differentiated, leaves, has_aux=True)
    # In a model the gradients come after the outputs, so XLA cannot merge the two passes.
    outputs, seeds = jax.lax.optimization_barrier((outputs, [t[name] for name in case.seeds]))
    gradients = {f"d{name}": value for name, value in pull_back(seeds)[0].items()}
    return dict(zip(case.outputs, outputs, strict=True)) | running | gradients
