"""The calls that read, give or wait for a queue's statistics. `fitter` keeps and fits them."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from batchfeed.engine.calls import Calls, PendingDraw
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.offload import off_loop
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.wait_reasons import WaitReasons
from batchfeed.errors import SpecMismatch
from batchfeed.protocol import Wait
from batchfeed.records.records import Records
from batchfeed.schema.component import Components
from batchfeed.schema.queue import MAX_FITTED_NUMBERS
from batchfeed.transforms.run import Statistics
from batchfeed.transforms.statistics import are_equal, checked

Result = TypeVar("Result")


class StatisticsCalls:
    def __init__(self, calls: Calls, fitter: Fitter, stalls: StallWatch, reasons: WaitReasons) -> None:
        self._calls, self._fitter, self._stalls, self._reasons = calls, fitter, stalls, reasons

    async def get(self) -> Statistics | None:
        async with self._calls.call():
            return self._fitter.constants.statistics if await self._fitter.load() else None

    async def set(self, given: Any) -> None:
        statistics = await off_loop(lambda: checked(self._fitter.components, given))
        async with self._calls.call():
            await self._fitter.give(statistics)
        if not await off_loop(lambda: are_equal(statistics, self._fitter.constants.statistics)):
            raise SpecMismatch(
                f"queue {self._calls.store.identity.name!r} already has other statistics, and they never change",
                fields=["statistics"],
            )

    async def fit(self, wait: Wait) -> Statistics:
        """The statistics, fitted first if need be."""
        fitter = self._fitter

        async def attempt() -> Statistics | None:
            return fitter.constants.statistics if await fitter.advance(self._calls.enqueues_waiting) else None

        return await fitter.with_grace(partial(self._attempt_in_turn, attempt), wait)

    async def fit_sample(self, wait: Wait) -> Records:
        """The records to fit on, for a caller who has the custom functions. No records if there are statistics."""

        async def attempt() -> Records | None:
            if await self._fitter.load():
                return await self._calls.store.peek(0)
            return await self._fitter.sample(self._calls.enqueues_waiting)

        return await self._attempt_in_turn(attempt, wait)

    async def _attempt_in_turn(self, attempt: Callable[[], Awaitable[Result | None]], wait: Wait) -> Result:
        calls, fitter = self._calls, self._fitter
        async with calls.call(settle=False):
            if await fitter.load() and (result := await attempt()) is not None:
                return result
            with calls.room.join(calls.draws, PendingDraw(fitter.wanted, fitter=fitter), wait) as place:
                while await place.turn():
                    if (result := await attempt()) is not None:
                        return result
                    await self._stalls.check(place.call)
                raise await self._reasons.timeout(place)


def most_statistics_bytes(components: Components) -> int:
    """The most that statistics can take as safetensors. A given mean may have a value for each element of a record."""
    numbers = 0
    for pipeline in (component.pipeline for component in components if component.pipeline):
        for stage in pipeline.fitted:
            size = abs(math.prod(pipeline.outcome(True, before=stage).tensor.shape))
            numbers += max(size, math.prod(pipeline.fitted_shape(stage)))
    return 8 * min(numbers, MAX_FITTED_NUMBERS) + 2**20
