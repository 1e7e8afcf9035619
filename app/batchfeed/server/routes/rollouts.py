"""The tickets and versions of a paced queue."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from batchfeed.engine.queue import QueueService
from batchfeed.errors import DeadlineExceeded, InvalidArgument, QueueClosed, TicketExpired
from batchfeed.protocol import Passing
from batchfeed.schema.base import Name
from batchfeed.schema.rollouts import Discarded, TicketInfo, TicketList, VersionRequest
from batchfeed.server import calls
from batchfeed.server.auth.tokens import ROLES
from batchfeed.server.dependencies import QUEUE, ProducersQueue, disconnect_of, queue_for
from batchfeed.server.openapi import raises
from batchfeed.server.resources import resources_of
from batchfeed.server.responses import JsonResponse
from batchfeed.server.route import Route

Key = Annotated[Name, Path()]

router = APIRouter(prefix=QUEUE, tags=["rollouts"], route_class=Route)


@router.post("/tickets", response_model=TicketInfo, responses=raises(DeadlineExceeded, QueueClosed))
async def reserve(
    request: Request, call: Annotated[tuple[QueueService, calls.ReserveQuery], Depends(calls.RESERVE)]
) -> Response:
    """Reserve a place for one group

    It waits until a group that is begun now will be fresh enough. Enqueue the group with `group` set to the key.
    """
    return JsonResponse(await calls.reserve(resources_of(request), *call, disconnect_of(request)))


@router.get("/tickets")
async def list_tickets(queue: Annotated[QueueService, queue_for(*ROLES)]) -> TicketList:
    """List the open tickets, oldest first"""
    return await queue.tickets()


@router.put("/tickets/{key}", status_code=204, responses=raises(TicketExpired))
async def renew_ticket(
    queue: ProducersQueue,
    key: Key,
    via: Annotated[Name | None, Query(description="Its group is in this queue: end its lease and deadline.")] = None,
    keep_lease: Annotated[bool, Query(description="With `via`: the group is about to be sent there.")] = False,
    version: Annotated[int | None, Query(ge=0, lt=10**18, description="With `via`: the version that made it.")] = None,
) -> None:
    """Renew a ticket's lease, or pass the ticket on to a second stage"""
    if via is None and (keep_lease or version is not None):
        raise InvalidArgument("keep_lease and version are for a ticket that is passed on, so they need via")
    await queue.renew_ticket(key, None if via is None else Passing(via, keep_lease, version))


@router.delete("/tickets/{key}")
async def discard_ticket(queue: ProducersQueue, key: Key) -> Discarded:
    """Discard a ticket, and refund its place"""
    return Discarded(refunded=await queue.discard_ticket(key))


@router.put("/version", status_code=204)
async def publish(queue: Annotated[QueueService, queue_for("consume")], body: VersionRequest) -> None:
    """Publish a version

    It is cumulative, so every rank may do it, and an earlier version changes nothing.
    """
    await queue.publish(body.version)
