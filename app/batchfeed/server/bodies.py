"""Reading a request's body, within the limits on its size and pace."""

import asyncio
from collections.abc import Sequence

import numpy as np
from starlette.requests import ClientDisconnect, Request

from batchfeed.errors import DeadlineExceeded, Unavailable
from batchfeed.records.rows import Bytes
from batchfeed.schema.limits import Limits
from batchfeed.server.shortcuts import Filling, direct_connection
from batchfeed.wire.landing import Landing

# Enough for the header and lengths of any usual safetensors body.
_START_BYTES = 32 * 2**10
# Moving a timer costs more than reading a piece, so it is only moved by at least this part of its span.
_TIMER_SLACK = 0.01


class Body:
    """`size` is the declared one. Without it, the body must be within the named limit.

    A caller who goes silent or trickles would keep its memory for good, and a host that dies sends no word of it.
    """

    def __init__(self, request: Request, limits: Limits, size: int | None, limit: str) -> None:
        self._request = request
        self._limits = limits
        self._size = size
        self._limit = limit
        self._received = 0
        self._is_complete = False
        self._clock = asyncio.get_running_loop().time
        self._began = self._heard = self._clock()
        self._patience = asyncio.timeout_at(self._began + limits.silence_seconds)
        self._next_move = self._began + _TIMER_SLACK * limits.silence_seconds

    async def read(self, landing: Landing | None = None) -> Bytes:
        """The body, which may be read-only. If `landing` takes it instead, only its start."""
        try:
            async with self._patience:
                start = await self._start()
                if self._is_complete:
                    return start
                if landing and self._size is not None and (buffers := landing.buffers_for(start, self._size)):
                    await self._fill(buffers, start)
                    return start
                # Pages are only taken from the system as they are filled.
                body = np.empty(getattr(self._limits, self._limit) if self._size is None else self._size, np.uint8)
                await self._fill([body], start)
                return body[: self._received]
        except TimeoutError:
            is_silent = self._clock() - self._heard >= (1 - 2 * _TIMER_SLACK) * self._limits.silence_seconds
            how, limit = ("stopped", "silence_seconds") if is_silent else ("came too slowly", "upload_bytes_per_second")
            setting = self._limits.setting(limit)
            raise DeadlineExceeded(
                f"timed out: the body {how} after {self._received} bytes; see the server's {setting}"
            ) from None
        except ClientDisconnect:
            raise Unavailable("the caller went away") from None

    async def _start(self) -> Bytes:
        chunks = []
        while not self._is_complete and self._received < _START_BYTES:
            chunks.append(await self._chunk())
        return np.frombuffer(b"".join(chunks), np.uint8)

    async def _fill(self, buffers: Sequence[Bytes], start: Bytes) -> None:
        filling = Filling(buffers)
        filling.write(start.data)
        if self._size is not None and not filling.is_full and (connection := direct_connection(self._request.scope)):
            await connection.read_rest_into(filling, self._count)
            return
        while not self._is_complete:
            filling.write(memoryview(await self._chunk()))

    async def _chunk(self) -> bytes:
        message = await self._request.receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk: bytes = message["body"]
        self._is_complete = not message["more_body"]
        self._count(len(chunk))
        if self._size is None and self._received > getattr(self._limits, self._limit):
            advice = "send it in parts, or with a Content-Length" if self._limit == "chunked_body_bytes" else ""
            raise self._limits.too_large(self._limit, f"the body has {self._received} bytes or more", advice)
        return chunk

    def _count(self, nbytes: int) -> None:
        self._received += nbytes
        self._heard = self._clock()
        if self._heard > self._next_move and not self._patience.expired():
            limits = self._limits
            due = min(self._heard, self._began + self._received / limits.upload_bytes_per_second)
            self._patience.reschedule(due + limits.silence_seconds)
            self._next_move = due + _TIMER_SLACK * limits.silence_seconds
