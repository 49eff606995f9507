"""Names for the values and blocks of LLVM's text, taken from the Python source that traces them.

A value is called after the first Python variable that holds it, as in `%x_hat.41`. Any other value,
and a block, is called after the function that made it: `%standardized.40`, `chunks.loop.7`. If that
function has an argument `name`, as those that read an operand or a table do, it is used instead.

Looking through the stack at every instruction is slow, so only text that is dumped has names.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

are_wanted = ContextVar("whether traced code gets names", default=False)

_NUMBERED = re.compile(r"(%|^)v(\d+)\b", re.MULTILINE)  # A value or block, or a block's label.
_BACK_END = __name__.rpartition(".jit.")[0]


@contextmanager
def wanted() -> Iterator[None]:
    token = are_wanted.set(True)
    try:
        yield
    finally:
        are_wanted.reset(token)


class Names:
    """Those of one function. Each is kept under the value's number, such as `%v41`."""

    def __init__(self, code: object) -> None:
        self._code = code
        self._variables: dict[str, str] = {}
        self._makers: dict[str, str] = {}

    def note(self, numbered: str, role: str) -> None:
        """Note who is making this value or block, and which variables hold the earlier values."""
        frames = list(_tracing_frames())
        maker = next(filter(None, map(_subject, frames)), "value")
        self._makers[numbered] = f"{maker}.{role}" if role else maker
        # Callers come first, since they know more of a value than the functions they pass it to.
        for frame in reversed(frames):
            for variable, value in frame.f_locals.items():
                self._note_variable(variable, value)

    def apply(self, text: str) -> str:
        names = self._makers | self._variables

        def named(match: re.Match[str]) -> str:
            name = re.sub(r"[^\w.]|^(?=\d)", "_", names[f"%v{match[2]}"], flags=re.ASCII)
            return f"{match[1]}{name}.{match[2]}"

        return _NUMBERED.sub(named, text)

    def _note_variable(self, variable: str, value: Any) -> None:
        fields = getattr(value, "__dict__", {})
        if fields.get("code") is not self._code or variable in ("_", "self"):
            return
        # A traced variable is known by the address of its place on the stack.
        if numbered := getattr(fields.get("address", value), "name", None):
            self._variables.setdefault(numbered, variable)


def _tracing_frames() -> Iterator[FrameType]:
    """The back end's functions that are running, innermost first, without this package's own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_BACK_END) and not module.startswith(f"{_BACK_END}.jit."):
            yield frame
        frame = frame.f_back


def _subject(frame: FrameType) -> str | None:
    """What a function works on or does. A lambda or a special method leaves that to its caller."""
    code = frame.f_code
    if "name" in code.co_varnames[: code.co_argcount] + code.co_freevars:
        name = frame.f_locals.get("name", code.co_name)
        return str(getattr(name, "name", name))
    return None if code.co_name.startswith(("<", "__")) else code.co_name.lstrip("_")
