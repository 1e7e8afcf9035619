"""The trainers' half of the Valkey store."""

import logging
from bisect import bisect
from functools import partial
from itertools import accumulate, count
from typing import Any

import orjson

from batchfeed.batching.batch_format import BatchFormats
from batchfeed.batching.plan import needs_planning
from batchfeed.core import rules
from batchfeed.errors import BatchfeedError, DataLoss, Unavailable
from batchfeed.protocol import ConsumerRank, Fetch, Identity, Steps, fresh_id
from batchfeed.schema.base import brief
from batchfeed.schema.batch import ConsumerSpec, SavedState, check_rank
from batchfeed.schema.queue import record_limit
from batchfeed.schema.status import ConsumerInfo
from batchfeed.stores import dealing
from batchfeed.stores.base import DealConditions, Hold
from batchfeed.stores.valkey.dealer import Overtaken, SharedDealer
from batchfeed.stores.valkey.entries import Entries, ids_of
from batchfeed.stores.valkey.producing import Producing
from batchfeed.stores.valkey.replies import Reply, SharedConsumer
from batchfeed.stores.valkey.shards import Shards

_log = logging.getLogger("batchfeed")


def _fields_of(spec: ConsumerSpec) -> dict[str, Any]:
    lease = spec.lease and max(1, round(spec.lease * 1000))
    return {"spec": orjson.dumps(spec.model_dump()).decode(), "world_size": spec.world_size, "lease": lease}


def missing(entries: Entries, payloads: list[bytes | None]) -> Entries:
    return entries.compress([payload is None for payload in payloads])


class Consuming(Producing):
    def __init__(self, shards: Shards, identity: Identity, server: str, max_record_bytes: int) -> None:
        super().__init__(shards, identity, server, max_record_bytes)
        self._hold_ids = count()
        self._batch_formats = BatchFormats()
        self._holds: dict[int, str] = {}
        # Each consumer as a fetch last found it with nothing to read.
        self._awaited: dict[str, SharedConsumer] = {}
        # The service reads straight after it begins a fetch or deals, so those scripts read too and save it a trip.
        self._read_ahead: tuple[Fetch, Reply] | None = None

    async def check_can_fill(self, count: int, enqueues_waiting: bool) -> None:
        spec = self.identity.spec
        if count + spec.min_after_dequeue > record_limit(spec):
            reply = await self._run("peek", count=0)
            rules.check_can_fill(reply, count, reply.enqueues_waiting)

    async def draw(self, count: int, or_fewer: bool, enqueues_waiting: bool) -> Hold | None:
        hold = next(self._hold_ids)
        self._holds[hold] = fresh_id()
        try:
            reply = await self._run("draw", request=self._holds[hold], count=count, or_fewer=or_fewer)
            entries = self._layout.read(reply.blob)
            if reply["at_end"]:
                raise rules.the_end(reply)
            payloads = await self._payloads.read(entries)
            if None in payloads:
                lost = missing(entries, payloads)
                await self._settle(hold, lost.tobytes(), delivered=False)
                raise self._loss(lost)
            if payloads:
                return Hold(hold, self._layout.records(entries, payloads))
        except BaseException:
            self._holds.pop(hold, None)  # If it was made, it now runs out, and its records return.
            raise
        del self._holds[hold]
        return None

    async def settle(self, hold: Hold, delivered: bool) -> None:
        await self._settle(hold.id, b"", delivered=delivered)

    async def _settle(self, hold: int, lost: bytes, *, delivered: bool) -> None:
        if (await self._run("settle", lost, hold=self._holds.pop(hold), delivered=delivered))["overtaken"]:
            raise Unavailable("the store was out of reach during this dequeue, and its records went back to the queue")

    def _loss(self, lost: Entries) -> DataLoss:
        ids = ids_of(lost).tolist()
        error = DataLoss(
            f"the store has lost the data of records {brief(ids)} of queue {self.identity.name!r}, most likely in a "
            "failover; they are dropped, and the next call goes on without them",
            ids=ids,
        )
        _log.error("%s", error)
        return error

    def _describe(self, consumer: SharedConsumer, reply: Reply) -> ConsumerInfo:
        drained = reply.closed and not reply.count
        return consumer.describe(self.identity.incarnation, consumer.saved["pool_bytes"], drained)

    async def consumer(self, consumer: str) -> ConsumerInfo:
        reply = await self._run("consumer", consumer=consumer)
        return self._describe(rules.found(reply.consumer, consumer, self.identity), reply)

    async def open(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> bool:
        check_rank(spec, rank)
        while True:
            request = fresh_id()
            reply = await self._run("open", request=request, consumer=consumer, **_fields_of(spec))
            opened = SharedConsumer.read(reply["consumer"])
            if opened.saved["opened_by"] == request:
                return True
            opened.check_attachable(spec)
            if rank is None or await self._resume(opened, rank=rank):
                return False

    async def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> None:
        check_rank(spec, rank)
        rules.check_same_queue(state, self.identity)
        while True:
            existing = rules.found((await self._run("consumer", consumer=consumer)).consumer, consumer, self.identity)
            if state.generation == existing.generation:
                existing.check_seen_before(state.step, None)
            existing.check_resumable(state)
            changes = _fields_of(spec) if existing.spec.differences(spec) else {"rank": rank}
            if await self._resume(existing, step=state.step, **changes):
                return

    async def _resume(self, consumer: SharedConsumer, **changes: Any) -> bool:
        history = consumer.saved["history"]
        reply = await self._run(
            "resume", consumer=consumer.name, generation=consumer.generation, history=history, **changes
        )
        return not reply["overtaken"]

    async def leave(self, consumer: str) -> None:
        await self._run("leave", consumer=consumer)

    async def _run_seated(self, rank: ConsumerRank, operation: str, blob: bytes = b"", /, **arguments: Any) -> Reply:
        """The script only says no. The core's rules then find the words."""
        place = {"consumer": rank.consumer, "generation": rank.generation, "rank": rank.rank}
        reply = await self._run(operation, blob, **place, **arguments)
        if reply["refused"]:
            consumer, step = rules.check_current(reply.consumer, rank), arguments.get("step")
            latest = max(step or 0, arguments.get("before") or 0)
            consumer.check_seen_before(latest, rank.rank)
            consumer.check_dealt_before(latest)
            consumer.check_fetchable(step or 0)
            raise BatchfeedError(f"the store refused to {operation}, and no rule says why")
        return reply

    async def _run_for(
        self, rank: ConsumerRank, fetch: Fetch, operation: str, blob: bytes = b"", /, **more: Any
    ) -> Reply:
        wanted = {"step": fetch.step, "max_steps": fetch.max_steps, "max_bytes": dealing.MAX_FETCH_BYTES}
        return await self._run_seated(rank, operation, blob, **wanted, **more)

    async def ack(self, rank: ConsumerRank, before: int | None) -> None:
        await self._run_seated(rank, "ack", before=before)

    async def begin_fetch(self, rank: ConsumerRank, fetch: Fetch) -> ConsumerSpec:
        rules.check_acknowledges_only_seen(fetch)
        reply = await self._run_for(rank, fetch, "begin_fetch", before=fetch.ack_before)
        self._read_ahead = fetch, reply
        return SharedConsumer.read(reply["consumer"]).spec

    async def deal(self, rank: ConsumerRank, fetch: Fetch, now: DealConditions) -> bool:
        run = partial(self._run_for, rank, fetch)
        known = self._awaited.get(rank.consumer)
        if known is None or known.generation != rank.generation:
            known = SharedConsumer.read((await run("survey"))["consumer"])
        spec, batch_format = known.spec, self._batch_formats.of(known.spec, self._layout.components)
        count, nbytes = self._latest.count, self._latest.nbytes
        # With no record seen, their size is unknown.
        steps = dealing.steps_to_deal(spec, fetch, count, nbytes) if count else 1
        if not needs_planning(batch_format, spec):
            or_fewer = spec.ending != "leave"
            reply = await run("deal", size=spec.step_size, steps=steps, or_fewer=or_fewer, rivals=now.rivals)
            self._read_ahead = (fetch, reply) if reply["counts"] else None
        else:
            reply = await run("survey")
            now = now._replace(enqueues_waiting=reply.enqueues_waiting, out_of_bytes=bool(reply["full"]))
            try:
                dealer = SharedDealer(run, self._layout, reply)
                await dealing.deal_planned(dealer, batch_format, steps, now)
                reply = dealer.queue
            except Overtaken:
                self.listeners.changed()
        consumer = SharedConsumer.read(reply["consumer"])
        return consumer.ended or fetch.step < consumer.next_step

    async def read(self, rank: ConsumerRank, fetch: Fetch) -> Steps | None:
        run = partial(self._run_for, rank, fetch)
        while True:
            ahead, self._read_ahead = self._read_ahead, None
            reply = ahead[1] if ahead and ahead[0] is fetch else await run("read")
            consumer, counts = SharedConsumer.read(reply["consumer"]), list(reply["counts"])
            if not counts:
                if consumer.ended:
                    raise rules.the_end(reply, skipped=consumer.skipped)
                self._awaited[rank.consumer] = consumer
                return None
            entries = self._layout.read(reply.blob)
            payloads = await self._payloads.read(entries)
            if whole := bisect(list(accumulate(counts)), payloads.index(None)) if None in payloads else len(counts):
                stop = sum(counts[:whole])
                records = self._layout.records(entries[:stop], payloads[:stop])
                pressure = self._limits.pressure(consumer.held, consumer.held_bytes)
                return Steps(fetch.step, counts[:whole], records, pressure, consumer.skipped)
            # They may only have been acknowledged meanwhile, or reported by another server.
            lost = missing(entries[: counts[0]], payloads[: counts[0]])
            if (await run("lose", lost.tobytes()))["lost"]:
                raise self._loss(lost)
