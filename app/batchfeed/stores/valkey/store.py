"""One queue in Valkey."""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import orjson

from batchfeed.core import rules
from batchfeed.errors import NotFound, Unavailable
from batchfeed.protocol import Identity
from batchfeed.records.records import Records
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.queue import QueueSpec, record_limit
from batchfeed.schema.status import Counters
from batchfeed.stores.base import Full, LastEnqueue, Status
from batchfeed.stores.valkey.consuming import Consuming, missing

# How often waiters look again with no hint, and the store is told that they are still there.
RECHECK_SECONDS = 1.0

_COUNTED = (
    "enqueued", "acknowledged", "returned", "skipped", "generations", "ready", "bytes", "holds", "offers", "pooled",
    "named", "finished", "samples_used", "samples_from",
)  # fmt: skip
_STORE_FULL = Full("the store's maxmemory", "store")


def write_identity(identity: Identity) -> bytes:
    return orjson.dumps(asdict(identity) | {"spec": identity.spec.model_dump()})


def read_identity(saved: bytes) -> Identity:
    fields = orjson.loads(saved)
    return Identity(**fields | {"spec": QueueSpec.parse(fields["spec"])})


class ValkeyStore(Consuming):
    on_destroy: Callable[[], Awaitable[object]]

    async def create(self) -> None:
        spec = self.identity.spec
        settings = {
            "incarnation": self.identity.incarnation,
            "shuffled": spec.kind == "random_shuffle",
            "capacity": record_limit(spec),
            "floor": spec.min_after_dequeue,
            "width": self._layout.entry.itemsize,
            **{name: value for name in ("max_bytes", "producers") if (value := getattr(spec, name)) is not None},
        }
        state = settings | dict.fromkeys(_COUNTED, 0) | {"closed": False, "reports": []}
        await self._run("create", write_identity(self.identity), state=state)

    async def destroy(self) -> None:
        with suppress(NotFound):
            await self._run("destroy")
        self.mark_gone()
        await self.on_destroy()
        await self.finish_deletions()

    async def status(self, enqueues_waiting: bool) -> Status:
        reply = await self._run("status")
        state, consumers, last = reply.state, reply.consumers, reply.state.get("last_enqueue_at")
        limits = {"max_bytes": Full(f"max_bytes={self.identity.spec.max_bytes}", "queue"), "store": _STORE_FULL}
        return Status(
            ready=reply.ready,
            held=reply.count - reply.ready,
            nbytes=reply.nbytes,
            closed=reply.closed,
            sealed=rules.is_sealed(reply, reply.enqueues_waiting),
            error=reply.error,
            counters=Counters(**{name: state[name] for name in Counters.model_fields}),
            consumers=[self._describe(consumer, reply) for consumer in consumers],
            finished_producers=state["finished"],
            reports=dict(state["reports"]),
            asked={
                consumer.name: {rank: step for rank, step in enumerate(consumer.saved["asked"]) if step >= 0}
                for consumer in consumers
            },
            full=limits.get(reply["full"]),
            last_enqueue=last and LastEnqueue(max(0, reply["now"] - last) / 1000, state.get("last_producer")),
        )

    async def consumer_count(self) -> int:
        return int((await self._run("count_consumers"))["consumer_count"])

    async def is_closed(self) -> bool:
        return (await self._run("peek", count=0)).closed

    async def status_if_stuck(self, enqueues_waiting: bool) -> Status | None:
        tried = self._latest
        if tried["full"]:
            status = await self.status(enqueues_waiting)
            if all(tried.state[name] == self._latest.state[name] for name in _COUNTED):
                return status
        return None

    async def sync(self) -> None:
        """Each operation of a durable queue has waited for itself."""

    async def peek(self, count: int) -> Records:
        entries = self._layout.read((await self._run("peek", count=count)).blob)
        payloads = await self._payloads.read(entries)
        present = [index for index, payload in enumerate(payloads) if payload is not None]
        return self._layout.records(entries[present], [payloads[index] for index in present])

    async def earliest(self, count: int) -> Records:
        while True:
            reply = await self._run("peek", count=count if self.identity.spec.kind == "fifo" else MAX_RECORDS)
            entries = self._layout.read(reply.blob)
            entries = entries[np.argsort(entries["id"])[:count]]
            if None not in (payloads := await self._payloads.read(entries)):
                return self._layout.records(entries, payloads)
            if (await self._run("discard", (lost := missing(entries, payloads)).tobytes()))["lost"]:
                raise self._loss(lost)

    async def note(self, key: str) -> bytes | None:
        reply = await self._run("note", key=f"note:{key}")
        return reply.blob if reply["found"] else None

    async def set_note(self, key: str, value: bytes) -> bytes:
        return (await self._run("note", value, key=f"note:{key}", set=True)).blob

    async def expire_leases(self, waiting: Collection[str]) -> float | None:
        """Any script expires what is overdue, so this only vouches for who waits here, and has them look again.

        While anything has a deadline it also shows that this server is listening, which keeps the queue's time going.
        """
        self._awaited = {name: seen for name, seen in self._awaited.items() if name in waiting}
        if waiting or self._waiters or self._holds or self._latest["tick_within"]:
            with suppress(Unavailable, NotFound):  # Those who wait meet it themselves.
                here = {"consumers": list(waiting), "waiters": list(self._waiters), "holds": list(self._holds.values())}
                stamps = {each.name: each.stamp for each in (await self._run("tick", **here)).consumers}
                for name in waiting:
                    if name not in self._awaited or self._awaited[name].stamp != stamps.get(name):
                        self.listeners.consumer_moved(name)
        self.listeners.changed()
        return min(RECHECK_SECONDS, (self._latest["tick_within"] or math.inf) / 1000)
