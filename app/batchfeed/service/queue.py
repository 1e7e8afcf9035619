"""The one awaitable queue. It waits, explains and finishes; the store does the rest."""

from collections.abc import Callable
from typing import TypeVar

from batchfeed.batching.finish import finish, finish_one
from batchfeed.batching.recipe import Recipe
from batchfeed.errors import (
    DeadlineExceeded,
    InvalidArgument,
    QueueClosed,
)
from batchfeed.protocol import Fetch, Seat, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, QueueInfo
from batchfeed.service import reasons
from batchfeed.service.calls import MAX_ERROR_LENGTH
from batchfeed.service.intake import Intake
from batchfeed.service.reasons import Demand
from batchfeed.stores.base import Circumstances

# How long a fetch lets a window fill before it makes do with what is there.
LINGER_SECONDS = 0.1

Answer = TypeVar("Answer")


class QueueService(Intake):
    async def info(self) -> QueueInfo:
        async with self._call():
            status, identity = await self._store.status(bool(self._offers)), self.identity
            return QueueInfo(
                name=identity.name,
                container=identity.container,
                incarnation=identity.incarnation,
                spec=identity.spec,
                size=status.ready,
                held=status.held,
                bytes=status.nbytes,
                closed=status.closed,
                error=status.error,
                counters=status.counters,
                waiters=[
                    *(self._describe(status, place, ahead) for ahead, place in enumerate(self._offers.places)),
                    *(self._describe(status, place, ahead) for ahead, place in enumerate(self._demands.places)),
                ],
                producers=await self._store.named_producers(),
                consumers=status.consumers,
            )

    async def peek(self, recipe: Recipe) -> Batch:
        if recipe.spec.layout in ("padded", "sparse"):
            self._check_shapes_declared()
        async with self._call():
            return finish(await self._store.peek(recipe.spec.batch_size or 0), recipe)

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        async with self._call():
            await self._store.close(error[:MAX_ERROR_LENGTH] if error else None, cancel_pending_enqueues)
            if cancel_pending_enqueues:
                self._room.dismiss_all(self._offers, lambda: QueueClosed("a close cancelled this waiting enqueue"))
        await self._room.settled()

    async def delete(self) -> None:
        async with self._call():
            self.mark_deleted()
            await self._store.destroy()

    # Plain dequeues

    async def dequeue_one(self, wait: Wait) -> Record:
        return await self.deliver(None, wait, finish_one)

    async def dequeue(self, recipe: Recipe, wait: Wait) -> Batch:
        return await self.deliver(recipe.spec, wait, lambda records: finish(records, recipe))

    async def deliver(self, spec: BatchSpec | None, wait: Wait, build: Callable[[Records], Answer]) -> Answer:
        """Draw a batch, or with no spec one record. It is acknowledged once `build` has made an answer of it."""
        count, or_fewer = (1, False) if spec is None else (spec.batch_size or 0, spec.ending != "leave")
        async with self._call(settle=False):
            if spec is not None:
                self._check_shapes_declared()
            if count == 0:
                return build(await self._store.peek(0))
            await self._store.check_can_fill(count, bool(self._offers))
            with self._room.join(self._demands, Demand(count), wait) as place:
                while await place.turn():
                    if hold := await self._store.draw(count, or_fewer, bool(self._offers)):
                        break
                    await self._check_not_stalled(place.want)
                else:
                    raise DeadlineExceeded(f"timed out: {await self._reason(place)}")
                delivered = False
                try:
                    answer, delivered = build(hold.records), True
                finally:
                    await self._store.settle(hold, delivered)
            return answer

    # Consumers

    async def open_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        return (await self.put_consumer(consumer, spec, rank))[0]

    async def put_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> tuple[ConsumerInfo, bool]:
        """The consumer, and whether this call created it."""
        async with self._call():
            await self._check_consumer_can_work(spec)
            created = await self._store.open(consumer, spec, rank)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info, created

    async def consumer(self, consumer: str) -> ConsumerInfo:
        async with self._call():
            return await self._store.consumer(consumer)

    async def fetch(self, seat: Seat, fetch: Fetch, wait: Wait) -> Steps:
        async with self._call(settle=False):
            spec = await self._store.begin_fetch(seat, fetch)
            while (steps := await self._store.read(seat, fetch)) is None:
                await self._deal_in_turn(spec, seat, fetch, wait)
            return steps

    async def _deal_in_turn(self, spec: ConsumerSpec, seat: Seat, fetch: Fetch, wait: Wait) -> None:
        demand = Demand(spec.step_size, seat, fetch.prefetch)
        with self._room.join(self._demands, demand, wait, LINGER_SECONDS if spec.is_length_aware else 0) as place:
            self._room.changed(self._demands)  # With this trainer waiting too, the head may be stalled.
            while await place.turn():
                now = Circumstances(bool(self._offers), len(self._waiting_consumers()) - 1, not place.lingering)
                if await self._store.deal(seat, fetch, now):
                    self._send_back_fetches(seat.consumer)
                    return
                if not self._demands.due:
                    await self._check_not_stalled(demand)
            if place.timed_out:
                await self._store.ack(seat, None)
                raise DeadlineExceeded(f"timed out: {await self._reason(place)}")

    async def ack(self, seat: Seat, before: int | None) -> None:
        async with self._call(settle=False):
            await self._store.ack(seat, before)

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        async with self._call():
            await self._check_consumer_can_work(spec)
            await self._store.resume(consumer, state, spec, rank)
            self._send_back_fetches(consumer)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info

    async def delete_consumer(self, consumer: str) -> None:
        async with self._call():
            await self._store.leave(consumer)
            self._send_back_fetches(consumer)

    # Refusals

    def _check_shapes_declared(self) -> None:
        for form in self.forms:
            if form.shape is None:
                raise InvalidArgument(
                    f"component {form.name!r} has no declared shape, so records can only be dequeued one at a time",
                    component=form.name,
                )

    async def _check_consumer_can_work(self, spec: ConsumerSpec) -> None:
        self._check_shapes_declared()
        Recipe(spec, self.forms)
        await self._store.check_can_fill(spec.least_draw, bool(self._offers))

    async def _check_not_stalled(self, demand: Demand) -> None:
        if not await self._store.is_full(bool(self._offers)):
            return
        status = await self._store.status(bool(self._offers))
        if not status.sealed:
            waiting = (place.want for place in self._demands.places)
            if stalled := reasons.stall(self.identity.spec, status, demand, waiting):
                raise stalled
