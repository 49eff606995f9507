"""A call, checked and compiled once for arrays of certain shapes, strides and dtypes."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, TypeVar

from .._backends.executor import Backend, Run, Update
from .._frameworks import Array, Arrays, Framework
from .._plan.job import Job
from .._plan.operands import DIFFERENTIABLE, RUNNING, STATISTICS, argument
from .._plan.problem import Settings
from .._plan.spec import TensorSpec, dense
from .cache import UNREADABLE, Shortcuts
from .checked import Checked, Choices, Descriptions, describe
from .overlap import Overlaps

T = TypeVar("T")
Differentiate = Callable[[Arrays], Arrays]

# Enough for every layer of a large model at many batch sizes; ever new shapes leave memory flat.
CACHED_CALLS = 2048


class _once(cached_property[T]):
    """Python 3.11's holds a lock while it compiles, which a forked child would find taken."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))


class Call(Checked):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        framework, problem, facts, names = (
            self.framework,
            self.problem,
            self.facts,
            tuple(self.facts),
        )
        self.updates = problem.running is not None
        self.differentiable = tuple(name for name in DIFFERENTIABLE if name in names)
        self._backwards = Shortcuts[tuple[Callable[[Arrays], bool], Differentiate]](capacity=16)
        self.backend = Backend(self.choices.backend, framework, self.device)
        self.unreadable = [name for name in names if not facts[name].readable]
        self.written = ("y",) * self.has_out + (RUNNING if problem.running else ())
        for name in set(self.written) & set(self.unreadable):
            raise ValueError(
                f"{argument(name)} is byte-swapped, negated or strided by part of an element, "
                "but is written to, so it must be a plain array"
            )
        readable = {name: f.spec for name, f in facts.items() if f.readable}
        self._overlaps = Overlaps(readable, self.written)
        choices = self.choices._replace(backend=self.backend.name)
        self.key = (framework, self.settings, choices, tuple(facts.items()))
        # Most calls are one launch, with nothing to check before it or to add after it.
        self.is_bare = not (self.written or problem.constant or problem.spread or self.has_extras)

    def job(self, keep_stats: bool = False) -> Job:
        keep_stats = keep_stats or self.return_stats
        return self.problem.forward(keep_stats=keep_stats, keep_sum=self.return_sum)

    def compile(self, keep_stats: bool) -> tuple[Run, Update | None]:
        return self._launch_keeping_stats if keep_stats else self.launch, self._update

    def check_writes(self, arrays: Arrays) -> None:
        """The checks that depend on more than shapes, strides and dtypes."""
        for name in self.written:
            self.framework.check_writable(name, arrays[name])
        self._overlaps.check({name: self.framework.address(a) for name, a in arrays.items()})

    def difference(self, other: "Call") -> str:
        """Why `other` is not the call that was prepared."""
        ours, theirs = self.problem.specs, other.problem.specs
        for name in (*ours, *theirs):
            if ours.get(name) != theirs.get(name):
                found, expected = (_in_words(specs.get(name)) for specs in (theirs, ours))
                return f"{argument(name)} is {found}, but the call was prepared for {expected}"
        return "the options, device and kind of array must be those that the call was prepared for"

    def forward(self, arrays: Arrays, momentum: float = 0.0, keep_stats: bool = False) -> Arrays:
        """Add `y` to `arrays`, and `sum`, `mean`, `var` and any `count` if they are asked for."""
        run = self._launch_keeping_stats if keep_stats else self.launch
        update = self._update
        if self.written:
            self.check_writes(arrays)
        if self.problem.frozen:
            arrays["mean"], arrays["var"] = arrays["running_mean"], arrays["running_var"]
        run(arrays)
        if update is not None:
            update(arrays, momentum)
        if self.problem.constant and (keep_stats or self.return_stats):
            arrays |= self.constants(arrays)
        return arrays

    def moments(self, arrays: Arrays) -> Arrays:
        """The statistics that `forward` would use, with nothing else written."""
        if self.problem.constant:
            return self.constants(arrays)
        arrays = dict(arrays)
        self._moments(arrays)
        return {name: arrays[name] for name in self.problem.statistics}

    def constants(self, arrays: Arrays) -> Arrays:
        """Copies of the given statistics, which their owner may change before backward runs."""
        mean, var = RUNNING if self.problem.frozen else STATISTICS
        return {"mean": self._copy(arrays[mean]), "var": self._copy(arrays[var])}

    def make_readable(self, arrays: Arrays) -> None:
        for name in self.unreadable:
            arrays[name] = self.framework.plain(arrays[name])

    def differentiator(
        self, arrays: Arrays, wanted: tuple[str, ...], share: bool = False
    ) -> Differentiate:
        """A function from arrays like these to the gradients of the `wanted` operands.

        With `share`, equal gradients may be one array.
        """
        return _differentiator(self, tuple(arrays), describe(self.framework, arrays), wanted, share)

    def remember(self, request: Hashable, arrays: Arrays, differentiate: Differentiate) -> None:
        """Let `recall` find `differentiate` for arrays like these, which have met no obstacle."""
        if matches := self.framework.matcher(arrays):
            self._backwards.add((request, *arrays), (matches, differentiate))

    def recall(self, request: Hashable, arrays: Arrays) -> Differentiate | None:
        try:
            for matches, differentiate in self._backwards.get((request, *arrays), ()):
                if matches(arrays):
                    return differentiate
        except UNREADABLE:
            pass
        return None

    def check_backward(self, arrays: Arrays) -> None:
        """Refuse now what `differentiator` would, if `moments` involves others."""

    def backward_runner(self, specs: Mapping[str, TensorSpec], wanted: Collection[str]) -> Run:
        job = self.problem.backward(specs, wanted)
        return self.backend.runner(job) if wanted else lambda arrays: None

    def communication(self) -> str | None:
        """What is sent to other ranks, in words."""
        return None

    @_once
    def launch(self) -> Run:
        return self.backend.runner(self.job())

    @_once
    def _launch_keeping_stats(self) -> Run:
        return self.backend.runner(self.job(keep_stats=True))

    @_once
    def needed_by_backward(self) -> tuple[str, ...]:
        # What only moves z matters only to an activation.
        unused = ("bias", "residual") if self.problem.activation is None else ()
        operands = (name for name in self.differentiable if name not in unused)
        return (*operands, *["mask"] * self.problem.masked, *STATISTICS, *["count"] * self.counted)

    @_once
    def saved(self) -> dict[str, str]:
        """What autograd keeps: backward's name for each array, then forward's."""
        saved = {name: name for name in self.needed_by_backward}
        if self.return_sum and "pre_add" in saved:
            # The caller holds the sum anyway, and it is one array to read in place of two.
            saved["x"] = "sum"
            del saved["pre_add"]
        return saved

    @_once
    def to_save(self) -> Callable[[Arrays], tuple[Array, ...]]:
        return itemgetter(*self.saved.values())

    @_once
    def _copy(self) -> Callable[[Array], Array]:
        """From a given statistic to a contiguous float64 one, repeated over any instances."""
        framework, shape = self.framework, self.problem.norm.stats_shape
        if len(shape) == 1:
            return framework.widen
        allocate = framework.allocator(dense(shape, "float64"), self.device)

        def copy(statistic: Array) -> Array:
            framework.assign(copied := allocate(), framework.widen(statistic))
            return copied

        return copy

    @_once
    def _update(self) -> Update | None:
        return self.problem.running and self.backend.updater(self.problem.running)

    @_once
    def _moments(self) -> Run:
        return self.backend.runner(self.problem.forward(keep_stats=True, step="moments"))


def _in_words(spec: TensorSpec | None) -> str:
    return f"{spec.dtype} of shape {spec.shape} and strides {spec.strides}" if spec else "None"


@lru_cache(CACHED_CALLS)
def find_call(framework: Framework, settings: Settings, choices: Choices, *operands: Any) -> Call:
    call = Call(framework, settings, choices, *operands)
    if call.group is None:
        return call
    from .distributed import Spread

    return Spread(framework, settings, choices, *operands)


@lru_cache(CACHED_CALLS)
def _differentiator(
    call: Call,
    names: tuple[str, ...],
    descriptions: Descriptions,
    wanted: tuple[str, ...],
    share: bool,
) -> Differentiate:
    facts, problem = call.read(names, descriptions), call.problem
    sources = {name: "d" + name for name in wanted}
    if share:
        forms: dict[str, Any] = {name: (s.shape, s.dtype) for name, s in problem.specs.items()}
        dy = facts["dy"].spec
        if "x" in wanted and "pre_add" in wanted and forms["x"] == forms["pre_add"]:
            sources["pre_add"] = "dx"
        passes_through = not (problem.activation or problem.masked)
        if "residual" in wanted and passes_through and forms["residual"] == (dy.shape, dy.dtype):
            sources["residual"] = "dy"
    computed = [name for name, source in sources.items() if source == "d" + name]
    run = call.backward_runner({name: f.spec for name, f in facts.items()}, computed)
    unreadable = [name for name in names if not facts[name].readable]

    def differentiate(arrays: Arrays) -> Arrays:
        for name in unreadable:
            arrays[name] = call.framework.plain(arrays[name])
        run(arrays)
        return {name: arrays[source] for name, source in sources.items()}

    return differentiate
