"""Writing one call as a straight-line Python function, as `dataclasses` writes its methods.

A small call has only microseconds to spend, and the same work as layers of closures and loops over
operands takes twice as long. The text holds nothing but this package's own fragments and numbers.
Every other value is bound to a name, and never written out.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from math import isfinite
from typing import Any

from . import source
from .sizes import Size, SizeTrace, expression

# What reading an argument of an unexpected kind may raise. The call then does not fit.
MISFITS = (AttributeError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)


class Variable:
    """A value that is known only when the routine runs, such as an array."""

    def __init__(self, name: str) -> None:
        self.name = name


class Routine:
    """A function of `(values, options)` that is being written.

    Its first part, the guard, returns None if the arguments do not fit. Its body does the work.

    The methods take a format string and the values for its fields. A value may be a `Variable`, a
    symbolic size, a tuple or dictionary with those inside, or any constant.
    """

    def __init__(self, static: bool) -> None:
        """A `static` routine has no symbolic sizes."""
        self._guard: list[str] = []
        self._conditions: set[str] = set()
        self._body: list[str] = []
        self._read: dict[str, Variable] = {}
        self._constants: dict[str, Any] = {}
        self._definitions: dict[str, str] = {}  # Each variable's expression.
        self._names: dict[str, str] = {}
        self._end_of_writes = 0
        self.trace = SizeTrace(self._guard.append, self._require, static)

    def name(self, variables: Mapping[str, Variable]) -> None:
        """Call the variables by these names in the finished text. A later name replaces one."""
        self._names |= {variable.name: name for name, variable in variables.items()}

    def constant(self, name: str, value: Any) -> Variable:
        """A value that would otherwise be written out, or be called only after its type."""
        variable = Variable(self._bind(value))
        self.name({name: variable})
        return variable

    def read(self, template: str, *values: Any) -> Variable:
        """Evaluate an expression in the guard, unless it has been already."""
        text = self._format(template, values)
        if text not in self._read:
            self._read[text] = self._variable(text)
            self._guard.append(f"{self._read[text].name} = {text}")
        return self._read[text]

    def unpack(self, count: int, template: str, *values: Any) -> list[Variable]:
        """Read a sequence of exactly `count` items in the guard."""
        text = self._format(template, values)
        items = [self._variable(f"{text}[{index}]") for index in range(count)]
        targets = ", ".join(item.name for item in items)
        self._guard.append(f"[{targets}] = {text}")
        return items

    def require(self, template: str, *values: Any) -> None:
        """Add a condition to the guard."""
        self._require(self._format(template, values))

    def evaluate(self, template: str, *values: Any) -> Variable:
        """Evaluate an expression in the body, or take its value from the guard if that has it."""
        text = self._format(template, values)
        if text in self._read:
            return self._read[text]
        variable = self._variable(text)
        self._body.append(f"{variable.name} = {text}")
        return variable

    def call(self, function: Any, *arguments: Any) -> Variable:
        """Call a function in the body."""
        return self.evaluate("{}(" + ", ".join(["{}"] * len(arguments)) + ")", function, *arguments)

    def do(self, template: str, *values: Any) -> None:
        """Add a statement to the body."""
        self._body.append(self._format(template, values))

    def mark_end_of_writes(self) -> None:
        """From here on, the body refuses nothing, and writes to none of the caller's arrays."""
        self._end_of_writes = len(self._body)

    def preamble(self) -> "Routine":
        """A routine without lines, which is to end with `go_on_with(self)`."""
        other = Routine(static=True)
        other._constants, other._definitions = dict(self._constants), dict(self._definitions)
        other._names = dict(self._names)
        return other

    def go_on_with(self, other: "Routine", values: Any, options: Any) -> None:
        """Add the lines of `other`, for these arguments. Ours go to the end of its writes."""
        self._guard += [self._format("values, options = {}, {}", (values, options)), *other._guard]
        end = other._end_of_writes
        self._body = [*other._body[:end], *self._body, *other._body[end:]]

    def key(self) -> Hashable:
        """Equal for routines that do the same, as long as their constants are alive."""
        constants = (each if type(each) is str else id(each) for each in self._constants.values())
        return tuple(self._guard), tuple(self._body), tuple(constants)

    def function(
        self,
        result: Any,
        label: str = "call",
        *,
        when: Any = False,
        context: Callable[[], Any] | None = None,
        guarded: bool = True,
    ) -> Callable[..., Any]:
        """The finished function. If `when` is true, its body runs inside `with context()`.

        `label` is its name in tracebacks, such as `layer_norm`.
        """
        guard = [line for line in self._guard if guarded or line not in self._conditions]
        body = [*self._body, self._format("return {}", [result])]
        refusal = self._format("except {}: return None", [self.constant("MISFITS", MISFITS)])
        lines = ["try:", *_indented(guard, 1), refusal]
        if when is not False:
            lines += [self._format("if {}:", [when]), self._format("    with {}():", [context])]
            lines += _indented(body, 2)
        lines += body
        text = "\n".join(["def routine(values, options):", *_indented(lines, 1), ""])
        text, scope = source.with_names(text, self._names, self._definitions, self._constants)
        scope["__source__"] = published = source.publish(label, text)
        # Equal texts share no code object, since the interpreter specialises each to its globals.
        exec(compile(text, published.file_name, "exec"), scope)
        # A function that stayed among its own globals would wait for the garbage collector.
        return scope.pop("routine")

    def _require(self, condition: str) -> None:
        line = f"if not ({condition}): return None"
        if line not in self._conditions:
            self._conditions.add(line)
            self._guard.append(line)

    def _variable(self, definition: str) -> Variable:
        variable = Variable(f"v{len(self._definitions)}")
        self._definitions[variable.name] = definition
        return variable

    def _format(self, template: str, values: Iterable[Any]) -> str:
        return template.format(*map(self._expression, values))

    def _expression(self, value: Any) -> str:
        if isinstance(value, Variable):
            return value.name
        if isinstance(value, Size):
            text = expression(value)
            return text if text.isidentifier() else f"({text})"
        if _is_literal(value):
            return repr(value)
        if type(value) is dict:
            items = (f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items())
            return "{" + ", ".join(items) + "}"
        if _varies(value):
            listed = ", ".join(map(self._expression, value)) + ("," if len(value) == 1 else "")
            cls = "" if type(value) is tuple else self._expression(type(value))  # A named tuple.
            return f"{cls}({listed})"
        return self._bind(value)

    def _bind(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    if type(value) is float:
        return isfinite(value)
    return value is None or type(value) is bool or (type(value) is int and abs(value) < 1 << 64)


def _varies(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_varies, value))
    return isinstance(value, Variable | Size | dict)


def _indented(lines: Iterable[str], depth: int) -> list[str]:
    return ["    " * depth + line for line in lines]
