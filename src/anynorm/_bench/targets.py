"""The project's speed targets, and whether a run meets them."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

from .results import Results, Row, like_for_like, speedup, two_threads


class Target(NamedTuple):
    text: str
    bound: float
    at_least: bool
    covers: Callable[[Row], bool]
    figure: Callable[[Row], float | None]
    mean: bool = False  # Otherwise every row must keep the bound.


class Outcome(NamedTuple):
    target: Target
    figures: dict[str, float]  # By case.
    unmeasured: int

    @property
    def worst(self) -> str:
        return (min if self.target.at_least else max)(self.figures, key=self.figures.__getitem__)

    @property
    def figure(self) -> float:
        mean = self.target.mean
        return geometric_mean(self.figures.values()) if mean else self.figures[self.worst]

    def keeps(self, figure: float) -> bool:
        return figure >= self.target.bound if self.target.at_least else figure <= self.target.bound


def _lead(row: Row) -> float | None:
    return speedup(row, "warm")


def _time_over(name: str) -> Callable[[Row], float | None]:
    return lambda row: (lead := speedup(row, "warm", name)) and 1 / lead


def _two_threads(name: str) -> Callable[[Row], float | None]:
    return lambda row: (times := two_threads(row, name)) and times[0] / times[1]


def _growth(key: str) -> Callable[[Row], float | None]:
    def figure(row: Row) -> float | None:
        pair = row.get("tenfold", {}).get(key)
        return pair and max(pair[1], 1e-9) / max(pair[0], 1e-9)

    return figure


def _sized(*sizes: str, **fields: str) -> Callable[[Row], bool]:
    return lambda row: row["size"] in sizes and fields.items() <= row.items()


def _streams(row: Row) -> bool:
    plain_forward = row["size"] == "memory" and not row["backward"] and not row["fused"]
    return plain_forward and row["op"] in ("layer", "rms") and row["dtype"] in _STREAMED


_STREAMED, _LARGE = ("float32", "bfloat16"), ("cache", "memory")
_SCALING = Target(
    "Cache-sized: two threads over one", 1.7, True, _sized("cache"), _two_threads("anynorm")
)

TARGETS = [
    Target("`plain` rows: mean lead", 2.2, True, _sized(*_LARGE, set="plain"), _lead, mean=True),
    Target("`fused` rows: mean lead", 3, True, _sized(*_LARGE, set="fused"), _lead, mean=True),
    Target("Cache- and memory-sized: lead", 1, True, _sized(*_LARGE), _lead),
    Target(
        "Memory-sized layer and RMS forward: time over a copy's",
        1.15,
        False,
        _streams,
        _time_over("copy"),
    ),
    Target("Tiny: time over eager's", 1.5, False, _sized("tiny"), _time_over("eager")),
    Target(
        "Tiny RMS norm: lead over eager",
        3,
        True,
        _sized("tiny", op="rms"),
        lambda row: speedup(row, "warm", "eager"),
    ),
    _SCALING,
    Target("Ten times the size: time", 11, False, _sized("memory"), _growth("seconds")),
    Target("Ten times the size: scratch", 11, False, _sized("memory"), _growth("scratch")),
]


# The same bounds, where autograd's fixed cost is kept out of the comparison.
LIKE_FOR_LIKE = [
    *(
        t._replace(figure=partial(like_for_like, allocator="warm"))
        for t in TARGETS
        if t.figure is _lead
    ),
    _SCALING._replace(figure=_two_threads("direct")),
]


def outcomes(results: Results, targets: list[Target]) -> Iterator[Outcome]:
    """Of the targets that cover a row of the run."""
    for target in targets:
        figures = [
            (row["case"], target.figure(row)) for row in filter(target.covers, results["rows"])
        ]
        if figures:
            measured = {case: figure for case, figure in figures if figure}
            yield Outcome(target, measured, sum(not figure for _, figure in figures))
