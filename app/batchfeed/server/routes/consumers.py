"""Consumers, which get numbered steps and acknowledge them."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Request, Response

from batchfeed.engine.queue import QueueService
from batchfeed.errors import ConsumerExpired, InvalidArgument, NotFound, Stalled
from batchfeed.schema.base import Number
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo
from batchfeed.server import calls
from batchfeed.server.dependencies import QUEUE, ConsumersQueue, Id, Shared, disconnect_of
from batchfeed.server.documents import FetchAnswer, ResumeRequest
from batchfeed.server.openapi import END_OR_TIMEOUT, OR_SAFETENSORS, described_as, or_created, raises
from batchfeed.server.resources import resources_of
from batchfeed.server.responses import wants_binary
from batchfeed.server.route import Route

StartingRank = Annotated[Number | None, Query(description="The caller's rank, which starts at the answer's `step`.")]

_log = logging.getLogger("batchfeed")

router = APIRouter(prefix=QUEUE + "/consumers/{id}", tags=["consumers"], route_class=Route)


@router.put("", responses=or_created(ConsumerInfo))
async def put_consumer(
    queue: ConsumersQueue,
    id: Id,
    spec: ConsumerSpec,
    shared: Shared,
    response: Response,
    rank: StartingRank = None,
    replica: calls.Replica = 0,
) -> ConsumerInfo:
    """Create a consumer, or attach to one with an equal spec

    The spec needs `batch_size`, `max_tokens` or `groups`.
    """
    shared.limits.check_size("batch_records", spec.batch_size or 0, "batch_size")
    try:
        await queue.consumer(id)
    except NotFound:
        shared.limits.check_room("consumers", await queue.consumer_count())
    info, created = await queue.put_consumer(id, spec, rank, replica)
    if created and info.drained:
        _log.warning("consumer %r started on queue %r, which is already closed and drained", id, queue.identity.name)
    response.status_code = 201 if created else 200
    return info


@router.post(
    "/fetch", response_model=FetchAnswer, responses=OR_SAFETENSORS | END_OR_TIMEOUT | raises(ConsumerExpired, Stalled)
)
async def fetch(
    request: Request, call: Annotated[tuple[QueueService, calls.FetchQuery], Depends(calls.FETCH)]
) -> Response:
    """Get one rank's batch of a step

    Asking again gives the same batch. As safetensors, only a fetch with a `layout` carries more than one step.
    """
    queue, query = call
    consumer, binary = request.path_params["id"], wants_binary(request)
    answer, _ = await calls.fetch(resources_of(request), queue, consumer, query, binary, disconnect_of(request))
    return answer


@router.post("/ack", status_code=204, responses=raises(ConsumerExpired))
async def ack(request: Request, call: Annotated[tuple[QueueService, calls.AckQuery], Depends(calls.ACK)]) -> None:
    """Acknowledge steps, or renew the lease"""
    queue, query = call
    await calls.ack(queue, request.path_params["id"], query)


@router.post("/resume", responses=raises(ConsumerExpired))
async def resume(
    queue: ConsumersQueue,
    id: Id,
    changes: Annotated[dict[str, Any], described_as(ResumeRequest), Body()],
    shared: Shared,
    rank: StartingRank = None,
    replica: calls.Replica = 0,
) -> ConsumerInfo:
    """Go on from a saved state

    Acknowledges all steps before the state's. Later steps are dealt again, under a new generation, only if the spec
    changes or the state is an earlier one that `keep_checkpoints` has kept; so every rank may call this, in any order.
    The state's `incarnation` is the one that the consumer shows.
    """
    if "state" not in changes:
        raise InvalidArgument('expected {"state": {...}}, with "world_size" if that is to change')
    state = SavedState.parse(changes.pop("state"))
    if "n" in changes:
        changes["batch_size"] = changes.pop("n")
    spec = ConsumerSpec.parse((await queue.consumer(id)).spec.model_dump() | changes)
    shared.limits.check_size("batch_records", spec.batch_size or 0, "batch_size")
    return await queue.resume(id, state, spec, rank, replica)


@router.get("")
async def get_consumer(queue: ConsumersQueue, id: Id) -> ConsumerInfo:
    """Show a consumer"""
    return await queue.consumer(id)


@router.delete("", status_code=204)
async def delete_consumer(queue: ConsumersQueue, id: Id) -> None:
    """Delete a consumer, returning the records it holds to the queue"""
    await queue.delete_consumer(id)
