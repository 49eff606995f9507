"""The limits of `set_num_threads`."""

import numpy as np
import pytest

import anynorm


@pytest.mark.parametrize(
    "count",
    [1025, 2**31, 2**63, np.uint64(2**63), 10**5000, -(10**5000)],
    ids=["1025", "2**31", "2**63", "NumPy", "unprintable", "negative"],
)
def test_an_absurd_count_is_refused_and_changes_nothing(set_threads, count):
    set_threads(1024)

    with pytest.raises(ValueError, match="at least 1 and at most 1024"):
        set_threads(count)
    assert anynorm.get_num_threads() == 1024


def test_an_array_of_counts_is_refused(set_threads):
    with pytest.raises(TypeError, match="must be an integer or None"):
        set_threads(np.array([1, 2]))
