"""The norms that take a mask, in plain operators, as the oracle for masked models."""

import torch
from torch import nn


def takes_a_mask(norm):
    return isinstance(norm, nn.GroupNorm) or hasattr(norm, "running_mean") or _is_response(norm)


def _is_response(norm):
    return type(norm).__name__ == "GlobalResponseNorm"


def masked_norm(norm, x, mask):
    """What the stock module `norm` would give if only the positions in `mask` existed."""
    if _is_response(norm):  # It takes its channels last.
        counts = mask.unsqueeze(-1)
        return torch.where(counts, type(norm).forward(norm, torch.where(counts, x, 0)), 0)
    counts = mask.unsqueeze(1).expand(x.shape)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if isinstance(norm, nn.GroupNorm):
        groups, counted = (each.unflatten(1, (norm.num_groups, -1)) for each in (wide, counts))
        mean, var, _ = _moments(groups, counted, (2, 3, 4))
        normalized = ((groups - mean) / (var + norm.eps).sqrt()).flatten(1, 2)
    elif norm.training and hasattr(norm, "momentum"):  # A frozen batch norm has no momentum.
        is_instance = isinstance(norm, nn.InstanceNorm2d)
        mean, var, count = _moments(wide, counts, (2, 3) if is_instance else (0, 2, 3))
        _move_running_statistics(norm, mean, var * count / (count - 1), is_instance)
        normalized = (wide - mean) / (var + norm.eps).sqrt()
    else:
        mean, var = _by_channel(norm.running_mean), _by_channel(norm.running_var)
        normalized = (wide - mean) / (var + norm.eps).sqrt()
    y = normalized * _by_channel(norm.weight) + _by_channel(norm.bias)
    return torch.where(counts, y, 0).to(x.dtype)


def _moments(x, counts, axes):
    count = counts.sum(axes, keepdim=True)
    mean = torch.where(counts, x, 0).sum(axes, keepdim=True) / count
    var = torch.where(counts, x - mean, 0).square().sum(axes, keepdim=True) / count
    return mean, var, count


def _move_running_statistics(norm, mean, unbiased_var, is_instance):
    momentum = norm.momentum
    if not is_instance:
        norm.num_batches_tracked.add_(1)
    if momentum is None:
        momentum = 0.0 if is_instance else 1 / int(norm.num_batches_tracked)
    norm.running_mean.lerp_(mean.detach().mean(0).flatten(), momentum)
    norm.running_var.lerp_(unbiased_var.detach().mean(0).flatten(), momentum)


def _by_channel(vector):
    return vector.view(-1, 1, 1)
