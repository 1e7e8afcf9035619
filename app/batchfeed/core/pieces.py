"""Where the pieces of a consumer's split records are. Such a record itself is held by the step with its last piece."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from batchfeed.batching.splitting import WHOLE
from batchfeed.core.index import RecordIndex
from batchfeed.core.steps import Share
from batchfeed.records.rows import Ints

# For records that came back when a part of them had been acknowledged: that part's length, by epoch and id.
Begun = dict[tuple[int, int], int]


class StepTable(NamedTuple):
    """All that is in a step with a piece. The order of the fields is part of the stored format."""

    step: int
    epoch: int
    rows: Ints  # [rank, id, start, stop] for each piece or whole record, in the order of the batches.


class Pieces:
    def __init__(self) -> None:
        self.held: deque[StepTable] = deque()
        self._kept: deque[StepTable] = deque()  # Of acknowledged steps. These are never read, so they list only pieces.

    def add(self, step: int, epoch: int, rows: Sequence[Sequence[int]], begun: Begun) -> None:
        self.held.append(StepTable(step, epoch, np.array(rows, np.int64)))
        for _, record, _, _ in rows if begun else ():
            begun.pop((epoch, record), None)

    def acknowledge(self, first_step: int, oldest_step: int) -> None:
        while self.held and self.held[0].step < first_step:
            step, epoch, rows = self.held.popleft()
            self._kept.append(StepTable(step, epoch, rows[rows[:, 3] != WHOLE]))
        while self._kept and self._kept[0].step < oldest_step:
            self._kept.popleft()

    def take_back(self, step: int, begun: Begun) -> None:
        """Forget the steps from `step` on, and note how much of their records the earlier steps had."""
        for tables in (self.held, self._kept):
            while tables and tables[-1].step >= step:
                _, epoch, rows = tables.pop()
                for _, record, start, _ in rows[np.argsort(-rows[:, 2])].tolist():
                    begun[epoch, record] = start
                    if not start:
                        del begun[epoch, record]

    def share(
        self, share: Share, step: int, rank: int, later: Ints, index: RecordIndex, most_records: int
    ) -> tuple[Share, Ints]:
        """A rank's `share` of the steps from `step` on, with a slot for each piece, and each one's [start, stop].

        `later` are the slots of all the steps from there on. Only the first step may bring it above `most_records`.
        """
        tables = {each.step: each for each in takewhile(lambda each: each.step >= step, reversed(self.held))}
        later = later[np.argsort(index.ids[later])]
        later_ids, slots, spans, epochs = index.ids[later], [], [], list(share.epochs)
        for place, own in enumerate(np.split(share.slots, np.cumsum(share.counts)[:-1])):
            own_spans = np.tile([0, WHOLE], (len(own), 1))
            if table := tables.get(step + place):
                places = np.searchsorted(later_ids, table.rows[:, 1])
                is_live = places < np.searchsorted(later_ids, table.rows[:, 1], "right")  # A lost record has no slot.
                rows, own = table.rows[is_live], later[places[is_live]]
                epochs[place] = table.epoch + int(index.entries["epoch"][own[:1]].sum())
                own, own_spans = own[rows[:, 0] == rank], rows[rows[:, 0] == rank, 2:]
            if (most_records := most_records - len(own)) < 0 < place:
                break
            slots.append(own)
            spans.append(own_spans)
        return Share(list(map(len, slots)), np.concatenate(slots), epochs[: len(slots)]), np.concatenate(spans)

    def snapshot(self) -> list[list[Any]]:
        return [[(step, epoch, rows.tolist()) for step, epoch, rows in tables] for tables in (self.held, self._kept)]

    def restore(self, saved: Sequence[Sequence[Any]]) -> None:
        self.held, self._kept = (
            deque(StepTable(step, epoch, np.array(rows, np.int64)) for step, epoch, rows in tables) for tables in saved
        )
