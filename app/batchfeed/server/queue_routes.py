"""The routes of queues and containers."""

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.protocol import AUTOMATIC_PREFIX, fresh_id
from batchfeed.schema.base import check_container, check_name
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.status import QueueInfo, QueueList
from batchfeed.server import access, documents, exchange
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import CloseQuery, Query, QueueQuery
from batchfeed.server.routing import Routes, queue_of, service_of
from batchfeed.server.tokens import ROLES, Role

QUEUE = "/v1/queues/{name}"
# Whichever side starts first creates the queue, so both may.
_USERS: tuple[Role, ...] = ("produce", "consume")

routes = Routes("queues")


@routes.add("PUT", QUEUE, {200: [QueueInfo], 201: [QueueInfo]}, documents.QueueRequest, role=_USERS)
async def put_queue(request: Request, query: Query) -> Response:
    """Create a queue, or attach to one with an equal spec"""
    return await _put(request, query.container, request.path_params["name"], await exchange.read_document(request))


@routes.add(
    "POST",
    "/v1/queues",
    {200: [QueueInfo], 201: [QueueInfo]},
    documents.NamedQueueRequest,
    role=_USERS,
    checks_containers=True,
)
async def post_queue(request: Request, query: Query) -> Response:
    """Create or attach, with the name in the body"""
    document = await exchange.read_document(request)
    fields = document if isinstance(document, dict) else {}
    name, container = fields.pop("shared_name", None), fields.pop("container", None)
    name = fresh_id(AUTOMATIC_PREFIX) if name in (None, "") else check_name(name, "shared_name")
    container = query.container if container in (None, "") else check_container(container)
    return await _put(request, access.require(request, container), name, document)


async def _put(request: Request, container: str, name: str, document: object) -> Response:
    queue, created = await service_of(request).put_queue(container, name, QueueSpec.parse(document))
    return json_response(await queue.info(), 201 if created else 200)


@routes.add("GET", "/v1/queues", {200: [QueueList]}, role=ROLES)
async def list_queues(request: Request, query: Query) -> Response:
    """List the queues of a container"""
    return json_response(QueueList(queues=await service_of(request).list_queues(query.container)))


@routes.add("GET", QUEUE, {200: [QueueInfo]}, role=ROLES)
async def get_queue(request: Request, query: QueueQuery) -> Response:
    """Show a queue, with who waits and why"""
    return json_response(await (await queue_of(request, query)).info())


@routes.add("POST", QUEUE + "/close", {200: [QueueInfo]}, documents.CloseRequest, role="produce")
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


@routes.add("DELETE", "/v1/containers/{name}", {204: []}, checks_containers=True)
async def delete_container(request: Request, query: Query) -> Response:
    """Delete all queues of a container"""
    await service_of(request).delete_container(access.require(request, request.path_params["name"]))
    return Response(status_code=204)
