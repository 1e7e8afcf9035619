"""Consumers, which get numbered steps and acknowledge them."""

import logging
from functools import cache
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Query, Request, Response
from pydantic import Field

from batchfeed.batching.collate import collate
from batchfeed.engine import offload
from batchfeed.engine.queue import QueueService
from batchfeed.engine.steps import collate_steps, transform_steps
from batchfeed.errors import ConsumerExpired, InvalidArgument, NotFound, Stalled
from batchfeed.protocol import ConsumerRank, Fetch
from batchfeed.records.records import Records
from batchfeed.schema.base import Number, RecordCount
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, Layout, SavedState
from batchfeed.schema.status import ConsumerInfo
from batchfeed.server.dependencies import QUEUE, ConsumersQueue, Id, QueueAndQuery, QueueQuery, Shared, waiting
from batchfeed.server.documents import FetchAnswer, ResumeRequest
from batchfeed.server.openapi import END_OR_TIMEOUT, OR_SAFETENSORS, described_as, or_created, raises
from batchfeed.server.resources import resources_of
from batchfeed.server.responses import BinaryResponse, JsonResponse, batch_response, wants_binary
from batchfeed.server.route import Route
from batchfeed.wire import json

Generation = Annotated[Number, Field(description="As the consumer's creation, attachment or resumption answered it.")]
StartingRank = Annotated[Number | None, Query(description="The caller's rank, which starts at the answer's `step`.")]

_MANY_RECORDS = 2**16
_log = logging.getLogger("batchfeed")

router = APIRouter(prefix=QUEUE + "/consumers/{id}", tags=["consumers"], route_class=Route)


@router.put("", responses=or_created(ConsumerInfo))
async def put_consumer(
    queue: ConsumersQueue, id: Id, spec: ConsumerSpec, shared: Shared, response: Response, rank: StartingRank = None
) -> ConsumerInfo:
    """Create a consumer, or attach to one with an equal spec

    The spec needs `batch_size` or `max_tokens`.
    """
    shared.limits.check_size("batch_records", spec.batch_size or 0, "batch_size")
    try:
        await queue.consumer(id)
    except NotFound:
        shared.limits.check_room("consumers", await queue.consumer_count())
    info, created = await queue.put_consumer(id, spec, rank)
    if created and info.drained:
        _log.warning("consumer %r started on queue %r, which is already closed and drained", id, queue.identity.name)
    response.status_code = 201 if created else 200
    return info


class FetchQuery(QueueQuery):
    generation: Generation
    step: Number
    rank: Number = 0
    max_steps: Annotated[RecordCount, Field(ge=1)] = Field(1, description="Also give later steps that are ready now.")
    ack_before: Number | None = Field(None, description="First acknowledge all steps before this.")
    layout: Literal["raw", "transformed"] | None = Field(
        None, description="Give the records unpadded, for the caller to pad: as stored, or out of their pipelines."
    )
    prefetch: bool = Field(False, description="The trainer is still busy, and may yet acknowledge more.")


@router.post(
    "/fetch", response_model=FetchAnswer, responses=OR_SAFETENSORS | END_OR_TIMEOUT | raises(ConsumerExpired, Stalled)
)
async def fetch(
    request: Request, call: Annotated[tuple[QueueService, FetchQuery], Depends(QueueAndQuery(FetchQuery, "consume"))]
) -> Response:
    """Get one rank's batch of a step

    Asking again gives the same batch. As safetensors, only a fetch with a `layout` carries more than one step.
    """
    queue, query = call
    binary, layout, limits = wants_binary(request), query.layout, resources_of(request).limits
    wanted = Fetch(query.step, 1 if binary and not layout else query.max_steps, query.ack_before, query.prefetch)
    with waiting(request, query, queue) as wait:
        consumer_rank = ConsumerRank(request.path_params["id"], query.generation, query.rank)
        steps, spec = await queue.fetch_with_spec(consumer_rank, wanted, wait, to_collate=layout != "raw")
    if binary and layout == "raw":
        return BinaryResponse(await offload.run(steps.write, len(steps.records) > _MANY_RECORDS))
    batch_format = queue.batch_formats.of(_spec_for(spec, layout), queue.components)

    def answer() -> Response:
        if binary and layout:
            ready = transform_steps(steps, batch_format, queue.constants, limits)
            return BinaryResponse(ready.write("raw" if ready is steps else "transformed"))
        batches = collate_steps(steps, batch_format, queue.constants, limits, build)
        if binary:
            response: Response = next(batches)
            return response
        return JsonResponse({"steps": list(batches), "pressure": steps.pressure, "skipped": steps.skipped})

    def build(records: Records, step: int) -> Any:
        batch = collate(records, batch_format, step, queue.constants, limits)
        return batch_response(batch, binary) if binary else json.batch_document(batch)

    return await offload.run(answer, offload.is_heavy(steps.records, batch_format, not binary, len(steps.counts)))


def _spec_for(spec: ConsumerSpec, layout: str | None) -> BatchSpec:
    if layout is None:
        return spec
    return _unpadded("raw", None) if "raw" in (layout, spec.layout) else _unpadded("ragged", spec.training)


@cache
def _unpadded(layout: Layout, training: bool | None) -> BatchSpec:
    return BatchSpec(layout=layout, training=training)


@router.post("/ack", status_code=204, responses=raises(ConsumerExpired))
async def ack(
    queue: ConsumersQueue,
    id: Id,
    generation: Generation,
    rank: Number = 0,
    before: Annotated[Number | None, Query(description="Acknowledge all steps before this, if it is given.")] = None,
) -> None:
    """Acknowledge steps, or renew the lease"""
    await queue.ack(ConsumerRank(id, generation, rank), before)


@router.post("/resume", responses=raises(ConsumerExpired))
async def resume(
    queue: ConsumersQueue,
    id: Id,
    changes: Annotated[dict[str, Any], described_as(ResumeRequest), Body()],
    shared: Shared,
    rank: StartingRank = None,
) -> ConsumerInfo:
    """Go on from a saved state

    Acknowledges all steps before the state's. Later steps are dealt again, under a new generation, only if the spec
    changes; so every rank may call this, in any order. The state's `incarnation` is the one that the consumer shows.
    """
    if "state" not in changes:
        raise InvalidArgument('expected {"state": {...}}, with "world_size" if that is to change')
    state = SavedState.parse(changes.pop("state"))
    if "n" in changes:
        changes["batch_size"] = changes.pop("n")
    spec = ConsumerSpec.parse((await queue.consumer(id)).spec.model_dump() | changes)
    shared.limits.check_size("batch_records", spec.batch_size or 0, "batch_size")
    return await queue.resume(id, state, spec, rank)


@router.get("")
async def get_consumer(queue: ConsumersQueue, id: Id) -> ConsumerInfo:
    """Show a consumer"""
    return await queue.consumer(id)


@router.delete("", status_code=204)
async def delete_consumer(queue: ConsumersQueue, id: Id) -> None:
    """Delete a consumer, returning the records it holds to the queue"""
    await queue.delete_consumer(id)
