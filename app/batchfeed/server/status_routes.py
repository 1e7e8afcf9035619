"""The routes that the status page and `batchfeed top` read."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from importlib.metadata import version

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from batchfeed.engine.queue import QueueService
from batchfeed.errors import NotFound
from batchfeed.schema.activity import Preview, QueueStatus, QueueSummary, ServerStatus
from batchfeed.server import access
from batchfeed.server.exchange import json_response
from batchfeed.server.previews import preview
from batchfeed.server.queries import Container, Query, QueueQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of, service_of

Place = tuple[str, str]

_VERSION = version("batchfeed")

routes = Routes("status")


class SpanningQuery(Query):
    container: Container | None = Field(None, description="By default, all that the caller may see.")  # type: ignore[assignment]


class StatusQuery(SpanningQuery):
    match: str = Field("", max_length=257, description="Only queues with this text in `container/name`, in any case.")
    limit: int = Field(100, ge=0, le=100_000, description="The most queues to describe.")


class PreviewQuery(QueueQuery):
    n: int = Field(8, ge=1, le=100, description="The most records to show. Of very large ones, fewer are.")


async def visible_places(request: Request, query: SpanningQuery) -> list[Place]:
    places = await service_of(request).places()
    return [place for place in places if query.container in (None, place[0]) and access.may_see(request, place[0])]


async def summaries(request: Request, places: Sequence[Place]) -> AsyncIterator[tuple[QueueService, QueueSummary]]:
    for number, place in enumerate(places, 1):
        with suppress(NotFound):
            queue = await service_of(request).queue(*place)
            yield queue, await queue.summary()
        if number % 16 == 0:
            await asyncio.sleep(0)  # Trainers go before observers.


@routes.add("GET", "/v1/status", {200: [ServerStatus]}, role="observe", checks_containers=True)
async def server_status(request: Request, query: StatusQuery) -> Response:
    """Say how each queue is doing, and what holds it up"""
    places = await visible_places(request, query)
    matching = [place for place in places if query.match.lower() in "/".join(place).lower()]
    return json_response(
        ServerStatus(
            version=_VERSION,
            containers=sorted({container for container, _ in places}),
            queue_count=len(matching),
            queues=[summary async for _, summary in summaries(request, matching[: query.limit])],
        )
    )


@routes.add("GET", QUEUE + "/status", {200: [QueueStatus]}, role="observe")
async def queue_status(request: Request, query: QueueQuery) -> Response:
    """Show a queue's rates, waits, ranks and lengths"""
    return json_response(await (await queue_of(request, query)).details())


@routes.add("GET", QUEUE + "/preview", {200: [Preview]}, role=("observe", "consume"))
async def preview_records(request: Request, query: PreviewQuery) -> Response:
    """Show the beginnings of ready records, with thumbnails"""
    records = await (await queue_of(request, query)).sample(query.n)
    return json_response(await asyncio.to_thread(preview, records))
