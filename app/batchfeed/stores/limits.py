"""One queue's two byte limits: its own `max_bytes`, which counts data, and the server's, which counts memory."""

from collections.abc import Callable

import numpy as np

from batchfeed.records.records import Records, too_large
from batchfeed.schema.queue import QueueSpec, forms_of
from batchfeed.stores.budget import MemoryBudget
from batchfeed.stores.slab import Slab, bookkeeping_bytes


class ByteLimits:
    def __init__(self, spec: QueueSpec, budget: MemoryBudget, on_freed: Callable[[], None]) -> None:
        self._budget = budget
        self._on_freed = on_freed
        self._data = self._memory = 0
        self._bookkeeping = bookkeeping_bytes(forms_of(spec))
        self._own_setting = f"max_bytes={spec.max_bytes}"
        # Each limit as (the setting, its bytes, what it adds to a record's size, how much of it is in use).
        self._limits: list[tuple[str, int, int, Callable[[], int]]] = []
        if spec.max_bytes is not None:
            self._limits.append((self._own_setting, spec.max_bytes, 0, lambda: self._data))
        if budget.limit is not None:
            self._limits.append((f"--max-memory={budget.limit}", budget.limit, self._bookkeeping, lambda: budget.used))
        self._refused_size: int | None = None

    @property
    def reached(self) -> str | None:
        """The setting that leaves no room for the record last refused or, failing that, for a single byte."""
        size = 1 if self._refused_size is None else self._refused_size
        return next((setting for setting, limit, extra, used in self._limits if used() + size + extra > limit), None)

    @property
    def others_could_free(self) -> bool:
        return self.reached != self._own_setting and self._budget.used > self._memory

    def account_for(self, slab: Slab) -> None:
        before = self._memory
        self._data, self._memory = slab.nbytes, slab.nbytes + len(slab) * self._bookkeeping
        self._budget.change(self._memory - before)

    def share_of(self, count: int, nbytes: int) -> float:
        """The largest part of any limit that these records take."""
        return max(((nbytes + count * extra) / limit for _, limit, extra, _ in self._limits), default=0.0)

    def check_each_fits(self, records: Records) -> None:
        if self.share_of(1, records.nbytes) <= 1:
            return
        sizes = records.sizes()
        record = int(sizes.argmax())
        for setting, limit, extra, _ in self._limits:
            if sizes[record] + extra > limit:
                raise too_large(record, int(sizes[record]), setting)

    def admit(self, records: Records) -> int:
        """How many of the records, from the first on, fit now."""
        count = len(records)
        for _, limit, extra, used in self._limits:
            if used() + records.nbytes + extra * len(records) > limit:
                count = min(count, int(np.searchsorted(np.cumsum(records.sizes() + extra), limit - used(), "right")))
        self._refused_size = None if count == len(records) else int(records.sizes()[count])
        if count < len(records):
            self._budget.when_freed(self._on_freed)
        return count
