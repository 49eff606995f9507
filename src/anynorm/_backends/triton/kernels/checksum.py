"""The checksum of `_plan/checksum.py` on a GPU. The result stays there, so the host never waits."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from ...._plan.checksum import FOLD, MULTIPLIERS, STEP
from ...._plan.spec import ceil_div

_BLOCK_WORDS = 8192  # Each block makes one atomic addition.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def checksum(flat: torch.Tensor, word_bytes: int) -> torch.Tensor:
    """`flat` is contiguous, and has one axis."""
    total = torch.zeros((), dtype=torch.int32, device=flat.device)
    if flat.numel():
        words = flat.view(_WORDS[word_bytes])
        launch = add_checksum[ceil_div(len(words), _BLOCK_WORDS),]
        with torch.cuda.device(flat.device) if flat.is_cuda else nullcontext():
            launch(words, total, len(words), *constants(word_bytes), num_warps=8)
    return total


def constants(word_bytes: int) -> tuple[int, ...]:
    """The kernel's compile-time arguments."""
    return _BLOCK_WORDS, 256**word_bytes - 1, STEP * word_bytes % 2**32, *MULTIPLIERS, FOLD


@triton.jit
def add_checksum(  # type: ignore[no-untyped-def]
    words,
    total,
    size,
    block: tl.constexpr,
    word_mask: tl.constexpr,
    step: tl.constexpr,
    first: tl.constexpr,
    second: tl.constexpr,
    fold: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    exists = index < size
    terms = tl.load(words + index, exists, other=0).to(tl.int32).to(tl.uint32, bitcast=True)
    terms &= tl.full((), word_mask, tl.uint32)
    terms += index.to(tl.uint32) * tl.full((), step, tl.uint32)
    terms = (terms ^ (terms >> fold)) * tl.full((), first, tl.uint32)
    terms = (terms ^ (terms >> fold)) * tl.full((), second, tl.uint32)
    terms = (terms ^ (terms >> fold)).to(tl.int32, bitcast=True)
    tl.atomic_add(total, tl.sum(tl.where(exists, terms, 0)), sem="relaxed")
