"""Runs the operations of one queue's script, and does what their replies leave to the server."""

import asyncio
import logging
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any

import orjson

from batchfeed.core.philox import Philox
from batchfeed.errors import BatchfeedError, NotFound
from batchfeed.protocol import Identity, fresh_id
from batchfeed.stores.base import Listeners
from batchfeed.stores.budget import MemoryBudget, Share
from batchfeed.stores.clock import Clock, listening_time
from batchfeed.stores.limits import ByteLimits
from batchfeed.stores.valkey import keys
from batchfeed.stores.valkey.entries import Entries, Layout, chunks_in
from batchfeed.stores.valkey.payloads import Payloads
from batchfeed.stores.valkey.replies import Reply
from batchfeed.stores.valkey.shards import Script, Shards

_log = logging.getLogger("batchfeed")

_PARTS = ("state", "orders", "producers", "consumers", "dealing", "main")
_SAMPLES_IN_STOCK = 16_384
# No caller is promised anything by these, so a durable queue need not wait for them to be safe.
_FLEETING = frozenset(("arrive", "depart", "tick", "stage", "stock", "peek", "status", "survey", "pool", "orphans"))


@cache
def _script() -> Script:
    return Script("".join((files(__package__) / "lua" / f"{part}.lua").read_text() for part in _PARTS))


class QueueScript:
    def __init__(self, shards: Shards, identity: Identity, server: str) -> None:
        self.identity = identity
        self.listeners = Listeners()
        self.clock: Clock = listening_time
        self.share: Share | None = None
        self.is_gone = False
        self._shards = shards
        self._constants = {"server": server, "channel": keys.HINTS}
        self._keys = keys.of_queue(identity.incarnation)
        self._layout = Layout(identity.spec)
        self._payloads = Payloads(shards, identity.incarnation, self._layout)
        self._limits = ByteLimits(identity.spec, MemoryBudget(), lambda: 0.0, lambda: None)
        self._deletions: set[asyncio.Task[None]] = set()
        self._latest = Reply(identity.spec, {}, b"")

    async def _run(self, operation: str, blob: bytes = b"", /, **arguments: Any) -> Reply:
        """`request` tells the script a resent call from a new one."""
        arguments = {"request": fresh_id(), **arguments}
        while (reply := await self._run_once(operation, blob, arguments))["samples_wanted"]:
            first, spec = reply.state["samples_used"], self.identity.spec
            samples = Philox(spec.seed, spec.seed2, first).take(reply["samples_wanted"] + _SAMPLES_IN_STOCK)
            await self._run_once("stock", samples.astype(">u4").tobytes(), {"first": first})
        return reply

    async def _run_once(self, operation: str, blob: bytes, arguments: dict[str, Any]) -> Reply:
        safe = self.identity.spec.durable and operation not in _FLEETING
        given = {name: value for name, value in arguments.items() if value is not None}
        text = orjson.dumps({**given, **self._constants, "safe": safe})
        result = await self._shards.evaluate(_script(), self._keys, operation, text, blob, safe=safe)
        if result is None:
            self.mark_gone()
            raise NotFound(f"queue {self.identity.name!r} was deleted, or the store has lost it")
        fields, answer, freed, emptied = result
        if freed or emptied:
            self._delete_soon(self._layout.read(freed), set(chunks_in(emptied)))
        reply = Reply(self.identity.spec, orjson.loads(fields), answer)
        if reply["state"]:
            self._latest = reply
            self._limits.account_for(reply.count, reply.nbytes, reply.count - reply.ready, reply.closed)
        if reply["changed"]:
            self.listeners.changed()
        return reply

    def mark_gone(self) -> None:
        if not self.is_gone:
            self.is_gone = True
            self.listeners.deleted()

    def _delete_soon(self, entries: Entries, whole_chunks: Collection[bytes]) -> None:
        task = asyncio.create_task(self._delete(entries, whole_chunks))
        self._deletions.add(task)
        task.add_done_callback(self._deletions.discard)

    async def _delete(self, entries: Entries, whole_chunks: Collection[bytes]) -> None:
        try:
            await self._payloads.delete(entries, whole_chunks)
        except BatchfeedError as error:
            _log.debug("payloads of queue %r are left to the sweep: %s", self.identity.name, error)
        self.listeners.changed()  # A full store may have room now.

    async def finish_deletions(self) -> None:
        await asyncio.gather(*self._deletions)

    async def orphans_among(self, chunks: Collection[bytes]) -> list[bytes]:
        while (reply := await self._run("orphans", b"".join(chunks)))["expired"]:
            pass  # One script expires only so much, and an idle queue runs no other.
        return chunks_in(reply.blob)
