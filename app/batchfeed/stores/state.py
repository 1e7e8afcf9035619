"""A queue's core together with the records that its slots stand for."""

from typing import Any

import numpy as np

from batchfeed.core.commands import Command
from batchfeed.core.consumers import NO_SLOTS
from batchfeed.core.queue import QueueCore
from batchfeed.records.records import Records
from batchfeed.records.rows import Ints
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.stores.allocator import arrays_growing
from batchfeed.stores.slab import Slab

_DEEP = 2**15  # With fewer slots, the arrays are small enough to be moved anywhere.


class QueueState:
    def __init__(self, spec: QueueSpec) -> None:
        self.slab = Slab(resolve_components(spec))
        self.core = QueueCore(spec, self.slab)

    def apply(self, command: Command, records: Records | None = None) -> None:
        if len(self.slab.ids) < _DEEP:
            self._apply(command, records)
        else:
            with arrays_growing():
                self._apply(command, records)

    def _apply(self, command: Command, records: Records | None) -> None:
        slots = NO_SLOTS
        if records is not None:
            slots = self.slab.put(records, np.arange(self.core.enqueued, self.core.enqueued + len(records)))
        freed = self.core.apply(command, slots)
        if len(freed):
            self.slab.free(freed)
            if self.slab.is_sparse:
                snapshot, slots = self.core.snapshot()
                self.restore(snapshot, self.slab.compact(slots))

    def restore(self, snapshot: dict[str, Any], slots: Ints) -> None:
        self.core = QueueCore.restore(self.core.spec, self.slab, snapshot, slots)
