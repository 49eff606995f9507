"""What decides a statistic's count: the number of values behind it."""

from enum import Flag, auto


class Counting(Flag):
    """The reasons why the count is not simply the size of the reduced axes. They combine.

    Code asks the properties below, so a new reason needs only a place in each of them.
    """

    BY_SHAPE = 0  # No reason. So it is with constant statistics, for which nothing is counted.
    MASK = auto()  # Only the values where the mask is true count.
    TILE = auto()  # The reduced axes continue in other tiles, whose statistics the caller merges.
    RANKS = auto()  # They continue on the other ranks of a process group.
    SEGMENTS = auto()  # Only the rows of the statistic's own segment count.

    @property
    def varies(self) -> bool:
        """Whether the input's statistics each have their own count, which the reduction writes."""
        return bool(self & (Counting.MASK | Counting.SEGMENTS))

    @property
    def is_partial(self) -> bool:
        """Whether the input holds only a part of each statistic's values."""
        return bool(self & (Counting.TILE | Counting.RANKS))

    @property
    def is_array(self) -> bool:
        """Whether the count travels as the operand "count", because no shape tells it."""
        return self.varies or Counting.RANKS in self
