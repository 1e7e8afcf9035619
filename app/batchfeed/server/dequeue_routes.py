"""The routes that give records with no consumer."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.batch_format import BatchFormat, dequeue_batch_format, peek_batch_format, single_batch_format
from batchfeed.batching.collate import collate, collate_one
from batchfeed.engine.dequeues import Order
from batchfeed.engine.queue import QueueService
from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Records
from batchfeed.schema.component import ResolvedComponent
from batchfeed.server import documents, exchange
from batchfeed.server.queries import DequeueQuery, PeekQuery
from batchfeed.server.queue_routes import QUEUE
from batchfeed.server.routing import Routes, queue_of

routes = Routes("queues")


@routes.add(
    "POST", QUEUE + "/dequeue", {200: [documents.BatchAnswer, documents.RecordAnswer]}, binary=True, role="consume"
)
async def dequeue(request: Request, query: DequeueQuery) -> Response:
    """Remove a record or a batch

    At most once: if the answer is lost, so are its records. A consumer loses nothing.
    """
    queue, wait = await queue_of(request, query), exchange.wait_for(request, query)
    if await exchange.read_document(request):
        raise InvalidArgument("dequeue takes no body; put its options in the query, as in ?n=64")
    batch_format = queue.batch_formats.get(query.batch_key, lambda: _batch_format(queue.components, query))
    return await queue.deliver(_order(request, queue, batch_format), wait)


def _batch_format(components: Sequence[ResolvedComponent], query: DequeueQuery) -> BatchFormat:
    if query.n is None:
        return single_batch_format(components, "raw" if query.layout == "raw" else None, query.training)
    return dequeue_batch_format(components, query.n, query.up_to, query.shape_options())


@routes.add("GET", QUEUE + "/peek", {200: [documents.BatchAnswer]}, binary=True, role=("observe", "consume"))
async def peek(request: Request, query: PeekQuery) -> Response:
    """Show ready records as they are stored, and change nothing"""
    queue = await queue_of(request, query)
    return await queue.show(_order(request, queue, peek_batch_format(queue.components, query.n, query.layout)))


def _order(request: Request, queue: QueueService, batch_format: BatchFormat) -> Order[Response]:
    limits = exchange.limits_of(request)

    def build(records: Records) -> Response:
        if batch_format.spec.batch_size is None:
            return exchange.record_response(request, collate_one(records, batch_format, queue.constants, limits))
        return exchange.batch_response(request, collate(records, batch_format, None, queue.constants, limits))

    return Order(batch_format, build, as_json=not exchange.wants_binary(request))
