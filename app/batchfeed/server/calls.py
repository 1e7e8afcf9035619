"""Enqueue, reserve, fetch and ack, apart from how they arrive. Their routes and the stream only translate."""

import logging
import time
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, Literal, Self

from fastapi import Response
from pydantic import Field, Json, WithJsonSchema, model_validator

from batchfeed.batching.collate import collate
from batchfeed.engine import offload
from batchfeed.engine.queue import QueueService
from batchfeed.engine.steps import collate_steps, transform_steps
from batchfeed.errors import BatchfeedError, InvalidArgument, PartlyAccepted
from batchfeed.protocol import ConsumerRank, Fetch, GroupLabel, ProducerOffset, Wait, fresh_id, waiter_key
from batchfeed.records.records import Records, check_each_within
from batchfeed.schema.base import NAME_PATTERN, Name, Number, RecordCount
from batchfeed.schema.batch import MAX_LEASE, BatchSpec, ConsumerSpec, Layout
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.rollouts import TICKET_LEASE_SECONDS, TicketRequest
from batchfeed.schema.status import Enqueued
from batchfeed.schema.subscription import MAX_SENT_EPOCH
from batchfeed.server.bodies import decoding
from batchfeed.server.bodies.reading import Body
from batchfeed.server.dependencies import (
    Abandoned,
    QueueAddress,
    QueueCall,
    ReadingQuery,
    SubscriptionAddress,
    WaitQuery,
    counted_wait,
)
from batchfeed.server.error_handlers import BUG
from batchfeed.server.resources import Resources
from batchfeed.server.responses import BinaryResponse, JsonResponse, batch_response
from batchfeed.wire import json

# `curl --retry`, and many HTTP libraries, send a request again after these.
_RETRIED_STATUSES = 408, 429, 500, 502, 503, 504
_MANY_RECORDS = 2**16
_GROUP = NAME_PATTERN + ":[1-9][0-9]{0,8}(:[0-9]{1,18})?"
_MOST_TICKETS = 256

_log = logging.getLogger("batchfeed")

Replica = Annotated[Number, Field(description="Which of the rank's processes this is, if the consumer has `replicas`.")]
Generation = Annotated[Number, Field(description="As the consumer's creation, attachment or resumption answered it.")]
Report = Annotated[
    Json[LoopReport] | None,
    WithJsonSchema({"type": "string"}),
    Field(description="How the rank's loop spends its time, as JSON in the form of a status's `loop`."),
]


class EnqueueQuery(QueueAddress, WaitQuery):
    producer: Name | None = Field(None, description="With `offset`, makes the request safe to resend.")
    offset: Number | None = Field(None, description="How many of the producer's records come before these.")
    more: bool = Field(False, description="Another part follows from this `waiter`; keep its place, as for a timeout.")
    writer: Name | None = Field(None, description="Refuse the request unless this key is the last to claim `producer`.")
    epoch: int = Field(0, ge=0, le=MAX_SENT_EPOCH, description="The pass over the data that these records belong to.")
    group: Name | None = Field(None, description="Store them as one group with this key; if paced, a ticket's.")
    version: Number | None = Field(
        None, description="That of the policy that made the group; by default its ticket's, or 0."
    )
    groups: str | None = Field(
        None,
        pattern=f"^{_GROUP}(,{_GROUP})*$",
        description="In place of `group`: several, end to end, as KEY:SIZE or KEY:SIZE:VERSION with commas between.",
    )

    def labels(self, count: int) -> list[GroupLabel]:
        """Of the groups that `count` records make."""
        if self.group is not None:
            return [GroupLabel(self.group, count, self.version)]
        listed = [each.split(":") for each in self.groups.split(",")] if self.groups else []
        return [GroupLabel(key, int(size), *map(int, version)) for key, size, *version in listed]

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.producer is None) != (self.offset is None):
            raise InvalidArgument("give both producer and offset, or neither")
        if self.writer is not None and self.producer is None:
            raise InvalidArgument("writer needs producer and offset")
        if self.group is None and self.version is not None:
            raise InvalidArgument("version needs group")
        if self.group and self.groups:
            raise InvalidArgument("give group or groups, not both")
        if (self.group or self.groups) and (self.producer is not None or self.epoch or self.more):
            raise InvalidArgument(
                "a group is one request, which its key makes safe to resend; leave out producer, epoch and more"
            )
        return self


class ReserveQuery(QueueAddress, WaitQuery):
    key: Name | None = Field(None, description="A new key for the ticket, which makes the request safe to resend.")
    lease: float = Field(TICKET_LEASE_SECONDS, gt=0, le=MAX_LEASE, description="Seconds within which to renew it.")
    deadline: float | None = Field(None, gt=0, le=MAX_LEASE, description="Seconds after which it ends even if renewed.")
    worker: Name | None = Field(None, description="Who has it, for waits and lists to say.")


class ReserveManyQuery(QueueAddress):
    tickets: list[dict[str, Any]] = Field(max_length=_MOST_TICKETS)


class FetchQuery(ReadingQuery):
    generation: Generation
    step: Number
    rank: Number = 0
    replica: Replica = 0
    max_steps: Annotated[RecordCount, Field(ge=1)] = Field(1, description="Also give later steps that are ready now.")
    ack_before: Number | None = Field(None, description="First acknowledge all steps before this.")
    layout: Literal["raw", "transformed"] | None = Field(
        None, description="Give the records unpadded, for the caller to pad: as stored, or out of their pipelines."
    )
    prefetch: bool = Field(False, description="The trainer is still busy, and may yet acknowledge more.")
    report: Report = None


class AckQuery(SubscriptionAddress):
    generation: Generation
    rank: Number = 0
    replica: Replica = 0
    before: Number | None = Field(None, description="Acknowledge all steps before this, if it is given.")
    report: Report = None


ENQUEUE = QueueCall(EnqueueQuery, "produce")
RESERVE = QueueCall(ReserveQuery, "produce")
RESERVE_MANY = QueueCall(ReserveManyQuery, "produce")
FETCH = QueueCall(FetchQuery, "consume")
ACK = QueueCall(AckQuery, "consume")


async def enqueue(
    resources: Resources, queue: QueueService, query: EnqueueQuery, body: Body, media_type: str, abandoned: Abandoned
) -> dict[str, Any]:
    began, waiter, limits = time.monotonic(), query.waiter or waiter_key(), resources.limits
    with counted_wait(resources, ("enqueue", id(queue)), query, abandoned) as wait:
        async with (
            queue.expect_enqueue(waiter, query.keep_place),
            resources.body_budget.reserve(queue.identity.incarnation, body.most_bytes, query.timeout, body.abandoned),
        ):
            left = max(0.0, query.timeout - (time.monotonic() - began))
            wait = replace(wait, timeout=left, waiter=waiter, more=query.more)
            records = await decoding.read_records(body, media_type, queue, resources)
            check_each_within(records, limits.record_bytes, f"the server's {limits.setting('record_bytes')}")
            records.epoch = query.epoch
            body.decoded()
            if query.group or query.groups:
                enqueued = await queue.enqueue_groups(records, query.labels(len(records)), wait)
            elif query.producer is None or query.offset is None:
                enqueued = await _enqueue_once(queue, records, wait)
            else:
                position = ProducerOffset(query.producer, query.offset, query.writer)
                enqueued = await queue.enqueue(records, position, wait)
    return enqueued.model_dump(exclude_none=True)


async def _enqueue_once(queue: QueueService, records: Records, wait: Wait) -> Enqueued:
    """With no producer id, a resend would repeat what went in. So a failure after that must not invite one."""
    try:
        return await queue.enqueue(records, None, wait)
    except BatchfeedError as error:
        accepted = None if error.status == 500 else error.accepted
        if accepted == 0 or error.status not in _RETRIED_STATUSES:
            raise
        cause, reason = error.code, str(error)
    except Exception:
        _log.exception("an enqueue failed")
        accepted, cause, reason = None, BatchfeedError.code, BUG
    stored = f"some of the {len(records)} records may have gone in"
    if accepted is not None:
        stored = f"the first {accepted} of {len(records)} records went in"
    raise PartlyAccepted(f"{stored}, which a resend would repeat: {reason}", accepted=accepted, cause=cause)


async def reserve(
    resources: Resources, queue: QueueService, query: ReserveQuery, abandoned: Abandoned
) -> dict[str, Any]:
    request = TicketRequest(
        key=query.key or fresh_id(), lease=query.lease, deadline=query.deadline, worker=query.worker
    )
    with counted_wait(resources, ("reserve", id(queue)), query, abandoned) as wait:
        return (await queue.reserve(request, wait)).model_dump()


async def reserve_many(queue: QueueService, query: ReserveManyQuery) -> dict[str, Any]:
    return (await queue.reserve_many(list(map(TicketRequest.parse, query.tickets)))).model_dump()


async def fetch(
    resources: Resources, queue: QueueService, consumer: str, query: FetchQuery, binary: bool, abandoned: Abandoned
) -> tuple[Response, int]:
    """The answer, and how many steps it has."""
    layout, limits = query.layout, resources.limits
    max_steps = 1 if binary and not layout else query.max_steps
    wanted = Fetch(query.step, max_steps, query.ack_before, query.prefetch, query.report)
    with counted_wait(resources, ("fetch", id(queue.loader)), query, abandoned) as wait:
        consumer_rank = ConsumerRank(consumer, query.generation, query.rank, query.replica)
        steps, spec = await queue.fetch_with_spec(consumer_rank, wanted, wait, to_collate=layout != "raw")
    count = len(steps.counts)
    if binary and layout == "raw":
        return BinaryResponse(await offload.run(steps.write, len(steps.records) > _MANY_RECORDS)), count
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
        batch = collate(records, steps.format_of(step, batch_format), step, queue.constants, limits)
        steps.label(batch, step)
        return batch_response(batch, binary) if binary else json.batch_document(batch)

    return await offload.run(answer, offload.is_heavy(steps.records, batch_format, not binary, count)), count


def _spec_for(spec: ConsumerSpec, layout: str | None) -> BatchSpec:
    if layout is None:
        return spec
    return _unpadded("raw", None) if "raw" in (layout, spec.layout) else _unpadded("ragged", spec.training)


@cache
def _unpadded(layout: Layout, training: bool | None) -> BatchSpec:
    return BatchSpec(layout=layout, training=training)


async def ack(queue: QueueService, consumer: str, query: AckQuery) -> None:
    await queue.ack(ConsumerRank(consumer, query.generation, query.rank, query.replica), query.before, query.report)
