"""A call of a C function, and what Python's public functions give for it."""

import itertools
import random

import numpy as np

import anynorm
from tests.support import assert_same_bits, noise

# As (batch, groups, channels per group, size). Small sizes end every loop in a partial vector.
PATTERNS = list(itertools.product((1, 3), (1, 2), (1, 5), (1, 35)))
LARGE = [
    (2, 1, 3, 4099),  # Three channels last: lines are widened, with some left over.
    (1, 2, 2, 40001),  # A statistic has several chunks, of unequal length.
    (700, 4, 48, 1),  # Many tasks share each parameter.
    (40, 3, 400, 7),  # The partial sums of the gradients would outgrow their budget.
    (2, 3, 6000, 2),  # Many tiles of lanes, and rows of several chunks.
    (9, 32, 10, 196),
]


class Case:
    def __init__(self, function, sizes, layout, absent=(), eps=1e-5, mean=3.0):
        batch, groups, members, size = sizes
        channels, dtype = groups * members, function.dtype
        self.function, self.axis = function, (1, -1)[layout]
        self.scalars = {"batch": batch, "channels": channels, "size": size, "groups": groups}
        self.scalars |= {"layout": layout, "eps": eps, "negative_slope": 0.3, "momentum": 0.2}
        self.description = f"{function.name} {self.scalars} without {absent}"
        statistics = {"batch": (channels,), "instance": (batch, channels), "group": (batch, groups)}
        shapes = {
            "input": (batch, size, channels) if layout else (batch, channels, size),
            "channels": (channels,),
            "statistics": statistics.get(function.norm, (batch, size)),
        }
        self.arrays = {
            array.name: noise(shapes[array.extent], array.dtype, seed=seed)
            for seed, array in enumerate(function.arrays)
            if array.name not in absent
        }
        self.arrays["x"] = noise(shapes["input"], dtype, seed=99, mean=mean)
        if "running_var" in self.arrays:
            self.arrays["running_var"] = abs(self.arrays["running_var"])

    def check(self, library, **options):
        try:
            expected = self._backward() if self.function.mode == "backward" else self._forward()
        except ValueError as error:
            assert "more than 1 value" in str(error)
            assert library.call(self.function, self.arrays, self.scalars)[0] == 2, self.description
            return
        status, outputs = library.call(self.function, self.arrays, self.scalars, **options)
        assert status == 0, self.description
        for name, actual in outputs.items():
            wanted = expected[name].reshape(actual.shape)
            assert_same_bits(actual, wanted, f"{name} of {self.description}")

    def _forward(self):
        function, arguments = self._call(self.arrays)
        _, stats = function(**arguments, return_stats=True)
        rstd = stats.rstd(self.scalars["eps"])
        found = {"mean": stats.mean, "rstd": rstd}
        function, arguments = self._call(self.arrays)
        return found | {"y": function(**arguments)} | arguments  # Running statistics move there.

    def _backward(self):
        arrays, saved = dict(self.arrays), None
        if "rstd" in arrays:
            forward = self._forward()
            mean = forward["mean"] if self.function.center else None
            saved = anynorm.Stats.from_rstd(mean, forward["rstd"], self.scalars["eps"])
            self.arrays |= {name: forward[name] for name in ("mean", "rstd") if name in arrays}
        names = {"dx": "input", "dresidual": "residual", "dweight": "weight", "dbias": "bias"}
        names = {name: field for name, field in names.items() if name in arrays}
        function, arguments = self._call(arrays)
        if (
            function is anynorm.standardize
            and arguments["weight"] is None
            and {*names} & {"dweight", "dbias"}
        ):
            # There an absent weight is a single number, and so is its gradient.
            saved = saved or anynorm.moments(function, **arguments)
            arrays["weight"] = np.ones(self.scalars["channels"], arrays["x"].dtype)
            function, arguments = self._call(arrays)
        wrt = list(names.values())
        found = anynorm.backward(function, arrays["dy"], saved=saved, wrt=wrt, **arguments)
        return {name: getattr(found, field) for name, field in names.items()}

    def _call(self, arrays):
        norm, scalars = self.function.norm, self.scalars
        parameters = {name: arrays.get(name) for name in ("weight", "bias")[: 1 + (norm != "rms")]}
        arguments = {"input": arrays["x"], "activation": self.function.activation} | parameters
        arguments |= {name: scalars[name] for name in ("eps", "negative_slope")}
        if self.function.residual:
            # Without an activation, backward does not take it, and its values do not matter.
            arguments["residual"] = arrays.get("residual", np.zeros_like(arrays["x"]))
        if norm in ("layer", "rms") and self.axis == 1:
            arguments |= {name: p[:, None] for name, p in parameters.items() if p is not None}
            return anynorm.standardize, arguments | {"axes": 1, "center": norm == "layer"}
        if norm in ("layer", "rms"):
            arguments["normalized_shape"] = scalars["channels"]
        else:
            arguments["channel_axis"] = self.axis
        if norm == "group":
            arguments["num_groups"] = scalars["groups"]
        if norm in ("batch", "instance"):
            for name in ("running_mean", "running_var"):
                arguments[name] = arrays[name].copy() if name in arrays else None
            arguments["momentum"] = scalars["momentum"]
        if norm == "batch":
            arguments["training"] = self.function.mode != "eval"
        return getattr(anynorm, f"{norm}_norm"), arguments


def absences(function):
    """Every choice of null pointers that `function` accepts."""
    optional = [array.name for array in function.arrays if not array.required]
    for count in range(len(optional) + 1):
        for absent in itertools.combinations(optional, count):
            paired = function.mode == "backward" and function.center
            if not paired or ("mean" in absent) == ("rstd" in absent):
                yield absent


def cases(function, shapes, each=None):
    """Both layouts of `shapes`, with nothing absent and `each` other choices; by default, all."""
    generator, (nothing, *others) = random.Random(0), absences(function)
    for sizes, layout in itertools.product(shapes, (0, 1)):
        chosen = others if each is None else generator.sample(others, each)
        for absent in (nothing, *chosen):
            yield Case(function, sizes, layout, absent)
