"""The routes of sources."""

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.ingest.sources.registry import Sources
from batchfeed.schema.source import SourceInfo, SourceList, SourceSpec
from batchfeed.server import exchange
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import Query
from batchfeed.server.routing import Routes
from batchfeed.server.tokens import ROLES

SOURCE = "/v1/sources/{name}"

routes = Routes("sources")


def sources_of(request: Request) -> Sources:
    sources: Sources = request.app.state.sources
    return sources


@routes.add("PUT", SOURCE, {200: [SourceInfo], 201: [SourceInfo]}, SourceSpec)
async def put_source(request: Request, query: Query) -> Response:
    """Start a source, or attach to one with an equal spec

    It reads files below the server's `--data-root` into a queue, which is created if it does not exist.
    """
    spec = SourceSpec.parse(await exchange.read_document(request))
    info, created = await sources_of(request).put(query.container, request.path_params["name"], spec)
    return json_response(info, 201 if created else 200)


@routes.add("GET", "/v1/sources", {200: [SourceList]}, role=ROLES)
async def list_sources(request: Request, query: Query) -> Response:
    """List the sources of a container"""
    return json_response(SourceList(sources=await sources_of(request).infos(query.container)))


@routes.add("GET", SOURCE, {200: [SourceInfo]}, role=ROLES)
async def get_source(request: Request, query: Query) -> Response:
    """Show a source's progress"""
    return json_response(await sources_of(request).info(query.container, request.path_params["name"]))


@routes.add("POST", SOURCE + "/stop", {200: [SourceInfo]})
async def stop_source(request: Request, query: Query) -> Response:
    """Stop a source for good

    It adds no record after the answer, and its queue stays open. This may be repeated.
    """
    return json_response(await sources_of(request).stop(query.container, request.path_params["name"]))


@routes.add("DELETE", SOURCE, {204: []})
async def delete_source(request: Request, query: Query) -> Response:
    """Stop a source, and forget it"""
    await sources_of(request).delete(query.container, request.path_params["name"])
    return Response(status_code=204)
