"""Plain dequeues and peeks: records that become an answer with no consumer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from batchfeed.batching.batch_format import BatchFormat, single_batch_format
from batchfeed.batching.collate import collate, collate_one
from batchfeed.engine.inputs import Inputs
from batchfeed.engine.offload import is_heavy, off_loop, run
from batchfeed.engine.wait_reasons import Demand
from batchfeed.engine.waiting import CallerLeft
from batchfeed.errors import BatchfeedError, DeadlineExceeded, InvalidArgument, NotFound
from batchfeed.protocol import Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.stores.base import Hold, Undone
from batchfeed.transforms.checks import check_runnable

Answer = TypeVar("Answer")


@dataclass(frozen=True, slots=True)
class Order(Generic[Answer]):
    """What a caller wants made of records. `build` may run in another thread."""

    batch_format: BatchFormat
    build: Callable[[Records], Answer]
    as_json: bool = False


class Dequeues(Inputs):
    # Set anew each time that the store loses its holds, by being deleted or going back to what is on disk.
    _holds_lost: Callable[[], BatchfeedError] | None = None

    def _dismiss_all(self, error: Callable[[], BatchfeedError]) -> None:
        if isinstance(error(), Undone | NotFound):
            self._holds_lost = error
        super()._dismiss_all(error)

    async def peek(self, batch_format: BatchFormat) -> Batch:
        return await self.show(Order(batch_format, lambda records: collate(records, batch_format)))

    async def show(self, order: Order[Answer]) -> Answer:
        if order.batch_format.spec.layout in ("padded", "sparse"):
            self._check_shapes_declared()
        async with self._call():
            records = await self._store.peek(order.batch_format.spec.batch_size or 0)
        return await run(partial(order.build, records), is_heavy(records, order.batch_format, order.as_json))

    async def dequeue_one(self, wait: Wait, batch_format: BatchFormat | None = None) -> Record:
        """Without a recipe, the record is as stored."""
        own = batch_format or single_batch_format(self.components, "raw", None)
        return await self.deliver(Order(own, lambda records: collate_one(records, own, self.constants)), wait)

    async def dequeue(self, batch_format: BatchFormat, wait: Wait) -> Batch:
        return await self.deliver(
            Order(batch_format, lambda records: collate(records, batch_format, None, self.constants)), wait
        )

    async def deliver(self, order: Order[Answer], wait: Wait) -> Answer:
        """Draw a batch, or with no batch size one record. It is acknowledged once its answer is built."""
        if not order.batch_format.transforms:
            return await self._deliver(order, wait)
        check_runnable(self.components, order.batch_format.training)
        await self._fitter.load()
        return await self._with_grace(partial(self._deliver, order), wait)

    async def _deliver(self, order: Order[Answer], wait: Wait) -> Answer:
        spec = order.batch_format.spec
        count, or_fewer = (1, False) if spec.batch_size is None else (spec.batch_size, spec.ending != "leave")
        async with self._call(settle=False):
            if spec.batch_size is not None:
                self._check_shapes_declared()
            if count == 0:
                return order.build(await self._store.peek(0))
            await self._store.check_can_fill(count, bool(self._offers))
            demand = Demand(count, fit=self._fit_needed(spec))
            with self._room.join(self._demands, demand, wait) as place:
                while await place.turn():
                    if await self._may_draw(demand) and (
                        hold := await self._store.draw(count, or_fewer, bool(self._offers))
                    ):
                        break
                    await self._check_not_stalled(demand)
                else:
                    raise DeadlineExceeded(f"timed out: {await self._reason(place)}")
                if not is_heavy(hold.records, order.batch_format, order.as_json):
                    return await self._build_here(order, hold)
            return await self._build_elsewhere(order, hold, wait)

    async def _build_here(self, order: Order[Answer], hold: Hold) -> Answer:
        delivered = False
        try:
            answer, delivered = order.build(hold.records), True
        finally:
            await self._store.settle(hold, delivered)
        self.meters.dequeued(hold.records, order.batch_format.spec)
        return answer

    async def _build_elsewhere(self, order: Order[Answer], hold: Hold, wait: Wait) -> Answer:
        """The line moves on meanwhile. Unless the answer can still be given, the records go back."""
        lost_before, delivered = self._holds_lost, False
        building = off_loop(partial(order.build, hold.records))
        leaving: list[asyncio.Future[Any]] = [asyncio.ensure_future(wait.abandoned())] if wait.abandoned else []
        try:
            await asyncio.wait([building, *leaving], return_when=asyncio.FIRST_COMPLETED)
            if self._refusal is not None:
                raise self._refusal()
            if self._holds_lost is not None and self._holds_lost is not lost_before:
                raise self._holds_lost()
            if any(watcher.done() for watcher in leaving):
                raise CallerLeft("the caller went away")
            answer, delivered = building.result(), True
        finally:
            for future in (building, *leaving):
                if not future.cancel() and not future.cancelled():
                    future.exception()  # Seen, so that asyncio does not log it.
            if self._holds_lost is lost_before:
                await self._store.settle(hold, delivered)
        self.meters.dequeued(hold.records, order.batch_format.spec)
        return answer

    def _check_shapes_declared(self) -> None:
        for component in self.components:
            if component.shape is None:
                raise InvalidArgument(
                    f"component {component.name!r} has no declared shape, "
                    "so records can only be dequeued one at a time",
                    component=component.name,
                )
