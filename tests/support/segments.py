"""Packed inputs, and the arguments that put them into each kind of loop."""

import numpy as np

from anynorm import group_norm, instance_norm, layer_norm, rms_norm

from .arrays import noise

LENGTHS = (5, 0, 1, 40, 0, 0, 2, 17, 0)
PACKED = ["instance", "group", "layer", "rms", "instance-rows", "group-rows", "instance-last"]


def offsets(lengths=LENGTHS, dtype=np.int64):
    return np.cumsum([0, *lengths]).astype(dtype)


def packed_case(kind, lengths=LENGTHS, channels=12, dtype="float32", *, own=False, **values):
    """A function and its keywords. With `own`, each segment has parameters of its own."""
    rows, last = sum(lengths), {"channel_axis": -1}
    groups = {"num_groups": next(n for n in (3, 2, 1) if channels % n == 0)}
    fn, shape, given = {
        "instance": (instance_norm, (rows, channels), {}),
        "group": (group_norm, (rows, channels), groups),
        "layer": (layer_norm, (rows, channels), {"normalized_shape": channels}),
        "rms": (rms_norm, (rows, 3, channels), {"normalized_shape": channels}),
        "instance-rows": (instance_norm, (rows, channels, 5), {}),
        "group-rows": (group_norm, (rows, channels, 5), groups),
        "instance-last": (instance_norm, (rows, 5, channels), last),
    }[kind]
    parameter = (len(lengths), channels) if own else (channels,)
    given |= {"input": noise(shape, dtype, **values), "segments": offsets(lengths)}
    given["weight"] = noise(parameter, dtype, seed=1, mean=1, spread=0.5)
    if fn is not rms_norm:
        given["bias"] = noise(parameter, dtype, seed=2)
    return fn, given
