"""One queue's byte limits: its own `max_bytes`, and its shares of the server's memory and disk."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from batchfeed.clock import Clock
from batchfeed.engine.state.status import Full
from batchfeed.errors import TooLarge
from batchfeed.records.records import too_large
from batchfeed.records.rows import Ints
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.queue import QueueSpec
from batchfeed.storage.budget import Budget, Share
from batchfeed.storage.payloads.base import Cost

# A mix must store a record before its input can free it. So that inputs which fill a server can still be drained, the
# queues of mixes may together exceed the server's budgets by this part.
_MIX_OVERDRAFT = 1 / 16


class ByteLimits:
    def __init__(self, spec: QueueSpec, costs: Iterable[Cost], clock: Clock, on_freed: Callable[[], None]) -> None:
        self._on_freed = on_freed
        self._floor = spec.stated_floor
        self._mean_size = self._held = 0
        self._refused_size: int | None = None
        self._refused_count = 1  # Above 1, the size is that of a group, which needs room for all its records.
        self.is_mix = False  # The latest enqueue is from a mix.
        self.shares: dict[Budget, Share] = {}  # Those of the server's budgets.
        for cost in costs:
            share = self.shares.setdefault(cost.budget, Share(cost.budget, clock, clock()))
            share.per_record += cost.per_record
            share.counts_data |= cost.counts_data
        own = Share(Budget(spec.max_bytes, "max_bytes"), clock, clock(), counts_data=True)
        self._limited = [(each, limit) for each in (own, *self.shares.values()) if (limit := each.budget.limit)]

    def _room(self, budget: Budget) -> int:
        if self.is_mix and budget in self.shares:
            return max(0, int((budget.limit or 0) * (1 + _MIX_OVERDRAFT)) - budget.used)
        return budget.room

    def reached(self, enqueues_waiting: bool) -> Full | None:
        """The limit that leaves no room for the record last refused or, if its sender gave up, for a usual one."""
        count, size = self._refused_count, self._refused_size or 1
        if not enqueues_waiting:
            count, size = 1, min(size, self._mean_size or 1)
        for share, _ in self._limited:
            if share.cost(count, size) > self._room(budget := share.budget):
                return (
                    Full(budget.setting, "server", budget) if budget in self.shares else Full(budget.setting, "queue")
                )
        return None

    def account_for(self, count: int, nbytes: int, held: int, closed: bool, besides: Mapping[Budget, int]) -> None:
        """`besides` is what the queue takes of a budget beyond the usual cost of its records."""
        self._mean_size, self._held = nbytes // max(1, count), held
        pinned = min(count, held + (0 if closed else self._floor))
        for share, _ in self._limited:
            if count:
                share.record_bytes = share.cost(1, self._mean_size)
            share.budget.resize(
                share, share.cost(count, nbytes) + besides.get(share.budget, 0), pinned * share.record_bytes
            )

    def pressure(self, count: int, nbytes: int) -> float:
        """The largest part that a consumer's steps take of what a limit leaves them.

        It leaves them nothing of floors, windows and other consumers' steps, in any queue that shares it.
        """
        parts = [0.0]
        for share, limit in self._limited:
            own = share.cost(count, nbytes)
            taken = (self._floor + self._held - count) * share.cost(1, self._mean_size)
            parts.append(own / max(1, own, limit - taken - (share.budget.pinned - share.pinned)))
        return max(parts)

    def check_each_fits(self, sizes: Ints) -> None:
        largest = int(sizes.max(initial=0))
        for share, limit in self._limited:
            if len(sizes) and share.cost(1, largest) > limit:
                record = int((_costs(share, sizes) > limit).argmax())
                raise too_large(record, int(sizes[record]), share.budget.setting)

    def check_all_fit(self, sizes: Ints) -> None:
        nbytes = int(np.add.reduce(sizes))
        for share, limit in self._limited:
            if share.cost(len(sizes), nbytes) > limit:
                raise TooLarge(
                    f"a group of {len(sizes)} records has {nbytes} bytes, and can never fit {share.budget.setting}"
                )

    def room_for(self, sizes: Ints) -> int:
        """How many records of these sizes, from the first on, fit now."""
        count, nbytes = len(sizes), int(np.add.reduce(sizes))
        for share, _ in self._limited:
            if share.cost(len(sizes), nbytes) > self._room(share.budget):
                count = min(
                    count, int(np.searchsorted(np.cumsum(_costs(share, sizes)), self._room(share.budget), "right"))
                )
        return count

    def room_in_records(self) -> int:
        """How many more records of the usual size fit now."""
        fitting = (self._room(share.budget) // max(1, share.cost(1, self._mean_size)) for share, _ in self._limited)
        return min(fitting, default=MAX_RECORDS)

    def admit(self, sizes: Ints) -> int:
        """Like `room_for`, and the first record that does not fit is remembered as waiting."""
        count = self.room_for(sizes)
        self._refused_size, self._refused_count = None if count == len(sizes) else int(sizes[count]), 1
        if self._refused_size is not None:
            for share, _ in self._limited:
                share.record_bytes = share.record_bytes if self._mean_size else share.cost(1, self._refused_size)
                if share.budget in self.shares and _costs(share, sizes[: count + 1]).sum() > self._room(share.budget):
                    share.budget.refuse(share, self._on_freed)
        return count

    def admit_all(self, sizes: Ints) -> bool:
        """Whether they fit together. If not, they are remembered as waiting together."""
        if not (fit := self.admit(sizes) == len(sizes)):
            self._refused_size, self._refused_count = int(np.add.reduce(sizes)), len(sizes)
        return fit


def _costs(share: Share, sizes: Ints) -> Ints:
    return sizes * share.counts_data + share.per_record
