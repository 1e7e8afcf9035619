"""Large buffers are used again once nothing refers to them. Fresh pages cost several times the copy that fills them."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_SMALLEST, _LARGEST = 2**20, 32 * 2**20
_MOST_IDLE_BYTES = 128 * 2**20

# A buffer comes back on any thread, even in the middle of a call here, so each step must be atomic and lock-free.
_idle: deque[NDArray[np.uint8]] = deque()


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Like `np.empty`, it holds whatever was there before."""
    if not _SMALLEST <= nbytes <= _LARGEST:
        return np.empty(nbytes, np.uint8)
    block = _take(1 << (nbytes - 1).bit_length())
    # With a memoryview in between, NumPy has every view refer to this array, and not to the block.
    lent = np.frombuffer(block.data, np.uint8, nbytes)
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
