"""Records in, and records out with no consumer."""

import re
from operator import attrgetter
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field, model_validator

from batchfeed import errors
from batchfeed.batching.batch_format import BatchFormat, dequeue_batch_format, peek_batch_format, single_batch_format
from batchfeed.batching.collate import collate, collate_one
from batchfeed.engine.answers import AnswerFormat
from batchfeed.engine.queue import QueueService
from batchfeed.errors import InvalidArgument, PartlyAccepted
from batchfeed.records.records import Records
from batchfeed.schema.base import RecordCount
from batchfeed.schema.batch import Layout, TooLong
from batchfeed.schema.component import Components
from batchfeed.schema.status import Enqueued
from batchfeed.server import calls
from batchfeed.server.bodies import decoding
from batchfeed.server.bodies.reading import BodyReader, media_type_of, read_document
from batchfeed.server.dependencies import QUEUE, QueueCall, ReadingQuery, VisibleQueue, disconnect_of, waiting
from batchfeed.server.documents import BatchAnswer, EnqueueRequest, RecordAnswer
from batchfeed.server.openapi import END_OR_TIMEOUT, FILE, OR_SAFETENSORS, raises, raw_body
from batchfeed.server.resources import resources_of
from batchfeed.server.responses import JsonResponse, batch_response, record_response, wants_binary
from batchfeed.server.route import Route

_PER_COMPONENT = ("pad_to", "pad_to_multiple_of", "pad_side", "max_length", "truncate_side")
_SPELLING = "A value, or COMPONENT:VALUE, which may be repeated."

router = APIRouter(prefix=QUEUE, tags=["records"], route_class=Route)


@router.post(
    "/enqueue",
    response_model=Enqueued,
    responses=raises(
        errors.DeadlineExceeded, PartlyAccepted, errors.QueueClosed, errors.OffsetGap, errors.TicketExpired
    ),
    openapi_extra=raw_body(EnqueueRequest, dict.fromkeys(decoding.MEDIA_TYPES[1:], FILE)),
)
async def enqueue(
    request: Request, call: Annotated[tuple[QueueService, calls.EnqueueQuery], Depends(calls.ENQUEUE)]
) -> Response:
    """Add records

    They go in as room appears, in order. A bad record refuses the whole request. A `group` goes in whole.
    """
    queue, query = call
    media_type, body = media_type_of(request, decoding.MEDIA_TYPES), BodyReader(request)
    enqueued = await calls.enqueue(resources_of(request), queue, query, body, media_type, disconnect_of(request))
    return JsonResponse(enqueued)


class DequeueQuery(ReadingQuery):
    n: RecordCount | None = Field(None, description="Records in the batch. Without it: one record, with no batch axis.")
    up_to: bool = Field(False, description="Take fewer than `n` once the queue is closed.")
    layout: Layout = Field("padded", description="`ragged` has no padding, and `raw` no preprocessing either.")
    training: bool | None = Field(
        None,
        description="Required where the queue has augmentation. false gives preprocessing alone, and fits nothing.",
    )
    pad_to: tuple[str, ...] = Field((), description=f"Pad to exactly this length. {_SPELLING}")
    pad_to_multiple_of: tuple[str, ...] = Field((), description=_SPELLING)
    pad_side: tuple[str, ...] = Field((), description=f"left or right. {_SPELLING}")
    max_length: tuple[str, ...] = Field((), description=f"The greatest length of a record. {_SPELLING}")
    too_long: TooLong = Field("error", description="With `error`, the records stay in the queue.")
    truncate_side: tuple[str, ...] = Field((), description=f"left or right. {_SPELLING}")

    @model_validator(mode="after")
    def _check_single_record(self) -> Self:
        if self.n is None and (self.layout == "sparse" or any(getattr(self, name) for name in _PER_COMPONENT)):
            raise InvalidArgument("a single record comes as it is; the sparse layout and the shape options need n")
        return self

    def batch_format(self, components: Components) -> BatchFormat:
        if self.n is None:
            return single_batch_format(components, "raw" if self.layout == "raw" else None, self.training)
        options: dict[str, Any] = {"layout": self.layout, "training": self.training, "too_long": self.too_long}
        for name in _PER_COMPONENT:
            pairs = [given.rpartition(":")[::2] for given in getattr(self, name)]
            values = {key: int(text) if re.fullmatch("[0-9]{1,19}", text) else text for key, text in pairs}
            if len(values) < len(pairs) or ("" in values and len(values) > 1):
                raise InvalidArgument(f"in the query, give {name} once, or once for each component")
            options[name] = values[""] if values.keys() == {""} else values or None
        return dequeue_batch_format(components, self.n, self.up_to, options)


_batch_options = attrgetter(*(name for name in DequeueQuery.model_fields if name not in ReadingQuery.model_fields))


@router.post(
    "/dequeue",
    response_model=BatchAnswer | RecordAnswer,
    responses=OR_SAFETENSORS | END_OR_TIMEOUT | raises(errors.Stalled),
)
async def dequeue(
    request: Request,
    call: Annotated[tuple[QueueService, DequeueQuery], Depends(QueueCall(DequeueQuery, "consume"))],
) -> Response:
    """Remove a record or a batch

    At most once: if the answer is lost, so are its records. A consumer loses nothing.
    """
    queue, query = call
    resources_of(request).limits.check_size("batch_records", query.n or 0, "n")
    if await read_document(request):
        raise InvalidArgument("dequeue takes no body; put its options in the query, as in ?n=64")
    batch_format = queue.batch_formats.get(_batch_options(query), lambda: query.batch_format(queue.components))
    with waiting(request, query, queue.loader) as wait:
        return await queue.deliver(_answer_format(request, queue, batch_format), wait)


@router.get("/peek", response_model=BatchAnswer, responses=OR_SAFETENSORS)
async def peek(
    request: Request,
    queue: VisibleQueue,
    n: Annotated[RecordCount, Query(description="The most records to show.")] = 10,
    layout: Annotated[
        Layout | None, Query(description="By default padded, or ragged if a shape is undeclared.")
    ] = None,
) -> Response:
    """Show ready records as they are stored, and change nothing"""
    resources_of(request).limits.check_size("batch_records", n, "n")
    return await queue.peek_as(_answer_format(request, queue, peek_batch_format(queue.components, n, layout)))


def _answer_format(request: Request, queue: QueueService, batch_format: BatchFormat) -> AnswerFormat[Response]:
    limits, binary = resources_of(request).limits, wants_binary(request)

    def build(records: Records) -> Response:
        if batch_format.spec.batch_size is None:
            return record_response(collate_one(records, batch_format, queue.constants, limits), binary)
        return batch_response(collate(records, batch_format, None, queue.constants, limits), binary)

    return AnswerFormat(batch_format, build, as_json=not binary)
