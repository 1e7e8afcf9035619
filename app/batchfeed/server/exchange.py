"""Reading requests and writing answers."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import orjson
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchfeed.errors import BatchfeedError, UnsupportedMediaType
from batchfeed.protocol import Wait
from batchfeed.records.batch import Batch, Record
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import brief
from batchfeed.schema.limits import Limits
from batchfeed.server.bodies import Body
from batchfeed.server.queries import WaitingQuery
from batchfeed.server.shortcuts import direct_connection
from batchfeed.wire import binary_batches, json, problems, safetensors

TFRECORD_MEDIA_TYPE = "application/x-tfrecord"

_BINARY_TYPE = b"content-type", safetensors.MEDIA_TYPE.encode()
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


def header(request: Request, name: bytes) -> str | None:
    """Starlette's own lookup raises and catches an error for each absent one."""
    for given, value in request.scope["headers"]:
        if given == name:
            return str(value, "latin-1")
    return None


def body_type(request: Request, allowed: Sequence[str]) -> str:
    given = (header(request, b"content-type") or "").partition(";")[0].strip().lower()
    if _MEDIA_TYPES.get(given) not in allowed:
        raise UnsupportedMediaType(f"Content-Type {brief(given)} is not read here; use {' or '.join(allowed)}")
    if (encoding := header(request, b"content-encoding") or "identity") != "identity":
        raise UnsupportedMediaType(f"Content-Encoding {brief(encoding)} is not read; send the body uncompressed")
    return _MEDIA_TYPES[given]


def declared_size(request: Request, limit: str) -> int | None:
    """`limit` names the limit that it must be within."""
    if (length := header(request, b"content-length")) is None:
        return None
    size, limits = int(length), limits_of(request)
    if size > getattr(limits, limit):
        raise limits.too_large(limit, f"the body has {size} bytes")
    return size


async def read_body(request: Request, size: int | None, limit: str) -> Bytes:
    return await Body(request, limits_of(request), size, limit).read()


async def read_document(request: Request) -> Any:
    """A small JSON body. An empty one is an empty object."""
    if (size := declared_size(request, "document_bytes")) == 0:
        return {}
    body = await read_body(request, size, "document_bytes")
    if not len(body):
        return {}
    body_type(request, [json.MEDIA_TYPE])
    return json.parse(body, limits_of(request))


async def until_abandoned(request: Request) -> None:
    """A handler is not cancelled when its client leaves, and `is_disconnected` misses it behind an unread body."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def wait_for(request: Request, query: WaitingQuery) -> Wait:
    return Wait(query.timeout, query.waiter, query.keep_place, abandoned=partial(until_abandoned, request))


def wants_binary(request: Request) -> bool:
    return _prefers_binary(header(request, b"accept") or "")


@lru_cache(64)
def _prefers_binary(accept: str) -> bool:
    quality = {}
    for choice in accept.lower().replace(" ", "").split(","):
        media_type, _, weight = choice.partition(";q=")
        try:
            quality[media_type] = float(weight or 1)
        except ValueError:
            continue
    binary = quality.get(safetensors.MEDIA_TYPE, 0)
    return binary > 0 and binary >= quality.get(json.MEDIA_TYPE, 0)


class BinaryResponse(Response):
    """Sends its pieces without joining them. They must never change: the transport reads them after `send` returns."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self.status_code, self.pieces = 200, pieces
        self.raw_headers = [(b"content-length", b"%d" % sum(map(len, pieces))), _BINARY_TYPE]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_response(self, scope, send)


async def send_response(response: Response, scope: Scope, send: Send) -> None:
    pieces = response.pieces if isinstance(response, BinaryResponse) else [response.body]
    connection = direct_connection(scope)
    if connection is None or not connection.answer(scope, response.status_code, response.raw_headers, pieces):
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        for piece in pieces:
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
