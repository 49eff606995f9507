"""Ordinary arguments for the norm functions, so that one test can cover them all."""

import anynorm

from .arrays import dtype_name, noise

NORMS = [
    anynorm.batch_norm,
    anynorm.instance_norm,
    anynorm.group_norm,
    anynorm.layer_norm,
    anynorm.rms_norm,
    anynorm.standardize,
]


def arguments(fn, x, dtype=None, **overrides):
    """Keywords that make `fn` use the statistics of `x`, shaped (N, C, ...), with parameters.

    Group norm takes 2 groups if it can, layer and RMS norm reduce the last axis, and `standardize`
    reduces the channels, with a weight for each.
    """
    channels, last = x.shape[1], x.shape[-1]
    shape, definition = {
        "batch_norm": (channels, {"running_mean": None, "running_var": None, "training": True}),
        "instance_norm": (channels, {}),
        "group_norm": (channels, {"num_groups": 1 if channels % 2 else 2}),
        "layer_norm": (last, {"normalized_shape": (last,)}),
        "rms_norm": (last, {"normalized_shape": (last,)}),
        "standardize": ((channels,) + (1,) * (x.ndim - 2), {"axes": 1}),
    }[fn.__name__]
    dtype = dtype or dtype_name(x)
    parameters = {"weight": noise(shape, dtype, seed=1, mean=1, spread=0.5)}
    if fn is not anynorm.rms_norm:
        parameters["bias"] = noise(shape, dtype, seed=2)
    return {"input": x} | definition | parameters | overrides
