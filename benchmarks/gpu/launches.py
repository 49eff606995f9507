"""What a case would launch on a GPU, found by running it with the launches left out."""

import os
import re
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from anynorm._backends.triton import device, launch
from anynorm._backends.triton.codegen.source import Kernel
from anynorm._bench import cases, data, ours, pytorch
from anynorm._dispatch import cache
from anynorm._plan.plan import Plan
from anynorm._torch.ranks import collectives, distributed

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.

# Stock operators that only allocate or make a view.
FREE = re.compile(
    r"aten::(\w*empty\w*|as_strided|select|slice|unsqueeze|view\w*|detach|alias|set_|lift_fresh)"
)
READS_ON_THE_HOST = ("aten::_local_scalar_dense", "aten::nonzero")


class Variant(NamedTuple):
    """A case of `anynorm bench`, perhaps with a mask, or as one of several ranks."""

    case: cases.Case
    masked: bool = False
    ranks: int = 1

    def __str__(self):
        words = [str(self.case)]
        if self.masked:
            words.append("masked")
        if self.ranks > 1:
            words.append(f"ranks={self.ranks}")
        return " ".join(words)

    @classmethod
    def parse(cls, text):
        words = text.split()
        ranks = [word for word in words if re.fullmatch(r"ranks=[1-9]\d*", word)][:1]
        rest = " ".join(word for word in words if word not in ("masked", *ranks))
        count = int(ranks[0].removeprefix("ranks=")) if ranks else 1
        return cls(cases.parse(rest), "masked" in words, count)


class Launch(NamedTuple):
    kernel: Kernel
    plan: Plan | None  # None for a kernel that serves no plan, such as the merge of ranks.


class Pass(NamedTuple):
    launches: list[Launch]
    stock: list[str]  # PyTorch's own operators that would launch a kernel.
    waits: int  # How often the host reads a value from the device.


@contextmanager
def intercepted(load, processors=device.H100_PROCESSORS):
    """Let the Triton back end take CPU tensors, with `load(sequence)` as its launcher."""
    with (
        mock.patch.object(launch, "check", lambda *arguments: None),
        mock.patch.object(device, "launcher", lambda sequence, place: load(sequence)),
        mock.patch.object(device, "processors", lambda place: processors),
    ):
        cache.clear()  # Its routines hold their launchers.
        try:
            yield
        finally:
            cache.clear()


def record(variant, processors):
    """The forward pass of a case, and the backward one if it has that, by name."""
    case, launches, plans = variant.case, [], {}
    arrays = {n: data.empty(shape, case.dtype, case.order(n)) for n, shape in case.operands.items()}
    tensors, options = pytorch.tensors(case, arrays), {"backend": "triton"}
    if variant.masked:  # Padding: all the channels of a position count, or none.
        shape = list(case.shape)
        shape[-1 if case.by_row else 1] = 1
        options["mask"] = torch.empty(shape, dtype=torch.bool)
    if variant.ranks > 1:
        options["process_group"] = "every rank"

    def sequence(plan, *arguments, make=launch.sequence):
        made = make(plan, *arguments)
        plans.update({id(kernel.code): plan for kernel in made.kernels})
        return made

    def load(made):
        found = [Launch(kernel, plans.pop(id(kernel.code), None)) for kernel in made.kernels]
        return lambda *arguments: launches.extend(found)

    def all_gather(sent, group):
        return sent.new_empty((variant.ranks, *sent.shape))

    def watch(function):
        launches.clear()
        with torch.profiler.profile() as profile:
            result = function()
        events = [event for event in profile.events() if event.name.startswith("aten::")]
        outermost = [event.name for event in events if event.cpu_parent not in events]
        stock = [name for name in outermost if not FREE.fullmatch(name)]
        waits = sum(event.name in READS_ON_THE_HOST for event in events)
        return result, Pass(launches.copy(), stock, waits)

    with ExitStack() as stack:
        for module, replacements in {
            launch: {"SYMBOLIC_SIZES": False, "sequence": sequence},  # Plans get plain sizes.
            collectives: {"group_name": str},
            distributed: {"group_size": lambda group: variant.ranks, "all_gather": all_gather},
        }.items():
            stack.enter_context(mock.patch.multiple(module, **replacements))
        stack.enter_context(intercepted(load, processors))
        outputs, forward = watch(ours.forward(case, tensors, **options))
        if not case.backward:
            return {"forward": forward}
        leaves, seeds = ([tensors[name] for name in names] for names in (case.leaves, case.seeds))
        _, backward = watch(lambda: torch.autograd.grad(outputs, leaves, seeds))
    return {"forward": forward, "backward": backward}
