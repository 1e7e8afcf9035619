"""Rows of bytes in chains of cells. Cell c is the `width` bytes of an arena from `c * width` on.

Each row begins a new cell, has at least one, and is made of one run of bytes from each of some parts. A list of `cells`
has those of one row after those of the other.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from batchfeed.kernels.arrays import Bytes, Ints
from batchfeed.kernels.dispatch import kernel

_MISMATCH = "the cells, the sizes and the parts do not match"


@kernel
def follow_links(links: Ints, locations: Ints, counts: Ints, cells: Ints, /) -> None:
    """Fill `cells` with chains. Chain i has `counts[i]` cells, and half of `locations[i]` is its last.

    If that location is odd, each cell links to the one before it. If not, they are neighbours.
    """
    if len(locations) != len(counts) or (counts < 1).any() or sum(counts.tolist()) != len(cells):
        raise ValueError("each chain needs a cell, and there must be a place for each cell")
    places, is_linked = np.cumsum(counts) - 1, locations % 2 == 1
    cells[:] = np.repeat((locations >> 1) - places, counts) + np.arange(len(cells))
    places, current, counts = places[is_linked], locations[is_linked] >> 1, counts[is_linked]
    while len(places):
        cells[places] = current
        longer = counts > 1
        places, current, counts = places[longer] - 1, current[longer], counts[longer] - 1
        if ((current < 0) | (current >= len(links))).any():
            raise ValueError("a cell has no link")
        current = links[current]


@kernel
def write_cells(arena: Bytes, width: int, cells: Ints, sizes: Sequence[Ints], parts: Sequence[Bytes], /) -> None:
    """Write rows to their cells, whose last is filled up with zeros. Row i has `sizes[p][i]` bytes of `parts[p]`."""
    table, starts = _locate(arena, width, cells, sizes, parts)
    rows = np.zeros((len(cells), width), np.uint8)
    for part, places in zip(parts, _places(starts, sizes, rows.size), strict=True):
        rows.ravel()[places] = part
    table[cells] = rows


@kernel
def read_cells(arena: Bytes, width: int, cells: Ints, sizes: Sequence[Ints], parts: Sequence[Bytes], /) -> None:
    """The inverse of `write_cells`: fill the parts."""
    table, starts = _locate(arena, width, cells, sizes, parts)
    rows = table.take(cells, axis=0).ravel()
    for part, places in zip(parts, _places(starts, sizes, rows.size), strict=True):
        part[:] = rows[places]


def _locate(arena: Bytes, width: int, cells: Ints, sizes: Sequence[Ints], parts: Sequence[Bytes]) -> tuple[Bytes, Ints]:
    """The arena with a line for each cell, and where each row starts if the cells are laid end to end."""
    if not (0 < width <= len(arena) and len(sizes) == len(parts) > 0):
        raise ValueError(_MISMATCH)
    for own, part in zip(sizes, parts, strict=True):
        if len(own) != len(sizes[0]) or (own < 0).any() or sum(own.tolist()) != len(part):
            raise ValueError(_MISMATCH)
    counts, capacity = np.maximum(1, -(-np.sum(sizes, axis=0) // width)), len(arena) // width
    if counts.sum() != len(cells) or ((cells < 0) | (cells >= capacity)).any():
        raise ValueError(_MISMATCH)
    return arena[: capacity * width].reshape(capacity, width), (np.cumsum(counts) - counts) * width


def _places(starts: Ints, sizes: Sequence[Ints], total: int) -> Iterator[Ints | NDArray[np.bool_]]:
    """Where the bytes of each part are in the rows: as indices if they are few, and otherwise as a mask."""
    for own in sizes:
        if 8 * (nbytes := int(own.sum())) <= total:
            yield np.arange(nbytes) + np.repeat(starts - (np.cumsum(own) - own), own)
        else:
            edges = np.column_stack([starts, starts + own]).ravel()
            yield np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=total))
        starts = starts + own
