"""Readers."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from batchfeed.errors import DataLoss, PermissionDenied
from batchfeed.ingest.readers.reader import ReaderService
from batchfeed.schema.base import Name, RecordCount
from batchfeed.schema.reader import ReaderInfo, ReaderList, ReaderSpec, ReaderState, SharedReaderSpec
from batchfeed.server.auth.tokens import ROLES, Role
from batchfeed.server.dependencies import Incarnation, Shared, WaitQuery, container_for, waiting
from batchfeed.server.documents import ReadAnswer
from batchfeed.server.openapi import END_OR_TIMEOUT, OR_SAFETENSORS, or_created, raises
from batchfeed.server.resources import Resources
from batchfeed.server.responses import BinaryResponse, JsonResponse, wants_binary
from batchfeed.server.route import Route

router = APIRouter(prefix="/v1/readers", tags=["readers"], route_class=Route)


def reader_for(*roles: Role) -> Any:
    async def reader(
        container: Annotated[str, container_for(*roles)], name: Name, shared: Shared, incarnation: Incarnation = None
    ) -> ReaderService:
        return await shared.readers.get(container, name, incarnation)

    return Depends(reader)


ConsumersContainer = Annotated[str, container_for("consume")]
ConsumersReader = Annotated[ReaderService, reader_for("consume")]


def _check_allowed(shared: Resources, spec: ReaderSpec) -> None:
    """Refused up front, since a read that fails to open its file uses up a work item."""
    if spec.kind != "identity" and not shared.data_root.allows_files:
        raise PermissionDenied(f"a {spec.kind} reader opens files, so the server needs --data-root FOLDER")


@router.put("/{name}", responses=or_created(ReaderInfo))
async def put_reader(
    container: ConsumersContainer, name: Name, spec: SharedReaderSpec, shared: Shared, response: Response
) -> ReaderInfo:
    """Create a reader, or attach to one with an equal spec"""
    _check_allowed(shared, spec)
    reader, created = await shared.readers.put(container, name, spec)
    response.status_code = 201 if created else 200
    return await reader.info()


@router.get("")
async def list_readers(container: Annotated[str, container_for(*ROLES)], shared: Shared) -> ReaderList:
    """List the readers of a container"""
    return ReaderList(readers=await shared.readers.list(container))


@router.get("/{name}")
async def get_reader(reader: Annotated[ReaderService, reader_for(*ROLES)]) -> ReaderInfo:
    """Show a reader's counters and current work item"""
    return await reader.info()


class ReadQuery(WaitQuery):
    queue: Name = Field(description="The queue of work items, in the reader's container.")
    queue_incarnation: Name | None = Field(None, description="Answer `not_found` unless the queue is this incarnation.")
    n: RecordCount = Field(1, description="The most records to give.")


@router.post("/{name}/read", response_model=ReadAnswer, responses=OR_SAFETENSORS | END_OR_TIMEOUT | raises(DataLoss))
async def read(
    request: Request,
    container: ConsumersContainer,
    reader: ConsumersReader,
    query: Annotated[ReadQuery, Query()],
    shared: Shared,
) -> Response:
    """Take up to `n` records, all of one work item

    Each record goes to one caller, at most once. The answer is `out_of_range` once the queue is closed and its work is
    done.
    """
    shared.limits.check_size("batch_records", query.n, "n")
    _check_allowed(shared, reader.spec)
    queue = await shared.service.queue(container, query.queue, query.queue_incarnation)
    with waiting(request, query, reader) as wait:
        reading = await reader.read(queue, query.n, wait)
    return BinaryResponse(reading.write()) if wants_binary(request) else JsonResponse(reading.document())


@router.get("/{name}/state")
async def save_reader(reader: ConsumersReader) -> ReaderState:
    """Give a state from which the reader can go on"""
    return await reader.save_state()


@router.post("/{name}/reset")
async def reset_reader(reader: ConsumersReader) -> ReaderInfo:
    """Zero the counters, and abandon the current work item"""
    await reader.reset()
    return await reader.info()


# A state can name any file below the data root, which is more than a consumer may choose.
@router.post("/{name}/restore")
async def restore_reader(reader: Annotated[ReaderService, reader_for("admin")], state: ReaderState) -> ReaderInfo:
    """Go on from a saved state"""
    await reader.restore_state(state)
    return await reader.info()


@router.delete("/{name}", status_code=204)
async def delete_reader(
    container: Annotated[str, container_for("admin")], name: Name, shared: Shared, incarnation: Incarnation = None
) -> None:
    """Delete a reader"""
    await shared.readers.delete(container, name, incarnation)
