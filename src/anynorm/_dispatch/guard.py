"""A test of whether a call's arguments are like those of an earlier, checked one.

It is written out as one expression, as `dataclasses` writes methods, because loops over the
arguments take a quarter of a small call's time. For `rms_norm(x, (576,), weight)` it is

    type(v[0]) is c0 and type(v[1]) is c1 and len(v[1]) == 1 and type(v[1][0]) is c2
    and v[1][0] == c3 and type(v[2]) is c4 and (arrays := {"x": v[0], "weight": v[2]})
    and c5(arrays) and arrays

where c5 is the framework's matcher. The text holds only positions and operands' names.
Types count: 2.0 equals 2, but is refused as a size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .._frameworks import Arrays, find_framework
from .._plan.operands import argument
from .call import Call
from .request import keywords

Keywords = dict[str, Any]
# From the values of all the arguments, and the keywords, to the arrays by operand; or to False.
Recognise = Callable[[tuple[Any, ...], Keywords], Arrays]


def recogniser(call: Call, given: Keywords) -> Recognise | None:
    """The test for the arguments `given`, which made `call`. It keeps none of their arrays."""
    operand_of = {argument(operand): operand for operand in call.facts}
    test, arrays, places, opaque = _Test(), {}, [], []
    for at, (name, value) in enumerate(given.items()):
        place = f"v[{at}]"
        if name in operand_of:
            test.add(f"type({place}) is {{}}", type(value))
            arrays[operand_of[name]] = value
            places.append(f"{operand_of[name]!r}: {place}")
        elif name in ("stats", "process_group") or (name == "activation" and callable(value)):
            opaque.append(name)
        elif name != "momentum" and not test.add_equality(place, value):
            return None
    contents = keywords({name: given[name] for name in opaque}, arrays)
    if call.unreadable or (matches := call.framework.matcher(arrays)) is None:
        return None

    def has_contents(kwargs: Keywords, arrays: Arrays) -> bool:
        return keywords({name: kwargs[name] for name in opaque}, arrays) == contents

    test.conditions.append(f"(arrays := {{{', '.join(places)}}})")
    if opaque:
        test.add("{}(kwargs, arrays)", has_contents)
    test.add("{}(arrays)", matches)
    return _maker(" and ".join(test.conditions), len(test.constants))(*test.constants)


class _Test:
    def __init__(self) -> None:
        self.conditions: list[str] = []
        self.constants: list[Any] = []

    def add(self, condition: str, constant: Any) -> None:
        self.conditions.append(condition.format(f"c{len(self.constants)}"))
        self.constants.append(constant)

    def add_equality(self, place: str, value: Any) -> bool:
        """False if the value is or holds an array, which could change in place."""
        self.add(f"type({place}) is {{}}", type(value))
        if isinstance(value, tuple | list):
            self.conditions.append(f"len({place}) == {len(value)}")
            return all(self.add_equality(f"{place}[{i}]", item) for i, item in enumerate(value))
        if value is not None:
            self.add(f"{place} == {{}}", value)
        return find_framework(value) is None


@lru_cache(256)
def _maker(conditions: str, constants: int) -> Callable[..., Recognise]:
    names = ", ".join(f"c{i}" for i in range(constants))
    return eval(f"lambda {names}: lambda v, kwargs: {conditions} and arrays", {})
