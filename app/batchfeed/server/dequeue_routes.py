"""The routes that give records with no consumer."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.batching.batch_format import Recipe, dequeue_recipe, peek_recipe, single_recipe
from batchfeed.batching.collate import finish, finish_one
from batchfeed.engine.dequeues import Order
from batchfeed.engine.queue import QueueService
from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Records
from batchfeed.schema.component import Form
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
    recipe = queue.recipes.get(query.batch_key, lambda: _recipe(queue.forms, query))
    return await queue.deliver(_order(request, queue, recipe), wait)


def _recipe(forms: Sequence[Form], query: DequeueQuery) -> Recipe:
    if query.n is None:
        return single_recipe(forms, "raw" if query.layout == "raw" else None, query.training)
    return dequeue_recipe(forms, query.n, query.up_to, query.shape_options())


@routes.add("GET", QUEUE + "/peek", {200: [documents.BatchAnswer]}, binary=True, role=("observe", "consume"))
async def peek(request: Request, query: PeekQuery) -> Response:
    """Show ready records as they are stored, and change nothing"""
    queue = await queue_of(request, query)
    return await queue.show(_order(request, queue, peek_recipe(queue.forms, query.n, query.layout)))


def _order(request: Request, queue: QueueService, recipe: Recipe) -> Order[Response]:
    limits = exchange.limits_of(request)

    def build(records: Records) -> Response:
        if recipe.spec.batch_size is None:
            return exchange.record_response(request, finish_one(records, recipe, queue.constants, limits))
        return exchange.batch_response(request, finish(records, recipe, None, queue.constants, limits))

    return Order(recipe, build, as_json=not exchange.wants_binary(request))
