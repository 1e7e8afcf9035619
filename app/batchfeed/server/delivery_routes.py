"""The routes of producers and consumers."""

import logging
from functools import cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.collate import collate
from batchfeed.engine import offload
from batchfeed.engine.steps import collate_steps, transform_steps
from batchfeed.errors import InvalidArgument, NotFound
from batchfeed.protocol import ConsumerRank, Fetch
from batchfeed.records.records import Records
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, Layout, SavedState
from batchfeed.schema.status import ConsumerInfo, ProducerInfo
from batchfeed.server import documents, exchange
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import AckQuery, ClaimQuery, FetchQuery, QueueQuery, RankQuery, SeatQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.wire import json

PRODUCER = QUEUE + "/producers/{id}"
CONSUMER = QUEUE + "/consumers/{id}"

_MANY_RECORDS = 2**16
_log = logging.getLogger("batchfeed")

routes = Routes("delivery")


def _seat(request: Request, query: SeatQuery) -> ConsumerRank:
    return ConsumerRank(request.path_params["id"], query.generation, query.rank)


@routes.add("POST", CONSUMER + "/fetch", {200: [documents.FetchAnswer]}, binary=True, role="consume")
async def fetch(request: Request, query: FetchQuery) -> Response:
    """Get one rank's batch of a step

    Asking again gives the same batch. As safetensors, only a fetch with a `layout` carries more than one step.
    """
    queue, binary, layout = await queue_of(request, query), exchange.wants_binary(request), query.layout
    wanted = Fetch(query.step, 1 if binary and not layout else query.max_steps, query.ack_before, query.prefetch)
    wait, limits = exchange.wait_for(request, query), exchange.limits_of(request)
    steps, spec = await queue.fetch_with_spec(_seat(request, query), wanted, wait, to_collate=layout != "raw")
    if binary and layout == "raw":
        return exchange.BinaryResponse(await offload.run(steps.write, len(steps.records) > _MANY_RECORDS))
    batch_format = queue.batch_formats.of(_spec_for(spec, layout), queue.components)

    def answer() -> Response:
        if binary and layout:
            ready = transform_steps(steps, batch_format, queue.constants, limits)
            return exchange.BinaryResponse(ready.write("raw" if ready is steps else "transformed"))
        batches = collate_steps(steps, batch_format, queue.constants, limits, build)
        if binary:
            response: Response = next(batches)
            return response
        return json_response({"steps": list(batches), "pressure": steps.pressure, "skipped": steps.skipped})

    def build(records: Records, step: int) -> Any:
        batch = collate(records, batch_format, step, queue.constants, limits)
        return exchange.batch_response(request, batch) if binary else json.batch_document(batch)

    return await offload.run(answer, offload.is_heavy(steps.records, batch_format, not binary, len(steps.counts)))


def _spec_for(spec: ConsumerSpec, layout: str | None) -> BatchSpec:
    if layout is None:
        return spec
    return _unpadded("raw", None) if "raw" in (layout, spec.layout) else _unpadded("ragged", spec.training)


@cache
def _unpadded(layout: Layout, training: bool | None) -> BatchSpec:
    return BatchSpec(layout=layout, training=training)


@routes.add("POST", CONSUMER + "/ack", {204: []}, role="consume")
async def ack(request: Request, query: AckQuery) -> Response:
    """Acknowledge steps, or renew the lease"""
    await (await queue_of(request, query)).ack(_seat(request, query), query.before)
    return Response(status_code=204)


@routes.add("PUT", CONSUMER, {200: [ConsumerInfo], 201: [ConsumerInfo]}, documents.ConsumerRequest, role="consume")
async def put_consumer(request: Request, query: RankQuery) -> Response:
    """Create a consumer, or attach to one with an equal spec"""
    queue, spec = await queue_of(request, query), ConsumerSpec.parse(await exchange.read_document(request))
    limits = exchange.limits_of(request)
    limits.check_size("batch_records", spec.batch_size or 0, "batch_size")
    try:
        await queue.consumer(request.path_params["id"])
    except NotFound:
        limits.check_room("consumers", await queue.consumer_count())
    info, created = await queue.put_consumer(request.path_params["id"], spec, query.rank)
    if created and info.drained:
        _log.warning(
            "consumer %r started on queue %r, which is already closed and drained", info.id, queue.identity.name
        )
    return json_response(info, 201 if created else 200)


@routes.add("GET", CONSUMER, {200: [ConsumerInfo]}, role="consume")
async def get_consumer(request: Request, query: QueueQuery) -> Response:
    """Show a consumer"""
    return json_response(await (await queue_of(request, query)).consumer(request.path_params["id"]))


@routes.add("DELETE", CONSUMER, {204: []}, role="consume")
async def delete_consumer(request: Request, query: QueueQuery) -> Response:
    """Delete a consumer, returning the records it holds to the queue"""
    await (await queue_of(request, query)).delete_consumer(request.path_params["id"])
    return Response(status_code=204)


@routes.add("POST", CONSUMER + "/resume", {200: [ConsumerInfo]}, documents.ResumeRequest, role="consume")
async def resume(request: Request, query: RankQuery) -> Response:
    """Go on from a saved state

    Acknowledges all steps before the state's. Later steps are dealt again, under a new generation, only if the spec
    changes; so every rank may call this, in any order.
    """
    queue, consumer = await queue_of(request, query), request.path_params["id"]
    changes = await exchange.read_document(request)
    if not isinstance(changes, dict) or "state" not in changes:
        raise InvalidArgument('expected {"state": {...}}, with "world_size" if that is to change')
    state = SavedState.parse(changes.pop("state"))
    if "n" in changes:
        changes["batch_size"] = changes.pop("n")
    spec = ConsumerSpec.parse((await queue.consumer(consumer)).spec.model_dump() | changes)
    exchange.limits_of(request).check_size("batch_records", spec.batch_size or 0, "batch_size")
    return json_response(await queue.resume(consumer, state, spec, query.rank))


@routes.add("GET", PRODUCER, {200: [ProducerInfo]}, role="produce")
async def get_producer(request: Request, query: QueueQuery) -> Response:
    """Show where a producer is to go on"""
    return json_response(await (await queue_of(request, query)).producer(request.path_params["id"]))


@routes.add("POST", PRODUCER + "/claim", {200: [ProducerInfo]}, role="produce")
async def claim_producer(request: Request, query: ClaimQuery) -> Response:
    """Take a producer over from any earlier writer

    The answer's offset then stays true, even if a request of the earlier writer is still on its way.
    """
    return json_response(await (await queue_of(request, query)).claim_producer(request.path_params["id"], query.writer))


@routes.add("POST", PRODUCER + "/finish", {200: [ProducerInfo]}, role="produce")
async def finish_producer(request: Request, query: QueueQuery) -> Response:
    """Say that a producer is done

    Its new records are refused from then on. A queue with `producers: N` closes when N names have finished.
    """
    return json_response(await (await queue_of(request, query)).finish_producer(request.path_params["id"]))


@routes.add("POST", PRODUCER + "/report", {204: []}, documents.ReportRequest, role="produce")
async def report_error(request: Request, query: QueueQuery) -> Response:
    """Show a producer's error in the trainers' waits, and leave the queue open"""
    queue, report = await queue_of(request, query), documents.ReportRequest.parse(await exchange.read_document(request))
    await queue.report_error(request.path_params["id"], report.error)
    return Response(status_code=204)
