"""The producers' half of the Valkey store."""

from collections import Counter
from contextlib import suppress
from typing import Any

import anyio
import numpy as np
import orjson

from batchfeed.core import rules
from batchfeed.core.producers import MAX_AUTOMATIC, MAX_REPORTS
from batchfeed.errors import BatchfeedError, Unavailable
from batchfeed.protocol import AUTOMATIC_PREFIX, Identity, ProducerOffset, fresh_id
from batchfeed.records.records import Records, check_each_within
from batchfeed.schema.status import ProducerInfo
from batchfeed.stores.base import Appended
from batchfeed.stores.valkey.script import QueueScript
from batchfeed.stores.valkey.shards import Shards


def _about(producer: str | None) -> dict[str, Any]:
    is_automatic = producer is not None and producer.startswith(AUTOMATIC_PREFIX)
    return {"producer": producer, "automatic": is_automatic, "max_automatic": MAX_AUTOMATIC}


class Producing(QueueScript):
    def __init__(self, shards: Shards, identity: Identity, server: str, max_record_bytes: int) -> None:
        super().__init__(shards, identity, server)
        self._max_record_bytes = max_record_bytes
        self._waiters: Counter[str] = Counter()

    async def check_sizes(self, records: Records) -> None:
        self._limits.check_each_fits(records)
        check_each_within(records, self._max_record_bytes, f"the store's limit of {self._max_record_bytes}")

    async def arrive(self, waiter: str, has_place: bool) -> bool:
        if in_time := waiter in self._waiters or bool((await self._run("arrive", waiter=waiter))["in_time"]):
            self._waiters[waiter] += 1
        return in_time

    async def depart(self, waiter: str, keep_seconds: float) -> None:
        self._waiters[waiter] -= 1
        if not self._waiters[waiter]:
            del self._waiters[waiter]
            with anyio.CancelScope(shield=True), suppress(BatchfeedError):  # It then runs out by itself.
                await self._run("depart", waiter=waiter, keep=round(keep_seconds * 1000))

    async def append(self, records: Records, position: ProducerOffset | None, waiter: str | None) -> Appended:
        """One script takes them all, and holds up its shard meanwhile: the service sends a large enqueue in pieces."""
        try:
            while (appended := await self._try_append(records, position, waiter)) is None:
                pass
        except Unavailable as error:
            error.details["accepted"] = None
            raise
        return appended

    async def _try_append(
        self, records: Records, position: ProducerOffset | None, waiter: str | None
    ) -> Appended | None:
        """Decide, write the payloads, and commit. None if another server has changed what the decision rested on."""
        producer = position.producer if position else None
        arguments = {"request": fresh_id(), "waiter": waiter, **_about(producer)}
        staged = await self._run("stage", **arguments)
        producers = staged.producers(producer)
        skipped = producers.already_stored(position, len(records)) if position else 0
        if skipped == len(records):
            # Asking again waits until what an earlier attempt stored is safe.
            return Appended(0, skipped, (await self.producer(producer)).next_offset if producer else None)
        rules.check_takes_records(staged, producers, producer, staged["in_time"])
        fresh = records.slice(skipped, min(len(records), skipped + rules.room(staged)))
        fitting = self._limits.admit(fresh)
        entries, written = np.empty(0, self._layout.entry), 0
        if fitting:
            entries, written = await self._payloads.write(
                fresh.slice(0, fitting), arguments["request"], self.identity.spec.durable
            )
        entries["id"] = staged.state["enqueued"] + np.arange(len(entries))
        committed = await self._run(
            "commit",
            entries[:written].tobytes(),
            refused_size=int(fresh.sizes()[fitting]) if fitting < len(fresh) else None,
            store_full=written < fitting,
            **arguments,
            **{name: value for name, value in (staged["producer"] or {}).items() if name != "finished"},
        )
        accepted = committed["accepted"] or 0
        if accepted < len(entries):
            await self._payloads.delete(entries[accepted:], ())
        if committed["overtaken"]:
            return None
        return Appended(accepted, skipped, producers.offset(producer) + accepted if producer else None)

    async def close(self, error: str | None, cancel_pending_enqueues: bool) -> None:
        await self._run("close", error=error, cancel=cancel_pending_enqueues)

    async def producer(self, producer: str) -> ProducerInfo:
        return (await self._run("producer", **_about(producer))).producers(producer).info(producer)

    async def named_producers(self) -> list[ProducerInfo]:
        flat = list((await self._run("producers"))["producers"])
        saved = sorted(zip(flat[::2], map(orjson.loads, flat[1::2]), strict=True))
        return [
            ProducerInfo(id=name, next_offset=each["offset"], finished="finished" in each, writer=each.get("writer"))
            for name, each in saved
        ]

    async def claim(self, producer: str, writer: str) -> None:
        await self._check_named(producer)
        await self._run("claim", producer=producer, writer=writer)

    async def finish(self, producer: str) -> None:
        await self._check_named(producer)
        await self._run("finish", producer=producer)

    async def _check_named(self, producer: str) -> None:
        (await self._run("producer", producer=producer)).producers(producer).check_named(producer)

    async def report(self, producer: str, error: str) -> None:
        await self._run("report", producer=producer, error=error, max_reports=MAX_REPORTS)
