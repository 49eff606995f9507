"""Checking the offsets of segments, where the host can read them."""

import numpy as np

from .protocol import Array, Framework


def check_offsets(framework: Framework, segments: Array, rows: int) -> None:
    offsets = framework.to_numpy(segments)
    if offsets[0] != 0 or offsets[-1] != rows:
        raise ValueError(
            f"segments runs from {offsets[0]:.0f} to {offsets[-1]:.0f}, but must run from 0 to the "
            f"input's {rows} rows: it holds offsets, not lengths or each row's segment"
        )
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        index = falls[0] + 1
        raise ValueError(
            f"segments falls from {offsets[index - 1]:.0f} to {offsets[index]:.0f} at index "
            f"{index}, but its offsets must never fall"
        )
