"""The route by which records come in."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.engine.queue import QueueService
from batchfeed.errors import BatchfeedError, PartlyAccepted
from batchfeed.protocol import Wait, waiter_key
from batchfeed.records.records import Records, check_each_within
from batchfeed.records.rows import Bytes
from batchfeed.schema.limits import Limits
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.status import Enqueued
from batchfeed.server import documents, exchange
from batchfeed.server.allowance import BodyAllowance
from batchfeed.server.bodies import Body
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import EnqueueQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.server.workers import Workers
from batchfeed.wire import binary_records, json, safetensors
from batchfeed.wire.landing import Landing

_MEDIA_TYPES = json.MEDIA_TYPE, json.LINES_MEDIA_TYPE, safetensors.MEDIA_TYPE, exchange.TFRECORD_MEDIA_TYPE
# Up to these sizes a body is decoded on the event loop, which takes some milliseconds at most.
_SMALL_JSON_BYTES = 64 * 2**10
_SMALL_BINARY_BYTES = 8 * 2**20
# `curl --retry`, and many HTTP libraries, send a request again after these.
_RETRIED_STATUSES = 408, 429, 500, 502, 503, 504

_log = logging.getLogger("batchfeed")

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
    began, waiter = time.monotonic(), query.waiter or waiter_key()
    async with (
        queue.expect_enqueue(waiter, query.keep_place),
        allowance.reserve(queue.identity.incarnation, getattr(limits, limit) if size is None else size, query.timeout),
    ):
        left = max(0.0, query.timeout - (time.monotonic() - began))
        wait = Wait(left, waiter, query.keep_place, query.more, partial(exchange.until_abandoned, request))
        records = await _receive(request, queue, media_type, Body(request, limits, size, limit))
        check_each_within(records, limits.record_bytes, f"the server's {limits.setting('record_bytes')}")
        enqueued = await (
            queue.enqueue(records, query.position, wait) if query.position else _enqueue_once(queue, records, wait)
        )
    return json_response(enqueued.model_dump(exclude_none=True))


async def _enqueue_once(queue: QueueService, records: Records, wait: Wait) -> Enqueued:
    """With no producer id, a resend would repeat what went in. So a failure after that must not invite one."""
    try:
        return await queue.enqueue(records, None, wait)
    except BatchfeedError as error:
        accepted = None if error.status == 500 else error.accepted
        if accepted == 0 or error.status not in _RETRIED_STATUSES:
            raise
        cause, reason = error.code, str(error)
    except Exception:
        _log.exception("an enqueue failed")
        accepted, cause, reason = None, BatchfeedError.code, "batchfeed has a bug; the server's log has the details"
    stored = f"some of the {len(records)} records may have gone in"
    if accepted is not None:
        stored = f"the first {accepted} of {len(records)} records went in"
    raise PartlyAccepted(f"{stored}, which a resend would repeat: {reason}", accepted=accepted, cause=cause)


async def _receive(request: Request, queue: QueueService, media_type: str, incoming: Body) -> Records:
    components, limits = queue.components, exchange.limits_of(request)
    landing = Landing(components) if media_type == safetensors.MEDIA_TYPE else None
    body = await incoming.read(landing)
    if landing and landing.has_body:
        return await _read_binary(landing.records, landing.other_bytes <= _SMALL_BINARY_BYTES)
    if landing:
        is_small = len(body) <= _SMALL_BINARY_BYTES and safetensors.header_size(body) <= safetensors.SMALL_HEADER_BYTES
        return await _read_binary(lambda: binary_records.from_tensors(components, safetensors.read(body)[0]), is_small)
    if media_type == exchange.TFRECORD_MEDIA_TYPE:
        return await asyncio.to_thread(_read_tfrecord, queue.identity.spec, body, limits)
    read = json.read_records if media_type == json.MEDIA_TYPE else json.read_lines
    if len(body) <= _SMALL_JSON_BYTES:
        return read(components, body, limits)
    workers: Workers = request.app.state.workers
    return await workers.run(read, components, body, limits)


async def _read_binary(read: Callable[[], Records], is_small: bool) -> Records:
    records = read() if is_small else await asyncio.to_thread(read)  # NumPy lets go of the GIL.
    return Records(records.columns)  # Ids are the queue's to give.


def _read_tfrecord(spec: QueueSpec, body: Bytes, limits: Limits) -> Records:
    from batchfeed.formats.tfrecord.body import read_tfrecord_body  # protobuf is slow to import.

    return read_tfrecord_body(spec, body, limits)
