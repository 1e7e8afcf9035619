"""One queue's two byte limits: its own `max_bytes`, which counts data, and the server's, which counts memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchfeed.records.records import Records, check_each_within
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.stores.base import Full
from batchfeed.stores.budget import MemoryBudget, Share
from batchfeed.stores.clock import Clock
from batchfeed.stores.slab import bookkeeping_bytes


class _Limit(NamedTuple):
    setting: str
    nbytes: int
    per_record: int  # What it adds to each record's size.
    used: Callable[[], int]
    is_shared: bool


class ByteLimits:
    def __init__(self, spec: QueueSpec, budget: MemoryBudget, clock: Clock, on_freed: Callable[[], None]) -> None:
        self._budget = budget
        self._on_freed = on_freed
        self._floor = spec.min_after_dequeue
        self.share = Share(budget, clock, clock())
        self._data = self._mean_size = self._held = 0
        self._refused_size: int | None = None
        self._bookkeeping = bookkeeping_bytes(resolve_components(spec))
        self._limits: list[_Limit] = []
        if spec.max_bytes is not None:
            self._limits.append(_Limit(f"max_bytes={spec.max_bytes}", spec.max_bytes, 0, lambda: self._data, False))
        if budget.limit is not None:
            self._limits.append(_Limit(budget.setting, budget.limit, self._bookkeeping, lambda: budget.used, True))

    def reached(self, enqueues_waiting: bool) -> Full | None:
        """The limit that leaves no room for the record last refused or, if its sender gave up, for a usual one."""
        size = self._refused_size or 1
        if not enqueues_waiting:
            size = min(size, self._mean_size or 1)
        for limit in self._limits:
            if limit.used() + size + limit.per_record > limit.nbytes:
                return Full(limit.setting, "server" if limit.is_shared else "queue")
        return None

    def account_for(self, count: int, nbytes: int, held: int, closed: bool) -> None:
        self._data, self._mean_size, self._held = nbytes, nbytes // max(1, count), held
        if count:
            self.share.record_bytes = self._mean_size + self._bookkeeping
        pinned = min(count, held + (0 if closed else self._floor)) * self.share.record_bytes
        self._budget.resize(self.share, nbytes + count * self._bookkeeping, pinned)

    def pressure(self, count: int, nbytes: int) -> float:
        """The largest part that a consumer's steps take of what a limit leaves them.

        It leaves them nothing of floors, windows and other consumers' steps, in any queue that shares it.
        """
        parts = [0.0]
        for limit in self._limits:
            own = nbytes + count * limit.per_record
            taken = (self._floor + self._held - count) * (self._mean_size + limit.per_record)
            if limit.is_shared:
                taken += self._budget.pinned - self.share.pinned
            parts.append(own / max(1, own, limit.nbytes - taken))
        return max(parts)

    def check_each_fits(self, records: Records) -> None:
        for limit in self._limits:
            check_each_within(records, limit.nbytes - limit.per_record, limit.setting)

    def admit(self, records: Records) -> int:
        """How many of the records, from the first on, fit now."""
        count = len(records)
        for limit in self._limits:
            room = limit.nbytes - limit.used()
            if records.nbytes + limit.per_record * len(records) > room:
                count = min(count, int(np.searchsorted(np.cumsum(records.sizes() + limit.per_record), room, "right")))
        self._refused_size = None if count == len(records) else int(records.sizes()[count])
        if self._refused_size is not None:
            size = self._refused_size + self._bookkeeping
            self.share.record_bytes = self.share.record_bytes if self._mean_size else size
            taken = int(records.sizes()[:count].sum()) + count * self._bookkeeping
            if self._budget.limit is not None and taken + size > self._budget.room:
                self._budget.refuse(self.share, self._on_freed)
        return count
