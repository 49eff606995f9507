"""A problem bound to a back end."""

from collections.abc import Collection
from math import prod

from .._arrays.protocol import Variables
from .._backends import raw
from .._backends.executor import Executor, Update
from .._backends.protocol import DeviceBackend
from .._plan.operands import COPIED_STATISTICS, RUNNING, STATISTICS
from .._plan.problem import Problem, Specs
from .._plan.quantization import check_scale_array
from .._plan.request import finite
from .._symbolic.routine import Variable
from .checksum import checksum as checksum_of
from .overlap import check_overlap

# Up to this many statistics are kept in raw arrays. Unlike saved tensors, those escape a user's
# hooks and stay until the graph is freed, which for a few kilobytes matters to nobody.
_MOST_RAW_STATISTICS = 1024


class Call:
    """Each method plans and compiles one pass, and writes it into the executor's routine.

    They take and return the routine's variables, by operand. The problem's sizes may be symbolic,
    so the routine's trace must be active.
    """

    # This rank's count and that of `saved`, if the ranks are to compare them during backward.
    counts: tuple[Variable, Variable] | None = None

    def __init__(self, problem: Problem, executor: Executor) -> None:
        self.problem, self.executor = problem, executor
        self.framework, self.routine = executor.framework, executor.routine
        self.written = ["y"] if problem.has_out else []  # The caller's arrays that will change.
        if problem.running:
            self.written += RUNNING

    def forward(
        self,
        arrays: Variables,
        momentum: Variable | None = None,
        keep_stats: bool = False,
        checksum: bool = False,
    ) -> Variables:
        """`arrays` with `y`, any returned `sum`, and any statistics that are returned or kept.

        With `checksum`, that of `y` is among them under this name.
        """
        problem = self.problem
        # All that can be refused comes before any collective, and before anything is written.
        if problem.running:
            template = "{0} if type({0}) is float and abs({0}) < 1e300 else {1}('momentum', {0})"
            momentum = self.routine.evaluate(template, momentum, finite)
            self.routine.name({"finite_momentum": momentum})
        self.check_writes(arrays)
        if "out_scale" in problem.specs and self.executor.reads_on_host:
            self.routine.do("{}({}.item())", check_scale_array, arrays["out_scale"])
        if problem.request.half == "moments":
            return arrays | self.moments(arrays)
        if problem.frozen:
            arrays = arrays | {"mean": arrays["running_mean"], "var": arrays["running_var"]}
        update = Update(problem.running, momentum) if problem.running and momentum else None
        arrays = arrays | self._normalize(arrays, keep_stats, update, checksum)
        if checksum:
            arrays["checksum"] = self._checksum(arrays)
        if problem.has_out:
            self.routine.call(self.framework.mark_written, arrays["y"])
        if self._copies_constants(keep_stats):
            arrays |= self._keep_constants(arrays)
        self.routine.mark_end_of_writes()
        return arrays

    def moments(self, arrays: Variables) -> Variables:
        """The statistics that `forward` would use. Nothing else is written."""
        if self.problem.constant:
            return self._copy_constants(arrays)
        return self.executor.run(self.problem.moments(), arrays)

    def output_again(self, arrays: Variables, specs: Specs) -> tuple[Variable, Variable]:
        """The `y` of `forward`, from its statistics, and the checksum of that.

        Nothing is written or sent to other ranks.
        """
        found = self.executor.run(self.problem.output_again(specs), arrays, checksum=True)
        return found["y"], self._checksum(found)

    def backward(
        self, arrays: Variables, specs: Specs, wanted: Collection[str], share: bool = False
    ) -> Variables:
        """The gradients of the `wanted` operands. With `share`, equal ones may be one array."""
        sources = {name: "d" + name for name in wanted}
        if share:
            sources |= self._shared_gradients(specs, wanted)
        computed = [name for name, source in sources.items() if source == "d" + name]
        arrays = arrays | self._differentiate(arrays, specs, computed)
        return {name: arrays[source] for name, source in sources.items()}

    def check_writes(self, arrays: Variables) -> None:
        """The checks that depend on more than shapes, strides and dtypes."""
        for name in self.written:
            statement = f"if {self.framework.MAY_BE_READ_ONLY}: {{}}({{}}, {{}})"
            self.routine.do(
                statement, arrays[name], self.framework.check_writable, name, arrays[name]
            )
        if self.written:
            check_overlap(self.routine, self.framework, arrays, self.problem.specs, self.written)

    def communication(self) -> str | None:
        """What is sent to other ranks, in words."""
        return None

    def _checksum(self, found: Variables) -> Variable:
        """The checksum of `y`, in a pass of its own unless the kernel has taken it."""
        return found.get("checksum") or self.routine.call(checksum_of, found["y"])

    def _normalize(
        self, arrays: Variables, keep_stats: bool, update: Update | None, checksum: bool
    ) -> Variables:
        problem, found = self.problem, {}
        as_raw = problem.statistics if keep_stats and self._may_keep_raw() else ()
        if not keep_stats and self._may_overwrite_dead():
            # The operand may be a view, which the result must not be.
            found["y"] = self.routine.evaluate("{}.detach()", arrays[str(problem.request.dead)])
        job = problem.forward(keep_stats=keep_stats, has_y="y" in found)
        if self._copies_constants(keep_stats) and self._kernel_makes_copies():
            job = problem.with_copied_statistics(job)
        return found | self.executor.run(job, arrays | found, as_raw, update, checksum)

    def _may_overwrite_dead(self) -> bool:
        """Whether a dead operand is just the array that would be allocated for `y`."""
        problem = self.problem
        return problem.request.dead is not None and problem.specs[problem.request.dead] == problem.y

    def _differentiate(self, arrays: Variables, specs: Specs, wanted: Collection[str]) -> Variables:
        found: Variables = {}
        for job in self.problem.backward_jobs(specs, wanted):
            found |= self.executor.run(job, arrays)
        return found

    def _shared_gradients(self, specs: Specs, wanted: Collection[str]) -> dict[str, str]:
        """The operands whose gradient is an array that exists anyway, with that array's name."""
        problem, shared = self.problem, {}

        def is_like(name: str, other: Specs, other_name: str) -> bool:
            first, second = problem.specs[name], other[other_name]
            return first.dtype == second.dtype and first.shape == second.shape

        are_summands = "x" in wanted and "pre_add" in wanted and "pre_gate" not in problem.specs
        if are_summands and is_like("pre_add", problem.specs, "x"):
            shared["pre_add"] = "dx"
        passes_dy = "residual" in wanted and problem.passes_dy_to_residual
        if passes_dy and is_like("residual", specs, "dy"):
            shared["residual"] = "dy"
        return shared

    def _may_keep_raw(self) -> bool:
        """Whether the statistics are few, and only our own backward pass will see them."""
        problem, backend = self.problem, self.executor.backend
        return (
            backend is not None
            and backend.RAW_ARRAYS
            and not problem.request.return_stats
            and problem.specs["x"].size > 0
            and prod(problem.norm.stats_shape) <= _MOST_RAW_STATISTICS
        )

    def _copies_constants(self, keep_stats: bool) -> bool:
        """Whether statistics that the caller owns are needed after the call."""
        problem = self.problem
        return (problem.given or problem.frozen) and (keep_stats or problem.request.return_stats)

    def _kernel_makes_copies(self) -> bool:
        """On a device, each copy would otherwise cost a launch."""
        return isinstance(self.executor.backend, DeviceBackend) and self.problem.specs["x"].size > 0

    def _keep_constants(self, arrays: Variables) -> Variables:
        """`_copy_constants`, unless the kernel has made them, or a copy of the bytes will do."""
        problem, routine = self.problem, self.routine
        if COPIED_STATISTICS[0] in arrays:
            pairs = zip(STATISTICS, COPIED_STATISTICS, strict=True)
            return {name: arrays[copy] for name, copy in pairs}
        specs = [problem.specs[name] for name in (RUNNING if problem.frozen else STATISTICS)]
        are_vectors = len(problem.norm.stats_shape) == 1 and all(s.strides == (1,) for s in specs)
        if not (are_vectors and self._may_keep_raw()):
            return self._copy_constants(arrays)
        addresses = [routine.evaluate(self.framework.ADDRESS, arrays[name]) for name in STATISTICS]
        return {
            name: raw.copy_from(routine, address, spec)
            for name, address, spec in zip(STATISTICS, addresses, specs, strict=True)
        }

    def _copy_constants(self, arrays: Variables) -> Variables:
        """Copies of the given statistics, which their owner may change before backward runs."""
        problem, copies = self.problem, {}
        sources = RUNNING if problem.frozen else STATISTICS
        for source, (name, spec) in zip(
            sources, problem.statistics_specs(STATISTICS).items(), strict=True
        ):
            copies[name] = widened = self.routine.call(self.framework.widen, arrays[source])
            if len(spec.shape) != 1:
                # It must be contiguous, and instance norm's is repeated for each sample.
                copies[name] = self.executor.allocate(spec)
                self.executor.assign(copies[name], widened)
        return copies
