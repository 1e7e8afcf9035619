"""Draws the groups of a shuffle at random, at a cost that follows how many are drawn."""

import heapq
from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from batchfeed.core.groups import Groups
from batchfeed.core.index import RecordIndex
from batchfeed.core.orders import Order
from batchfeed.records.rows import Ints


class GroupShuffle:
    """Says where an order has each group's records, and which groups are next. It is not stored, but made on demand.

    Each group gets an exponentially distributed delay when it comes, and the first to fall due is drawn. That
    distribution has no memory, so every ready group is equally likely to be next, however long it has waited.
    """

    def __init__(self, order: Order, index: RecordIndex, groups: Groups, seed: Sequence[int]) -> None:
        self.order, self._index, self._groups = order, index, groups
        self.stored = groups.stored  # How many groups the queue had had when this was made.
        self._salt = np.random.SeedSequence([*seed, self.stored]).generate_state(1, np.uint64)
        self._now = 0.0
        self._due: list[tuple[float, int]] = []  # A heap of each group's time and first id.
        self._places: dict[int, array[int]] = {}  # By a group's first id, its records' places in the order.
        self._known = 0  # The places from here on were added since the last look.

    def next_places(self, count: int) -> Ints:
        """The places of the records of up to `count` groups. They stay the next until they are `taken`."""
        self._add_new()
        drawn = [heapq.heappop(self._due) for _ in range(min(count, len(self._due)))]
        for each in drawn:
            heapq.heappush(self._due, each)
        return np.array([place for _, first in drawn for place in self._places[first]], np.int64)

    def taken(self, places: Ints) -> None:
        """The order has given up the next groups' records, and has moved its last ones into their places."""
        while self._known > len(self.order):
            self._now, first = heapq.heappop(self._due)
            self._known -= len(self._places.pop(first))
        refilled = places[places < len(self.order)]
        ids = self._index.ids[self.order.slots.view[refilled]]
        for place, own, first in zip(
            refilled.tolist(), ids.tolist(), self._groups.firsts_of(ids).tolist(), strict=True
        ):
            self._places[first][own - first] = place

    def _add_new(self) -> None:
        ids = self._index.ids[self.order.slots.view[self._known :]]
        by_id = np.argsort(ids, kind="stable")
        ids, places = ids[by_id], array("q", (self._known + by_id).tobytes())
        starts = np.flatnonzero(ids == self._groups.firsts_of(ids))
        times, spans = self._now + self._delays(ids[starts]), pairwise([*starts.tolist(), len(ids)])
        for due, first, (start, stop) in zip(times.tolist(), ids[starts].tolist(), spans, strict=True):
            heapq.heappush(self._due, (due, first))
            self._places[first] = places[start:stop]
        self._known = len(self.order)

    def _delays(self, first_ids: Ints) -> np.ndarray:
        """They come of a hash (SplitMix64), so that a group's does not depend on which others are ready."""
        bits = first_ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._salt
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return -np.log1p((bits >> np.uint64(11)) * -(2.0**-53))
