"""Rows of bytes in cells of one size. Any free cell serves any row, so rows of changing sizes leave no holes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from batchfeed.core.arrays import ResizableArray
from batchfeed.core.slots import SlotPool
from batchfeed.kernels.cells import follow_links, read_cells, write_cells
from batchfeed.records.rows import Bytes, Ints

_WIDEST_CELL = 128
_LINK_BYTES = 8


class Arena:
    """A row is a chain of ascending cells, so its last one is its highest. `follow_links` describes its location.

    Most rows lie in neighbouring cells. Those need no links, and reading a link would be one more wait for memory.
    """

    def __init__(self, row_bytes: int | None) -> None:
        """`row_bytes` is the size of every row, if they all have the same."""
        self._is_chained = row_bytes is None or row_bytes > _WIDEST_CELL
        self.width = _WIDEST_CELL if self._is_chained else max(1, row_bytes or 0)
        self._cells, self._links = ResizableArray((np.void, self.width)), ResizableArray(np.int64)
        self.pool = SlotPool(self._cells, *[self._links] * self._is_chained)
        self.cell_bytes = self.width + 1 + _LINK_BYTES * self._is_chained  # With its flag and its link.
        # What a row takes beyond its bytes: exactly, or else with one byte in its last cell and no other cell.
        self.overhead = self.cell_bytes
        if row_bytes is not None:
            self.overhead = max(1, -(-row_bytes // self.width)) * self.cell_bytes - row_bytes

    def counts(self, sizes: Ints) -> Ints:
        """How many cells rows of these sizes have."""
        counts: Ints = np.maximum((sizes + (self.width - 1)) // self.width, 1)
        return counts

    def put(self, sizes: Sequence[Ints], parts: Sequence[Bytes]) -> Ints:
        """Row i has `sizes[p][i]` bytes of each of the `parts`."""
        cells, locations = self._allocate(self.counts(sum(sizes[1:], sizes[0])))
        write_cells(self._cells.values.view(np.uint8), self.width, cells, sizes, parts)
        return locations

    def cells_of(self, locations: Ints, counts: Ints) -> Ints:
        if not self._is_chained:
            return locations >> 1
        cells = np.empty(np.add.reduce(counts), np.int64)
        follow_links(self._links.values, locations, counts, cells)
        return cells

    def first_numbers(self, cells: Ints, counts: Ints, numbers: int) -> Ints:
        """A table of the int64s that each row begins with."""
        places = (np.add.accumulate(counts) - counts)[:, None] + np.arange(-(-8 * numbers // self.width))
        table: Ints = self._cells.values.take(cells[places]).view(np.int64)[:, :numbers]
        return table

    def read(self, cells: Ints, sizes: Sequence[Ints], parts: Sequence[Bytes]) -> None:
        if len(cells):
            read_cells(self._cells.values.view(np.uint8), self.width, cells, sizes, parts)

    def free(self, locations: Ints, counts: Ints) -> int:
        """Gives the number of cells."""
        self.pool.give_back(cells := self.cells_of(locations, counts))
        return len(cells)

    def is_high(self, locations: Ints) -> NDArray[np.bool_]:
        """Whether each row has a cell at or above the pool's limit."""
        return locations >= 2 * self.pool.limit

    def move_down(self, locations: Ints, counts: Ints) -> Ints:
        """Move rows below the pool's limit."""
        contents = self._cells.values.take(old := self.cells_of(locations, counts))
        self.pool.give_back(old)
        cells, locations = self._allocate(counts)
        self._cells.values.put(cells, contents)
        return locations

    def _allocate(self, counts: Ints) -> tuple[Ints, Ints]:
        ends = np.add.accumulate(counts)
        cells = self.pool.take(ends.item(-1))
        lasts = cells[ends - 1]
        is_linked = lasts - cells[ends - counts] >= counts
        if is_linked.any():
            self._links.values[cells[1:]] = cells[:-1]
        return cells, 2 * lasts + is_linked

    def release(self) -> list[Iterator[None]]:
        return self.pool.release()
