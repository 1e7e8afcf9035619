"""The part of a queue that sees to its statistics: who waits for them, and who may give them."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from batchfeed.engine.calls import QueueCalls
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.offload import off_loop
from batchfeed.engine.wait_reasons import Demand
from batchfeed.errors import BatchfeedError, DeadlineExceeded, SpecMismatch
from batchfeed.protocol import Wait
from batchfeed.records.records import Records
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.queue import MAX_FITTED_NUMBERS
from batchfeed.transforms.run import Constants, Statistics
from batchfeed.transforms.statistics import are_equal, checked, unfitted_error

# Fitting is work and no wait, so a caller whose time runs out during it is given this long more.
FIT_GRACE_SECONDS = 10.0

Result = TypeVar("Result")


class Inputs(QueueCalls):
    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self._store, self.components, lambda: self._room.changed(self._demands))

    @cached_property
    def _has_pipelines(self) -> bool:
        return any(component.pipeline for component in self.components)

    @property
    def constants(self) -> Constants:
        return self._fitter.constants

    @property
    def largest_statistics(self) -> int:
        """The most bytes that they can take as safetensors. A given mean may have a value for each of a record's."""
        numbers = 0
        for pipeline in (component.pipeline for component in self.components if component.pipeline):
            for stage in pipeline.fitted:
                size = abs(math.prod(pipeline.outcome(True, before=stage).tensor.shape))
                numbers += max(size, math.prod(pipeline.fitted_shape(stage)))
        return 8 * min(numbers, MAX_FITTED_NUMBERS) + 2**20

    def refuse_all(self, error: Callable[[], BatchfeedError]) -> None:
        self._fitter.stop()
        super().refuse_all(error)

    async def statistics(self) -> Statistics | None:
        async with self._call():
            return self.constants.statistics if await self._fitter.load() else None

    async def set_statistics(self, given: Any) -> None:
        statistics = await off_loop(lambda: checked(self.components, given))
        async with self._call():
            await self._fitter.give(statistics)
        if not await off_loop(lambda: are_equal(statistics, self.constants.statistics)):
            raise SpecMismatch(
                f"queue {self.identity.name!r} already has other statistics, and they never change",
                fields=["statistics"],
            )

    async def fit(self, wait: Wait) -> Statistics:
        """The statistics, fitted first if need be."""

        async def attempt() -> Statistics | None:
            return self.constants.statistics if await self._fitter.advance(bool(self._offers)) else None

        return await self._with_grace(lambda wait: self._wait_to_fit(attempt, wait), wait)

    async def fit_sample(self, wait: Wait) -> Records:
        """The records to fit on, for a caller who has the custom functions. No records, if it is too late."""

        async def attempt() -> Records | None:
            if await self._fitter.load():
                return await self._store.peek(0)
            return await self._fitter.sample(bool(self._offers))

        return await self._wait_to_fit(attempt, wait)

    async def _wait_to_fit(self, attempt: Callable[[], Awaitable[Result | None]], wait: Wait) -> Result:
        async with self._call(settle=False):
            if await self._fitter.load() and (result := await attempt()) is not None:
                return result
            with self._room.join(self._demands, Demand(self._fitter.wanted, fit=self._fitter), wait) as place:
                while await place.turn():
                    if (result := await attempt()) is not None:
                        return result
                    await self._check_not_stalled(place.want)
                raise DeadlineExceeded(f"timed out: {await self._reason(place)}")

    def _fit_needed(self, spec: BatchSpec) -> Fitter | None:
        """What a caller must wait for besides its records."""
        if self._fitter.is_fitted or spec.layout == "raw":
            return None
        if spec.training is False:
            raise unfitted_error(self.identity.name)
        return self._fitter

    async def _may_draw(self, demand: Demand) -> bool:
        return demand.fit is None or await self._fitter.advance(bool(self._offers))

    async def _with_grace(self, call: Callable[[Wait], Awaitable[Result]], wait: Wait) -> Result:
        was_fitted = self._fitter.is_fitted
        try:
            return await call(wait)
        except DeadlineExceeded:
            if was_fitted or wait.keep_place or not await self._fitter.is_fitted_within(FIT_GRACE_SECONDS):
                raise
        return await call(replace(wait, timeout=0))

    async def _check_not_stalled(self, demand: Demand) -> None:
        if not self._fitter.is_fitting:
            await self._stalls.check(demand)
