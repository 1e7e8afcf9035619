"""A pool of large buffers, each reused once nothing refers to it. Fresh pages cost more than filling them does."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_SMALLEST, _LARGEST = 2**20, 32 * 2**20
_MOST_IDLE_BYTES = 128 * 2**20
# Large arrays begin at or just after the start of a page. glibc copies five times slower to a place that lies a few
# bytes further into its page than the source does, so a buffer begins in the middle of one.
_HALF_PAGE = 2048

# A finalizer may return a buffer on any thread, even in the middle of `allocate`, so each step is atomic and lock-free.
_idle: deque[NDArray[np.uint8]] = deque()


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """A buffer that is not cleared, like the result of `np.empty`."""
    if not _SMALLEST <= nbytes <= _LARGEST:
        return np.empty(nbytes, np.uint8)
    block = _take((1 << (nbytes - 1).bit_length()) + _HALF_PAGE)
    # Going through a memoryview makes `lent`, not `block`, the base of all views, so `lent` lives as long as they do.
    lent = np.frombuffer(block.data, np.uint8, nbytes, _HALF_PAGE)
    weakref.finalize(lent, _give_back, block).atexit = False
    return lent


def _take(size: int) -> NDArray[np.uint8]:
    with suppress(IndexError):
        for _ in range(len(_idle)):
            if len(block := _idle.pop()) == size:
                return block
            _idle.appendleft(block)
    return np.empty(size, np.uint8)


def _give_back(block: NDArray[np.uint8]) -> None:
    _idle.append(block)
    with suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()
