"""The one awaitable queue. It waits, explains and finishes; the store does the rest."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

from batchfeed.batching.finish import finish, finish_one
from batchfeed.batching.recipe import Recipe
from batchfeed.errors import (
    BatchfeedError,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    PartlyAccepted,
    QueueClosed,
    ResourceExhausted,
)
from batchfeed.protocol import Fetch, Identity, Origin, Seat, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.component import Form
from batchfeed.schema.queue import forms_of
from batchfeed.schema.status import ConsumerInfo, Enqueued, ProducerInfo, QueueInfo, WaiterInfo
from batchfeed.service import reasons
from batchfeed.service.leases import LeaseTimer
from batchfeed.service.reasons import Demand, LastEnqueue, Offer
from batchfeed.service.waiting import CallerLeft, Line, Place, WaitingRoom
from batchfeed.stores.base import Circumstances, Status, Store, Undone

MAX_ERROR_LENGTH = 2000
# How long a fetch lets a window fill before it makes do with what is there.
LINGER_SECONDS = 0.1

Answer = TypeVar("Answer")


class QueueService:
    def __init__(self, store: Store, on_delete: Callable[[], object]) -> None:
        self.identity: Identity = store.identity
        self.forms: Sequence[Form] = forms_of(store.identity.spec)
        self._store = store
        self._on_delete = on_delete
        self._offers: Line[Offer] = Line()
        self._demands: Line[Demand] = Line()
        self._room = WaitingRoom(self._offers, self._demands)
        self.leases = LeaseTimer(store, self._waiting_consumers)
        self._last_enqueue: LastEnqueue | None = None
        self._refusal: Callable[[], BatchfeedError] | None = None
        store.on_change = self._room.changed
        store.on_undo = lambda cause: self._dismiss_all(lambda: Undone(cause))

    def refuse_all(self, error: Callable[[], BatchfeedError]) -> None:
        """Wake every waiter with an error, and give the same to every later call."""
        self._refusal = error
        self.leases.stop()
        self._dismiss_all(error)

    def _dismiss_all(self, error: Callable[[], BatchfeedError]) -> None:
        self._room.dismiss_all(self._offers, error)
        self._room.dismiss_all(self._demands, error)

    @asynccontextmanager
    async def _call(self, *, settle: bool = True) -> AsyncIterator[None]:
        """No answer, not even an error, leaves before what it tells of is safe.

        A block must not suspend after a change, except in line: `sync` would miss an undoing in between.
        """
        if settle:
            await self._room.settled()
        if self._refusal is not None:
            raise self._refusal()
        try:
            yield
        except BatchfeedError:
            await self._store.sync()
            raise
        await self._store.sync()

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
            await self._store.close(error[:MAX_ERROR_LENGTH] if error else None)
            if cancel_pending_enqueues:
                self._room.dismiss_all(self._offers, lambda: QueueClosed("a close cancelled this waiting enqueue"))
        await self._room.settled()

    async def delete(self) -> None:
        async with self._call():
            name = self.identity.name
            self.refuse_all(lambda: NotFound(f"queue {name!r} was deleted"))
            self._on_delete()
            await self._store.destroy()

    # Producers

    @asynccontextmanager
    async def expect_enqueue(self, waiter: str, keep_place: bool) -> AsyncIterator[None]:
        """An enqueue whose body has yet to be read is already waiting, as far as a close is concerned."""
        too_late = not self._offers.has(waiter) and await self._is_closed()
        with nullcontext() if too_late else self._room.expect(self._offers, waiter, keep_place):
            yield

    async def _is_closed(self) -> bool:
        try:
            return await self._store.is_closed()
        except Undone:
            return True  # The enqueue itself will meet this error, and report it properly.

    async def enqueue(self, records: Records, origin: Origin | None, wait: Wait) -> Enqueued:
        offer = Offer(len(records), origin.producer if origin else None)
        next_offset = None
        try:
            async with self._call(settle=False):
                await self._store.check_sizes(records)
                try:
                    if await self._needs_a_turn(offer, origin, wait):
                        await self._append_in_turn(offer, records, origin, wait)
                    else:
                        await self._append(offer, records, origin, came_before_close=False)
                finally:
                    if origin is not None and self._refusal is None:
                        next_offset = (await self._store.producer(origin.producer)).next_offset
        except Undone as error:
            offsets = {"next_offset": origin.offset + sum(offer.safe)} if origin else {}
            raise ResourceExhausted(str(error), accepted=offer.safe[0], **offsets) from None
        except BatchfeedError as error:
            error.details["accepted"] = offer.accepted
            if next_offset is not None:
                error.details |= {"skipped": offer.skipped, "next_offset": next_offset}
            raise
        return Enqueued(accepted=offer.accepted, skipped=offer.skipped if origin else None, next_offset=next_offset)

    async def _needs_a_turn(self, offer: Offer, origin: Origin | None, wait: Wait) -> bool:
        """An enqueue that adds nothing, or that will be refused, does not stand in line for it."""
        if await self._store.is_closed() and not self._offers.has(wait.waiter):
            return False
        if origin is not None and self._offers.places:
            return origin.offset + offer.count > (await self._store.producer(origin.producer)).next_offset
        return offer.count > 0

    async def _append_in_turn(self, offer: Offer, records: Records, origin: Origin | None, wait: Wait) -> None:
        with self._room.join(self._offers, offer, wait) as place:
            while await self._next_turn(place, wait):
                await self._append(offer, records, origin, came_before_close=True)
                if offer.done == offer.count:
                    place.will_return = wait.more
                    return
                await self._store.sync()
                offer.safe = offer.accepted, offer.skipped
                self._room.changed(self._demands)  # A record that does not fit may mean that they are stalled.
            reason = await self._reason(place)
        if offer.accepted:
            raise PartlyAccepted(f"timed out after {offer.accepted} of {offer.count} records went in: {reason}")
        raise DeadlineExceeded(f"timed out: {reason}")

    async def _next_turn(self, place: Place[Offer], wait: Wait) -> bool:
        try:
            return await place.turn()
        except CallerLeft:
            # Its connection may only have been cut, and a closed queue would refuse the resend as new.
            place.will_return = wait.keep_place and await self._store.is_closed()
            raise

    async def _append(self, offer: Offer, records: Records, origin: Origin | None, came_before_close: bool) -> None:
        rest = replace(origin, offset=origin.offset + offer.done) if origin else None
        appended = await self._store.append(records.slice(offer.done, offer.count), rest, came_before_close)
        offer.accepted += appended.accepted
        offer.skipped += appended.skipped
        if appended.accepted:
            self._last_enqueue = LastEnqueue(time.monotonic(), offer.producer)

    async def producer(self, producer: str) -> ProducerInfo:
        async with self._call():
            return await self._store.producer(producer)

    async def claim_producer(self, producer: str, writer: str) -> ProducerInfo:
        async with self._call():
            await self._store.claim(producer, writer)
            return await self._store.producer(producer)

    async def finish_producer(self, producer: str) -> ProducerInfo:
        async with self._call():
            await self._store.finish(producer)
            for place in self._offers.places:
                if place.want.producer == producer:
                    place.dismiss(QueueClosed(f"producer {producer!r} finished while this enqueue was waiting"))
            return await self._store.producer(producer)

    async def report_error(self, producer: str, error: str) -> None:
        async with self._call():
            await self._store.report(producer, error[:MAX_ERROR_LENGTH])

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

    def _send_back_fetches(self, consumer: str) -> None:
        """The consumer has changed, so its waiting ranks look again, wherever they are in line."""
        for place in self._demands.places:
            if place.want.seat is not None and place.want.seat.consumer == consumer:
                place.dismiss()

    def _waiting_consumers(self) -> set[str]:
        return {place.want.seat.consumer for place in self._demands.places if place.want.seat is not None}

    # Refusals and reasons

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
        if self._offers or not status.closed:
            waiting = (place.want for place in self._demands.places)
            if stalled := reasons.stall(self.identity.spec, status, demand, waiting):
                raise stalled

    async def _reason(self, place: Place[Offer] | Place[Demand]) -> str:
        return self._describe(await self._store.status(bool(self._offers)), place, place.ahead).reason

    def _describe(self, status: Status, place: Place[Offer] | Place[Demand], ahead: int) -> WaiterInfo:
        want, spec, seconds = place.want, self.identity.spec, round(time.monotonic() - place.since, 3)
        if isinstance(want, Offer):
            reason = reasons.why_offer_waits(spec, status, want, ahead)
            return WaiterInfo(operation="enqueue", id=want.producer, seconds=seconds, reason=reason)
        reason = reasons.why_demand_waits(spec, status, want, ahead, self._last_enqueue)
        if want.seat is None:
            return WaiterInfo(operation="dequeue", id=None, seconds=seconds, reason=reason)
        return WaiterInfo(operation="fetch", id=want.seat.consumer, seconds=seconds, reason=reason)
