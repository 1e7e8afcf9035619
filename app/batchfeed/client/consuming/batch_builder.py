"""Finishing in the client: getting a queue's statistics, fitting them where only the client can, and transforming."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from batchfeed.batching.batch_format import Recipe
from batchfeed.batching.collate import Batcher, finish, finish_one, transformed
from batchfeed.client.context import Link
from batchfeed.errors import InvalidArgument, SpecMismatch, TooLarge
from batchfeed.protocol import Fetch, Seat, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.base import brief
from batchfeed.schema.batch import TransformOn
from batchfeed.transforms.checks import check_runnable, has_custom
from batchfeed.transforms.run import Constants, Statistics
from batchfeed.transforms.statistics import fit, needs_fitting, unfitted_error

# Of one fetch, only this much is transformed ahead of the trainer.
_AHEAD_BYTES = 64 * 2**20


async def fitted(link: Link, wait: Wait) -> Statistics:
    """The queue's statistics, fitted first if need be. A step after a custom one can only be fitted here."""
    backend = link.backend
    if not any(form.pipeline and form.pipeline.fits_after_custom for form in backend.forms):
        return await backend.fit(wait)
    if (statistics := await backend.statistics()) is None:
        check_runnable(backend.forms, training=True, fitting_only=True)
        if len(sample := await backend.fit_sample(wait)):
            own = await link.runtime.compute(partial(fit, sample, backend.identity.draw_key))
            with suppress(SpecMismatch):  # Another trainer was first.
                await backend.set_statistics(own)
        statistics = await backend.statistics()
    assert statistics is not None
    return statistics


@dataclass(frozen=True, slots=True)
class _ReadySteps(Steps):
    """Steps whose records have been through their pipelines."""

    parts: Sequence[Records]

    def records_of(self, step: int, start: int) -> Records:
        return self.parts[step - self.first]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class Finisher:
    """Makes one caller's batches. `default` is the side that transforms if the caller has not chosen."""

    def __init__(self, link: Link, recipe: Recipe, side: TransformOn | None, default: TransformOn) -> None:
        if side not in (None, "client", "server"):
            raise InvalidArgument(f"transform_on is 'client' or 'server', not {brief(side)}")
        self._link = link
        self._recipe = recipe
        self._latest: tuple[Steps | None, Batcher | None] = None, None
        self._custom = recipe.transforms and has_custom(link.backend.forms, recipe.training)
        if self._custom and side == "server":
            raise InvalidArgument("a custom step runs only in the client, so transform_on cannot be 'server'")
        self.is_here = recipe.transforms and (self._custom or (side or default) == "client")
        if self.is_here:
            check_runnable(link.backend.forms, recipe.training)

    async def prepare(self, wait: Wait) -> None:
        """Get the statistics, unless the link has them."""
        link = self._link
        if link.statistics or not needs_fitting(link.backend.forms):
            return
        if self._recipe.spec.training is not False:
            link.statistics.update(await fitted(link, wait))
        elif (statistics := await link.backend.statistics()) is not None:
            link.statistics.update(statistics)
        else:
            raise unfitted_error(link.name)

    async def fetch(self, seat: Seat, fetch: Fetch, wait: Wait) -> Steps:
        if self._recipe.transforms and not self.is_here:
            return await self._link.backend.fetch_transformed(seat, fetch, wait, self._recipe)
        return await self._link.backend.fetch(seat, fetch, wait)

    async def get_ahead(self, steps: Steps, wait: Wait) -> Steps:
        """Transform fetched steps while the trainer is busy. A user's function is left for the trainer's own thread."""
        if self.is_here and not self._custom:
            return await self._link.runtime.compute(partial(self._transform_ahead, steps))
        if self._recipe.transforms and any(column.form.pipeline for column in steps.records.columns):
            await self.prepare(wait)  # The server may have left it to this side, as too large.
        return steps

    def _transform_ahead(self, steps: Steps) -> Steps:
        parts, nbytes = [], 0
        for _, records in steps:
            with suppress(TooLarge):  # It is raised again when the trainer comes to that step.
                records = transformed(records, self._recipe, self._constants) if nbytes < _AHEAD_BYTES else records
            parts.append(records)
            nbytes += records.nbytes
        return _ReadySteps(steps.first, steps.counts, steps.records, steps.pressure, steps.skipped, parts)

    @property
    def _constants(self) -> Constants:
        return Constants(self._link.backend.identity.draw_key, self._link.statistics)

    def step(self, steps: Steps, step: int, start: int) -> Batch:
        """One step of a fetch, whose records begin at `start`."""
        if steps is not self._latest[0]:
            self._latest = steps, self._batcher(steps)
        batcher, place = self._latest[1], step - steps.first
        if place == len(steps.counts) - 1:
            self._latest = None, None
        if batcher is None:
            return self.batch(steps.records_of(step, start), step)
        return batcher.batch(start, start + steps.counts[place], step)

    def _batcher(self, steps: Steps) -> Batcher | None:
        """None if each step must be taken alone: to be transformed, or to meet its own error."""
        if not self._recipe.transforms:
            with suppress(TooLarge):
                if not len((batcher := Batcher(steps.records, self._recipe)).skipped):
                    return batcher
        return None

    def batch(self, records: Records, step: int | None = None) -> Batch:
        return finish(records, self._recipe, step, self._constants if self._recipe.transforms else None)

    def record(self, records: Records) -> Record:
        return finish_one(records, self._recipe, self._constants)
