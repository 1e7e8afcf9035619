"""The producers' half of a queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from batchfeed.engine.calls import MAX_ERROR_LENGTH, QueueCalls
from batchfeed.engine.wait_reasons import Offer
from batchfeed.engine.waiting import KEEP_PLACE_SECONDS, CallerLeft, Place
from batchfeed.errors import (
    BatchfeedError,
    DeadlineExceeded,
    PartlyAccepted,
    QueueClosed,
    ResourceExhausted,
    Unavailable,
)
from batchfeed.protocol import ProducerOffset, Wait, waiter_key
from batchfeed.records.records import Records
from batchfeed.schema.status import Enqueued, ProducerInfo
from batchfeed.stores.base import Undone
from batchfeed.transforms.checks import check_records

_PIECE_BYTES, _PIECE_RECORDS = 16 * 2**20, 2**13


class Intake(QueueCalls):
    @asynccontextmanager
    async def expect_enqueue(self, waiter: str, keep_place: bool) -> AsyncIterator[None]:
        """An enqueue whose body has yet to be read is already waiting, as far as a close is concerned."""
        async with self._present(waiter) as in_time:
            with self._room.expect(self._offers, waiter, keep_place) if in_time else nullcontext():
                yield

    @asynccontextmanager
    async def _present(self, waiter: str) -> AsyncIterator[bool]:
        """Whether the enqueue has come before any close."""
        try:
            in_time = await self._store.arrive(waiter, self._offers.has(waiter))
        except Undone:
            in_time = False  # The enqueue itself will meet this error, and report it properly.
        try:
            yield in_time
        finally:
            if in_time:
                await self._store.depart(waiter, KEEP_PLACE_SECONDS if self._offers.has(waiter) else 0)

    async def enqueue(self, records: Records, position: ProducerOffset | None, wait: Wait) -> Enqueued:
        offer = Offer(len(records), position.producer if position else None)
        waiter = wait.waiter or waiter_key()
        try:
            async with self._call(settle=False), self._present(waiter) as in_time:
                check_records(records)
                await self._store.check_sizes(records)
                try:
                    if in_time and await self._needs_a_turn(offer, position):
                        await self._append_in_turn(offer, records, position, wait, waiter)
                    else:
                        await self._append(offer, records, position, None)
                except BatchfeedError as error:
                    offer.next_offset = None
                    if position is not None and self._refusal is None and not isinstance(error, Unavailable):
                        offer.next_offset = (await self._store.producer(position.producer)).next_offset
                    raise
        except Undone as error:
            offsets = {"next_offset": position.offset + sum(offer.safe)} if position else {}
            raise ResourceExhausted(str(error), accepted=offer.safe[0], **offsets) from None
        except BatchfeedError as error:
            error.details.setdefault("accepted", offer.accepted)  # A store that is in doubt has said so.
            if offer.next_offset is not None:
                error.details |= {"skipped": offer.skipped, "next_offset": offer.next_offset}
            raise
        return Enqueued(
            accepted=offer.accepted, skipped=offer.skipped if position else None, next_offset=offer.next_offset
        )

    async def _needs_a_turn(self, offer: Offer, position: ProducerOffset | None) -> bool:
        """An enqueue that adds nothing does not stand in line for it."""
        if position is not None and self._offers.places:
            return position.offset + offer.count > (await self._store.producer(position.producer)).next_offset
        return offer.count > 0

    async def _append_in_turn(
        self, offer: Offer, records: Records, position: ProducerOffset | None, wait: Wait, waiter: str
    ) -> None:
        with self._room.join(self._offers, offer, wait) as place:
            while await self._next_turn(place, wait):
                await self._append_in_pieces(offer, records, position, waiter)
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

    async def _append_in_pieces(
        self, offer: Offer, records: Records, position: ProducerOffset | None, waiter: str
    ) -> None:
        """Storing a large enqueue takes long, so other queues are served in between. This one's turn is kept."""
        for piece in records.slice(offer.done, offer.count).split(_PIECE_BYTES, _PIECE_RECORDS):
            end = offer.done + len(piece)
            await self._append(offer, piece, position, waiter)
            if offer.done < end or end == offer.count:
                return
            await self._store.sync()
            offer.safe = offer.accepted, offer.skipped
            await asyncio.sleep(0)
            if self._refusal is not None:
                raise self._refusal()

    async def _next_turn(self, place: Place[Offer], wait: Wait) -> bool:
        try:
            return await place.turn()
        except CallerLeft:
            # Its connection may only have been cut, and a closed queue would refuse the resend as new. One whose
            # answer was overdue hung up on a paused server, where a close may lie unread too.
            place.will_return = wait.keep_place and (place in place.line.expired or await self._store.is_closed())
            raise

    async def _append(
        self, offer: Offer, records: Records, position: ProducerOffset | None, waiter: str | None
    ) -> None:
        """`records` go on from where the offer has got to."""
        rest = position._replace(offset=position.offset + offer.done) if position else None
        appended = await self._store.append(records, rest, waiter)
        self.meters.enqueued(records, appended.skipped, appended.accepted, offer.producer)
        offer.next_offset = appended.next_offset
        offer.accepted += appended.accepted
        offer.skipped += appended.skipped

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
