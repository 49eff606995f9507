"""The classes of `anynorm.flax`. Only their calls differ from Flax's."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from .._arrays.protocol import Array
from .._dispatch.request import HALF, Activation, plain_value
from .._plan import activations
from .._plan.dtypes import FLOATS
from .._plan.request import Request
from .._plan.spec import Shape
from .._stats import Stats
from ..functional import standardize
from . import formula
from .arrays import remainder, with_sharding
from .calls import differentiable_moments
from .stats import exact


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with its arguments. A call may name an `activation` to fuse.

    Example:
        >>> import anynorm.flax, flax.nnx, jax.numpy as jnp
        >>> norm = anynorm.flax.LayerNorm(8, rngs=flax.nnx.Rngs(0))
        >>> norm(jnp.ones((2, 5, 8)), activation="relu").shape
        (2, 5, 8)
    """

    def __call__(self, x: Array, *, mask: Array = None, activation: Activation = None) -> Array:
        call = _Call(self, x, _shape_along(x, self.feature_axes), activation)
        if not call.is_real:
            return call.activate(super().__call__(x, mask=mask))
        return call.normalize(_axes(x, self.reduction_axes), mask)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with its arguments. A call may name an `activation` to fuse.

    Example:
        >>> import anynorm.flax, flax.nnx, jax.numpy as jnp
        >>> norm = anynorm.flax.RMSNorm(8, rngs=flax.nnx.Rngs(0))
        >>> norm(jnp.ones((2, 5, 8)), activation="relu").shape
        (2, 5, 8)
    """

    def __call__(self, x: Array, mask: Array = None, *, activation: Activation = None) -> Array:
        call = _Call(self, x, _shape_along(x, self.feature_axes), activation, center=False)
        if not call.is_real:
            return call.activate(super().__call__(x, mask=mask))
        return call.normalize(_axes(x, self.reduction_axes), mask)


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with its arguments. A call may name an `activation` to fuse.

    Example:
        >>> import anynorm.flax, flax.nnx, jax.numpy as jnp
        >>> norm = anynorm.flax.InstanceNorm(8, rngs=flax.nnx.Rngs(0))
        >>> norm(jnp.ones((2, 5, 8)), activation="relu").shape
        (2, 5, 8)
    """

    def __call__(self, x: Array, *, mask: Array = None, activation: Activation = None) -> Array:
        features = _axes(x, self.feature_axes)
        call = _Call(self, x, _shape_along(x, features), activation)
        if not call.is_real or 0 in features:  # Flax refuses the latter.
            return call.activate(super().__call__(x, mask=mask))
        return call.normalize(tuple(a for a in range(1, x.ndim) if a not in features), mask)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with its arguments. A call may name an `activation` to fuse.

    Example:
        >>> import anynorm.flax, flax.nnx, jax.numpy as jnp
        >>> norm = anynorm.flax.GroupNorm(8, num_groups=2, rngs=flax.nnx.Rngs(0))
        >>> norm(jnp.ones((2, 5, 8)), activation="relu").shape
        (2, 5, 8)
    """

    def __call__(self, x: Array, *, mask: Array = None, activation: Activation = None) -> Array:
        groups = (self.num_groups, self.group_size)
        call = _Call(self, x.reshape(*x.shape[:-1], *groups), groups, activation)
        if not call.is_real:
            return call.activate(super().__call__(x, mask=mask))
        if call.weight is None:  # A weight tells the planner which axes are the channels.
            call.weight = jnp.ones(groups, call.dtype)
        if mask is not None:
            mask = jnp.broadcast_to(mask, x.shape).reshape(call.x.shape)
        # Flax takes the last of the reduced axes for the channels, whichever it is.
        axes = range(1, x.ndim) if self.reduction_axes is None else self.reduction_axes
        return call.normalize((*_axes(x, axes)[:-1], x.ndim), mask).reshape(x.shape)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with its arguments. A call may name an `activation` to fuse.

    Example:
        >>> import anynorm.flax, flax.nnx, jax.numpy as jnp
        >>> norm = anynorm.flax.BatchNorm(8, rngs=flax.nnx.Rngs(0))
        >>> norm(jnp.ones((2, 5, 8)), activation="relu").shape
        (2, 5, 8)
    """

    def __call__(
        self,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array = None,
        activation: Activation = None,
    ) -> Array:
        if use_running_average is None:
            use_running_average = self.use_running_average
        features, running = _axes(x, self.axis), (self.mean[...], self.var[...])
        call = _Call(self, x, _shape_along(x, features), activation, running=running)
        # With running averages nothing is reduced, so XLA can fuse Flax's own formula with its
        # neighbours. Flax also raises the error if no mode is set.
        if not call.is_real or use_running_average or use_running_average is None:
            return call.activate(super().__call__(x, use_running_average, mask=mask))
        axes = tuple(axis for axis in range(x.ndim) if axis not in features)
        y, stats, has_values = call.normalize_with_stats(axes, mask)
        for average, new in ((self.mean, stats.mean), (self.var, stats.var)):
            new = new.astype(jnp.promote_types(call.dtype, jnp.float32))
            old = average[...]
            spec = jax.typeof(old).sharding.spec
            moved = self.momentum * old + (1 - self.momentum) * with_sharding(new, spec)
            is_moved = with_sharding(jnp.broadcast_to(has_values, old.shape), spec)
            average[...] = jnp.where(is_moved, moved, old)
        return y


class _Call:
    """A module's input and parameters, promoted as Flax promotes them, and shaped to broadcast."""

    def __init__(
        self,
        module: Any,
        x: Array,
        parameter_shape: Shape,
        activation: Activation,
        center: bool = True,
        running: tuple[Array, ...] = (),
    ) -> None:
        self.module, self.activation, self.center = module, activation, center
        variables = (module.scale, module.bias) if center else (module.scale,)
        parameters = [None if variable is None else variable[...] for variable in variables]
        promoted = module.promote_dtype((x, *running, *parameters), dtype=module.dtype)
        self.x, parameters = jnp.asarray(promoted[0]), promoted[1 + len(running) :]
        dtypes = [each.dtype for each in (self.x, *parameters) if each is not None]
        self.dtype = jnp.result_type(*(dtypes if module.dtype is None else [module.dtype]))
        self.is_real = all(dtype.name in FLOATS for dtype in (*dtypes, self.dtype))
        shaped = [None if each is None else each.reshape(parameter_shape) for each in parameters]
        self.weight, self.bias = shaped if center else (*shaped, None)
        # The kernels widen an input as they read it, which spares a pass.
        is_widened = x.dtype.name in FLOATS and x.dtype.itemsize < self.x.dtype.itemsize
        if module.promote_dtype is promote_dtype and is_widened:
            self.x = jnp.asarray(x)

    def normalize(self, axes: Shape, mask: Array) -> Array:
        if mask is not None or self.module.axis_name is not None:
            return self._in_halves(axes, mask)[0]
        return self._by_kernels(axes)

    def normalize_with_stats(self, axes: Shape, mask: Array) -> tuple[Array, Stats[Any], Array]:
        """The last result tells for each statistic whether any value was counted."""
        if mask is not None or self.module.axis_name is not None:
            return self._in_halves(axes, mask)
        y, stats = self._by_kernels(axes, return_stats=True)
        return y, stats, stats.count > 0

    def activate(self, z: Array) -> Array:
        if self.activation is None:
            return z
        activation = activations.define(plain_value("activation", self.activation))
        wide = z.astype(jnp.promote_types(z.dtype, jnp.float32))
        slope = Request._field_defaults["negative_slope"]
        return formula.activate(activation, wide, slope).astype(z.dtype)

    def _by_kernels(self, axes: Shape, **options: Any) -> Any:
        return standardize(
            self.x,
            axes,
            self.weight,
            self.bias,
            float(self.module.epsilon),
            center=self.center,
            activation=self.activation,
            out_dtype=self.dtype,
            **options,
        )

    def _in_halves(self, axes: Shape, mask: Array) -> tuple[Array, Stats[Any], Array]:
        """As a call with coefficients runs, with any collectives between the two halves.

        Only the first half gets the mask: Flax does not count those values, yet normalizes them.
        """
        arrays = {"x": self.x} | ({} if mask is None else {"mask": jnp.asarray(mask, bool)})
        own = differentiable_moments(Request("standardize", axes=axes, center=self.center), arrays)
        dtype = jnp.result_type(self.x, self.dtype, jnp.float32)
        has_values = jnp.asarray(own.count, dtype) > 0
        share = self._across_devices(has_values.astype(dtype))

        def average(value: Array) -> Array:
            """Over the devices that have values. The others' zeros are no statistics."""
            counted = jnp.where(has_values, value, 0)
            return self._across_devices(counted) / jnp.where(share > 0, share, 1)

        # The mean is kept as a pivot and a small rest, so that a large one costs no accuracy.
        high = own.mean.astype(dtype)
        pivot = jax.lax.stop_gradient(average(high))
        own_rest = (high - pivot) + remainder(exact(own, "mean"), high)
        rest = average(own_rest)
        var = average(own.var.astype(dtype) + jnp.square(own_rest - rest))

        # With no values to go by, each layer would multiply a padded sample by 1 / sqrt(epsilon).
        scale = jnp.where(share > 0, jax.lax.rsqrt(var + self.module.epsilon), 0)
        second_half = {HALF: "apply", "_scale": scale}
        if self.center:
            second_half |= {"_center": rest, "pre_add": jnp.expand_dims(-pivot, axes)}
        stats = jax.lax.stop_gradient(Stats(None, pivot + rest, var))
        return self._by_kernels(axes, **second_half), stats, share > 0

    def _across_devices(self, own: Array) -> Array:
        """As in Flax, each device along any `axis_name` has the same weight, whatever its count."""
        name, groups = self.module.axis_name, self.module.axis_index_groups
        return own if name is None else jax.lax.pmean(own, name, axis_index_groups=groups)


def _axes(x: Array, axes: int | Iterable[int]) -> Shape:
    listed = axes if isinstance(axes, Iterable) else (axes,)
    return tuple(sorted({axis + x.ndim if axis < 0 else axis for axis in listed}))


def _shape_along(x: Array, axes: int | Iterable[int]) -> Shape:
    """That of a parameter that varies along `axes`."""
    features = _axes(x, axes)
    return tuple(size if axis in features else 1 for axis, size in enumerate(x.shape))
