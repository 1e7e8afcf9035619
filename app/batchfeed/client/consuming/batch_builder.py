"""Builds batches in the client: gets or fits the queue's statistics, then transforms and collates records."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, repeat

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import batches_of, collate, collate_one, transformed
from batchfeed.batching.sizes import check_collated
from batchfeed.batching.too_long import apply_limits
from batchfeed.client.context import QueueContext
from batchfeed.errors import InvalidArgument, SpecMismatch, TooLarge
from batchfeed.protocol import ConsumerRank, Fetch, Steps, Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.records import Records
from batchfeed.schema.base import brief
from batchfeed.schema.batch import TransformOn
from batchfeed.transforms.checks import check_runnable, has_custom
from batchfeed.transforms.run import Constants, Statistics
from batchfeed.transforms.statistics import fit, needs_fitting, unfitted_error

# Of one fetch, only this much is transformed ahead of the trainer.
_AHEAD_BYTES = 64 * 2**20
# A fetch, its next step, and its batches from that step on.
_NOTHING_UPCOMING: tuple[Steps | None, int, Iterator[Batch]] = None, 0, iter(())


async def fitted(context: QueueContext, wait: Wait) -> Statistics:
    """The queue's statistics, fitted first if need be. A step after a custom one can only be fitted here."""
    backend = context.backend
    if not any(component.pipeline and component.pipeline.fits_after_custom for component in backend.components):
        return await backend.fit(wait)
    if (statistics := await backend.statistics()) is None:
        check_runnable(backend.components, training=True, fitting_only=True)
        if len(sample := await backend.fit_sample(wait)):
            own = await context.runtime.compute(partial(fit, sample, backend.identity.draw_key))
            with suppress(SpecMismatch):  # Another trainer was first.
                await backend.set_statistics(own)
        statistics = await backend.statistics()
    assert statistics is not None
    return statistics


@dataclass(frozen=True, slots=True)
class _ReadySteps(Steps):
    """Steps whose records have been through their pipelines."""

    parts: Sequence[Records] = field(kw_only=True)

    def records_of(self, step: int, start: int) -> Records:
        return self.parts[step - self.first]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class BatchBuilder:
    """Makes one caller's batches. `default` is the side that transforms if the caller has not chosen."""

    def __init__(
        self, context: QueueContext, batch_format: BatchFormat, side: TransformOn | None, default: TransformOn
    ) -> None:
        if side not in (None, "client", "server"):
            raise InvalidArgument(f"transform_on is 'client' or 'server', not {brief(side)}")
        self._context = context
        self.format = batch_format
        self._upcoming = _NOTHING_UPCOMING
        self._custom = batch_format.transforms and has_custom(context.components, batch_format.training)
        if self._custom and side == "server":
            raise InvalidArgument("a custom step runs only in the client, so transform_on cannot be 'server'")
        self.transforms_here = batch_format.transforms and (self._custom or (side or default) == "client")
        if self.transforms_here:
            check_runnable(context.components, batch_format.training)

    async def prepare(self, wait: Wait) -> None:
        """Get the statistics, unless an earlier call has."""
        context = self._context
        if context.statistics or not needs_fitting(context.components):
            return
        if self.format.spec.training is not False:
            context.statistics.update(await fitted(context, wait))
        elif (statistics := await context.backend.statistics()) is not None:
            context.statistics.update(statistics)
        else:
            raise unfitted_error(context.name)

    @property
    def server_format(self) -> BatchFormat | None:
        """The format, if it is the server that transforms."""
        return self.format if self.format.transforms and not self.transforms_here else None

    async def fetch(self, consumer_rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps:
        if self.server_format is not None:
            return await self._context.backend.fetch_transformed(consumer_rank, fetch, wait, self.format)
        return await self._context.backend.fetch(consumer_rank, fetch, wait)

    async def transform_ahead(self, steps: Steps, wait: Wait) -> Steps:
        """Transform fetched steps while the trainer is busy. A user's function is left for the trainer's own thread."""
        if self.transforms_here and not self._custom:
            return await self._context.runtime.compute(partial(self._transform, steps))
        if self.format.transforms and any(column.component.pipeline for column in steps.records.columns):
            await self.prepare(wait)  # The server leaves a step that is too large for it to the client.
        return steps

    def _transform(self, steps: Steps) -> Steps:
        parts, nbytes = [], 0
        for _, records in steps:
            with suppress(TooLarge):  # It is raised again when the trainer comes to that step.
                records = transformed(records, self.format, self._constants) if nbytes < _AHEAD_BYTES else records
            parts.append(records)
            nbytes += records.nbytes
        return _ReadySteps(
            steps.first,
            steps.counts,
            steps.records,
            steps.pressure,
            steps.skipped,
            steps.epochs,
            steps.updates,
            steps.buckets,
            parts=parts,
        )

    @property
    def _constants(self) -> Constants:
        return Constants(self._context.backend.identity.draw_key, self._context.statistics)

    def step(self, steps: Steps, step: int) -> Batch:
        """One step of a fetch. The same one may be asked for again, after an error or an interrupt."""
        (latest, expected, batches), self._upcoming = self._upcoming, _NOTHING_UPCOMING
        if steps is not latest or step != expected:
            batches = self._batches(steps, step - steps.first)
        batch = next(batches)
        if steps.updates:
            steps.label(batch, step)
        if step + 1 < steps.first + len(steps.counts):
            self._upcoming = steps, step + 1, batches
        return batch

    def _batches(self, steps: Steps, place: int) -> Iterator[Batch]:
        """Those from a place in the fetch on. They share work, unless each has transforms, a bucket or an error."""
        if not (self.format.transforms or self.format.buckets):
            with suppress(TooLarge):
                records = steps.records.slice(sum(steps.counts[:place]), len(steps.records))
                records, skipped = apply_limits(records, self.format)
                check_collated(records, self.format, None)
                if not len(skipped):
                    epochs = steps.epochs[place:] or repeat(0)
                    return batches_of(records, self.format, steps.counts[place:], count(steps.first + place), epochs)
        return (
            self._collate(steps.records_of(step, start), steps.format_of(step, self.format), step)
            for step, start in islice(steps.starts(), place, None)
        )

    def batch(self, records: Records) -> Batch:
        return self._collate(records, self.format, None)

    def _collate(self, records: Records, batch_format: BatchFormat, step: int | None) -> Batch:
        return collate(records, batch_format, step, self._constants if self.format.transforms else None)

    def record(self, records: Records) -> Record:
        return collate_one(records, self.format, self._constants)
