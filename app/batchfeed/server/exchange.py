"""Reading requests and writing answers."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchfeed.errors import BatchfeedError, DeadlineExceeded, Unavailable, UnsupportedMediaType
from batchfeed.protocol import Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.schema.limits import Limits
from batchfeed.server.queries import WaitingQuery
from batchfeed.server.shortcuts import direct_connection
from batchfeed.wire import binary_batches, json, problems, safetensors

TFRECORD_MEDIA_TYPE = "application/x-tfrecord"

_MEDIA_TYPES = {
    # `curl -d` labels whatever it sends as a form.
    **dict.fromkeys(("", "application/x-www-form-urlencoded", json.MEDIA_TYPE), json.MEDIA_TYPE),
    **dict.fromkeys(("application/jsonl", "application/ndjson", json.LINES_MEDIA_TYPE), json.LINES_MEDIA_TYPE),
    safetensors.MEDIA_TYPE: safetensors.MEDIA_TYPE,
    TFRECORD_MEDIA_TYPE: TFRECORD_MEDIA_TYPE,
}


def limits_of(request: Request) -> Limits:
    limits: Limits = request.app.state.limits
    return limits


def body_type(request: Request, allowed: Sequence[str]) -> str:
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if _MEDIA_TYPES.get(given) not in allowed:
        raise UnsupportedMediaType(f"Content-Type {brief(given)} is not read here; use {' or '.join(allowed)}")
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise UnsupportedMediaType(f"Content-Encoding {brief(encoding)} is not read; send the body uncompressed")
    return _MEDIA_TYPES[given]


def declared_size(request: Request, limit: str) -> int | None:
    """`limit` names the limit that it must be within."""
    if (length := request.headers.get("content-length")) is None:
        return None
    size, limits = int(length), limits_of(request)
    if size > getattr(limits, limit):
        raise limits.too_large(limit, f"the body has {size} bytes")
    return size


async def read_body(request: Request, size: int | None, limit: str) -> Bytes:
    """A body of the declared size, or else one within the named limit.

    A caller who goes silent or trickles would keep its memory for good, and a host that dies sends no word of it.
    """
    limits, loop = limits_of(request), asyncio.get_running_loop()
    # Pages are only taken from the system as they are filled.
    body = np.empty(getattr(limits, limit) if size is None else size, np.uint8)
    view, filled = body.data, 0
    began = heard = loop.time()
    connection = None if size is None else direct_connection(request.scope)

    def count(nbytes: int) -> None:
        nonlocal filled, heard
        filled += nbytes
        if filled != size and not patience.expired():
            heard = loop.time()
            paid_until = began + filled / limits.upload_bytes_per_second
            patience.reschedule(min(heard, paid_until) + limits.silence_seconds)

    try:
        async with asyncio.timeout_at(began + limits.silence_seconds) as patience:
            async with aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    if filled + len(chunk) > len(body):
                        advice = "send it in parts, or with a Content-Length" if limit == "chunked_body_bytes" else ""
                        raise limits.too_large(limit, f"the body has {filled + len(chunk)} bytes or more", advice)
                    view[filled : filled + len(chunk)] = chunk
                    count(len(chunk))
                    if connection is not None and filled < len(body):
                        await connection.read_rest_into(view[filled:], count)
                        break
    except TimeoutError:
        silent = loop.time() - heard >= 0.99 * limits.silence_seconds
        how, limit = ("stopped", "silence_seconds") if silent else ("came too slowly", "upload_bytes_per_second")
        raise DeadlineExceeded(
            f"timed out: the body {how} after {filled} bytes; see the server's {limits.setting(limit)}"
        ) from None
    except ClientDisconnect:
        raise Unavailable("the caller went away") from None
    return body[:filled]


async def read_document(request: Request) -> Any:
    """A small JSON body. An empty one is an empty object."""
    if (size := declared_size(request, "document_bytes")) == 0:
        return {}
    body = await read_body(request, size, "document_bytes")
    if not len(body):
        return {}
    body_type(request, [json.MEDIA_TYPE])
    return json.parse(body, limits_of(request))


def wait_for(request: Request, query: WaitingQuery) -> Wait:
    async def abandoned() -> None:
        # A handler is not cancelled when its client leaves, and `is_disconnected` misses it behind an unread body.
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return Wait(query.timeout, query.waiter, query.keep_place, abandoned=abandoned)


def wants_binary(request: Request) -> bool:
    quality = {}
    for choice in request.headers.get("accept", "").lower().replace(" ", "").split(","):
        media_type, _, weight = choice.partition(";q=")
        try:
            quality[media_type] = float(weight or 1)
        except ValueError:
            continue
    binary = quality.get(safetensors.MEDIA_TYPE, 0)
    return binary > 0 and binary >= quality.get(json.MEDIA_TYPE, 0)


class BinaryResponse(Response):
    """Sends its pieces without joining them. They must never change: the transport reads them after `send` returns."""

    media_type = safetensors.MEDIA_TYPE

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, pieces)))})
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        connection = direct_connection(scope)
        if connection is None or not connection.write_body(scope, self._pieces):
            for piece in self._pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def json_response(document: object, status: int = 200, media_type: str = json.MEDIA_TYPE) -> Response:
    content = document.model_dump() if isinstance(document, BaseModel) else document
    return Response(orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE), status, media_type=media_type)


def problem_response(error: BatchfeedError, status: int | None = None) -> Response:
    response = json_response(problems.document(error, status), status or error.status, problems.MEDIA_TYPE)
    if response.status_code == 401:
        response.headers["www-authenticate"] = 'Bearer realm="batchfeed"'
    return response


def batch_response(request: Request, batch: Batch) -> Response:
    if wants_binary(request):
        return BinaryResponse(binary_batches.write_batch(batch))
    return json_response(json.batch_document(batch))


def record_response(request: Request, record: Record) -> Response:
    if wants_binary(request):
        return BinaryResponse(binary_batches.write_record(record))
    return json_response(json.record_document(record))
