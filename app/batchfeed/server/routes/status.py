"""Health, metrics, and what the status page and `batchfeed top` read."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from anyio import lowlevel, to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse

from batchfeed.engine.queue import QueueService
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError, NotFound, Unavailable
from batchfeed.protocol import AUTOMATIC_PREFIX
from batchfeed.schema.activity import Preview, QueueStatus, QueueSummary, ServerStatus
from batchfeed.server import metrics
from batchfeed.server.auth.access import public
from batchfeed.server.auth.tokens import EVERY_CONTAINER, ROLES, Grant
from batchfeed.server.dependencies import QUEUE, ContainerName, Shared, VisibleQueue, grant_for, subscription_for
from batchfeed.server.documents import Health
from batchfeed.server.pages.previews import preview
from batchfeed.server.resources import VERSION
from batchfeed.server.route import Route
from batchfeed.server.troubled import Place

Places = list[Place]
Observer = Annotated[Grant, grant_for("observe")]

router = APIRouter(tags=["status"], route_class=Route)


async def _visible_places(
    grant: Observer,
    shared: Shared,
    container: Annotated[ContainerName | None, Query(description="By default, all that the caller may see.")] = None,
) -> Places:
    places = await shared.service.places()
    return [place for place in places if container in (None, place[0]) and grant.covers(place[0])]


async def _summaries(service: Service, places: Places) -> AsyncIterator[tuple[QueueService, QueueSummary]]:
    for number, place in enumerate(places, 1):
        with suppress(NotFound):
            queue = await service.queue(*place)
            yield queue, await queue.summary()
        if number % 16 == 0:
            await lowlevel.checkpoint()  # A long listing must not hold up trainers.


@router.get("/v1/status")
async def server_status(
    places: Annotated[Places, Depends(_visible_places)],
    grant: Observer,
    shared: Shared,
    match: Annotated[str, Query(max_length=257, description="Text that `container/name` has, in any case.")] = "",
    limit: Annotated[int, Query(ge=0, le=100_000, description="The most queues to describe.")] = 100,
    troubled: Annotated[bool, Query(description="Only those whose `tone` is `warn` or `bad`.")] = False,
) -> ServerStatus:
    """Say how each queue is doing, and what holds it up"""
    matching = [place for place in places if match.lower() in "/".join(place).lower()]
    first = await shared.troubled.among(shared.service, matching)
    matching = sorted(first if troubled else matching, key=lambda place: (place not in first, place))
    return ServerStatus(
        version=VERSION,
        containers=sorted({container for container, _ in places}),
        allowed_containers=None if EVERY_CONTAINER in grant.containers else sorted(grant.containers),
        queue_count=len(matching),
        troubled_count=len(first),
        queues=[summary async for _, summary in _summaries(shared.service, matching[:limit])],
    )


@router.get(QUEUE + "/status")
async def queue_status(queue: Annotated[QueueService, subscription_for("observe")]) -> QueueStatus:
    """Show a queue's rates, waits, ranks and lengths"""
    return await queue.details()


@router.get(QUEUE + "/preview")
async def preview_records(
    queue: VisibleQueue,
    n: Annotated[int, Query(ge=1, le=100, description="The most records to show. Of very large ones, fewer are.")] = 8,
) -> Preview:
    """Show the beginnings of ready records, with thumbnails"""
    return await to_thread.run_sync(preview, await queue.sample(n))


@router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def get_metrics(places: Annotated[Places, Depends(_visible_places)], shared: Shared) -> Response:
    """Give metrics in Prometheus's text format"""
    named_first = sorted(places, key=lambda place: place[1].startswith(AUTOMATIC_PREFIX))[: metrics.MAX_QUEUES]
    queues = []
    async for queue, summary in _summaries(shared.service, named_first):
        names = ["", *(each.id for each in summary.subscriptions)]
        queues.append(metrics.Scraped(summary, {name: queue.at(name).meters for name in names}))
    return Response(await to_thread.run_sync(metrics.render, queues, len(places)), media_type=metrics.MEDIA_TYPE)


@router.get("/healthz", dependencies=[Depends(public)])
async def health() -> Health:
    """Say that the server is up"""
    return Health(status="ok", version=VERSION)


@router.get("/readyz", dependencies=[Depends(public)])
async def ready(shared: Shared) -> Health:
    """Say whether queues can be served

    Answers 503 while the server is stopping or its store cannot be reached.
    """
    try:
        await shared.service.check_ready()
    except BatchfeedError:
        # Anyone may ask, and the cause may name the store's address. Calls on queues give it.
        raise Unavailable("the server is stopping, or cannot reach its store") from None
    return await health()


@router.get("/openapi.json", operation_id="description", dependencies=[grant_for(*ROLES)])
async def describe_api(request: Request) -> dict[str, Any]:
    """Describe the routes"""
    description: dict[str, Any] = request.app.openapi()
    return description
