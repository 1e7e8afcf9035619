"""Reading a request's body, within the limits on its type, size and pace."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

import anyio
import numpy as np
from fastapi import Request

from batchfeed.errors import DeadlineExceeded, InvalidArgument, Unavailable, UnsupportedMediaType
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.server.resources import resources_of
from batchfeed.wire import json
from batchfeed.wire.landing import Landing

_OTHER_SPELLINGS = dict.fromkeys(("application/jsonl", "application/ndjson"), json.LINES_MEDIA_TYPE)
# Enough for the header and lengths of any usual safetensors body.
_START_BYTES = 32 * 2**10
# Moving a deadline costs more than reading a chunk, so it is only moved by at least this part of `silence_seconds`.
_DEADLINE_SLACK = 0.01


def media_type_of(request: Request, allowed: Sequence[str]) -> str:
    given = request.headers["content-type"].partition(";")[0].strip().lower()
    if (media_type := _OTHER_SPELLINGS.get(given, given)) not in allowed:
        raise UnsupportedMediaType(f"Content-Type {brief(given)} is not read here; use {' or '.join(allowed)}")
    if (encoding := request.headers.get("content-encoding") or "identity") != "identity":
        raise UnsupportedMediaType(f"Content-Encoding {brief(encoding)} is not read; send the body uncompressed")
    return media_type


class BodyReader:
    """Refuses a caller who goes silent or trickles, which would otherwise keep the body's memory for good."""

    def __init__(self, request: Request, limit: str = "body_bytes") -> None:
        """`limit` names the limit on the body's size. A declared size is checked at once."""
        self._receive, self._limits = request.receive, resources_of(request).limits
        length = request.headers.get("content-length")
        self.size = None if length is None else int(length)
        # A body of unknown length reserves all that it may have, so it has a lower limit.
        if self.size is None and limit == "body_bytes" and self._limits.chunked_body_bytes < self._limits.body_bytes:
            limit = "chunked_body_bytes"
        self._limit = limit
        self.most_bytes: int = getattr(self._limits, limit) if self.size is None else self.size
        if self.most_bytes > getattr(self._limits, limit):
            raise self._limits.too_large(limit, f"the body has {self.size} bytes")
        self._received = 0
        self._is_complete = False

    async def read(self, landing: Landing | None = None) -> Bytes:
        """The body, which may be read-only. If `landing` has buffers for it, it goes there, and this is its start."""
        silence = self._limits.silence_seconds
        self._clock = asyncio.get_running_loop().time
        self._began = self._heard = self._clock()
        self._next_move = self._began + _DEADLINE_SLACK * silence
        with anyio.CancelScope(deadline=self._began + silence) as self._timeout:
            chunks = []
            while not self._is_complete and self._received < _START_BYTES:
                chunks.append(await self._next_chunk())
            start = np.frombuffer(b"".join(chunks), np.uint8)
            if self._is_complete:
                return start
            if landing and self.size is not None and (buffers := landing.buffers_for(start, self.size)):
                await self._fill(buffers, start)
                return start
            body = np.empty(self.most_bytes, np.uint8)  # Pages are only taken from the system as they are filled.
            await self._fill([body], start)
            return body[: self._received]
        is_silent = self._clock() - self._heard >= (1 - 2 * _DEADLINE_SLACK) * silence
        how, limit = ("stopped", "silence_seconds") if is_silent else ("came too slowly", "upload_bytes_per_second")
        setting = self._limits.setting(limit)
        raise DeadlineExceeded(f"timed out: the body {how} after {self._received} bytes; see the server's {setting}")

    async def _fill(self, buffers: Sequence[Bytes], start: Bytes) -> None:
        unfilled = [buffer.data for buffer in reversed(buffers) if len(buffer)]
        scatter(start.data, unfilled)
        while not self._is_complete:
            scatter(memoryview(await self._next_chunk()), unfilled)

    async def _next_chunk(self) -> bytes:
        message, limits = await self._receive(), self._limits
        if message["type"] != "http.request":
            raise Unavailable("the caller went away")
        chunk: bytes = message["body"]
        self._is_complete = not message["more_body"]
        self._received += len(chunk)
        if self._received > self.most_bytes:
            advice = "send it in parts, or with a Content-Length" if self._limit == "chunked_body_bytes" else ""
            raise limits.too_large(self._limit, f"the body has {self._received} bytes or more", advice)
        self._heard = self._clock()
        if self._heard > self._next_move:
            due = min(self._heard, self._began + self._received / limits.upload_bytes_per_second)
            self._timeout.deadline = due + limits.silence_seconds
            self._next_move = due + _DEADLINE_SLACK * limits.silence_seconds
        return chunk


def scatter(data: memoryview, unfilled: list[memoryview]) -> None:
    """Copy `data` into buffers that are listed last first, and take what was filled off the list."""
    while data:
        room = unfilled.pop()
        part, data = data[: len(room)], data[len(room) :]
        room[: len(part)] = part
        if len(part) < len(room):
            unfilled.append(room[len(part) :])


async def read_document(request: Request) -> dict[str, Any] | None:
    """A small JSON object, or None for an empty body."""
    reader = BodyReader(request, "document_bytes")
    if reader.size == 0 or not len(body := await reader.read()):
        return None
    media_type_of(request, [json.MEDIA_TYPE])
    if not isinstance(document := json.parse(body, resources_of(request).limits), dict):
        raise InvalidArgument(f"expected an object with named fields, got {brief(document)}")
    return document


class DocumentRequest(Request):
    """Hands FastAPI a body that `read_document` has already read and parsed."""

    _document: dict[str, Any] | None

    @classmethod
    async def read(cls, request: Request) -> Self:
        parsed = cls(request.scope, request.receive)
        parsed._document = await read_document(request)
        return parsed

    async def body(self) -> bytes:
        """FastAPI only looks at whether it is empty, and then asks for `json`."""
        return b"" if self._document is None else b"{}"

    async def json(self) -> Any:
        return self._document
