"""Masks for a case, with values under them that must never reach a result."""

import numpy as np

from .arrays import is_array

# From the input's shape to the mask's.
MASKS = {
    "full": lambda shape: shape,
    "shared": lambda shape: (shape[0], 1, *shape[2:]),
    "per-sample": lambda shape: (shape[0],) + (1,) * (len(shape) - 1),
    "all-samples": lambda shape: shape[1:],
}


def random_mask(x, kind="shared", seed=0):
    """About two thirds true, the first value false and the last true, in the memory order of x."""
    shape = MASKS[kind](x.shape)
    mask = np.empty_like(x, bool, shape=shape)
    mask[...] = np.random.default_rng(seed).random(shape) < 2 / 3
    mask.flat[0], mask.flat[-1] = False, True
    return mask


def poisoned(array, mask):
    """A copy with NaN, infinities and large values where the mask is false."""
    found = array.copy(order="K")
    hidden = ~np.broadcast_to(mask, array.shape)
    found[hidden] = np.resize([np.nan, np.inf, -6e4, -np.inf], hidden.sum())
    return found


def with_mask(given, mask):
    """Keywords for `check`: these and the mask, with the operands of full shape poisoned."""
    x = given["input"]
    if isinstance(mask, str):
        mask = random_mask(x, mask)
    names = ("input", "residual", "weight", "bias", "gate", "pre_gate")
    operands = {name: given.get(name) for name in names}
    full = {name: a for name, a in operands.items() if is_array(a) and a.shape == x.shape}

    def grad_output(dy):
        like = np.empty_like(x, dy.dtype)
        like[...] = dy
        return poisoned(like, mask)

    return (
        given | {n: poisoned(a, mask) for n, a in full.items()} | {"mask": mask, "dy": grad_output}
    )
