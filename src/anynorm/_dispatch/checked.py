"""A call's arguments, described and checked, whether a kernel or stock operators will run it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._frameworks import Array, Arrays, Facts, Framework
from .._plan.operands import argument
from .._plan.problem import Problem, Settings
from .._stats import Stats

Descriptions = tuple[Hashable, ...]


class Choices(NamedTuple):
    """The keywords that the plan knows nothing of."""

    backend: str | None = None
    return_sum: bool = False
    return_stats: bool = False
    process_group: str | None = None  # Its name.


def describe(
    framework: Framework, arrays: Arrays, each: Callable[[Array], Hashable] | None = None
) -> Descriptions:
    descriptions = []
    for name, value in arrays.items():
        try:
            descriptions.append((each or framework.describe)(value))
        except (AttributeError, TypeError, RuntimeError):
            raise framework.refuse(argument(name), value) from None
    return tuple(descriptions)


class Checked:
    def __init__(
        self,
        framework: Framework,
        settings: Settings,
        choices: Choices,
        names: tuple[str, ...],
        descriptions: Descriptions,
    ) -> None:
        self.framework, self.choices = framework, choices
        _, self.return_sum, self.return_stats, group = choices
        self.has_extras = self.return_sum or self.return_stats
        self.has_out = "y" in names
        self.device = framework.facts("input", descriptions[0]).device
        self.facts = self.read(names, descriptions)
        if settings.out_dtype is not None:
            dtype = framework.dtype_name(settings.out_dtype)
            if dtype is None:
                raise TypeError(
                    f"out_dtype={settings.out_dtype!r} must be float64, float32, bfloat16 or "
                    f"float16, as a {framework.NAME} has them"
                )
            settings = settings._replace(out_dtype=dtype)
        if group is not None:
            settings = settings._replace(spread=True)
        self.settings = settings
        self.problem = Problem(settings, {name: f.spec for name, f in self.facts.items()})
        # Given statistics are the same whatever the other ranks hold.
        self.group = group if self.problem.spread else None
        self.counted = self.group is not None or "count" in self.problem.statistics

    def stats(self, arrays: Arrays, given: Stats | None) -> Stats:
        count = given.count if given else self._count(arrays)
        return Stats(count, arrays["mean"], arrays["var"], self.problem.norm.center)

    def _count(self, arrays: Arrays) -> Any:
        if not self.counted:
            return None if self.problem.frozen else self.problem.norm.count
        if self.problem.masked:
            return arrays["count"]
        from .distributed import plain_count

        return plain_count(arrays["count"])

    def read(self, names: tuple[str, ...], descriptions: Descriptions) -> dict[str, Facts]:
        facts = {
            name: self.framework.facts(argument(name), description)
            for name, description in zip(names, descriptions, strict=True)
        }
        for name, (_, device, _) in facts.items():
            if device != self.device:
                raise ValueError(
                    f"{argument(name)} is on device {device}, but must be on the input's, "
                    f"{self.device}"
                )
        return facts
