"""Making traced statements read like the Python that they were traced from.

The tracer numbers its values, one operation to a line. Here each gets the name of the variable that
the tracing code assigned it to, and one without a name is written where it is used. No operation
changes or moves, so Triton compiles the same program. Every name comes from this package's code.
"""

import ast
import dis
import re
import sys
from collections import Counter
from collections.abc import Container, Mapping
from functools import cache
from itertools import count
from types import CodeType, FrameType

_NUMBERED = re.compile(r"\bv\d+\b")
_ADDRESS = re.compile(r"_ptr \+ \w+,")
_LONGEST_LINE = 90  # Before its values are named.


def variable_name() -> str | None:
    """The variable that will be assigned the caller's result, after any `return`s."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        following = _following(frame.f_code, frame.f_lasti)
        if following.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            # From Python 3.13 on, one instruction may name two variables.
            return following.argrepr.partition(",")[0]
        if following.opname != "RETURN_VALUE":
            break
        frame = frame.f_back
    return None


@cache
def _following(code: CodeType, offset: int) -> dis.Instruction:
    """The instruction that takes the result of the one at `offset`."""
    rest = [each for each in dis.get_instructions(code) if each.offset >= offset]
    if rest[0].opname == "PRECALL" and rest[0].offset == offset:
        del rest[1]  # Once Python 3.11 has specialized a call of a builtin, it skips the `CALL`.
    following = next(each for each in rest if each.offset > offset and each.opname != "COPY")
    if following.opname == "JUMP_FORWARD":  # The end of a conditional expression's first branch.
        return next(each for each in rest if each.offset == following.argval)
    return following


def rewrite(statements: str, names: Mapping[str, str], parameters: list[str]) -> str:
    """`statements`, with `names` in place of the numbered values."""
    chosen: dict[str, str] = {}
    taken = {"tl", "float", *parameters}
    lines = []
    for numbered in _nest(statements, names).splitlines():
        line = _NUMBERED.sub(lambda found: chosen.get(found[0], found[0]), numbered)
        if new := _NUMBERED.search(line):  # The value that this line defines.
            wanted = names.get(new[0]) or _describe(line[new.end() :])
            candidates = (f"{wanted}_{k}" if k > 1 else wanted for k in count(1))
            chosen[new[0]] = name = next(each for each in candidates if each not in taken)
            taken.add(name)
            line = line.replace(new[0], name, 1)
        lines.append(line)
    return "\n".join(lines)


def _nest(statements: str, named: Container[str]) -> str:
    """Write the values that have no name, and only one use, where they are used."""
    mentions = Counter(_NUMBERED.findall(statements))
    lines: list[str] = []
    for line in statements.splitlines():
        # Triton evaluates from left to right, so only the line just above can move into this one.
        for found in reversed(list(_NUMBERED.finditer(line))):
            value, before, after = found[0], line[: found.start()], line[found.end() :]
            if _ADDRESS.search(before):  # It would be computed after that address.
                continue
            start = f"{line.removesuffix(line.lstrip())}{value} = "
            is_just_above = bool(lines) and lines[-1].startswith(start)
            is_temporary = value not in named and mentions[value] == 2
            if is_just_above and is_temporary and len(lines[-1] + line) <= _LONGEST_LINE:
                line = f"{before}({lines.pop().removeprefix(start)}){after}"
        lines.append(line)
    return ast.unparse(ast.parse("\n".join(lines)))  # Without the needless parentheses.


def _describe(expression: str) -> str:
    """A name for a value that has none: that of its first operand, if it is no constant."""
    if constant := re.fullmatch(r" = tl\.full\(.+, ([^,]+), tl\.\w+\)", expression):
        return {"0": "zero", "0.0": "zero", "1.0": "one"}.get(constant[1], "constant")
    without_conditions = re.sub(r"tl\.where\(\w+", "", expression)
    operand = re.search(r"(?<![.\w'])(?!tl\b|float\b)[a-z]\w*", without_conditions)
    return re.sub(r"^given_|_(\d+|ptr)$", "", operand[0]) if operand else "index"
