"""One queue's fitted statistics. They are a note in the store, where the first value stays, whoever else is fitting."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np

from batchfeed.core import rules
from batchfeed.engine.offload import off_loop
from batchfeed.errors import BatchfeedError
from batchfeed.records.records import Records
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.queue import record_limit
from batchfeed.stores.base import Status, Store
from batchfeed.transforms.checks import check_runnable
from batchfeed.transforms.run import Constants, Statistics
from batchfeed.transforms.statistics import fit, needs_fitting
from batchfeed.wire import statistics as stored

_NOTE = "statistics"


class Fitter:
    def __init__(self, store: Store, components: Sequence[ResolvedComponent], on_change: Callable[[], None]) -> None:
        spec = store.identity.spec
        self.wanted = min(spec.fit_records, record_limit(spec))
        self.is_fitted = not needs_fitting(components)
        self.constants = Constants(store.identity.draw_key)
        self._store = store
        self._components = components
        self._on_change = on_change
        self._fitting: asyncio.Task[Exception | None] | None = None

    @property
    def is_fitting(self) -> bool:
        return self._fitting is not None and not self._fitting.done()

    async def load(self) -> bool:
        """Whether there are statistics, from this server or another."""
        if not self.is_fitted and (note := await self._store.note(_NOTE)) is not None:
            self._adopt(note)
        return self.is_fitted

    async def give(self, statistics: Statistics) -> None:
        """They are the queue's from now on, unless it has some already."""
        if not self.is_fitted:
            note = await off_loop(lambda: b"".join(stored.write(statistics)))
            self._adopt(await self._store.set_note(_NOTE, note))

    def _adopt(self, note: bytes) -> None:
        self.constants = Constants(self.constants.key, stored.read(np.frombuffer(note, np.uint8)))
        self.is_fitted = True
        self._on_change()

    async def advance(self, enqueues_waiting: bool) -> bool:
        """Whether there are statistics. If not, fitting begins as soon as it can, and outlasts the caller."""
        if self.is_fitted or self.is_fitting:
            return self.is_fitted
        last, self._fitting = self._fitting, None
        if await self.load():
            return True
        if last is not None and not last.cancelled() and (error := last.result()) is not None:
            raise error
        check_runnable(self._components, training=True, fitting_only=True)
        if (sample := await self.sample(enqueues_waiting)) is not None:
            self._fitting = asyncio.create_task(self._fit(sample))
        return False

    async def sample(self, enqueues_waiting: bool) -> Records | None:
        """The records to fit on, once they are there or no more can come. Raises the end if there will be none."""
        status = await self._store.status(enqueues_waiting)
        if status.ready >= self.wanted or (status.ready and (status.sealed or status.full)):
            records = await self._store.earliest(self.wanted)
            # Its records must be safe before statistics that tell of them are.
            await self._store.sync()
            return records if len(records) else None
        if status.sealed and not _may_come_back(status) and not await self.load():
            raise rules.the_end(status)
        return None

    async def _fit(self, sample: Records) -> Exception | None:
        """A failure is kept for the next caller in line."""
        try:
            await self.give(await off_loop(lambda: fit(sample, self.constants.key)))
        except (BatchfeedError, MemoryError, np.linalg.LinAlgError) as error:
            return error
        finally:
            asyncio.get_running_loop().call_soon(self._on_change)  # By then this task is done.
        return None

    async def is_fitted_within(self, seconds: float) -> bool:
        """It waits only for a fit that is under way."""
        if self._fitting is not None and not self._fitting.done():
            await asyncio.wait([self._fitting], timeout=seconds)
        return self.is_fitted

    def stop(self) -> None:
        if self._fitting is not None:
            self._fitting.cancel()


def _may_come_back(status: Status) -> bool:
    return status.held > sum(consumer.held for consumer in status.consumers if consumer.spec.lease is None)
