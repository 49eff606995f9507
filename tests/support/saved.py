"""Counting what autograd keeps for backward."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch

from anynorm._dispatch import cache
from anynorm._torch.recompute.recomputation import _OutputAgain


def kept_bytes(run, ignored=()):
    """The bytes of the storages that `run()` saves, apart from those of the tensors `ignored`."""
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    for tensor in ignored:
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def live_bytes(run):
    """The bytes of the tensors that `run()` makes and its result keeps alive. It sets no hooks."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run()
    del result
    events = profile.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


@contextmanager
def counted_recomputations():
    """Yields a list that gets an item, a weak reference, for each output that backward makes."""
    made, run = [], _OutputAgain.run

    def counted(self, *arguments):
        y, checksum = run(self, *arguments)
        if torch._C._current_graph_task_id() != -1:
            made.append(weakref.ref(y))
        return y, checksum

    # Routines hold the method, so none from outside the block may serve inside it, or the reverse.
    cache.clear()
    try:
        with mock.patch.object(_OutputAgain, "run", counted):
            yield made
    finally:
        cache.clear()
