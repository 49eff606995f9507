"""What the rest of the package needs from an array library."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._plan.dtypes import FLOATS, INTEGERS, OUTPUT_DTYPES
from .._plan.operands import OPERANDS, argument
from .._plan.spec import TensorSpec
from .._symbolic.routine import Routine, Variable

Array = Any
Arrays = dict[str, Array]  # By operand.
Variables = dict[str, Variable]  # The same, in a routine that is being written.


class AnyArray(Protocol):
    """An array of NumPy, PyTorch or JAX, for public signatures, which can import only NumPy."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=AnyArray)


class Description(NamedTuple):
    spec: TensorSpec
    device: Any
    # If false, a kernel cannot read the memory as it is, and `spec` describes a `plain` copy.
    readable: bool


class Framework(Protocol):
    """A module with these names."""

    NAME: str  # What error messages call its arrays.

    # Checking a call.

    def describe(self, operand: str, array: Any) -> Description:
        """Raise `TypeError` if `array` cannot be that operand, whatever its shape."""

    def dtype_name(self, dtype: Any) -> str | None:
        """The name of a float dtype, and None for anything else."""

    def fallback_reason(self, arrays: Arrays) -> str | None:
        """Why no kernel may read these arrays, although the library's own operators can."""

    def autocast(self, function: str, arrays: Arrays) -> str | None:
        """The output dtype that the library asks for at present, if not the usual one."""

    def check_writable(self, operand: str, array: Array) -> None:
        """Refuse an array that cannot be written in place."""

    def needs_gradient(self, arrays: Arrays) -> bool:
        """Whether autograd must record a call on these arrays."""

    # Writing a routine. The strings are formats for `Routine`, with a field for the array.

    ADDRESS: str  # That of the first element.
    LENGTH: str  # Of an array with one axis.
    STRIDES: str
    MAY_BE_READ_ONLY: str  # Unless this is true, `check_writable` accepts the array.

    def stride_unit(self, dtype: str) -> int:
        """What `STRIDES` gives for a stride of one element."""

    def require_alike(self, routine: Routine, examples: dict[Variable, Array]) -> None:
        """Require each variable to be like its example in all but type, sizes and strides.

        Arrays that pass must get the examples' answers from `describe`, `fallback_reason`,
        `autocast` and `needs_gradient`.
        """

    def is_fixed_vector(self, example: Array) -> bool:
        """Whether `require_alike` also makes sure of one axis and a stride of 1."""

    def is_profiling(self, routine: Routine) -> Variable | bool:
        """Whether the library's profiler may be running."""

    def allocate(self, routine: Routine, spec: TensorSpec, device: Any, recycles: bool) -> Variable:
        """`empty`, for a spec that may be symbolic."""

    # Running a call.

    def empty(self, spec: TensorSpec, device: Any) -> Array:
        """An uninitialised array. `spec` has no gaps."""

    def plain(self, array: Array) -> Array:
        """A readable, contiguous copy."""

    def view(self, array: Array, spec: TensorSpec) -> Array:
        """The memory of `array`, from its first element, under another shape and strides."""

    def assign(self, target: Array, source: Array) -> None:
        """Copy, with broadcasting and one rounding."""

    def mark_written(self, array: Array) -> None:
        """Tell the library that a kernel has changed this array in place."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """The values in float64."""

    def from_numpy(self, values: np.ndarray) -> Array: ...

    def from_buffer(self, buffer: Any, spec: TensorSpec) -> Array:
        """A contiguous array on the memory of a Python buffer."""

    def widen(self, array: Array) -> Array:
        """A detached float64 copy."""

    def threads(self) -> int | None:
        """The thread count that the library is set to, if it has one."""

    def profile(self, label: str) -> AbstractContextManager[Any]:
        """A range that the library's profiler shows under `label`."""


class Integration(Framework, Protocol):
    """A framework that records gradients, and has operators of its own to fall back on.

    The types that are `Any` here belong to `_dispatch`.
    """

    def reroute(
        self, function: str, arguments: dict[str, Any], arrays: Arrays, retry: Callable[[], Any]
    ) -> Any:
        """The result of a call that cannot go straight to a kernel, or else `NotImplemented`.

        `retry()` makes the same call again.
        """

    def recorded_forward(self, binding: Any, call: Any) -> Variables:
        """Write `call.forward` for arrays for which `needs_gradient` holds."""


class PyTorch(Integration, Protocol):
    """Dynamo and process groups, which calls on the arrays of any framework can meet."""

    def record(self, function: str, values: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What Dynamo is to trace in place of a call of the public `function`."""

    def leave_trace(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Break Dynamo's graph, and run `function` as plain Python."""

    def group_name(self, group: Any) -> str:
        """The name by which requests know a process group. Anything else is refused."""

    def DistributedCall(self, problem: Any, executor: Any) -> Any:
        """The `Call` for a problem that has a group."""

    def plain_count(self, count: Array) -> Array | int:
        """The count over all ranks as an integer, where that is possible."""


class Staging(Protocol):
    """A framework whose arrays cannot be written to, and which compiles calls itself, as JAX does.

    No routine is written for it. So of `Framework` it has only `NAME`, `dtype_name`, `autocast`,
    `to_numpy` and `widen`, and its `Integration.reroute` takes every call of a norm function. The
    methods below are what is left of the public functions, given a norm's arguments by keyword.
    """

    def moments(self, function: str, arguments: dict[str, Any]) -> Any: ...

    def backward(
        self, function: str, arguments: dict[str, Any], given: Arrays, saved: Any, wrt: Any
    ) -> Any:
        """`given` has `dy`, and any `dsum`."""

    def explanation(self, function: str, arguments: dict[str, Any]) -> str: ...

    def merge(self, first: Any, second: Any) -> Any:
        """The sum of two `Stats` that fit each other."""


def check_dtype(operand: str, dtype: Any, name: str | None) -> str:
    """Return `name`, which is that of `dtype` if it has one, provided that it suits the operand."""
    if OPERANDS[operand].is_boolean:
        if name != "bool":
            raise TypeError(
                f"{argument(operand)} has dtype {dtype}, but must have dtype bool, and be true "
                "where a value counts"
            )
    elif operand == "segments":
        if name not in INTEGERS:
            raise TypeError(f"segments has dtype {dtype}, but must have an integer dtype")
    elif name not in (OUTPUT_DTYPES if operand == "y" else FLOATS):
        raise TypeError(
            f"{argument(operand)} has dtype {dtype}, but must have one of {', '.join(FLOATS)}"
        )
    return str(name)


def wrong_type(operand: str, value: Any, framework_name: str) -> TypeError:
    return TypeError(
        f"{argument(operand)} is a {type(value).__name__}, but must be a {framework_name}, as the "
        "input is"
    )
