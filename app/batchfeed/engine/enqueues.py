"""An enqueue at the queue's owner, from its arrival to its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np

from batchfeed.clock import Alarm
from batchfeed.core import rules
from batchfeed.core.entries import Entries, weigh
from batchfeed.engine.calls import Calls, PendingEnqueue
from batchfeed.engine.waiting import CallerLeft, Place
from batchfeed.errors import BatchfeedError, DeadlineExceeded, PartlyAccepted, ResourceExhausted, Unavailable
from batchfeed.protocol import ProducerOffset, Wait, waiter_key
from batchfeed.schema.status import Enqueued
from batchfeed.storage.log.base import Undone
from batchfeed.storage.payloads.base import Locations

# Puts the payloads of the records from `start` to `stop`. It runs at the server that has received them.
Put = Callable[[int, int], Awaitable[Locations]]

_PIECE_BYTES, _PIECE_RECORDS = 16 * 2**20, 2**13
# Others share a remote store, and it frees memory in its own time, so no change here says that it has room again.
FULL_STORE_SECONDS = 0.2


class Enqueue:
    """One call. `position` says where the records stand among their producer's, so that a resend can be skipped."""

    def __init__(
        self,
        calls: Calls,
        reason_of: Callable[[Place[PendingEnqueue]], str],
        on_appended: Callable[[Entries, str | None], None],
        entries: Entries,
        put: Put,
        position: ProducerOffset | None,
        wait: Wait,
    ) -> None:
        self._store, self._calls, self._reason_of, self._on_appended = calls.store, calls, reason_of, on_appended
        self._entries, self._put, self._position, self._wait = entries, put, position, wait
        self._pending = PendingEnqueue(len(entries), position.producer if position else None)
        self._synced = 0, 0  # The records that were accepted and skipped as of the last sync.
        self._put_until = 0  # The records from `pending.done` up to this one have their payloads put.
        self._putting = ExitStack()

    async def run(self) -> Enqueued:
        """An error says how many records went in, and where the producer is to go on."""
        position, pending, next_offset = self._position, self._pending, None
        try:
            async with self._calls.call(settle=False):
                try:
                    await self._append_all()
                finally:
                    self._free_unused()
                    next_offset = self._store.core.producers.offset(position.producer) if position else None
        except Undone as error:
            offsets = {"next_offset": position.offset + sum(self._synced)} if position else {}
            raise ResourceExhausted(str(error), accepted=self._synced[0], **offsets) from None
        except BatchfeedError as error:
            is_unknown = self._store.failure is not None and pending.accepted > self._synced[0]
            error.details["accepted"] = None if is_unknown and isinstance(error, Unavailable) else pending.accepted
            if next_offset is not None and self._calls.refusal is None and not isinstance(error, Unavailable):
                error.details |= {"skipped": pending.skipped, "next_offset": next_offset}
            raise
        skipped = pending.skipped if position else None
        return Enqueued(accepted=pending.accepted, skipped=skipped, next_offset=next_offset)

    async def _append_all(self) -> None:
        calls, pending, wait = self._calls, self._pending, self._wait
        if not self._store.core.closed:  # Before the line, in which the mix itself usually waits for room.
            self._store.core.producers.check_not_beside_mix(pending.producer)
        self._store.limits.check_each_fits(self._entries["size"])
        if self._store.payloads.is_remote and self._adds_records():
            waiter = wait.waiter or waiter_key()
            with expect_enqueue(calls, waiter, wait.keep_place):
                await self._put_ahead()
                if calls.came_before_close(waiter):
                    return await self._append_in_turn()
        elif calls.came_before_close(wait.waiter) and self._adds_records():
            return await self._append_in_turn()
        return await self._append(pending.count, came_before_close=False)  # The store skips them all, or refuses.

    @property
    def _already_stored(self) -> int:
        position = self._position
        return max(0, self._store.core.producers.offset(position.producer) - position.offset) if position else 0

    def _adds_records(self) -> bool:
        """An enqueue need not wait behind others if the queue has all its records, and its producer's before them."""
        position, count = self._position, self._pending.count
        return position.offset + count > self._store.core.producers.offset(position.producer) if position else count > 0

    async def _put_ahead(self) -> None:
        """Write to a remote store before the turn, so that callers do it side by side. A producer keeps its order."""
        calls, producer = self._calls, self._pending.producer
        earlier, own = calls.putting_ahead.get(producer), asyncio.Event()
        calls.putting_ahead[producer] = own
        try:
            if not calls.enqueues.places and not self._already_stored and not self._store.core.closed:
                fitting = self._store.limits.room_for(self._entries["size"][: rules.room(self._store.core)])
                await self._put_up_to(fitting)
            if earlier is not None and producer is not None:
                await earlier.wait()
            calls.raise_if_refused()
        finally:
            own.set()
            if calls.putting_ahead.get(producer) is own:
                del calls.putting_ahead[producer]

    async def _append_in_turn(self) -> None:
        pending, calls = self._pending, self._calls
        with calls.room.join(calls.enqueues, pending, self._wait) as place:
            while await self._next_turn(place):
                await self._append_in_pieces()
                if pending.done == pending.count:
                    place.will_return = self._wait.more
                    return
                self._free_unused()
                await self._sync()
                calls.retry_draws()  # If a record does not fit, the waiting trainers may be stalled.
                if self._store.is_storage_full:
                    Alarm(FULL_STORE_SECONDS, calls.retry_enqueues)
            reason = self._reason_of(place)
        if pending.accepted:
            raise PartlyAccepted(f"timed out after {pending.accepted} of {pending.count} records went in: {reason}")
        raise DeadlineExceeded(f"timed out: {reason}")

    async def _next_turn(self, place: Place[PendingEnqueue]) -> bool:
        try:
            return await place.turn()
        except CallerLeft:
            # The connection may only have been cut, and without its place a closed queue would refuse the resend.
            # A caller whose answer was overdue has hung up on a paused server, which may yet read a close.
            place.will_return = self._wait.keep_place and (place in place.line.expired or self._store.core.closed)
            raise

    async def _append_in_pieces(self) -> None:
        """Storing a large enqueue takes long, so other queues are served between its pieces. It keeps its turn."""
        pending = self._pending
        while True:
            piece = self._entries[pending.done : pending.done + _PIECE_RECORDS]
            count = len(piece)
            if weigh(piece) > _PIECE_BYTES:
                count = max(1, int(np.searchsorted(np.cumsum(piece["size"]), _PIECE_BYTES, "right")))
            await self._append(stop := pending.done + count, came_before_close=True)
            if pending.done < stop or stop == pending.count:
                return
            await self._sync()
            await asyncio.sleep(0)
            self._calls.raise_if_refused()

    async def _append(self, stop: int, came_before_close: bool) -> None:
        """Add as many of the records before `stop` as there is room for."""
        pending, room = self._pending, self._admit(stop, came_before_close)
        await self._put_up_to(pending.done + room)
        if room and self._store.payloads.is_remote:
            room = self._admit(stop, came_before_close)  # The producer may have been taken over meanwhile.
        if len(entries := self._entries[pending.done : min(pending.done + room, self._put_until)]):
            self._store.append(entries, pending.producer)
            self._on_appended(entries, pending.producer)
            pending.accepted += len(entries)

    def _admit(self, stop: int, came_before_close: bool) -> int:
        """Skip the records that the queue has had, and give the room for the rest."""
        pending = self._pending
        position = self._position and self._position._replace(offset=self._position.offset + pending.done)
        skipped, room = self._store.admit(self._entries[pending.done : stop], position, came_before_close)
        self._free_before(pending.done + skipped)
        pending.skipped += skipped
        return room

    async def _put_up_to(self, stop: int) -> None:
        if (start := max(self._put_until, self._pending.done)) < stop:
            if self._store.payloads.is_remote:
                self._putting.enter_context(self._store.putting())
            locations = await self._put(start, stop)
            self._put_until = start + len(locations)
            self._entries["location"][start : self._put_until] = locations
            self._store.is_storage_full = self._put_until < stop

    def _free_before(self, stop: int) -> None:
        if len(unused := self._entries[self._pending.done : min(stop, self._put_until)]):
            self._store.payloads.free(unused.copy())

    def _free_unused(self) -> None:
        """An enqueue that waits for room has nothing in the storage, so that those ahead of it can use all of it."""
        self._free_before(self._put_until)
        self._put_until = 0
        self._putting.close()

    async def _sync(self) -> None:
        await self._store.sync()
        self._synced = self._pending.accepted, self._pending.skipped


@contextmanager
def expect_enqueue(calls: Calls, waiter: str, keep_place: bool) -> Iterator[None]:
    """Count an enqueue as waiting before it can join the line, so that a close meanwhile does not refuse it."""
    with calls.room.expect(calls.enqueues, waiter, keep_place) if calls.came_before_close(waiter) else nullcontext():
        yield
