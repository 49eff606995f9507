"""JAX's arrays and tracers: as much of `Framework` as checking a call needs.

JAX has no float64 by default, but statistics need it. So they travel as *bits*: uint32, with a last
axis of two words for each value. A kernel reads and writes those as the float64 that they are.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import numpy as ndarrays
from .._arrays.protocol import Array, Arrays, check_dtype, wrong_type
from .._plan.norms import Norm
from .._plan.spec import Shape, TensorSpec, dense

NAME = "JAX array"
BITS = "uint32"

dtype_name, to_numpy = ndarrays.dtype_name, ndarrays.to_numpy


def autocast(function: str, arrays: Arrays) -> None:
    return None


def has_float64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def widen(array: Array) -> Array:
    """A constant of the widest float dtype that JAX has at present."""
    return jax.lax.stop_gradient(array).astype(float)


def as_operand(operand: str, value: Any) -> Array:
    """Like JAX's own functions, ours take a NumPy array or Flax's variable beside JAX's arrays."""
    if isinstance(value, np.ndarray):
        is_readable = ndarrays.describe(operand, value).readable
        value = jnp.asarray(value if is_readable else ndarrays.plain(value))
    elif not isinstance(value, jax.Array):
        if not hasattr(value, "__jax_array__"):
            raise wrong_type(operand, value, NAME)
        value = jnp.asarray(value)
    check_dtype(operand, value.dtype, value.dtype.name)
    return value.astype(jnp.int32) if value.dtype == BITS else value  # Offsets are no bits.


def is_concrete(array: Array) -> bool:
    return not isinstance(array, jax.core.Tracer)


def spec_of(array: Array) -> TensorSpec:
    """XLA hands a custom call dense buffers, in the order that it is asked for."""
    if array.dtype == BITS:
        return dense(array.shape[:-1], "float64")
    return dense(array.shape, array.dtype.name)


def shape_as(dtype: Any, shape: Shape) -> Shape:
    """The shape of the array that holds values of `shape`."""
    return (*shape, 2) if dtype == BITS else shape


def statistic_shape(norm: Norm) -> Shape:
    """That of a statistic's view."""
    return dense(norm.stats_shape, "float64").placed(norm.stats_axes, len(norm.shape)).shape


def reshaped(array: Array, shape: Shape) -> Array:
    return array.reshape(shape_as(array.dtype, shape))


def converted(array: Array, dtype: str) -> Array:
    """`astype`, also from and to bits. For those, float64 must be enabled."""
    if array.dtype == dtype:
        return array
    if array.dtype == BITS:
        array = jax.lax.bitcast_convert_type(array, jnp.float64)
    if dtype == BITS:
        return jax.lax.bitcast_convert_type(array.astype(jnp.float64), BITS)
    return array.astype(dtype)


def remainder(exact: Array, rounded: Array) -> Array:
    """What `rounded` lacks of `exact`, which may be bits, as a constant."""
    exact, rounded = jax.lax.stop_gradient((exact, rounded))
    with jax.enable_x64(True):
        # Without the barrier, XLA would undo the rounding.
        wide = jax.lax.optimization_barrier(rounded).astype("float64")
        return (converted(exact, "float64") - wide).astype(rounded.dtype)


def with_sharding(array: Array, spec: Any) -> Array:
    """Shard `array` so over its mesh's explicit axes, along which JAX moves nothing unasked."""
    sharding = jax.typeof(array).sharding
    if sharding.spec == spec:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def varying_like(array: Array, *others: Array) -> Array:
    """Inside `shard_map`, mark `array` as differing between the devices wherever `others` do.

    JAX then sums its gradient over those devices.
    """
    own, *rest = (jax.typeof(each).manual_axis_type.varying for each in (array, *others))
    missing = frozenset().union(*rest) - own
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array
