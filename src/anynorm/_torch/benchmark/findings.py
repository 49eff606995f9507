"""What `benchmark` has found, and the text that tells it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .routes import CONVERT, ROUTES, STOCK, Route
from .shares import Norm, Shares
from .timing import SpeedUp

_LEAST_GAIN = 1.01  # An interval must lie above this, since several are looked at many times.
_CLEAR_GAIN = 1.1  # While an interval reaches this, it is too early to say that nothing is gained.
_LEAST_SAVING = 0.9  # A peak of memory over stock's that is worth a remark.
_MEMORY_NOISE = 4e6  # Bytes. The heap's own state moves a peak by about so much.
_MANY_FAULTS = 0.05
_ALLOCATOR_SETTING = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000"


class Result(NamedTuple):
    seconds: float
    speed_up: SpeedUp | None  # Stock has none.
    peak_bytes: float | None
    fault_share: float = 0.0  # Of the step's time.


@dataclass
class Findings:
    is_converted: bool  # As the user gave it.
    is_compiled: bool
    excluded: list[str]
    has_backward: bool = False
    place: str = ""  # Where the steps ran.
    rounds: int = 0
    shares: Shares = field(default_factory=lambda: Shares({}, 0.0, 0.0))
    results: dict[Route, Result] = field(default_factory=dict)
    not_timed: dict[Route, str] = field(default_factory=dict)  # With the reasons.
    not_taken: dict[Norm, str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = _heading, _table, _norms_not_taken, _remarks, _verdict
        return "\n\n".join("\n".join(lines) for part in parts if (lines := part(self)))

    def share(self, seconds: float) -> float:
        """Timing each operator slows it, and a step has more than operators: hence the larger."""
        return seconds / max(self.shares.total, self.results[STOCK].seconds)


def _heading(found: Findings) -> list[str]:
    passes = "Forward and backward" if found.has_backward else "Forward only"
    lines = [f"{passes}, on {found.place}; {found.rounds} round{'s' * (found.rounds != 1)}."]
    if not found.shares.norms:
        return [*lines, "The step calls no norm module and no norm function."]
    norms = found.share(sum(found.shares.norms.values()))
    neighbours = found.share(found.shares.neighbours)
    return [
        *lines,
        f"Norms and their neighbours take {norms + neighbours:.1%} of a stock step: norms "
        f"{norms:.1%}, the activations and additions beside them {neighbours:.1%}.",
    ]


def _table(found: Findings) -> list[str]:
    def row(route: str, step: str, speed: object, peak: str) -> str:
        return f"{route:<18}{step:>10}   {speed!s:<26}{peak:>12}"

    lines = [row("route", "step", "speed (95% interval)", "peak memory")]
    for route in (STOCK, *ROUTES):
        if result := found.results.get(route):
            peak = "unknown" if result.peak_bytes is None else f"+{result.peak_bytes / 1e6:.1f} MB"
            lines.append(row(route.name, _duration(result.seconds), result.speed_up or "", peak))
        elif route in found.not_timed:
            lines.append(f"{route.name:<18}not timed: {found.not_timed[route]}")
    return lines


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _norms_not_taken(found: Findings) -> list[str]:
    groups = defaultdict(list)
    for norm, reason in found.not_taken.items():
        groups[norm.kind, reason].append(norm)
    lines = [f"Norms that no route takes: {len(found.not_taken) or 'none'}"]
    for (kind, reason), norms in groups.items():
        name = norms[0].name
        where = "a function" if name is None else name or "the model itself"
        more = ", ..." if len(norms) > 1 else ""
        share = found.share(sum(found.shares.norms[norm] for norm in norms))
        lines.append(f"  {len(norms)} {kind} ({where}{more}), {share:.1%} of a step: {reason}")
    return lines if found.shares.norms else []


def _remarks(found: Findings) -> list[str]:
    lines, stock = [], found.results[STOCK]
    if found.is_converted:
        lines.append("The model is converted already. Stock is what anynorm.revert makes of it.")
    if found.is_compiled:
        lines.append(
            "The model is compiled already, and was timed without that: stock is the eager model, "
            "and nothing here compares a route with Inductor."
        )
    route, worst = max(found.results.items(), key=lambda item: item[1].fault_share)
    if worst.fault_share > _MANY_FAULTS:
        lines.append(
            f"Page faults take about {min(worst.fault_share, 1):.0%} of a step ({route.name}). To "
            f"avoid them, start Python with {_ALLOCATOR_SETTING} in its environment, and measure "
            "again. The process then keeps the memory that it frees."
        )
    peaks = {r.name: each.peak_bytes for r, each in found.results.items() if r.recomputes}
    known = [(peak, name) for name, peak in peaks.items() if peak is not None]
    if known and stock.peak_bytes:
        peak, name = min(known)
        if peak < min(_LEAST_SAVING * stock.peak_bytes, stock.peak_bytes - _MEMORY_NOISE):
            share = peak / stock.peak_bytes
            lines.append(f"If memory is short: with {name}, a step needs {share:.0%} of stock's.")
    return lines


def _verdict(found: Findings) -> list[str]:
    speeds = {route: each.speed_up for route, each in found.results.items() if each.speed_up}
    gains = {route: speed for route, speed in speeds.items() if speed.low > _LEAST_GAIN}
    if gains:
        # The simplest route, unless another is clearly faster.
        fastest = max(speed.low for speed in gains.values())
        best = next(route for route in ROUTES if route in gains and gains[route].high >= fastest)
        has_it = found.is_converted and best == CONVERT
        return [
            f"{'Keep' if has_it else 'Add'} this line, for {gains[best].median:.2f}x:",
            f"    {best.line(found.excluded)}",
        ]
    if any(speed.high > _CLEAR_GAIN for speed in speeds.values()):
        return [
            "No gain is shown, but the intervals are too wide to rule one out. Try a smaller "
            "input, or a quieter machine."
        ]
    if found.is_converted and CONVERT in speeds and speeds[CONVERT].high < 1:
        return ["This model gains nothing in speed, and is faster after anynorm.revert(model)."]
    return ["This model gains nothing in speed from anynorm."]
