"""A back end, with the kind of array and the device that it is tested on."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import anynorm

from .arrays import DTYPES, QUANTIZED

_ALIGNMENT = 16  # Bytes. A GPU kernel is specialised on it.


def on_kernels(test):
    """For a costly test of the loops, to which the kind of array makes no difference."""
    return pytest.mark.only("torch")(pytest.mark.only("cpu", "triton")(test))


@dataclass(frozen=True)
class Backend:
    name: str  # What `backend=` takes.
    kind: str = "numpy"  # Or "torch" or "jax".
    device: str = "cpu"

    def __str__(self):
        return f"{self.name}-{self.kind}"

    @property
    def is_torch(self):
        return self.kind == "torch"

    @property
    def is_jax(self):
        return self.kind == "jax"

    @property
    def device_type(self):
        return torch.device(self.device).type

    def __call__(self, fn, *args, **kwargs):
        """Run `fn` here. `fn` is a norm function, or `backward`, `explain` or `prepare`.

        Arrays are passed as they are, so they must come from `array` or `place`.
        """
        return fn(*args, **kwargs, backend=self.name)

    def run(self, fn, *args, **kwargs):
        """Run `fn` here, on copies of the NumPy arrays among its arguments."""
        return self(fn, *self.place(args), **self.place(kwargs))

    def dtype(self, name):
        return (
            getattr(torch, name)
            if self.is_torch
            else np.dtype((DTYPES | QUANTIZED).get(name, name))
        )

    def place(self, value):
        """`value` with every NumPy array in it replaced by `array`'s copy."""
        if isinstance(value, np.ndarray):
            return self.array(value)
        if isinstance(value, anynorm.Stats):
            return replace(
                value, **self.place({f.name: getattr(value, f.name) for f in fields(value)})
            )
        if isinstance(value, dict):
            return {name: self.place(each) for name, each in value.items()}
        if isinstance(value, (tuple, list)):
            return type(value)(map(self.place, value))
        return value

    def array(self, x):
        """A copy of NumPy's `x` as this kind of array, with the same strides and alignment."""
        if self.is_jax:  # Its arrays have neither.
            import jax.numpy as jnp

            return jnp.array(x)
        flips = [axis for axis, stride in enumerate(x.strides) if stride < 0]
        if flips and self.is_torch:
            return self.array(x.copy(order="K"))
        if flips:
            return np.flip(self.array(np.flip(x, flips)), flips)
        steps = [stride // x.itemsize for stride in x.strides]
        span = 1 + sum((n - 1) * step for n, step in zip(x.shape, steps, strict=True))
        span, skip = (span, x.ctypes.data % _ALIGNMENT // x.itemsize) if x.size else (0, 0)
        # A GPU cannot read an element that is not aligned to its own size.
        odd = x.ctypes.data % x.itemsize if self.name != "triton" else 0
        bits = np.zeros(odd + (skip + span) * x.itemsize, np.uint8)[odd:].view(f"i{x.itemsize}")
        bits[skip:] = as_strided(x.view(bits.dtype), (span,), (x.itemsize,))
        if not self.is_torch:
            return as_strided(bits[skip:], x.shape, x.strides).view(x.dtype)
        memory = torch.from_numpy(bits).to(self.device).view(self.dtype(x.dtype.name))
        if not x.size:
            return memory.new_empty(x.shape)
        return memory.as_strided(x.shape, steps, skip).detach()
