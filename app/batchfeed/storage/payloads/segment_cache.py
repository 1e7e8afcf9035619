"""Rows in memory, in the blocks from which they were written. The oldest block of any queue is the first to go."""

import mmap
import weakref
from array import array
from bisect import bisect_left
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchfeed.kernels.slots import count_below
from batchfeed.records.rows import Bytes, Ints
from batchfeed.storage.budget import Budget
from batchfeed.storage.payloads.segment_files import Run
from batchfeed.storage.payloads.segment_table import OFFSET_BITS, OFFSET_MASK

BLOCK_BYTES = 4 * 2**20
# From this size up a block has a mapping of its own, so that the system gets it back whatever the heap looks like.
MAPPED_BYTES = 2**20
_NO_ROOM: Bytes = np.empty(0, np.uint8)

# Fresh pages cost more than filling them does, so a few blocks wait to be used again. Any thread may add one.
_idle: deque[mmap.mmap] = deque(maxlen=8)
_PREPARER, _PREPARED = ThreadPoolExecutor(1, "batchfeed-pages"), 2


class Found(NamedTuple):
    """Row i is at `offsets[i]` of `blocks[which[i]]`, if it `is_there`."""

    blocks: list[Bytes]
    which: Ints
    offsets: Ints
    is_there: NDArray[np.bool_]


def release_idle_blocks() -> None:
    _idle.clear()


def _mapping(nbytes: int) -> mmap.mmap:
    if nbytes == BLOCK_BYTES:
        if len(_idle) <= _PREPARED:
            _PREPARER.submit(_prepare)
        with suppress(IndexError):
            return _idle.pop()
    return _new_mapping(nbytes)


def _prepare() -> None:
    """While a cache grows, this thread takes the page faults, so that the event loop does not."""
    if len(_idle) <= _PREPARED:
        np.frombuffer(mapping := _new_mapping(BLOCK_BYTES), np.uint8)[::4096].fill(0)
        _idle.append(mapping)


def _new_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _give_back(memory: Budget, nbytes: int, mapping: mmap.mmap | None) -> None:
    memory.lend(-nbytes)
    if mapping is not None and nbytes == BLOCK_BYTES:
        _idle.append(mapping)


class SegmentCache:
    """A block is on loan from `memory` while anything refers to it, as a write or an answer may after its eviction."""

    def __init__(self, memory: Budget) -> None:
        self._memory = memory
        self._blocks: list[Bytes] = []
        self._bounds = array("q")  # For each block in turn, the location of its first row and the end of its last.

    def allocate(self, nbytes: int) -> Bytes:
        """A block of at least that size."""
        mapping = None if nbytes < MAPPED_BYTES else _mapping(max(nbytes, BLOCK_BYTES))
        block = np.empty(nbytes, np.uint8) if mapping is None else np.frombuffer(mapping, np.uint8)
        self._memory.lend(len(block))
        weakref.finalize(block, _give_back, self._memory, len(block), mapping).atexit = False
        return block

    def add(self, block: Bytes, run: Run) -> None:
        """The run is at the start of the block. Others may follow it there, if the block has not been evicted."""
        start = run.location
        at = self._count_before(start)
        self._blocks.insert(at, block)
        self._bounds[2 * at : 2 * at] = array("q", [start, min(start + len(run.rows), start | OFFSET_MASK)])
        self._memory.borrowers[self, start] = partial(self.take, start, start + 1)
        self._memory.recall()

    def room_at(self, location: int) -> Bytes:
        """The rest of the block whose rows end at this location."""
        at = bisect_left(self._bounds, location)
        if at % 2 and self._bounds[at] == location:
            return self._blocks[at // 2][location - self._bounds[at - 1] :]
        return _NO_ROOM

    def extend(self, run: Run) -> None:
        """The run has been put into the room of the block before it."""
        self._bounds[2 * self._count_before(run.location) - 1] = run.location + len(run.rows)

    def find(self, locations: Ints) -> Found:
        bounds = np.frombuffer(self._bounds, np.int64)
        count_below(bounds, locations, at := np.empty(len(locations), np.int64))
        is_used = np.zeros(len(bounds) + 1, bool)
        is_used[at] = True
        used = np.flatnonzero(is_used[1::2])
        count_below(used, (at >> 1) - 1, which := np.empty_like(at))
        offsets = locations - bounds[at - 1] if len(bounds) else locations.copy()
        blocks = [self._blocks[each] for each in used.tolist()]
        return Found(blocks, which, offsets, (at & 1).astype(bool))

    def take_segment(self, number: int) -> list[Bytes]:
        return self.take(number << OFFSET_BITS, (number + 1) << OFFSET_BITS)

    def take(self, start: int = 0, stop: int = 2**63) -> list[Bytes]:
        """Remove the blocks that begin within these locations. Freeing many takes long, so they are given back."""
        first, last = self._count_before(start), self._count_before(stop)
        for location in self._bounds[2 * first : 2 * last : 2]:
            self._memory.borrowers.pop((self, location), None)
        blocks = self._blocks[first:last]
        del self._blocks[first:last], self._bounds[2 * first : 2 * last]
        return blocks

    def _count_before(self, location: int) -> int:
        return (bisect_left(self._bounds, location) + 1) // 2
