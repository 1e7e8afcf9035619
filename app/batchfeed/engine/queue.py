"""The one awaitable queue. It waits, explains and finishes; the store does the rest."""

from functools import partial

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.engine.calls import MAX_ERROR_LENGTH
from batchfeed.engine.dequeues import Dequeues
from batchfeed.engine.intake import Intake
from batchfeed.engine.monitoring.status import Observed
from batchfeed.engine.offload import off_loop
from batchfeed.engine.steps import transform_steps
from batchfeed.engine.wait_reasons import Demand, process_of
from batchfeed.engine.waiting import CallerLeft
from batchfeed.errors import DeadlineExceeded, QueueClosed
from batchfeed.protocol import ConsumerRank, Fetch, Steps, Wait
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, QueueInfo
from batchfeed.stores.base import DealConditions
from batchfeed.transforms.checks import check_runnable

# How long a fetch lets a window fill before it makes do with what is there.
LINGER_SECONDS = 0.1


class QueueService(Intake, Dequeues, Observed):
    async def info(self) -> QueueInfo:
        async with self._call():
            status, identity = await self._stalls.status(), self.identity
            return QueueInfo(
                name=identity.name,
                container=identity.container,
                incarnation=identity.incarnation,
                spec=identity.spec,
                size=status.ready,
                held=status.held,
                bytes=status.nbytes,
                closed=status.closed,
                error=status.error,
                counters=status.counters,
                waiters=[
                    *(self._describe(status, place, ahead) for ahead, place in enumerate(self._offers.places)),
                    *(self._describe(status, place, ahead) for ahead, place in enumerate(self._demands.places)),
                ],
                producers=await self._store.named_producers(),
                consumers=status.consumers,
            )

    async def close(self, cancel_pending_enqueues: bool, error: str | None) -> None:
        async with self._call():
            await self._store.close(error[:MAX_ERROR_LENGTH] if error else None, cancel_pending_enqueues)
            if cancel_pending_enqueues:
                self._room.dismiss_all(self._offers, lambda: QueueClosed("a close cancelled this waiting enqueue"))
        await self._room.settled()

    async def delete(self) -> None:
        async with self._call():
            self.mark_deleted()
            await self._store.destroy()

    # Consumers

    async def open_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        return (await self.put_consumer(consumer, spec, rank))[0]

    async def put_consumer(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> tuple[ConsumerInfo, bool]:
        """The consumer, and whether this call created it."""
        async with self._call():
            await self._check_consumer_can_work(spec)
            created = await self._store.open(consumer, spec, rank)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info, created

    async def consumer(self, consumer: str) -> ConsumerInfo:
        async with self._call():
            return await self._store.consumer(consumer)

    async def consumer_count(self) -> int:
        async with self._call():
            return await self._store.consumer_count()

    async def fetch(self, consumer_rank: ConsumerRank, fetch: Fetch, wait: Wait) -> Steps:
        return (await self.fetch_with_spec(consumer_rank, fetch, wait, to_collate=False))[0]

    async def fetch_transformed(
        self, consumer_rank: ConsumerRank, fetch: Fetch, wait: Wait, batch_format: BatchFormat
    ) -> Steps:
        steps, _ = await self.fetch_with_spec(consumer_rank, fetch, wait, to_collate=True)
        return await off_loop(partial(transform_steps, steps, batch_format, self.constants, None))

    async def fetch_with_spec(
        self, consumer_rank: ConsumerRank, fetch: Fetch, wait: Wait, to_collate: bool
    ) -> tuple[Steps, ConsumerSpec]:
        """If the records are `to_finish` in this process, nothing is dealt unless that can be done."""
        if not self._has_pipelines:
            return await self._fetch(consumer_rank, fetch, to_collate, wait)
        return await self._with_grace(partial(self._fetch, consumer_rank, fetch, to_collate), wait)

    async def _fetch(
        self, consumer_rank: ConsumerRank, fetch: Fetch, to_collate: bool, wait: Wait
    ) -> tuple[Steps, ConsumerSpec]:
        if self._has_pipelines:
            await self._fitter.load()  # Before the call, which must not suspend after its acknowledgement.
        async with self._call(settle=False):
            spec = await self._store.begin_fetch(consumer_rank, fetch)
            self._stalls.ranks.asked(consumer_rank, fetch.step, process_of(wait.waiter))
            fit = self._fit_needed(spec)
            if to_collate and self._has_pipelines and spec.layout != "raw":
                check_runnable(self.components, bool(spec.training))
            while (steps := await self._store.read(consumer_rank, fetch)) is None:
                try:
                    await self._deal_in_turn(
                        spec, Demand(spec.step_size, consumer_rank, fetch.prefetch, fit), fetch, wait
                    )
                except CallerLeft:
                    await self._store.ack(
                        consumer_rank, None
                    )  # It was alive until now, and may only have been cut off.
                    raise
            if fit is not None:
                await self._fitter.load()  # Another server may have fitted, and dealt this step, meanwhile.
            self._stalls.ranks.moved(consumer_rank)
            self.meters.fetched(consumer_rank, spec, fetch, steps)
            return steps, spec

    async def _deal_in_turn(self, spec: ConsumerSpec, demand: Demand, fetch: Fetch, wait: Wait) -> None:
        consumer_rank = demand.consumer_rank
        assert consumer_rank is not None
        linger = LINGER_SECONDS if spec.is_length_aware else 0
        with (
            self._room.join(self._demands, demand, wait, linger) as place,
            self._as_fetch(consumer_rank.consumer, place),
        ):
            self._room.changed(self._demands)  # With this trainer waiting too, the head may be stalled.
            while await place.turn():
                now = DealConditions(bool(self._offers), len(self._waiting_consumers()) - 1, not place.lingering)
                if await self._may_draw(demand) and await self._store.deal(consumer_rank, fetch, now):
                    self._send_back_fetches(consumer_rank.consumer)
                    return
                if not self._demands.due:
                    await self._check_not_stalled(demand)
            if place.timed_out:
                await self._store.ack(consumer_rank, None)
                raise DeadlineExceeded(f"timed out: {await self._reason(place)}")

    async def ack(self, consumer_rank: ConsumerRank, before: int | None) -> None:
        async with self._call(settle=False):
            await self._store.ack(consumer_rank, before)
            if before is not None:
                self._stalls.ranks.moved(consumer_rank)
            self.meters.acked(consumer_rank, before)

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> ConsumerInfo:
        async with self._call():
            await self._check_consumer_can_work(spec)
            await self._store.resume(consumer, state, spec, rank)
            self._send_back_fetches(consumer)
            info = await self._store.consumer(consumer)
        await self.leases.check()
        return info

    async def delete_consumer(self, consumer: str) -> None:
        async with self._call():
            await self._store.leave(consumer)
            self._send_back_fetches(consumer)

    async def _check_consumer_can_work(self, spec: ConsumerSpec) -> None:
        if (spec.layout, spec.batch_size) != ("raw", 1):
            self._check_shapes_declared()
        BatchFormat(spec, self.components)
        await self._store.check_can_fill(spec.least_draw, bool(self._offers))
