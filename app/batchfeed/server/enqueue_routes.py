"""The route by which records come in."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.protocol import fresh_id
from batchfeed.records.records import Records, too_large
from batchfeed.records.rows import Bytes
from batchfeed.schema.component import Form
from batchfeed.schema.limits import Limits
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.status import Enqueued
from batchfeed.server import documents, exchange
from batchfeed.server.allowance import BodyAllowance
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import EnqueueQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.server.workers import Workers
from batchfeed.service.queue import QueueService
from batchfeed.wire import binary_records, json, safetensors

_MEDIA_TYPES = json.MEDIA_TYPE, json.LINES_MEDIA_TYPE, safetensors.MEDIA_TYPE, exchange.TFRECORD_MEDIA_TYPE
# Up to these sizes a body is decoded on the event loop, which takes some milliseconds at most.
_SMALL_JSON_BYTES = 64 * 2**10
_SMALL_BINARY_BYTES = 8 * 2**20

routes = Routes("queues")


@routes.add("POST", QUEUE + "/enqueue", {200: [Enqueued]}, documents.EnqueueRequest, binary=True, role="produce")
async def enqueue(request: Request, query: EnqueueQuery) -> Response:
    """Add records

    They go in as room appears, in order. A bad record refuses the whole request.
    """
    queue = await queue_of(request, query)
    media_type = exchange.body_type(request, _MEDIA_TYPES)
    limits, size = exchange.limits_of(request), exchange.declared_size(request, "body_bytes")
    # A body of unknown length reserves all that it may have, so it has a lower limit.
    limit = "chunked_body_bytes" if limits.chunked_body_bytes < limits.body_bytes else "body_bytes"
    allowance: BodyAllowance = request.app.state.allowance
    began, waiter = time.monotonic(), query.waiter or fresh_id()
    async with (
        queue.expect_enqueue(waiter, query.keep_place),
        allowance.reserve(queue.identity.incarnation, getattr(limits, limit) if size is None else size, query.timeout),
    ):
        left = max(0.0, query.timeout - (time.monotonic() - began))
        wait = replace(exchange.wait_for(request, query), timeout=left, waiter=waiter, more=query.more)
        records = await _decode(request, queue, media_type, await exchange.read_body(request, size, limit))
        _check_record_sizes(records, limits)
        enqueued = await queue.enqueue(records, query.origin, wait)
    return json_response(enqueued.model_dump(exclude_none=True))


async def _decode(request: Request, queue: QueueService, media_type: str, body: Bytes) -> Records:
    forms, limits = queue.forms, exchange.limits_of(request)
    if media_type == safetensors.MEDIA_TYPE:
        if len(body) <= _SMALL_BINARY_BYTES and safetensors.header_size(body) <= _SMALL_JSON_BYTES:
            return _read_binary(forms, body)
        return await asyncio.to_thread(_read_binary, forms, body)  # NumPy lets go of the GIL.
    if media_type == exchange.TFRECORD_MEDIA_TYPE:
        return await asyncio.to_thread(_read_tfrecord, queue.identity.spec, body, limits)
    read = json.read_records if media_type == json.MEDIA_TYPE else json.read_lines
    if len(body) <= _SMALL_JSON_BYTES:
        return read(forms, body, limits)
    workers: Workers = request.app.state.workers
    return await workers.run(read, forms, body, limits)


def _read_binary(forms: Sequence[Form], body: Bytes) -> Records:
    return Records(binary_records.from_tensors(forms, safetensors.read(body)[0]).columns)


def _read_tfrecord(spec: QueueSpec, body: Bytes, limits: Limits) -> Records:
    from batchfeed.formats.tfrecord_body import read_tfrecord_body  # protobuf is slow to import.

    return read_tfrecord_body(spec, body, limits)


def _check_record_sizes(records: Records, limits: Limits) -> None:
    if records.nbytes > limits.record_bytes and (sizes := records.sizes()).max() > limits.record_bytes:
        record = int((sizes > limits.record_bytes).argmax())
        raise too_large(record, int(sizes[record]), f"the server's {limits.setting('record_bytes')}")
