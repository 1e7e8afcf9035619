"""The route by which records come in."""

import time
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.protocol import fresh_id
from batchfeed.records.records import Records
from batchfeed.records.rows import Bytes
from batchfeed.schema.status import Enqueued
from batchfeed.server import documents, exchange
from batchfeed.server.allowance import MAX_BODY_BYTES, BodyAllowance
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import EnqueueQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.service.queue import QueueService
from batchfeed.wire import binary_records, json, safetensors

# A body of unknown length reserves this much, and so may not be longer.
MAX_CHUNKED_BODY_BYTES = 16 * 2**20

routes = Routes("queues")


@routes.add("POST", QUEUE + "/enqueue", {200: [Enqueued]}, documents.EnqueueRequest, binary=True, role="produce")
async def enqueue(request: Request, query: EnqueueQuery) -> Response:
    """Add records

    They go in as room appears, in order. A bad record refuses the whole request.
    """
    queue = await queue_of(request, query)
    media_type = exchange.body_type(request, [json.MEDIA_TYPE, json.LINES_MEDIA_TYPE, safetensors.MEDIA_TYPE])
    size = exchange.declared_size(request, MAX_BODY_BYTES)
    limit = MAX_CHUNKED_BODY_BYTES if size is None else size
    allowance: BodyAllowance = request.app.state.allowance
    began, waiter = time.monotonic(), query.waiter or fresh_id()
    async with (
        queue.expect_enqueue(waiter, query.keep_place),
        allowance.reserve(queue.identity.incarnation, limit, query.timeout),
    ):
        left = max(0.0, query.timeout - (time.monotonic() - began))
        wait = replace(exchange.wait_for(request, query), timeout=left, waiter=waiter, more=query.more)
        records = _decode(queue, media_type, await exchange.read_body(request, limit))
        enqueued = await queue.enqueue(records, query.origin, wait)
    return json_response(enqueued.model_dump(exclude_none=True))


def _decode(queue: QueueService, media_type: str, body: Bytes) -> Records:
    if media_type == safetensors.MEDIA_TYPE:
        return Records(binary_records.from_tensors(queue.forms, safetensors.read(body)[0]).columns)
    return (json.read_records if media_type == json.MEDIA_TYPE else json.read_lines)(queue.forms, body)
