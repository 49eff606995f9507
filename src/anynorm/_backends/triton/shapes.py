"""Launching for any sizes that a routine admits.

A routine's guard knows nothing of tiles, so one routine serves all the sizes of a layout. It looks
its sizes up here. New ones get the arguments of the first trace whose conditions they meet, and
only sizes that meet none are traced.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..._symbolic.routine import Routine, Variable
from ..._symbolic.sizes import Size, expression
from .numbers import Number, NumberTrace, example, mapped
from .sequence import LaunchSequence, ScratchRange

REMEMBERED_SHAPES = 1024  # For each launch in a routine.


class TracedSequence:
    """A launch sequence with its arguments as functions of the sizes."""

    def __init__(self, sequence: LaunchSequence, trace: NumberTrace) -> None:
        launches = tuple((kernel.programs, kernel.numbers) for kernel in sequence.kernels)
        self._evaluate = trace.function((launches, tuple(sequence.scratch.values())))
        self._example: LaunchSequence = mapped(sequence, Number, example)

    def at(self, sizes: tuple[int, ...]) -> LaunchSequence | None:
        """The sequence for these sizes, or None if they need other kernels."""
        if (found := self._evaluate(*sizes)) is None:
            return None
        launches, ranges = found
        kernels = [
            kernel._replace(programs=programs, numbers=numbers)
            for kernel, (programs, numbers) in zip(self._example.kernels, launches, strict=True)
        ]
        scratch = dict(zip(self._example.scratch, map(ScratchRange._make, ranges), strict=True))
        return LaunchSequence(tuple(kernels), scratch)


def launcher(
    routine: Routine,
    make: Callable[..., LaunchSequence],
    arguments: tuple[Any, ...],
    load: Callable[[LaunchSequence], Any],
) -> Variable:
    """Write the step that gives `load(make(*arguments))`, for the sizes that `arguments` then have.

    The kernels for the routine's example are loaded now.
    """
    symbolic: dict[str, Size] = {}
    mapped(arguments, Size, lambda size: symbolic.setdefault(expression(size), size))
    traces: list[TracedSequence] = []

    @lru_cache(REMEMBERED_SHAPES)
    def launcher_for(*sizes: int) -> Any:
        for traced in traces:
            if sequence := traced.at(sizes):
                return load(sequence)
        trace = NumberTrace(sizes)
        numbers = dict(zip(symbolic, trace.sizes, strict=True))
        made = make(*mapped(arguments, Size, lambda size: numbers[expression(size)]))
        traces.append(traced := TracedSequence(made, trace))
        sequence = traced.at(sizes)
        assert sequence is not None
        return load(sequence)

    first = launcher_for(*map(routine.trace.example, symbolic.values()))
    if not symbolic:
        return routine.constant("launch", first)
    return routine.call(routine.constant("launcher_for", launcher_for), *symbolic.values())
