"""Running one case on a back end, and holding it to the promises."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import anynorm
from anynorm.testing import assert_close

from . import jax_arrays, oracle
from .arrays import assert_same_bits, dtype_name, is_array, noise, values

_WRITTEN = ("running_mean", "running_var", "out")


class Result(NamedTuple):
    y: Any
    sum: Any
    stats: anynorm.Stats | None
    grads: dict[str, Any]  # By the names of `Grads`.
    arguments: dict[str, Any]  # As the back end saw them, running statistics included.

    def arrays(self):
        """Everything that was computed, by name."""
        found = {"y": self.y, "sum": self.sum} | {f"d{n}": g for n, g in self.grads.items()}
        found |= {name: getattr(self.stats, name, None) for name in ("count", "mean", "var")}
        found |= {name: self.arguments.get(name) for name in ("running_mean", "running_var")}
        return {name: array for name, array in found.items() if is_array(array)}


def evaluate(backend, fn, *args, dy=None, dsum=None, **kwargs):
    """Run a case given in NumPy arrays; with `dy`, backward too.

    Tensors go through autograd, JAX's arrays through `vjp` under `jit`, and NumPy arrays through
    `anynorm.backward`.
    """
    given = _keywords(fn, args, kwargs)
    placed = backend.place(given)
    operands = {name: placed[name] for name in oracle.OPERANDS if is_array(placed.get(name))}
    if dy is not None:
        placed["return_stats"] = True
        for operand in operands.values() if backend.is_torch else ():
            operand.requires_grad_()
    incoming = {name: g for name, g in {"dy": dy, "dsum": dsum}.items() if g is not None}
    seen, grads = backend.place(incoming), {}
    if backend.is_jax and dy is not None:
        run = partial(backend, fn, **placed)
        results, grads = jax_arrays.differentiate(run, operands, seen.values())
    else:
        results = backend(fn, **placed)
    y, *extras = results if isinstance(results, tuple) else (results,)
    total = extras.pop(0) if placed.get("return_sum") else None
    stats = extras.pop() if placed.get("return_stats") else None
    if dy is not None and backend.is_torch:
        outputs = (y, total)[: len(seen)]
        found = torch.autograd.grad(outputs, list(operands.values()), list(seen.values()))
        grads = dict(zip(operands, found, strict=True))
    elif dy is not None and not backend.is_jax:
        saved = None if "stats" in placed else stats
        found = backend(
            anynorm.backward, fn, seen["dy"], saved=saved, grad_sum=seen.get("dsum"), **placed
        )
        grads = {name: getattr(found, name) for name in operands}
    for name, before in (given | incoming).items():
        if is_array(before) and name not in _WRITTEN:
            assert_same_bits((placed | seen)[name], before, f"{name} was written to")
    return Result(y, total, stats, grads, placed)


def check(backend, fn, *args, dy=None, dsum=None, gradients=True, **kwargs):
    """`evaluate` a case, and compare all its results and their dtypes with the oracle's.

    `dy` is an array, or a layout to put noise into; by default it lies as the input does.
    `out_dtype` is a name.
    """
    given = _keywords(fn, args, kwargs)
    truth = oracle.Truth(fn.__name__, **given)
    dtype = given.get("out_dtype") or truth.sum_dtype
    if given.get("out_dtype"):
        given["out_dtype"] = backend.dtype(dtype)
    if gradients and not is_array(dy):
        dy = _grad_output(given, truth, dtype, dy)
    result = evaluate(backend, fn, dy=dy, dsum=dsum, **given)

    _compare("y", result.y, dtype, truth.y, truth.ratio)
    if given.get("return_sum"):
        assert dtype_name(result.sum) == truth.sum_dtype
        if "pre_gate" in given:  # An activation is not exact, so the sum may round the other way.
            _compare("sum", result.sum, truth.sum_dtype, truth.gated_sum, 1)
        else:
            np.testing.assert_array_equal(values(result.sum), truth.sum)
    if result.stats is not None:
        _compare_stats(result.stats, truth, given)
    for name, expected in truth.gradients(dy, dsum).items() if gradients else ():
        ratio = truth.ratio.max(initial=1)
        gradient = result.grads[name]
        _compare(f"d{name}", gradient, dtype_name(given[name]), expected, ratio, gradient=True)
    return result


def _keywords(fn, args, kwargs):
    return dict(zip(inspect.signature(fn).parameters, args, strict=False)) | kwargs


def _grad_output(given, truth, dtype, layout):
    x = given["input"]
    dy = noise(x.shape, dtype, seed=9)
    if given.get("activation"):
        # At a kink either derivative is right, so nothing may depend on it.
        for kink in oracle.KINKS:
            dy[np.abs(truth.z - kink) < 1e-5 * truth.y.scale] = 0
    if layout:
        return layout(dy)
    like = np.empty_like(x, dy.dtype)
    like[...] = dy
    return like


def _compare(name, actual, dtype, expected, ratio, gradient=False):
    assert dtype_name(actual) == dtype, name
    scale = expected.scale * ratio if dtype == "float64" else expected.scale
    try:
        assert_close(actual, expected.value, scale=scale, gradient=gradient)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def _compare_stats(stats, truth, given):
    """Statistics are right if they move a standardized value no more than the promise allows."""
    assert (dtype_name(stats.mean), dtype_name(stats.var)) == ("float64", "float64")
    assert stats.mean.shape == stats.var.shape == truth.mean.shape
    assert stats.centered == truth.centered
    if is_array(stats.count) and "stats" not in given:
        np.testing.assert_array_equal(values(stats.count), truth.count)
    sound = np.isfinite(truth.var) & (truth.var + truth.eps > 0)
    mean, var = truth.mean[sound], truth.var[sound]
    std = np.sqrt(var + truth.eps)
    dtype = "float64" if truth.sum_dtype == "float64" else "float32"
    ratio = np.maximum(np.abs(mean) / std, 1)
    shift = (values(stats.mean)[sound] - mean) / std
    stretch = np.sqrt(values(stats.var)[sound] + truth.eps) / std - 1
    for name, error in {"mean": shift, "var": stretch}.items():
        _compare(name, error.astype(dtype), dtype, oracle.Expected(np.zeros_like(std), 1.0), ratio)
