"""Counting what autograd keeps for backward."""

import torch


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
