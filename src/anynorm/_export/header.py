"""The text of anynorm.h."""

import textwrap
from collections.abc import Sequence
from importlib import resources
from string import Template

from .. import __version__
from .interface import DTYPES, LAYOUTS, Function, Status
from .target import Target

_COLUMNS = 100

# What each norm normalizes, for the comment above its declaration.
_SUBJECTS = {
    "batch": "each channel over batch and size. Statistics: [channels]",
    "instance": "each channel of each sample over size. Statistics: [batch][channels]",
    "group": "each group of channels of each sample, with size. Statistics: [batch][groups]",
    "layer": "each position over the channels. Statistics: [batch][size]",
    "rms": "each position over the channels, with no mean. Statistics: [batch][size]",
}


def header(functions: Sequence[Function], target: Target, openmp: bool) -> str:
    template = resources.files(__package__).joinpath("anynorm.h.in").read_text()
    return Template(template).substitute(
        {status.name: status.value for status in Status},
        **{name: value for value, name in enumerate(LAYOUTS)},
        version=__version__,
        triple=target.triple,
        cpu=target.cpu,
        libraries="-lanynorm -lm -fopenmp" if openmp else "-lanynorm -lm",
        threads="shares its work among OpenMP's threads" if openmp else "runs on its own thread",
        functions="\n\n".join(f"{_comment(f)}\n{_declaration(f)}" for f in functions),
    )


def _comment(function: Function) -> str:
    if function.mode == "backward":
        text = f"The gradients of {function._replace(mode='forward').name}."
    elif function.mode == "eval":
        text = "Normalizes each channel by its running_mean and running_var, which are not changed."
    else:
        text = f"Normalizes {_SUBJECTS[function.norm]}."
    if function.activation and function.mode != "backward":
        text += f" Then applies {function.activation}."
    return textwrap.fill(f"/* {text} */", _COLUMNS, subsequent_indent="   ")


def _declaration(function: Function) -> str:
    arrays = [
        f"{'' if array.written else 'const '}{DTYPES[array.dtype].element} *{array.name}"
        for array in function.arrays
    ]
    scalars = [f"{type} {name}" for name, type in function.scalars.items()]
    lines = [f"int {function.name}("]
    for group in (arrays, scalars):
        # A tilde stands in for the spaces inside a parameter, so that no line breaks there.
        joined = " ".join(f"{parameter},".replace(" ", "~") for parameter in group)
        lines += ["    " + line.replace("~", " ") for line in textwrap.wrap(joined, _COLUMNS - 5)]
    return "\n".join(lines).removesuffix(",") + ");"
