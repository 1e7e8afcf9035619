"""One queue's two byte limits: its own `max_bytes`, which counts data, and the server's, which counts memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchfeed.records.records import Records, check_each_within
from batchfeed.schema.queue import QueueSpec, forms_of
from batchfeed.stores.base import Full
from batchfeed.stores.budget import MemoryBudget, Share
from batchfeed.stores.slab import bookkeeping_bytes


class _Limit(NamedTuple):
    setting: str
    nbytes: int
    per_record: int  # What it adds to each record's size.
    used: Callable[[], int]
    is_shared: bool


class ByteLimits:
    def __init__(
        self, spec: QueueSpec, budget: MemoryBudget, clock: Callable[[], float], on_freed: Callable[[], None]
    ) -> None:
        self._budget = budget
        self._clock = clock
        self._on_freed = on_freed
        self._floor = spec.min_after_dequeue
        self._share = Share()
        self._data = self._mean_size = 0
        self._refused_size: int | None = None
        self._bookkeeping = bookkeeping_bytes(forms_of(spec))
        self._limits: list[_Limit] = []
        if spec.max_bytes is not None:
            self._limits.append(_Limit(f"max_bytes={spec.max_bytes}", spec.max_bytes, 0, lambda: self._data, False))
        if budget.limit is not None:
            setting = f"--max-memory={budget.limit}"
            self._limits.append(_Limit(setting, budget.limit, self._bookkeeping, lambda: budget.used, True))

    def reached(self, enqueues_waiting: bool) -> Full | None:
        """The limit that leaves no room for the record last refused or, if its sender gave up, for a usual one."""
        size = self._refused_size or 1
        if not enqueues_waiting:
            size = min(size, self._mean_size or 1)
        for limit in self._limits:
            if limit.used() + size + limit.per_record > limit.nbytes:
                elsewhere = self._budget.freeable_beside(self._share, self._clock()) if limit.is_shared else 0
                return Full(limit.setting, elsewhere // ((self._mean_size or size) + limit.per_record))
        return None

    def account_for(self, count: int, nbytes: int) -> None:
        self._data, self._mean_size = nbytes, nbytes // max(1, count)
        self._budget.resize(self._share, nbytes + count * self._bookkeeping, self._clock())

    def pressure(self, count: int, nbytes: int) -> float:
        """The largest part that held records take of what a limit leaves above the floor."""
        return max(
            (
                (nbytes + count * each.per_record)
                / max(1, each.nbytes - self._floor * (self._mean_size + each.per_record))
                for each in self._limits
            ),
            default=0.0,
        )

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
        if count < len(records):
            self._budget.when_freed(self._on_freed)
        return count
