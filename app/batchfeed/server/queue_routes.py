"""The routes of queues and containers."""

import time
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.finish import finish, finish_one
from batchfeed.batching.recipe import dequeue_recipe, peek_recipe
from batchfeed.errors import InvalidArgument
from batchfeed.protocol import AUTOMATIC_PREFIX, fresh_id
from batchfeed.records.records import Records
from batchfeed.records.rows import Bytes
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.status import Enqueued, QueueInfo, QueueList
from batchfeed.server import documents, exchange
from batchfeed.server.allowance import MAX_BODY_BYTES, BodyAllowance
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import CloseQuery, DequeueQuery, EnqueueQuery, PeekQuery, Query, QueueQuery
from batchfeed.server.routing import Routes, queue_of, service_of
from batchfeed.service.queue import QueueService
from batchfeed.wire import binary_records, json, safetensors

QUEUE = "/v1/queues/{name}"
# A body of unknown length reserves this much, and so may not be longer.
MAX_CHUNKED_BODY_BYTES = 16 * 2**20

routes = Routes("queues")


@routes.add("POST", QUEUE + "/enqueue", {200: [Enqueued]}, documents.EnqueueRequest, binary=True)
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


@routes.add("POST", QUEUE + "/dequeue", {200: [documents.BatchAnswer, documents.RecordAnswer]}, binary=True)
async def dequeue(request: Request, query: DequeueQuery) -> Response:
    """Remove a record or a batch

    At most once: if the answer is lost, so are its records. A consumer loses nothing.
    """
    queue, wait = await queue_of(request, query), exchange.wait_for(request, query)
    if await exchange.read_document(request):
        raise InvalidArgument("dequeue takes no body; put its options in the query, as in ?n=64")
    if query.n is None:
        return await queue.deliver(None, wait, lambda records: exchange.record_response(request, finish_one(records)))
    recipe = dequeue_recipe(queue.forms, query.n, query.up_to, query.shape_options())
    return await queue.deliver(
        recipe.spec, wait, lambda records: exchange.batch_response(request, finish(records, recipe))
    )


@routes.add("PUT", QUEUE, {200: [QueueInfo], 201: [QueueInfo]}, documents.QueueRequest)
async def put_queue(request: Request, query: Query) -> Response:
    """Create a queue, or attach to one with an equal spec"""
    return await _put(request, query.container, request.path_params["name"], await exchange.read_document(request))


@routes.add("POST", "/v1/queues", {200: [QueueInfo], 201: [QueueInfo]}, documents.NamedQueueRequest)
async def post_queue(request: Request, query: Query) -> Response:
    """Create or attach, with the name in the body"""
    document = await exchange.read_document(request)
    fields = document if isinstance(document, dict) else {}
    name, container = fields.pop("shared_name", None), fields.pop("container", None)
    name = fresh_id(AUTOMATIC_PREFIX) if name in (None, "") else check_name(name, "shared_name")
    return await _put(
        request, query.container if container in (None, "") else check_container(container), name, document
    )


async def _put(request: Request, container: str, name: str, document: object) -> Response:
    queue, created = await service_of(request).put_queue(container, name, QueueSpec.parse(document))
    return json_response(await queue.info(), 201 if created else 200)


@routes.add("GET", "/v1/queues", {200: [QueueList]})
async def list_queues(request: Request, query: Query) -> Response:
    """List the queues of a container"""
    return json_response(QueueList(queues=await service_of(request).list_queues(query.container)))


@routes.add("GET", QUEUE, {200: [QueueInfo]})
async def get_queue(request: Request, query: QueueQuery) -> Response:
    """Show a queue, with who waits and why"""
    return json_response(await (await queue_of(request, query)).info())


@routes.add("GET", QUEUE + "/peek", {200: [documents.BatchAnswer]}, binary=True)
async def peek(request: Request, query: PeekQuery) -> Response:
    """Show ready records, and change nothing"""
    queue = await queue_of(request, query)
    return exchange.batch_response(request, await queue.peek(peek_recipe(queue.forms, query.n, query.layout)))


@routes.add("POST", QUEUE + "/close", {200: [QueueInfo]}, documents.CloseRequest)
async def close(request: Request, query: CloseQuery) -> Response:
    """Refuse new records

    Returns at once, and may be repeated. Stored records can still be taken.
    """
    queue = await queue_of(request, query)
    await queue.close(
        query.cancel_pending_enqueues, documents.CloseRequest.parse(await exchange.read_document(request)).error
    )
    return json_response(await queue.info())


@routes.add("DELETE", QUEUE, {204: []})
async def delete_queue(request: Request, query: QueueQuery) -> Response:
    """Delete a queue and its records"""
    await (await queue_of(request, query)).delete()
    return Response(status_code=204)


@routes.add("DELETE", "/v1/containers/{name}", {204: []})
async def delete_container(request: Request, query: Query) -> Response:
    """Delete all queues of a container"""
    await service_of(request).delete_container(request.path_params["name"])
    return Response(status_code=204)
