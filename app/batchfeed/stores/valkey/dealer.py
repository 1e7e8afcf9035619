"""One consumer's deal in the Valkey store, as operations that each check that no other server has come between."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

from batchfeed.core import commands
from batchfeed.records.rows import Ints
from batchfeed.stores.valkey.entries import Layout
from batchfeed.stores.valkey.replies import Reply, SharedConsumer


class Overtaken(Exception):
    """Another server has dealt to the consumer meanwhile."""


class SharedDealer:
    def __init__(self, run: Callable[..., Awaitable[Reply]], layout: Layout, latest: Reply) -> None:
        self._run = run
        self._layout = layout
        self._pool = layout.read(b"")
        self._take_in(latest)

    def _take_in(self, reply: Reply) -> None:
        self.queue, self.consumer = reply, SharedConsumer.read(reply["consumer"])
        if reply["overtaken"]:
            raise Overtaken

    async def _do(self, operation: str, blob: bytes = b"", /, **arguments: Any) -> None:
        self._take_in(await self._run(operation, blob, pool_version=self.consumer.saved["pool_version"], **arguments))

    async def gather(self, count: int) -> None:
        await self._do("gather", count=count)

    async def pool_lengths(self) -> Mapping[str, Ints]:
        await self._do("pool")
        self._pool = self._layout.read(self.queue.blob)
        return self._layout.lengths(self._pool)

    async def deal(self, plan: commands.Plan) -> None:
        entries = self._pool[plan.records].tobytes() + np.delete(self._pool, plan.records).tobytes()
        as_error = self.consumer.spec.too_long == "error"
        await self._do("plan", entries, too_long=plan.too_long, shares=plan.shares, as_error=as_error)

    async def end_if_drained(self) -> None:
        await self._do("conclude")
