"""Deletes the payloads that no record refers to: what a server that died, or a failover, has left behind."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from batchfeed.errors import NotFound
from batchfeed.stores.valkey import keys
from batchfeed.stores.valkey.shards import Command, Shards
from batchfeed.stores.valkey.store import ValkeyStore

_KEYS_AT_ONCE = 1000


async def sweep(shards: Shards, store_of: Callable[[str], Awaitable[ValkeyStore | None]]) -> None:
    """`store_of` gives the queue with an incarnation, if there still is one."""
    async for found in _scan(shards):
        chunks: dict[str, list[bytes]] = {}
        for key in found:
            if match := keys.PAYLOAD_PATTERN.fullmatch(key):
                chunks.setdefault(match[1].decode(), []).append(bytes.fromhex(match[2].decode()))
            elif match := keys.STATE_PATTERN.fullmatch(key):
                chunks.setdefault(match[1].decode(), [])
        for incarnation, orphans in chunks.items():
            with suppress(NotFound):
                if store := await store_of(incarnation):
                    orphans = await store.orphans_among(orphans)
            doomed = [keys.of_chunk(incarnation, chunk) for chunk in orphans]
            await shards.run([Command(key, ("UNLINK", key)) for key in doomed])


async def _scan(shards: Shards) -> AsyncIterator[list[bytes]]:
    for node in await shards.primaries():
        cursor = None
        while cursor != b"0":
            cursor, found = await node.ask("SCAN", cursor or b"0", "MATCH", keys.EVERYTHING, "COUNT", _KEYS_AT_ONCE)
            yield found
