"""Slots, which are places in arrays."""

import numpy as np
from numpy.typing import NDArray

from batchfeed.kernels.arrays import Ints
from batchfeed.kernels.dispatch import kernel

_MOST_SEARCHED_AT_ONCE = 2**16


@kernel
def claim_slots(is_used: NDArray[np.bool_], start: int, slots: Ints, /) -> int:
    """Fill `slots` with the first free ones from `start` on, and mark them as used. Gives how many there were."""
    if not 0 <= start <= len(is_used):
        raise ValueError("the search must start among the slots")
    count, size = 0, min(2 * len(slots) + 64, _MOST_SEARCHED_AT_ONCE)
    while count < len(slots) and start < len(is_used):
        found = start + np.flatnonzero(~is_used[start : start + size])[: len(slots) - count]
        is_used[found], slots[count : count + len(found)] = True, found
        count, start, size = count + len(found), start + size, min(4 * size, _MOST_SEARCHED_AT_ONCE)
    return count


@kernel
def sum_at(values: Ints, slots: Ints, /) -> int:
    if ((slots < 0) | (slots >= len(values))).any():
        raise ValueError("a slot has no value")
    return int(values[slots].sum())


@kernel
def count_below(bounds: Ints, values: Ints, counts: Ints, /) -> None:
    """For each value, how many of the ascending `bounds` are at most that. NumPy is slow on shuffled values."""
    if len(values) != len(counts):
        raise ValueError("each value needs a place for its count")
    counts[:] = bounds.searchsorted(values, "right")
