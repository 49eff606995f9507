"""Writing the routine of a shortcut, from what a module's call has done on the long way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from ...._dispatch import cache
from ...._dispatch.functions import Arguments, Values
from ...._symbolic.routine import Variable
from ... import checkpoints, compat
from ...allocation import INT64_AT
from ...classes import unconverted
from ...masks import blocks
from ...records import Shortcut
from ..premises.premises import Premises
from .snapshots import Snapshot, has_only_constants, is_constant


class LeftOut(NamedTuple):
    """A layer that the norm's call stands for: a fused activation, or one that does nothing."""

    layer: nn.Module
    premises: Premises


class View(NamedTuple):
    """`result` is `source.method(*arguments)`."""

    result: Tensor
    source: Tensor
    method: str
    arguments: tuple[int, ...]


class Call(NamedTuple):
    entry: cache.Entry
    values: Values
    options: Arguments
    result: Any


@dataclass
class Watch:
    """What a module's call has done on the long way."""

    calls: list[Call] = field(default_factory=list)
    views: dict[int, View] = field(default_factory=dict)  # By the `id` of their results.
    left_out: list[LeftOut] = field(default_factory=list)
    counter: Tensor | None = None  # It was increased by one.
    can_repeat: bool = True


class NotRepeatable(Exception):
    """The call has used a value that a shortcut could not find again."""


def write_shortcut(
    watch: Watch, norm: nn.Module, x: Tensor, followers: Sequence[nn.Module], y: Any
) -> Shortcut:
    """The shortcut for calls like the one that has made `y` of `x`."""
    writer = _Writer(watch)
    writer.require_alike(norm, x, followers)
    return Shortcut(writer.finish(y), tuple(writer.settings), len(followers))


class _Writer:
    """The routine's values are the norm, `x` and the followers. Its options are their settings.

    So like modules share one routine, which keeps it in the processor's caches.
    """

    def __init__(self, watch: Watch) -> None:
        (self._call,) = watch.calls
        self._watch, self._draft = watch, vars(self._call.entry)["draft"]
        self._routine = self._draft.routine.preamble()
        self._tensors: dict[int, Variable] = {}  # By the `id` of the example's.
        self.settings: list[Any] = []

    def require_alike(self, norm: Any, x: Tensor, followers: Sequence[nn.Module]) -> None:
        routine = self._routine
        own, given, *others = routine.unpack(2 + len(followers), "values")
        routine.name({"module": own, "input": given})
        self._tensors[id(x)] = given
        self._require_plain_situation(given)
        self._require_as_it_is(own, norm, norm._premises)

        # Each layer that the call stands for must have been left out, and no other.
        layers = list(zip(others, followers, strict=True))
        for name, child in compat.own_children(norm).items():
            layers.append((self._registered(own, compat.CHILD_REGISTRIES[0], name), child))
        premises = {id(each.layer): each.premises for each in self._watch.left_out}
        if premises.keys() != {id(layer) for _, layer in layers}:
            raise NotRepeatable
        for variable, layer in layers:
            if not has_only_constants(layer):
                raise NotRepeatable  # Such as a dropout's `p`, if that is a tensor.
            routine.name({"layer": variable})
            self._require_as_it_is(variable, layer, premises[id(layer)])

    def finish(self, y: Any) -> Any:
        routine, call, draft = self._routine, self._call, self._draft
        values = tuple(map(self._found_again, call.values))
        options = {name: self._found_again(value) for name, value in call.options.items()}
        if self._watch.counter is not None:
            self._count(self._watch.counter)
        routine.go_on_with(draft.routine, values, options)
        routine.require("not {}", draft.is_profiling)
        if isinstance(call.result, tuple):  # The rest is the copy of the input.
            self._tensors[id(call.result[0])] = draft.result[0]
        else:
            self._tensors[id(call.result)] = draft.result
        result = self._tensor(y, in_guard=False)
        if (key := routine.key()) not in draft.extended:
            # Where Dynamo gives a frame up, it traces those below, and would drop the tensors
            # whose addresses the routine has taken.
            draft.extended[key] = compat.never_compiled(routine.function(result, "module"))
        return draft.extended[key]

    def _require_plain_situation(self, x: Variable) -> None:
        """The function's own guard tests the rest: grad mode, autocast, modes and transforms."""
        routine = self._routine
        routine.require("type({0}) is {1} and not {2}({0})", x, Tensor, has_torch_function_unary)
        routine.require("not {}", routine.constant("repeating_checkpoints", checkpoints.repeating))
        routine.require("not ({0}.ever_used and {0}.present())", blocks)
        routine.require(f"not ({compat.HAS_SHARED_HOOKS})", nn.modules.module)

    def _require_as_it_is(self, variable: Variable, module: nn.Module, premises: Premises) -> None:
        """Require the class, code and settings of `module`, and no hooks. Find its tensors."""
        routine, cls = self._routine, type(module)
        own_class = routine.constant("its_class", cls)
        routine.require("type({}) is {}", variable, own_class)
        for method in ("forward", "__call__", compat.MODULE_CALL):
            expected = routine.constant(f"its_{method.strip('_')}", getattr(cls, method))
            routine.require(f"{{}}.{method} is {{}}", own_class, expected)
        if (stock := unconverted(cls)) is not cls:
            routine.require("{}.__call__ is {}", stock, stock.__call__)

        snapshot = Snapshot(module)
        attributes, known = routine.read("{}.__dict__", variable), self._setting(snapshot)
        routine.name({"attributes": attributes, "snapshot": known})
        routine.require("{}['training'] is {}", attributes, module.training)
        template = "{0}({1}) == {2}.version or {2}.renew({1})"
        routine.require(template, compat.dict_version, attributes, known)
        routine.require(f"not ({compat.HAS_OWN_HOOKS})", attributes)
        premises.require(routine, variable, pinned=snapshot.constants)

        for registry in compat.TENSOR_REGISTRIES:
            for name, tensor in vars(module)[registry].items():
                found = self._registered(variable, registry, name)
                if tensor is None:
                    routine.require("{} is None", found)
                elif self._tensors.setdefault(id(tensor), found) is not found:
                    raise NotRepeatable  # Later, its two names may stand for two tensors.

    def _registered(self, module: Variable, registry: str, name: str) -> Variable:
        attributes = self._routine.read("{}.__dict__", module)
        found = self._routine.read(f"{{}}[{registry!r}][{{}}]", attributes, name)
        self._routine.name({"registered": found})
        return found

    def _found_again(self, value: Any) -> Any:
        """A number differs among like modules, as `normalized_shape` does, so it is a setting."""
        if isinstance(value, Tensor):
            return self._tensor(value, in_guard=True)
        if not is_constant(value):
            raise NotRepeatable
        if value is None or isinstance(value, bool | str):
            return value
        return self._setting(value)

    def _setting(self, value: Any) -> Variable:
        self.settings.append(value)
        return self._routine.read("options[{}]", len(self.settings) - 1)

    def _tensor(self, tensor: Any, in_guard: bool) -> Variable:
        if id(tensor) in self._tensors:
            return self._tensors[id(tensor)]
        if id(tensor) not in self._watch.views:
            raise NotRepeatable
        view = self._watch.views[id(tensor)]
        source = self._tensor(view.source, in_guard)
        if in_guard:
            self._routine.require("{}.ndim == {}", source, view.source.ndim)
        evaluate = self._routine.read if in_guard else self._routine.evaluate
        return evaluate(f"{{}}.{view.method}(*{{}})", source, view.arguments)

    def _count(self, example: Tensor) -> None:
        """Add one to the counter before autograd's step, in which checkpointing may stop."""
        routine, counter = self._routine, self._tensor(example, in_guard=True)
        if type(example) is not Tensor or example.ndim or example.dtype is not torch.int64:
            raise NotRepeatable
        # The test that the other tensors get is the one whose code is in the caches.
        is_alike = self._setting(compat.tensor_guard([example], [False]))
        template = "type({0}) is {1} and not {0}.is_nested and {2}({0})"
        routine.require(template, counter, Tensor, is_alike)
        if not example.is_cpu:
            routine.do("{}.add_(1)", counter)
            return
        # A stock operator would take longer for this than the kernel of a small norm does.
        address = routine.read("{}.data_ptr()", counter)
        routine.require("{}", address)
        routine.do("{}({}).value += 1", routine.constant("int64_at", INT64_AT), address)
