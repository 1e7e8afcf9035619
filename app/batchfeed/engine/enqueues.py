"""An enqueue, from its arrival to its answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from batchfeed.engine import waiting
from batchfeed.engine.calls import Calls, PendingEnqueue
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.engine.waiting import CallerLeft, Place
from batchfeed.errors import BatchfeedError, DeadlineExceeded, PartlyAccepted, ResourceExhausted, Unavailable
from batchfeed.protocol import ProducerOffset, Wait, waiter_key
from batchfeed.records.records import Records
from batchfeed.schema.status import Enqueued
from batchfeed.stores.base import Undone
from batchfeed.transforms.checks import check_records

_PIECE_BYTES, _PIECE_RECORDS = 16 * 2**20, 2**13


class Enqueue:
    """One call. `position` says where the records stand among their producer's, so that a resend can be skipped."""

    def __init__(
        self, calls: Calls, reasons: WaitReasons, meters: Meters, position: ProducerOffset | None, wait: Wait
    ) -> None:
        self._store, self._calls, self._reasons, self._meters = calls.store, calls, reasons, meters
        self._position, self._wait, self._waiter = position, wait, wait.waiter or waiter_key()
        self._next_offset: int | None = None
        self._synced = 0, 0  # The records that were accepted and skipped as of the last sync.

    async def run(self, records: Records) -> Enqueued:
        """An error says how many records went in, and where the producer is to go on."""
        position = self._position
        pending = PendingEnqueue(len(records), position.producer if position else None)
        try:
            async with self._calls.call(settle=False), _arrival(self._calls, self._waiter) as before_close:
                check_records(records)
                await self._store.check_sizes(records)
                try:
                    if before_close and await self._adds_records(pending):
                        await self._append_in_turn(pending, records)
                    else:
                        await self._append(pending, records, None)  # The store skips them all, or refuses.
                except BatchfeedError as error:
                    self._next_offset = None
                    if position is not None and self._calls.refusal is None and not isinstance(error, Unavailable):
                        self._next_offset = (await self._store.producer(position.producer)).next_offset
                    raise
        except Undone as error:
            offsets = {"next_offset": position.offset + sum(self._synced)} if position else {}
            raise ResourceExhausted(str(error), accepted=self._synced[0], **offsets) from None
        except BatchfeedError as error:
            error.details.setdefault("accepted", pending.accepted)  # A store that cannot tell has already set None.
            if self._next_offset is not None:
                error.details |= {"skipped": pending.skipped, "next_offset": self._next_offset}
            raise
        skipped = pending.skipped if position else None
        return Enqueued(accepted=pending.accepted, skipped=skipped, next_offset=self._next_offset)

    async def _adds_records(self, pending: PendingEnqueue) -> bool:
        """An empty enqueue, or a resend of records that are all stored, need not wait behind others."""
        if (position := self._position) is not None and self._calls.enqueues.places:
            return position.offset + pending.count > (await self._store.producer(position.producer)).next_offset
        return pending.count > 0

    async def _append_in_turn(self, pending: PendingEnqueue, records: Records) -> None:
        with self._calls.room.join(self._calls.enqueues, pending, self._wait) as place:
            while await self._next_turn(place):
                await self._append_in_pieces(pending, records)
                if pending.done == pending.count:
                    place.will_return = self._wait.more
                    return
                await self._sync(pending)
                self._calls.retry_draws()  # If a record does not fit, the waiting trainers may be stalled.
            reason = await self._reasons.of(place)
        if pending.accepted:
            raise PartlyAccepted(f"timed out after {pending.accepted} of {pending.count} records went in: {reason}")
        raise DeadlineExceeded(f"timed out: {reason}")

    async def _next_turn(self, place: Place[PendingEnqueue]) -> bool:
        try:
            return await place.turn()
        except CallerLeft:
            # The connection may only have been cut, and without its place a closed queue would refuse the resend.
            # A caller whose answer was overdue has hung up on a paused server, which may yet read a close.
            is_overdue = place in place.line.expired
            place.will_return = self._wait.keep_place and (is_overdue or await self._store.is_closed())
            raise

    async def _append_in_pieces(self, pending: PendingEnqueue, records: Records) -> None:
        """Storing a large enqueue takes long, so other queues are served between its pieces. It keeps its turn."""
        for piece in records.slice(pending.done, pending.count).split(_PIECE_BYTES, _PIECE_RECORDS):
            end = pending.done + len(piece)
            await self._append(pending, piece, self._waiter)
            if pending.done < end or end == pending.count:
                return
            await self._sync(pending)
            await asyncio.sleep(0)
            self._calls.raise_if_refused()

    async def _append(self, pending: PendingEnqueue, records: Records, waiter: str | None) -> None:
        """Give the store the `records` that follow those which are done. It takes as many as it has room for."""
        position = self._position and self._position._replace(offset=self._position.offset + pending.done)
        appended = await self._store.append(records, position, waiter)
        self._meters.enqueued(records, appended.skipped, appended.accepted, pending.producer)
        self._next_offset = appended.next_offset
        pending.accepted += appended.accepted
        pending.skipped += appended.skipped

    async def _sync(self, pending: PendingEnqueue) -> None:
        await self._store.sync()
        self._synced = pending.accepted, pending.skipped


@asynccontextmanager
async def expect_enqueue(calls: Calls, waiter: str, keep_place: bool) -> AsyncIterator[None]:
    """Count an enqueue as waiting while its body is still being read, so that a close meanwhile does not refuse it."""
    async with _arrival(calls, waiter) as before_close:
        with calls.room.expect(calls.enqueues, waiter, keep_place) if before_close else nullcontext():
            yield


@asynccontextmanager
async def _arrival(calls: Calls, waiter: str) -> AsyncIterator[bool]:
    """Tell the store that an enqueue is in progress. Gives whether it came before any close."""
    try:
        before_close = await calls.store.arrive(waiter, calls.enqueues.has(waiter))
    except Undone:
        before_close = False  # Appending will meet this error again, and report it with the counts.
    try:
        yield before_close
    finally:
        if before_close:
            await calls.store.depart(waiter, waiting.KEEP_PLACE_SECONDS if calls.enqueues.has(waiter) else 0)
