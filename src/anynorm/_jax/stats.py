"""`Stats` and `Grads` as pytrees, and the precision of statistics where JAX has no float64.

There the fields of a `Stats` are float32, as JAX's users expect. That is too coarse to standardize
with at a large mean, so the float64 bits ride along, out of sight. They are used wherever they
still round to the field, since `jax.tree.map` may have changed either.
"""

from dataclasses import fields
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import find_framework
from .._arrays import numpy as ndarrays
from .._arrays.protocol import Array, Arrays
from .._stats import Grads, Stats, merged
from .arrays import BITS, as_operand, converted, has_float64, shape_as

_HIDDEN = "_bits"  # The attribute that has them, by field. Pickles name it.


def dtypes() -> tuple[str, ...]:
    """Those in which `made` needs each field: its own, and any more exact one."""
    return ("float64",) if has_float64() else ("float32", BITS)


def made(found: dict[str, list[Array]], count: Any, centered: bool) -> Stats[Any]:
    """From each field in each of `dtypes`. `count` serves if no array is found for it."""
    own = {"count": count} | {name: arrays[0] for name, arrays in found.items()}
    bits = {name: arrays[1] for name, arrays in found.items() if len(arrays) > 1}
    return _with_bits(Stats(centered=centered, **own), bits)


def exact(stats: Stats[Any], name: str) -> Array:
    """A field as a constant operand with all its precision: as an array of floats, or as bits."""
    field = getattr(stats, name)
    if isinstance(field, np.ndarray) and ndarrays.describe(name, field).spec.dtype == "float64":
        return jnp.asarray(np.array(field, np.float64, order="C")[..., None].view(BITS))
    if name == "count" and find_framework(field):
        field = field.astype(float)  # A count may be an array of integers.
    field = jax.lax.stop_gradient(as_operand(name, field))
    bits = vars(stats).get(_HIDDEN, {}).get(name)
    if bits is None or (bits.dtype, bits.shape) != (BITS, shape_as(BITS, field.shape)):
        return field
    return _checked(field, bits)


def in_every_dtype(array: Array) -> list[Array]:
    wanted = dtypes()
    with jax.enable_x64(True):
        return [converted(array, dtype) for dtype in wanted]


def merge(first: Stats[Any], second: Stats[Any]) -> Stats[Any]:
    """`first + second`, for two that fit each other."""
    parts = [
        {name: exact(part, name) for name in ("mean", "var")}
        | {"count": _count_bits(part) if _is_integer(part.count) else exact(part, "count")}
        for part in (first, second)
    ]
    found, count = _merged(parts), None
    if _is_integer(first.count) and _is_integer(second.count):
        count = sum(int(part.count) for part in (first, second))  # type: ignore[arg-type, misc]
        del found["count"]
    return made(found, count, first.centered)


@jax.jit
def _merged(parts: list[Arrays]) -> dict[str, list[Array]]:
    names = ("count", "mean", "var")
    with jax.enable_x64(True):
        rows = []
        for part in parts:
            count, *rest = jnp.broadcast_arrays(*(converted(part[n], "float64") for n in names))
            # The mean of nothing may be anything, even NaN.
            rows.append(jnp.stack([count, *(jnp.where(count == 0, 0, each) for each in rest)]))
        whole = merged(jnp.stack(rows))
    return dict(zip(names, map(in_every_dtype, whole), strict=True))


@jax.jit
def _checked(field: Array, bits: Array) -> Array:
    with jax.enable_x64(True):
        still_fits = converted(bits, field.dtype.name) == field
        return jnp.where(still_fits[..., None], bits, converted(field, BITS))


def _count_bits(stats: Stats[Any]) -> Array:
    return np.array([stats.count], np.float64).view(BITS)


def _is_integer(count: Any) -> bool:
    return isinstance(count, Integral)


def _with_bits(stats: Stats[Any], bits: Arrays) -> Stats[Any]:
    if bits:
        vars(stats)[_HIDDEN] = bits
    return stats


def _flatten(stats: Stats[Any]) -> tuple[Any, Any]:
    """An integer as the count is static, so that it is still one on the other side of `jit`."""
    static = stats.count if _is_integer(stats.count) else None
    count = stats.count if static is None else None
    leaves = count, stats.mean, stats.var, vars(stats).get(_HIDDEN, {})
    return leaves, (static, stats.centered)


def _unflatten(static: Any, leaves: Any) -> Stats[Any]:
    (integer, centered), (count, mean, var, bits) = static, leaves
    return _with_bits(Stats(count if integer is None else integer, mean, var, centered), bits)


jax.tree_util.register_pytree_node(Stats, _flatten, _unflatten)
jax.tree_util.register_dataclass(Grads, [field.name for field in fields(Grads)], [])
