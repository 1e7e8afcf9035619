"""Named producers, and the end of a queue's input."""

from typing import Annotated

from fastapi import APIRouter, Query

from batchfeed.schema.base import Name
from batchfeed.schema.status import ProducerInfo, QueueInfo
from batchfeed.server.dependencies import QUEUE, Id, ProducersQueue
from batchfeed.server.documents import CloseRequest, ReportRequest
from batchfeed.server.route import Route

router = APIRouter(prefix=QUEUE, tags=["producers"], route_class=Route)


@router.get("/producers/{id}")
async def get_producer(queue: ProducersQueue, id: Id) -> ProducerInfo:
    """Show where a producer is to go on"""
    return await queue.producer(id)


@router.post("/producers/{id}/claim")
async def claim_producer(
    queue: ProducersQueue, id: Id, writer: Annotated[Name, Query(description="A fresh key, for each enqueue to carry.")]
) -> ProducerInfo:
    """Take a producer over from any earlier writer

    The answer's offset then stays true, even if a request of the earlier writer is still on its way.
    """
    return await queue.claim_producer(id, writer)


@router.post("/producers/{id}/report", status_code=204)
async def report_error(queue: ProducersQueue, id: Id, body: ReportRequest) -> None:
    """Show a producer's error in the trainers' waits, and leave the queue open"""
    await queue.report_error(id, body.error)


@router.post("/producers/{id}/finish")
async def finish_producer(queue: ProducersQueue, id: Id) -> ProducerInfo:
    """Say that a producer is done

    Its new records are refused from then on. A queue with `producers: N` closes when N names have finished.
    """
    return await queue.finish_producer(id)


@router.post("/close")
async def close(
    queue: ProducersQueue,
    cancel_pending_enqueues: Annotated[bool, Query(description="Also refuse the enqueues that are waiting.")] = False,
    body: CloseRequest | None = None,
) -> QueueInfo:
    """Close a queue to new records

    Returns at once, and may be repeated. Stored records can still be taken.
    """
    await queue.close(cancel_pending_enqueues, body.error if body else None)
    return await queue.info()
