"""The routes of producers and consumers."""

import logging
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.finish import finish
from batchfeed.batching.recipe import Recipe
from batchfeed.errors import InvalidArgument, TooLarge
from batchfeed.protocol import Fetch, Seat, Steps
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, ProducerInfo
from batchfeed.server import documents, exchange
from batchfeed.server.exchange import json_response
from batchfeed.server.queries import AckQuery, ClaimQuery, FetchQuery, QueueQuery, RankQuery, SeatQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.wire import json

PRODUCER = QUEUE + "/producers/{id}"
CONSUMER = QUEUE + "/consumers/{id}"

_log = logging.getLogger("batchfeed")

routes = Routes("delivery")


def _seat(request: Request, query: SeatQuery) -> Seat:
    return Seat(request.path_params["id"], query.generation, query.rank)


@routes.add("POST", CONSUMER + "/fetch", {200: [documents.FetchAnswer]}, binary=True, role="consume")
async def fetch(request: Request, query: FetchQuery) -> Response:
    """Get one rank's batch of a step

    Asking again gives the same batch. As safetensors, only `layout=raw` carries more than one step.
    """
    queue, binary = await queue_of(request, query), exchange.wants_binary(request)
    seat, raw = _seat(request, query), query.layout == "raw"
    wanted = Fetch(query.step, 1 if binary and not raw else query.max_steps, query.ack_before, query.prefetch)
    steps = await queue.fetch(seat, wanted, exchange.wait_for(request, query))
    if binary and raw:
        return exchange.BinaryResponse(steps.write())
    recipe = Recipe(BatchSpec(layout="raw") if raw else (await queue.consumer(seat.consumer)).spec, queue.forms)
    if binary:
        return exchange.batch_response(request, finish(steps.records, recipe, steps.first))
    return json_response({"steps": _documents(steps, recipe), "pressure": steps.pressure, "skipped": steps.skipped})


def _documents(steps: Steps, recipe: Recipe) -> list[dict[str, Any]]:
    """A step that cannot be finished is an error of its own, and must not take the steps before it along."""
    finished: list[dict[str, Any]] = []
    for step, records in steps:
        try:
            finished.append(json.batch_document(finish(records, recipe, step)))
        except TooLarge:
            if not finished:
                raise
            break
    return finished


@routes.add("POST", CONSUMER + "/ack", {204: []}, role="consume")
async def ack(request: Request, query: AckQuery) -> Response:
    """Acknowledge steps, or renew the lease"""
    await (await queue_of(request, query)).ack(_seat(request, query), query.before)
    return Response(status_code=204)


@routes.add("PUT", CONSUMER, {200: [ConsumerInfo], 201: [ConsumerInfo]}, documents.ConsumerRequest, role="consume")
async def put_consumer(request: Request, query: RankQuery) -> Response:
    """Create a consumer, or attach to one with an equal spec"""
    queue, spec = await queue_of(request, query), ConsumerSpec.parse(await exchange.read_document(request))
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
