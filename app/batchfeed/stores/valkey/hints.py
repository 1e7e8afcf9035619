"""Hears what other servers have changed. A hint may be lost, so waiters also look again by themselves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from batchfeed.stores.valkey import keys
from batchfeed.stores.valkey.shards import FAILURES, Shards

_QUIET_SECONDS = 5.0
_RETRY_SECONDS = 0.5


async def listen(shards: Shards, on_hint: Callable[[str, str, str], None], listening: asyncio.Event) -> None:
    """For ever, pass on each hint's queue incarnation, server and consumer, if any."""
    while True:
        with suppress(*FAILURES):
            await _listen_once(shards, on_hint, listening)
        await asyncio.sleep(_RETRY_SECONDS)


async def _listen_once(shards: Shards, on_hint: Callable[[str, str, str], None], listening: asyncio.Event) -> None:
    connection = (await shards.primaries())[0].connection()
    try:
        await connection.send_command("SUBSCRIBE", keys.HINTS)
        was_quiet = False
        while (message := await connection.read_response(timeout=_QUIET_SECONDS)) is not None or not was_quiet:
            listening.set()
            if was_quiet := message is None:
                await connection.send_command("PING")
            elif message[0] == b"message" and len(words := message[2].decode(errors="replace").split(" ")) == 3:
                on_hint(*words)
    finally:
        await connection.disconnect()
