"""One case for each way in which the loops can lie, with the two extents left to the test."""

from anynorm import batch_norm, group_norm, instance_norm, layer_norm, standardize

from .arrays import noise
from .layouts import channels_last, contiguous, transposed
from .norms import arguments

# From (the innermost extent, the one around it) to a function, a shape and a layout.
SWEEPS = {
    "layer": lambda lane, run: (layer_norm, (run, lane), contiguous),
    "layer-transposed": lambda lane, run: (layer_norm, (2, lane, run), transposed),
    "batch": lambda lane, run: (batch_norm, (run, 3, 1, lane), contiguous),
    "group": lambda lane, run: (group_norm, (2, 2 * run, 1, lane), contiguous),
    "batch-last": lambda lane, run: (batch_norm, (1, lane, run, 1), channels_last),
    "instance-last": lambda lane, run: (instance_norm, (2, lane, run, 1), channels_last),
    "group-last": lambda lane, run: (group_norm, (2, 2 * lane, run, 1), channels_last),
    "channels-first": lambda lane, run: (standardize, (2, run, lane), contiguous),
}


def sweep_case(sweep, lane, run, dtype="float32", **noise_options):
    """A function and its keywords."""
    fn, shape, layout = SWEEPS[sweep](lane, run)
    return fn, arguments(fn, layout(noise(shape, dtype, **noise_options)))


def broadcast_case(sweep, lane, run, dtype="float32"):
    """With two adds that are constant along the loop summed first, as a time embedding is."""
    fn, given = sweep_case(sweep, lane, run, dtype)
    shape = list(given["input"].shape)
    shape[2 if sweep.endswith("last") else 1 if sweep == "channels-first" else -1] = 1
    adds = {"pre_add": noise(shape, dtype, seed=3), "residual": noise(shape, dtype, seed=4)}
    return fn, given | adds | {"activation": "leaky_relu"}
