"""What all calls on one queue share: its store, its two lines of waiters, and the reasons why they wait."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence, Set
from contextlib import asynccontextmanager, contextmanager

from batchfeed.batching.batch_format import BatchFormats
from batchfeed.engine import wait_reasons
from batchfeed.engine.leases import LeaseTimer
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.stall_watch import StallWatch, Watches
from batchfeed.engine.wait_reasons import Demand, Offer
from batchfeed.engine.waiting import Line, Place, WaitingRoom
from batchfeed.errors import BatchfeedError, NotFound
from batchfeed.protocol import Identity
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.queue import resolve_components
from batchfeed.schema.status import WaiterInfo
from batchfeed.stores.base import Listeners, Status, Store, Undone

MAX_ERROR_LENGTH = 2000
_CROWD, _CROWD_SECONDS = 100, 5.0


class QueueCalls:
    def __init__(self, store: Store, on_delete: Callable[[], object], watches: Watches) -> None:
        self.identity: Identity = store.identity
        self.components: Sequence[ResolvedComponent] = resolve_components(store.identity.spec)
        self.batch_formats = BatchFormats()
        self._store = store
        self._on_delete = on_delete
        self._offers: Line[Offer] = Line()
        self._demands: Line[Demand] = Line()
        self._room = WaitingRoom(self._offers, self._demands, clock=store.clock)
        self.meters = Meters(self.components, self._demands.waits, self._offers.waits)
        self.leases = LeaseTimer(store, self._waiting_consumers)
        self._stalls = StallWatch(store, self._room, self._offers, self._demands, watches)
        self._fetches: dict[str, list[Place[Demand]]] = {}
        self._roster: wait_reasons.Roster | None = None
        self._refusal: Callable[[], BatchfeedError] | None = None
        store.listeners = Listeners(
            changed=self._changed,
            consumer_moved=self._send_back_fetches,
            undone=lambda cause: self._dismiss_all(lambda: Undone(cause)),
            deleted=self.mark_deleted,
        )

    def _changed(self) -> None:
        self._stalls.queue_changed()
        self._room.changed()

    def mark_deleted(self) -> None:
        name = self.identity.name
        self.refuse_all(lambda: NotFound(f"queue {name!r} was deleted"))
        self._on_delete()

    def refuse_all(self, error: Callable[[], BatchfeedError]) -> None:
        """Wake every waiter with an error, and give the same to every later call."""
        self._refusal = error
        self.leases.stop()
        self._stalls.stop()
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

    @contextmanager
    def _as_fetch(self, consumer: str, place: Place[Demand]) -> Iterator[None]:
        """Waiting fetches are also kept by consumer, so that none of them has to walk a long line."""
        self._fetches.setdefault(consumer, []).append(place)
        try:
            yield
        finally:
            self._fetches[consumer].remove(place)
            if not self._fetches[consumer]:
                del self._fetches[consumer]

    def _send_back_fetches(self, consumer: str) -> None:
        """The consumer has changed, so its waiting ranks look again, wherever they are in line."""
        for place in self._fetches.get(consumer, ()):
            place.dismiss()

    def _waiting_consumers(self) -> Set[str]:
        return self._fetches.keys()

    async def _reason(self, place: Place[Offer] | Place[Demand]) -> str:
        """A status describes every consumer, so the timeouts of a crowd share one."""
        roster = self._roster
        if roster and len(self._fetches) >= _CROWD and time.monotonic() - roster.since < _CROWD_SECONDS:
            return self._describe(roster.status, place, place.ahead).reason
        return self._describe(await self._stalls.status(), place, place.ahead).reason

    def _describe(self, status: Status, place: Place[Offer] | Place[Demand], ahead: int) -> WaiterInfo:
        want, spec, seconds = place.want, self.identity.spec, round(time.monotonic() - place.since, 3)
        if isinstance(want, Offer):
            reason = wait_reasons.why_offer_waits(spec, status, want, ahead)
            return WaiterInfo(operation="enqueue", id=want.producer, seconds=seconds, reason=reason)
        if self._roster is None or self._roster.status is not status:
            self._roster = wait_reasons.Roster(status)
        reason = wait_reasons.why_demand_waits(spec, self._roster, want, ahead, bool(self._offers))
        if want.consumer_rank is None:
            return WaiterInfo(operation="dequeue", id=None, seconds=seconds, reason=reason)
        return WaiterInfo(operation="fetch", id=want.consumer_rank.consumer, seconds=seconds, reason=reason)
