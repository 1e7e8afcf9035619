"""The routes of readers."""

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from batchfeed.errors import PermissionDenied
from batchfeed.ingest.readers.reader import ReaderService
from batchfeed.ingest.readers.registry import Readers
from batchfeed.schema.base import Document, Name
from batchfeed.schema.reader import ReaderInfo, ReaderList, ReaderSpec, ReaderState, SharedReaderSpec
from batchfeed.server import exchange
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import Query, QueueQuery, RecordCount, WaitingQuery
from batchfeed.server.routing import Routes, service_of
from batchfeed.server.tokens import ROLES

READER = "/v1/readers/{name}"

routes = Routes("readers")


class ReaderQuery(QueueQuery):
    incarnation: Name | None = Field(None, description="Answer `not_found` unless the reader is this incarnation.")


class ReadQuery(ReaderQuery, WaitingQuery):
    queue: Name = Field(description="The queue of work items, in the reader's container.")
    queue_incarnation: Name | None = Field(None, description="Answer `not_found` unless the queue is this incarnation.")
    n: RecordCount = Field(1, description="The most records to give.")


class ReadAnswer(Document):
    """A string that is not UTF-8 is spelled {"b64": ...}."""

    keys: list[str | dict[str, str]]
    values: list[str | dict[str, str]]


def _readers(request: Request) -> Readers:
    readers: Readers = request.app.state.readers
    return readers


async def _reader(request: Request, query: ReaderQuery) -> ReaderService:
    return await _readers(request).get(query.container, request.path_params["name"], query.incarnation)


def _check_allowed(request: Request, spec: ReaderSpec) -> None:
    """Refused up front, since a read that fails to open its file uses up a work item."""
    if spec.kind != "identity" and request.app.state.data_root.folder is None:
        raise PermissionDenied(f"a {spec.kind} reader opens files, so the server needs --data-root FOLDER")


@routes.add("PUT", READER, {200: [ReaderInfo], 201: [ReaderInfo]}, SharedReaderSpec, role="consume")
async def put_reader(request: Request, query: Query) -> Response:
    """Create a reader, or attach to one with an equal spec"""
    spec = SharedReaderSpec.parse(await exchange.read_document(request))
    _check_allowed(request, spec)
    reader, created = await _readers(request).put(query.container, request.path_params["name"], spec)
    return json_response(await reader.info(), 201 if created else 200)


@routes.add("GET", "/v1/readers", {200: [ReaderList]}, role=ROLES)
async def list_readers(request: Request, query: Query) -> Response:
    """List the readers of a container"""
    return json_response(ReaderList(readers=await _readers(request).list(query.container)))


@routes.add("GET", READER, {200: [ReaderInfo]}, role=ROLES)
async def get_reader(request: Request, query: ReaderQuery) -> Response:
    """Show a reader's counters and current work item"""
    return json_response(await (await _reader(request, query)).info())


@routes.add("POST", READER + "/read", {200: [ReadAnswer]}, binary=True, role="consume")
async def read(request: Request, query: ReadQuery) -> Response:
    """Take up to `n` records, all of one work item

    Each record goes to one caller, at most once. The answer is `out_of_range` once the queue is closed and its work is
    done.
    """
    reader = await _reader(request, query)
    _check_allowed(request, reader.spec)
    queue = await service_of(request).queue(query.container, query.queue, query.queue_incarnation)
    reading = await reader.read(queue, query.n, exchange.wait_for(request, query))
    return (
        exchange.BinaryResponse(reading.write())
        if exchange.wants_binary(request)
        else json_response(reading.document())
    )


@routes.add("POST", READER + "/reset", {200: [ReaderInfo]}, role="consume")
async def reset_reader(request: Request, query: ReaderQuery) -> Response:
    """Zero the counters, and abandon the current work item"""
    reader = await _reader(request, query)
    await reader.reset()
    return json_response(await reader.info())


@routes.add("GET", READER + "/state", {200: [ReaderState]}, role="consume")
async def save_reader(request: Request, query: ReaderQuery) -> Response:
    """Give a state from which the reader can go on"""
    return json_response(await (await _reader(request, query)).save_state())


# A state can name any file below the data root, which is more than a consumer may choose.
@routes.add("POST", READER + "/restore", {200: [ReaderInfo]}, ReaderState, role="admin")
async def restore_reader(request: Request, query: ReaderQuery) -> Response:
    """Go on from a saved state"""
    state = ReaderState.parse(await exchange.read_document(request))
    reader = await _reader(request, query)
    await reader.restore_state(state)
    return json_response(await reader.info())


@routes.add("DELETE", READER, {204: []})
async def delete_reader(request: Request, query: ReaderQuery) -> Response:
    """Delete a reader"""
    await _readers(request).delete(query.container, request.path_params["name"], query.incarnation)
    return Response(status_code=204)
