"""The routes of a queue's inputs and their statistics."""

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.collate import collate
from batchfeed.engine.offload import off_loop
from batchfeed.errors import InvalidArgument
from batchfeed.schema.batch import BatchSpec
from batchfeed.schema.component import Component
from batchfeed.server import documents, exchange
from batchfeed.server.exchange import BinaryResponse, json_response
from batchfeed.server.queries import QueueQuery, WaitingQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of
from batchfeed.server.tokens import ROLES
from batchfeed.transforms.run import Statistics
from batchfeed.wire import binary_records, json, json_arrays, safetensors
from batchfeed.wire import statistics as binary_statistics

STATISTICS = QUEUE + "/statistics"

routes = Routes("inputs")


@routes.add("GET", QUEUE + "/inputs", {200: [documents.InputList]}, role=ROLES)
async def get_inputs(request: Request, query: QueueQuery) -> Response:
    """List a queue's inputs, each with its preprocessing and augmentation"""
    queue = await queue_of(request, query)
    spec, fitted = queue.identity.spec, await queue.statistics() is not None
    inputs = list(map(_describe, spec.components))
    return json_response(documents.InputList(inputs=inputs, fit_records=spec.fit_records, fitted=fitted))


def _describe(component: Component) -> documents.Input:
    training, evaluation = (
        documents.Delivered(dtype=each.dtype, batch_shape=each.batch_shape)
        for each in map(component.delivered, (True, False))
    )
    return documents.Input(
        **dict(component), batch_shape=component.batch_shape, training=training, evaluation=evaluation
    )


@routes.add("GET", STATISTICS, {200: [documents.StatisticsAnswer], 204: []}, binary=True, role=("consume", "observe"))
async def get_statistics(request: Request, query: QueueQuery) -> Response:
    """Show the fitted statistics

    204 while there are none. Nothing is fitted.
    """
    statistics = await (await queue_of(request, query)).statistics()
    return Response(status_code=204) if statistics is None else await _answer(request, statistics)


@routes.add("PUT", STATISTICS, {204: []}, documents.StatisticsRequest, binary=True, role="consume")
async def put_statistics(request: Request, query: QueueQuery) -> Response:
    """Give a queue statistics, in place of fitting them

    They never change, so other values than those that the queue has are a `spec_mismatch`.
    """
    queue = await queue_of(request, query)
    if exchange.body_type(request, [json.MEDIA_TYPE, safetensors.MEDIA_TYPE]) == json.MEDIA_TYPE:
        given: object = documents.StatisticsRequest.parse(await exchange.read_document(request)).statistics
    else:
        size = exchange.declared_size(request, "body_bytes")
        if size is not None and size > queue.largest_statistics:
            raise InvalidArgument(f"the body has {size} bytes, more than this queue's statistics can have")
        given = binary_statistics.read(await exchange.read_body(request, size, "chunked_body_bytes"))
    await queue.set_statistics(given)
    return Response(status_code=204)


@routes.add("POST", STATISTICS + "/fit", {200: [documents.StatisticsAnswer]}, binary=True, role="consume")
async def fit_statistics(request: Request, query: WaitingQuery) -> Response:
    """Get the statistics, fitting them first if need be

    It waits for `fit_records` records, as the first training dequeue does, and takes none.
    """
    queue = await queue_of(request, query)
    return await _answer(request, await queue.fit(exchange.wait_for(request, query)))


@routes.add("POST", STATISTICS + "/sample", {200: [documents.BatchAnswer]}, binary=True, role="consume")
async def sample_for_statistics(request: Request, query: WaitingQuery) -> Response:
    """Show the records to fit on, as stored

    For a client that fits steps which follow a custom one. There are none if the queue has statistics already.
    """
    queue = await queue_of(request, query)
    records = await queue.fit_sample(exchange.wait_for(request, query))
    if exchange.wants_binary(request):
        return BinaryResponse(await off_loop(lambda: safetensors.write(binary_records.to_tensors(records))))
    batch_format = BatchFormat(BatchSpec(layout="raw"), queue.components)
    limits = exchange.limits_of(request)
    return await off_loop(lambda: exchange.batch_response(request, collate(records, batch_format, limits=limits)))


async def _answer(request: Request, statistics: Statistics) -> Response:
    if exchange.wants_binary(request):
        return BinaryResponse(binary_statistics.write(statistics))

    def spell() -> Response:
        spelled = {
            component: {name: json_arrays.nested([value])[0] for name, value in own.items()}
            for component, own in statistics.items()
        }
        return json_response({"statistics": spelled})

    return await off_loop(spell)
