"""Plain dequeues, which need no consumer: records are drawn, held while the answer is built, and then acknowledged."""

from collections.abc import Awaitable, Callable

from batchfeed.core import rules
from batchfeed.core.entries import Entries
from batchfeed.engine.calls import PendingDraw, ReadCalls
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.engine.waiting import Place
from batchfeed.protocol import Wait
from batchfeed.schema.batch import BatchSpec

# Reads the records and builds the answer, at the server that the caller has asked. If it raises, the records go back.
Build = Callable[[Entries], Awaitable[None]]


class Dequeues:
    def __init__(
        self, calls: ReadCalls, fitter: Fitter, stalls: StallWatch, reasons: WaitReasons, meters: Meters
    ) -> None:
        self._store, self._calls, self._fitter = calls.store, calls, fitter
        self._stalls, self._reasons, self._meters = stalls, reasons, meters

    async def dequeue(self, spec: BatchSpec, build: Build, wait: Wait) -> None:
        store, calls = self._store, self._calls
        count, or_fewer = (1, False) if spec.batch_size is None else (spec.batch_size, spec.ending != "leave")
        async with calls.call(settle=False):
            if count == 0:
                return await build(store.peek(0))
            rules.check_can_fill(store.core, count, calls.enqueues_waiting)
            draw = PendingDraw(count, fitter=self._fitter.needed_for(spec))
            with calls.room.join(calls.draws, draw, wait) as place:
                while await place.turn():
                    has_statistics = draw.fitter is None or await draw.fitter.advance(calls.enqueues_waiting)
                    floor = store.dequeue_floor(count, calls.enqueues_waiting)
                    if has_statistics and (drawn := store.draw(count, or_fewer, calls.enqueues_waiting, floor)):
                        break
                    if floor:  # It sinks by itself, so this wait is no stall.
                        place.retry_in(store.queue.default_floor_may_sink_in)
                    else:
                        self._stalls.check(draw)
                else:
                    if not (drawn := self._draw_below_floor(place, or_fewer, wait)):
                        raise self._reasons.timeout(place)
            (hold, entries), delivered = drawn, False
            try:
                await build(entries)
                calls.raise_if_refused()
                delivered = True
            finally:
                if store.queue.failure is None and store.exists:
                    store.settle(hold, delivered, spec)
            return self._meters.dequeued(entries, spec)

    def _draw_below_floor(self, place: Place[PendingDraw], or_fewer: bool, wait: Wait) -> tuple[int, Entries] | None:
        """A caller whose time is up gets what the default floor keeps back, if earlier calls are left enough."""
        draw, enqueues_waiting = place.call, self._calls.enqueues_waiting
        has_statistics = draw.fitter is None or draw.fitter.is_fitted
        if wait.keep_place or not has_statistics or not self._store.dequeue_floor(draw.count, enqueues_waiting):
            return None
        earlier = sum(other.call.count for other in place.line.places[: place.ahead])
        return self._store.draw(draw.count, or_fewer, enqueues_waiting, earlier)
