"""Reading the PTX that Triton writes."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}

_LABEL = re.compile(r"[{}\s]*([$\w]+):(?!:)")
_INSTRUCTION = re.compile(r"[{}\s]*(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    guard: str | None  # A predicate, perhaps with a `!` in front.
    name: str
    modifiers: list[str]  # The last is usually the type.
    operands: list  # Each is a string, or a list of them for a vector.


class Kernel(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]  # Each one's place in `code`.


def parse(text):
    text = re.sub(r"//.*", "", text)
    start = text.index("{", text.index(".reqntid"))
    body = re.sub(r"(?m)^\s*\.(loc|pragma)\b.*", "", text[start:].split(".file")[0])
    code, labels = [], {}
    for statement in body.split(";"):
        while label := _LABEL.match(statement):
            labels[label[1]] = len(code)
            statement = statement[label.end() :]
        if found := _INSTRUCTION.match(statement):
            name, *modifiers = found[2].split(".")
            operands = [_operand(each) for each in _OPERAND.findall(found[3])]
            code.append(Instruction(found[1], name, modifiers, operands))
    return Kernel(re.findall(r"\w+_param_\d+", text[:start]), code, labels)


def _operand(text):
    return re.findall(r"[^,{}\s]+", text) if text.startswith("{") else text.strip("[] ")
