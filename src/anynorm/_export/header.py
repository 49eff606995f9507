"""The text of anynorm.h."""

import textwrap
from collections.abc import Sequence

from .interface import DTYPES, LAYOUTS, Function, Status
from .packaging import filled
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
    return filled(
        "anynorm.h",
        target,
        openmp,
        **{status.name: status.value for status in Status},
        **{name: value for value, name in enumerate(LAYOUTS)},
        cpu=target.cpu,
        threads="shares its work among OpenMP's threads" if openmp else "runs on its own thread",
        functions="\n\n".join(f"{_comment(f)}\n{_declaration(f)}" for f in functions),
    )


def _comment(function: Function) -> str:
    forward = function._replace(mode="forward").name
    if function.mode == "backward":
        text = f"The gradients of {forward}."
    elif function.mode == "train":
        text = f"As {forward}, and moves running_mean and running_var."
    elif function.mode == "eval":
        text = "Normalizes each channel by its running_mean and running_var, which are not changed."
    else:
        text = f"Normalizes {_SUBJECTS[function.norm]}."
    steps = ["adds the residual"] if function.residual else []
    steps += [f"applies {function.activation}"] if function.activation else []
    if steps and function.mode in ("forward", "eval"):
        text += f" Then {' and '.join(steps)}."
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
