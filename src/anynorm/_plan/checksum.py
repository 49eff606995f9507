"""The checksum of an array without gaps, as every back end computes it.

The array's memory is cut into *words*: its items, or their halves if they have 8 bytes. With each
word as an unsigned number, and in arithmetic that wraps at 32 bits:

    checksum = sum(mix(word + STEP * the word's offset in bytes))

It is given as a signed number. The sum has no order, so threads and tiles cannot change it. The
offset makes it tell values apart that have changed places. `mix` is one-to-one, so a change of one
word always shows. It also spreads each bit over all the others: otherwise like changes of many
words, such as flips of the sign, would cancel.
"""

from typing import Any

WORD_BYTES = 4  # At most.
STEP = 0x9E3779B1  # It is odd, so offsets repeat only after 4 GiB.
# Mixing folds the high half onto the low one, before and after each multiplication by one of these.
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
FOLD = 16


def mix(words: Any) -> Any:
    """`words` are unsigned 32-bit integers of any kind that has Python's operators."""
    for multiplier in MULTIPLIERS:
        words = (words ^ (words >> FOLD)) * multiplier
    return words ^ (words >> FOLD)
