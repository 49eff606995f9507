"""From PyTorch Geometric's `batch` vector, which has each row's graph, to offsets of segments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_batch_vector(batch: Any, batch_size: Any, x: Tensor) -> bool:
    return (
        type(batch) is Tensor
        and batch.dtype is torch.int64
        and batch.shape == x.shape[:1]
        and batch.device == x.device
        and (batch_size is None or isinstance(batch_size, int))
    )


def offsets_of(batch: Tensor, batch_size: int | None) -> Tensor | str:
    """Where each graph's rows begin, and the last one's end. Or the reason why none can tell.

    This takes a few microseconds for 10,000 rows. So nothing is kept for the next layer, which
    could not know that nobody has written to `batch` since.
    """
    if batch.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot look whether its batch is sorted"
    graphs = batch.numpy(force=True)
    if (graphs[1:] < graphs[:-1]).any():
        return "its batch is not sorted"
    count = graphs[-1] + 1 if batch_size is None else batch_size
    if graphs[0] < 0 or graphs[-1] >= count:
        return "its batch is out of range"
    offsets = torch.from_numpy(graphs.searchsorted(np.arange(count + 1)))
    return offsets if batch.is_cpu else offsets.to(batch.device)


def sorted_rows(x: Tensor, batch: Tensor, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows by graph, their offsets, and each one's place in `x`.

    A compiled graph cannot choose by the values of `batch`, so it always sorts.
    """
    graphs, order = batch.sort(stable=True)
    offsets = torch.searchsorted(graphs, torch.arange(batch_size + 1, device=batch.device))
    places = unsorted_rows(torch.arange(order.shape[0], device=batch.device), order)
    return unsorted_rows(x, places), offsets, order


def unsorted_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Each row at its place. The gradient of `index_select` would take slow atomic additions."""
    return torch.empty_like(rows).index_copy(0, places, rows)
