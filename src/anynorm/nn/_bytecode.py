"""The dotted names, such as `self.config.eps` or `F.layer_norm`, that a function's code reads."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Read(NamedTuple):
    """A variable, and the attributes that are taken of it one after the other."""

    is_global: bool
    variable: str  # Empty for the result of an expression, as in `(x + y).mean`.
    attributes: tuple[str, ...]


@lru_cache(maxsize=256)
def reads(code: CodeType) -> tuple[Read, ...]:
    """Each read in `code` and in the functions that it defines, once."""
    found = [Read(False, "", ())]
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, argument))
        elif operation == "LOAD_GLOBAL":
            found.append(Read(True, argument, ()))
        elif operation == "LOAD_SUPER_ATTR":
            found.append(Read(False, "", (argument,)))
        elif "LOAD_FAST" in operation and found[-2:-1] == [Read(True, "super", ())]:
            found.append(Read(False, "", ()))  # The `self` of `super(Class, self)` goes nowhere.
        elif operation == "LOAD_DEREF" or "LOAD_FAST" in operation:
            # From Python 3.13 on, one instruction may name two variables.
            variables = argument if isinstance(argument, tuple) else (argument,)
            found += [Read(False, variable, ()) for variable in variables]
        elif operation != "EXTENDED_ARG":
            found.append(Read(False, "", ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += reads(constant)
    return tuple(dict.fromkeys(each for each in found if each.variable or each.attributes))


def constants(code: CodeType | tuple[Any, ...]) -> Iterator[Any]:
    """The literals in `code` and in the functions that it defines."""
    for constant in code.co_consts if isinstance(code, CodeType) else code:
        yield from constants(constant) if isinstance(constant, CodeType | tuple) else [constant]
