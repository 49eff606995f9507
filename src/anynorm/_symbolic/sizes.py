"""Integers that stand for any size, and a record of what was assumed about them.

Code that was written for `int` runs unchanged on a `Size`, much as on PyTorch's `SymInt`.
Arithmetic gives polynomials in the symbols n0, n1, ..., each of which is at least 2; sizes 0 and 1
stay plain integers, because they change the loops. Most comparisons follow from that alone, such as
n0 * n1 > n1. Any other is answered from the example's sizes, and recorded as a condition. Whatever
the code has computed then holds for all sizes that meet the conditions.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from itertools import product
from math import inf, prod
from operator import and_
from typing import Any

Sizes = tuple[int, ...]  # The values of the symbols in one call.
Monomial = tuple[int, ...]  # The numbers of the symbols that are multiplied, sorted.
Terms = tuple[tuple[Monomial, int], ...]  # Each monomial with its coefficient, sorted.
Quotients = dict[str, Any]  # The size that stands for each quotient, by its Python source.

LEAST = 2  # No symbol has a smaller value.

_ACTIVE: ContextVar["SizeTrace"] = ContextVar("the active size trace")


class Size:
    """A polynomial with at least one symbol. One without is a plain `int`."""

    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        return _from_terms(_collected((*self.terms, *_terms(other))))

    def __mul__(self, other: Any) -> Any:
        return _from_terms(_product(self.terms, _terms(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __gt__(self, other: Any) -> bool:
        return _is_positive(_difference(self.terms, _terms(other)))

    def __lt__(self, other: Any) -> bool:
        return _is_positive(_difference(_terms(other), self.terms))

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and _is_zero(_difference(self.terms, _terms(other)))

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        """The example's value, so that an error message reads as it would for plain integers."""
        trace = _ACTIVE.get(None)
        return expression(self) if trace is None else str(trace.example(self))


class Real(Size):
    """A symbol for a float that is only passed on. It equals itself, and no other value."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Real) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)


class SizeTrace:
    """The symbols of one call, with their values in the example.

    It hands Python source to a guard: the statements that `define` the symbols, and the conditions
    to `require`. A static trace makes no symbols, so that every size stays a plain integer.
    """

    def __init__(
        self, define: Callable[[str], None], require: Callable[[str], None], static: bool
    ) -> None:
        self.define, self.require, self.static = define, require, static
        self.examples: list[int] = []
        self.quotients: Quotients = {}

    @property
    def symbols(self) -> tuple[Any, ...]:
        return tuple(Size((((number,), 1),)) for number in range(len(self.examples)))

    def inherit(self, quotients: Quotients, definition: str, sizes: Sizes) -> None:
        """Start from an earlier trace's symbols. `definition` gives their values, here `sizes`."""
        self.examples, self.quotients = list(sizes), dict(quotients)
        self.define(f"[{', '.join(map(expression, self.symbols))}] = {definition}")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Sizes can be compared and divided only in here."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def is_symbolic(self, example: int) -> bool:
        return example >= LEAST and not self.static

    def symbol(self, definition: str, example: int) -> Any:
        """A new symbol, which the Python expression `definition` reads from a call's arguments."""
        number = len(self.examples)
        self.examples.append(example)
        self.define(f"n{number} = {definition}")
        self.require(f"n{number} >= {LEAST}")
        return self.symbols[number]

    def real(self, definition: str, example: Any) -> Real:
        """The same for a float. Even a static trace has these."""
        self.define(f"n{len(self.examples)} = {definition}")
        self.examples.append(example)
        return Real(self.symbols[-1].terms)

    def example(self, size: Any) -> int:
        return _value(_terms(size), self.examples)

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        """A quotient that is no polynomial, such as the channels of a group, is a new symbol."""
        definition = f"({expression(dividend)}) // ({expression(divisor)})"
        if definition not in self.quotients:
            found = self.example(dividend) // self.example(divisor)
            if self.is_symbolic(found):
                found = self.symbol(definition, found)
            else:
                self.require(f"{definition} == {found}")
            self.quotients[definition] = found
        return self.quotients[definition]


def substitute(value: Any, sizes: Sizes) -> Any:
    """`value` with plain integers for its symbolic sizes, which may be in tuples at any depth."""
    if isinstance(value, Size):
        return _value(value.terms, sizes)
    if not isinstance(value, tuple):
        return value
    items = [substitute(item, sizes) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def expression(size: Any) -> str:
    """A size as Python source."""
    return _expression(_terms(size))


def _value(terms: Terms, sizes: Sequence[int]) -> int:
    return sum(factor * prod(sizes[number] for number in symbols) for symbols, factor in terms)


def _expression(terms: Terms) -> str:
    products = []
    for symbols, coefficient in terms:
        factors = [f"n{number}" for number in symbols]
        if coefficient != 1 or not factors:
            factors.insert(0, str(coefficient))
        products.append(" * ".join(factors))
    return " + ".join(products) or "0"


def _terms(value: Any) -> Terms:
    if isinstance(value, Size):
        return value.terms
    return (((), int(value)),) if value else ()


def _from_terms(terms: Terms) -> Any:
    if any(symbols for symbols, _ in terms):
        return Size(terms)
    return sum(coefficient for _, coefficient in terms)


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    totals: dict[Monomial, int] = {}
    for symbols, coefficient in terms:
        totals[symbols] = totals.get(symbols, 0) + coefficient
    return tuple(sorted(term for term in totals.items() if term[1]))


@lru_cache(1024)
def _product(first: Terms, second: Terms) -> Terms:
    return _collected((tuple(sorted(a + b)), p * q) for (a, p), (b, q) in product(first, second))


def _without(symbols: Monomial, removed: Counter[int]) -> Monomial:
    return tuple(sorted((Counter(symbols) - removed).elements()))


def _quotient(dividend: Any, divisor: Any) -> Any:
    terms, divisors = _terms(dividend), _terms(divisor)
    if len(divisors) == 1:
        shared, factor = Counter(divisors[0][0]), divisors[0][1]
        if all(shared <= Counter(symbols) and each % factor == 0 for symbols, each in terms):
            return _from_terms(_collected((_without(s, shared), c // factor) for s, c in terms))
    return _ACTIVE.get().quotient(dividend, divisor)


@lru_cache(1024)
def _difference(first: Terms, second: Terms) -> Terms:
    """`first - second`, divided by the symbols that all terms share, which keeps its sign."""
    terms = _collected((*first, *((symbols, -factor) for symbols, factor in second)))
    if not terms:
        return terms
    shared = reduce(and_, (Counter(symbols) for symbols, _ in terms))
    return _collected((_without(symbols, shared), factor) for symbols, factor in terms)


@lru_cache(1024)
def _bounds(terms: Terms) -> tuple[float, float]:
    """A lower and an upper bound that hold for all values of the symbols."""
    at_least = {symbols: factor * LEAST ** len(symbols) for symbols, factor in terms}
    negated = {symbols: -value for symbols, value in at_least.items()}
    value = sum(at_least.values())
    return value if _never_falls(at_least) else -inf, value if _never_falls(negated) else inf


def _never_falls(at_least: dict[Monomial, int]) -> bool:
    """Whether a polynomial is sure to have its minimum where every symbol is `LEAST`.

    `at_least` has the value of each term there. A term grows at least as fast, in proportion, as
    any that divides it. So it is enough that each negative term is outweighed there by shares of
    the positive terms that it divides.
    """
    spare = {symbols: value for symbols, value in at_least.items() if value > 0}
    negative = [symbols for symbols, value in at_least.items() if value < 0 and symbols]
    # Long terms divide the fewest others, so they choose first, and take the shortest that will do.
    for symbols in sorted(negative, key=len, reverse=True):
        owed, divisor = -at_least[symbols], Counter(symbols)
        for multiple in sorted(spare, key=len):
            if owed and spare[multiple] and divisor <= Counter(multiple):
                share = min(owed, spare[multiple])
                spare[multiple] -= share
                owed -= share
        if owed:
            return False
    return True


def _is_positive(terms: Terms) -> bool:
    low, high = _bounds(terms)
    if low > 0 or high <= 0:
        return low > 0
    trace = _ACTIVE.get()
    answer = _value(terms, trace.examples) > 0
    trace.require(f"{_expression(terms)} {'>' if answer else '<='} 0")
    return answer


def _is_zero(terms: Terms) -> bool:
    low, high = _bounds(terms)
    if low > 0 or high < 0 or not terms:
        return not terms
    trace = _ACTIVE.get()
    answer = _value(terms, trace.examples) == 0
    trace.require(f"{_expression(terms)} {'==' if answer else '!='} 0")
    return answer
