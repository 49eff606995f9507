"""The dotted names, such as `self.config.eps` or `F.layer_norm`, that a function's code reads."""

import dis
import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_PREFIXES = ("EXTENDED_ARG", "TO_BOOL")  # These only prepare the next instruction.
_JUMPS_IF_FALSE = ("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE")
_ROUNDING_OPERATORS = ("//", "%", ">>", "&")  # Each gives 0, which is false, for some numbers.


class Read(NamedTuple):
    """A variable, and the attributes that are taken of it one after the other."""

    is_global: bool
    variable: str  # Empty for the result of an expression, as in `(x + y).mean`.
    attributes: tuple[str, ...]


@lru_cache(maxsize=256)
def reads(code: CodeType, switched_off: frozenset[str] = frozenset()) -> tuple[Read, ...]:
    """Each read in `code` and in the functions that it defines, once.

    The body of an `if self.name:` is left out if the name is among those `switched_off`.
    """
    found = [Read(False, "", ())]
    for instruction in _live_instructions(code, switched_off):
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
        else:
            found.append(Read(False, "", ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += reads(constant)
    return tuple(dict.fromkeys(each for each in found if each.variable or each.attributes))


def _live_instructions(code: CodeType, switched_off: frozenset[str]) -> list[dis.Instruction]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PREFIXES]
    jumps = [each for each in instructions if each.opcode in dis.hasjrel]
    dead: set[int] = set()
    for load, attribute, jump in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        is_self = load.opname.startswith("LOAD_FAST") and (load.argval,) == code.co_varnames[:1]
        is_switch = attribute.opname == "LOAD_ATTR" and attribute.argval in switched_off
        if is_self and is_switch and jump.opname in _JUMPS_IF_FALSE:
            # In `if other or self.name:`, another jump leads into the body.
            span = range(attribute.offset, jump.argval)
            if not any(each.argval in span and each.offset not in span for each in jumps):
                dead.update(range(jump.offset + 1, jump.argval))
    return [each for each in instructions if each.offset not in dead]


@lru_cache(maxsize=256)
def compares_numbers(code: CodeType) -> bool:
    """Whether `code`, or a function that it defines, may choose by the value of a number."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        is_with_text = before.opname == "LOAD_CONST" and isinstance(before.argval, str)
        if instruction.opname in ("COMPARE_OP", "CONTAINS_OP") and not is_with_text:
            return True
        if instruction.opname == "BINARY_OP" and instruction.argrepr in _ROUNDING_OPERATORS:
            return True
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("min", "max"):
            return True
    return any(compares_numbers(each) for each in code.co_consts if isinstance(each, CodeType))


def constants(code: CodeType | tuple[Any, ...]) -> Iterator[Any]:
    """The literals in `code` and in the functions that it defines."""
    for constant in code.co_consts if isinstance(code, CodeType) else code:
        yield from constants(constant) if isinstance(constant, CodeType | tuple) else [constant]
