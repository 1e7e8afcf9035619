"""Sources."""

from typing import Annotated

from fastapi import APIRouter, Response

from batchfeed.schema.base import Name
from batchfeed.schema.source import SourceInfo, SourceList, SourceSpec
from batchfeed.server.auth.tokens import ROLES
from batchfeed.server.dependencies import Shared, container_for
from batchfeed.server.openapi import or_created
from batchfeed.server.route import Route

AnyonesContainer = Annotated[str, container_for(*ROLES)]
AdminsContainer = Annotated[str, container_for("admin")]

router = APIRouter(prefix="/v1/sources", tags=["sources"], route_class=Route)


@router.put("/{name}", responses=or_created(SourceInfo))
async def put_source(
    container: AdminsContainer, name: Name, spec: SourceSpec, shared: Shared, response: Response
) -> SourceInfo:
    """Start a source, or attach to one with an equal spec

    It reads files below the server's `--data-root` into a queue, which is created if it does not exist.
    """
    info, created = await shared.sources.put(container, name, spec)
    response.status_code = 201 if created else 200
    return info


@router.get("")
async def list_sources(container: AnyonesContainer, shared: Shared) -> SourceList:
    """List the sources of a container"""
    return SourceList(sources=await shared.sources.infos(container))


@router.get("/{name}")
async def get_source(container: AnyonesContainer, name: Name, shared: Shared) -> SourceInfo:
    """Show a source's progress"""
    return await shared.sources.info(container, name)


@router.post("/{name}/stop")
async def stop_source(container: AdminsContainer, name: Name, shared: Shared) -> SourceInfo:
    """Stop a source for good

    It adds no record after the answer, and its queue stays open. This may be repeated.
    """
    return await shared.sources.stop(container, name)


@router.delete("/{name}", status_code=204)
async def delete_source(container: AdminsContainer, name: Name, shared: Shared) -> None:
    """Stop a source, and forget it"""
    await shared.sources.delete(container, name)
