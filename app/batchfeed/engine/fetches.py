"""Fetches: a rank reads steps of its consumer, and waits in line to deal them if no other rank has yet."""

from batchfeed.engine.calls import PendingDraw, ReadCalls
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.state.dealing import DealConditions
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.engine.waiting import CallerLeft, Place
from batchfeed.protocol import ConsumerRank, Fetch, Wait, process_of
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.loop import LoopReport
from batchfeed.transforms.checks import check_runnable

# How long a fetch lets a window fill before it makes do with what is there.
LINGER_SECONDS = 0.1


class Fetches:
    def __init__(
        self, calls: ReadCalls, fitter: Fitter, stalls: StallWatch, reasons: WaitReasons, meters: Meters
    ) -> None:
        self._store, self._calls, self._fitter = calls.store, calls, fitter
        self._stalls, self._reasons, self._meters = stalls, reasons, meters

    async def fetch(self, rank: ConsumerRank, fetch: Fetch, to_collate: bool, wait: Wait) -> DealtSteps:
        store = self._store
        async with self._calls.call(settle=False):
            rank = store.numbered(rank)
            spec = store.begin_fetch(rank, fetch)
            self._meters.heard(rank, fetch.report, loop_waits=not fetch.prefetch)
            self._stalls.ranks.asked(rank, fetch.step, process_of(wait.waiter))
            fitter = self._fitter.needed_for(spec)
            if to_collate and spec.layout != "raw":
                check_runnable(store.queue.core.entry_format.components, bool(spec.training))
            while (steps := store.read(rank, fetch)) is None:
                try:
                    await self._deal_in_turn(rank, fetch, spec, fitter, wait)
                except CallerLeft:
                    store.ack(rank, None)  # This renews the lease: the connection may only have been cut.
                    raise
            self._stalls.ranks.moved(rank)
            self._meters.fetched(rank, fetch, steps)
            return steps

    async def _deal_in_turn(
        self, rank: ConsumerRank, fetch: Fetch, spec: ConsumerSpec, fitter: Fitter | None, wait: Wait
    ) -> None:
        """Returns once the step is dealt, or the consumer has changed in another way."""
        calls, draw = self._calls, PendingDraw(spec.step_size, rank, fetch.prefetch, fitter)
        linger = LINGER_SECONDS if spec.is_length_aware else 0
        with calls.room.join(calls.draws, draw, wait, linger) as place, calls.waiting_fetch(rank.consumer, place):
            calls.retry_draws()  # Now that this trainer waits too, the first in line may be stalled.
            while await place.turn():
                has_statistics = fitter is None or await fitter.advance(calls.enqueues_waiting)
                floor = self._store.default_floor(spec, calls.enqueues_waiting)
                if has_statistics and self._deal(rank, fetch, floor, hurry=not place.lingering):
                    return
                if floor:  # It sinks by itself, so this wait is no stall.
                    place.retry_in(self._store.queue.default_floor_may_sink_in)
                elif not calls.draws.due:
                    self._stalls.check(draw)
            if place.timed_out:
                self._store.ack(rank, None)
                if wait.keep_place or not self._deal_below_floor(place, rank, fetch, spec):
                    raise self._reasons.timeout(place)

    def _deal(self, rank: ConsumerRank, fetch: Fetch, default_floor: int, hurry: bool) -> bool:
        calls = self._calls
        now = DealConditions(
            calls.enqueues_waiting,
            len(calls.waiting_consumers) - 1,
            hurry,
            default_floor,
            next_enqueue=calls.queue.next_enqueue,
        )
        if dealt := self._store.deal(rank, fetch, now):
            calls.wake_fetches(rank.consumer)
        return dealt

    def _deal_below_floor(
        self, place: Place[PendingDraw], rank: ConsumerRank, fetch: Fetch, spec: ConsumerSpec
    ) -> bool:
        """A trainer whose time is up gets what the default floor keeps back, if earlier calls are left enough."""
        draw, earlier = place.call, sum(other.call.count for other in place.line.places[: place.ahead])
        has_statistics = draw.fitter is None or draw.fitter.is_fitted
        if draw.prefetch or not has_statistics or not self._store.default_floor(spec, self._calls.enqueues_waiting):
            return False
        return self._deal(rank, fetch, default_floor=earlier, hurry=True)

    async def ack(self, rank: ConsumerRank, before: int | None, report: LoopReport | None) -> None:
        async with self._calls.call(settle=False):
            rank = self._store.numbered(rank)
            self._store.ack(rank, before)
            if before is not None:
                self._stalls.ranks.moved(rank)
            self._meters.acked(rank, before)
            self._meters.heard(rank, report)
