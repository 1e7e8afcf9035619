"""Plain dequeues, which need no consumer: records are drawn, held while the answer is built, and then acknowledged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import anyio

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.engine.calls import Calls, PendingDraw
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.monitoring.meters import Meters
from batchfeed.engine.offload import is_heavy, off_loop
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.engine.waiting import CallerLeft
from batchfeed.errors import BatchfeedError, InvalidArgument
from batchfeed.protocol import Wait
from batchfeed.records.records import Records
from batchfeed.schema.component import Components
from batchfeed.stores.base import Hold

Answer = TypeVar("Answer")


@dataclass(frozen=True, slots=True)
class AnswerFormat(Generic[Answer]):
    """How to make a caller's answer from records. `build` may run in another thread."""

    batch_format: BatchFormat
    build: Callable[[Records], Answer]
    as_json: bool = False


class Dequeues:
    def __init__(self, calls: Calls, fitter: Fitter, stalls: StallWatch, reasons: WaitReasons, meters: Meters) -> None:
        self._store, self._calls, self._fitter = calls.store, calls, fitter
        self._stalls, self._reasons, self._meters = stalls, reasons, meters
        self._holds_lost: Callable[[], BatchfeedError] | None = None

    def lose_holds(self, error: Callable[[], BatchfeedError]) -> None:
        """The store was deleted or has gone back to what is on disk, so the answers being built fail with `error`."""
        self._holds_lost = error

    async def deliver(self, answer_format: AnswerFormat[Answer], wait: Wait) -> Answer:
        store, calls, spec = self._store, self._calls, answer_format.batch_format.spec
        count, or_fewer = (1, False) if spec.batch_size is None else (spec.batch_size, spec.ending != "leave")
        async with calls.call(settle=False):
            if spec.batch_size is not None:
                check_shapes_declared(self._fitter.components)
            if count == 0:
                return answer_format.build(await store.peek(0))
            await store.check_can_fill(count, calls.enqueues_waiting)
            draw = PendingDraw(count, fitter=self._fitter.needed_for(spec))
            with calls.room.join(calls.draws, draw, wait) as place:
                while await place.turn():
                    has_statistics = draw.fitter is None or await draw.fitter.advance(calls.enqueues_waiting)
                    if has_statistics and (hold := await store.draw(count, or_fewer, calls.enqueues_waiting)):
                        break
                    await self._stalls.check(draw)
                else:
                    raise await self._reasons.timeout(place)
                if not is_heavy(hold.records, answer_format.batch_format, answer_format.as_json):
                    return await self._build_on_loop(answer_format, hold)
            return await self._build_in_thread(answer_format, hold, wait)

    async def _build_on_loop(self, answer_format: AnswerFormat[Answer], hold: Hold) -> Answer:
        delivered = False
        try:
            answer, delivered = answer_format.build(hold.records), True
        finally:
            await self._store.settle(hold, delivered)
        self._meters.dequeued(hold.records, answer_format.batch_format.spec)
        return answer

    async def _build_in_thread(self, answer_format: AnswerFormat[Answer], hold: Hold, wait: Wait) -> Answer:
        """Other callers are served meanwhile. If the answer can no longer be given, the records go back."""
        lost_before, delivered = self._holds_lost, False
        building = off_loop(partial(answer_format.build, hold.records))
        try:
            with anyio.CancelScope() as until_built:
                building.add_done_callback(lambda _: until_built.cancel())
                await (wait.abandoned or anyio.sleep_forever)()
            self._calls.raise_if_refused()
            if self._holds_lost is not None and self._holds_lost is not lost_before:
                raise self._holds_lost()
            if not until_built.cancelled_caught:
                raise CallerLeft("the caller went away")
            answer, delivered = building.result(), True
        finally:
            if not building.cancel() and not building.cancelled():
                building.exception()  # asyncio logs an error that nobody has asked for.
            if self._holds_lost is lost_before:
                await self._store.settle(hold, delivered)
        self._meters.dequeued(hold.records, answer_format.batch_format.spec)
        return answer


def check_shapes_declared(components: Components) -> None:
    for component in components:
        if component.shape is None:
            raise InvalidArgument(
                f"component {component.name!r} has no declared shape, so records can only be dequeued one at a time",
                component=component.name,
            )
