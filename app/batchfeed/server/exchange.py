"""Reading requests and writing answers."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchfeed.errors import BatchfeedError, DeadlineExceeded, TooLarge, Unavailable, UnsupportedMediaType
from batchfeed.protocol import Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.server.queries import WaitingQuery
from batchfeed.wire import binary_batches, json, problems, safetensors

MAX_DOCUMENT_BYTES = 2**20
# A host that dies in the middle of a body sends no word of it, and would keep its part of the allowance for good.
SILENCE_SECONDS = 20.0

_MEDIA_TYPES = {
    # `curl -d` labels whatever it sends as a form.
    **dict.fromkeys(("", "application/x-www-form-urlencoded", json.MEDIA_TYPE), json.MEDIA_TYPE),
    **dict.fromkeys(("application/jsonl", "application/ndjson", json.LINES_MEDIA_TYPE), json.LINES_MEDIA_TYPE),
    safetensors.MEDIA_TYPE: safetensors.MEDIA_TYPE,
}


def body_type(request: Request, allowed: Sequence[str]) -> str:
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if _MEDIA_TYPES.get(given) not in allowed:
        raise UnsupportedMediaType(f"Content-Type {brief(given)} is not read here; use {' or '.join(allowed)}")
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise UnsupportedMediaType(f"Content-Encoding {brief(encoding)} is not read; send the body uncompressed")
    return _MEDIA_TYPES[given]


def declared_size(request: Request, limit: int) -> int | None:
    size = int(request.headers["content-length"]) if "content-length" in request.headers else None
    if size is not None and size > limit:
        raise _too_large(limit)
    return size


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over this route's limit of {limit} bytes; send it in parts")


async def read_body(request: Request, limit: int) -> Bytes:
    size = declared_size(request, limit)
    # Pages are only taken from the system as they are filled.
    body = np.empty(limit if size is None else size, np.uint8)
    view, filled = body.data, 0
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            async for chunk in request.stream():
                if filled + len(chunk) > len(body):
                    raise _too_large(limit)
                view[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
                silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
    except TimeoutError:
        raise DeadlineExceeded(f"timed out: the body stopped after {filled} bytes, for {SILENCE_SECONDS:g} s") from None
    except ClientDisconnect:
        raise Unavailable("the caller went away") from None
    return body[:filled]


async def read_document(request: Request) -> Any:
    """A small JSON body. An empty one is an empty object."""
    body = await read_body(request, MAX_DOCUMENT_BYTES)
    if not len(body):
        return {}
    body_type(request, [json.MEDIA_TYPE])
    return json.parse(body)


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
        for number, piece in enumerate(self._pieces, 1):
            await send({"type": "http.response.body", "body": piece, "more_body": number < len(self._pieces)})


def json_response(document: object, status: int = 200, media_type: str = json.MEDIA_TYPE) -> Response:
    content = document.model_dump() if isinstance(document, BaseModel) else document
    return Response(orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE), status, media_type=media_type)


def problem_response(error: BatchfeedError, status: int | None = None) -> Response:
    return json_response(problems.document(error, status), status or error.status, problems.MEDIA_TYPE)


def batch_response(request: Request, batch: Batch) -> Response:
    if wants_binary(request):
        return BinaryResponse(binary_batches.write_batch(batch))
    return json_response(json.batch_document(batch))


def record_response(request: Request, record: Record) -> Response:
    if wants_binary(request):
        return BinaryResponse(binary_batches.write_record(record))
    return json_response(json.record_document(record))
