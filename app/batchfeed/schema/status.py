"""The documents in which the service reports on its queues, producers and consumers."""

from operator import not_
from typing import Literal

from pydantic import Field

from batchfeed.schema.base import Document, is_absent
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.rollouts import PacingInfo
from batchfeed.schema.subscription import SubscriptionSpec


class Enqueued(Document):
    """The outcome of an enqueue."""

    accepted: int = Field(description="Records that this request added.")
    skipped: int | None = Field(
        None, description="With a producer or a group: leading records that the queue already had."
    )
    next_offset: int | None = Field(None, description="With a producer: the offset of its next record.")


class ProducerInfo(Document):
    """How far a producer has got."""

    id: str
    next_offset: int = Field(description="How many of its records the queue has taken; 0 for one not yet seen.")
    finished: bool
    writer: str | None = Field(default=None, description="The key with which it was last claimed, if it has been.")


class ConsumerInfo(Document):
    """How far a consumer has got."""

    id: str
    spec: ConsumerSpec
    incarnation: str = Field(description="For saved states: the queue's, or one of its subscription's own.")
    generation: int = Field(description="To be sent with every fetch and ack.")
    step: int = Field(description="The first step that not every rank has acknowledged.")
    next_step: int = Field(description="The first step not yet dealt.")
    acked: list[int] = Field(
        description="For each rank, or each replica of each in turn, the first step that it has not acknowledged."
    )
    ended: bool = Field(description="The end has been dealt: `next_step` will never come.")
    held: int = Field(description="Records in its unacknowledged steps, and those gathered.")
    gathered: int = Field(description="Records drawn for the next window and not yet in a step.")
    held_bytes: int
    skipped: int = Field(description="Records left out as too long.")
    truncated: int = Field(default=0, description="Records that were cut short, in the steps that are acknowledged.")
    drained: bool = Field(description="The queue is closed, and has no record ready or held.")
    oldest_step: int = Field(default=0, description="The earliest step that it can resume from.")
    kept: int = Field(default=0, description="Records of acknowledged steps that it holds for that.")
    steps_left: int | None = Field(
        default=None,
        description="Steps still to be dealt, if it takes all that is left. null unless the queue is closed, the "
        "epochs end, and the steps do not depend on the records' lengths.",
    )


class WaiterInfo(Document):
    """A call that is waiting, and why."""

    operation: Literal["enqueue", "dequeue", "fetch", "reserve"]
    id: str | None = Field(description="The producer, consumer or worker, if any.")
    seconds: float
    reason: str


class Counters(Document):
    """Records counted over the life of the queue."""

    enqueued: int
    acknowledged: int = Field(description="Gone for good, by a plain dequeue or an acknowledgement.")
    returned: int = Field(description="Put back after being held.")
    skipped: int = Field(
        description="Left out as too long, too stale, or too few for the last step of an epoch. They count as "
        "acknowledged too."
    )
    truncated: int = Field(default=0, description="Cut short by `too_long`, and acknowledged.")


class SubscriptionInfo(Document):
    """How far a subscription has got."""

    id: str = Field(description="Empty for the one of a queue that declares none.")
    spec: SubscriptionSpec
    size: int = Field(description="Ready records.")
    held: int
    epoch: int = Field(description="The one that is being dealt, from 0.")
    records: int = Field(description="How many it has had, which is the size of an epoch once the queue is closed.")
    counters: Counters
    consumer_count: int


class QueueInfo(Document):
    """A queue as it is now. Its counts, waiting trainers and consumers are those of one subscription."""

    name: str
    container: str
    incarnation: str = Field(description="Differs between a queue and one made later under its name.")
    spec: QueueSpec
    size: int = Field(description="Ready records.")
    held: int = Field(description="Records handed out and not yet acknowledged.")
    bytes: int = Field(description="The data of ready and held records.")
    closed: bool
    error: str | None = Field(description="The error that the queue was closed with.")
    counters: Counters
    waiters: list[WaiterInfo]
    producers: list[ProducerInfo] = Field(description="Named producers.")
    consumers: list[ConsumerInfo]
    subscription: str = Field(
        default="",
        exclude_if=not_,
        description="That subscription: the one asked for or, if the queue declares some, the one furthest behind.",
    )
    subscriptions: list[SubscriptionInfo] = Field(
        default=[], exclude_if=not_, description="All of them, unless the queue has only the one that needs no name."
    )
    groups: int = Field(default=0, exclude_if=not_, description="How many it has stored, over its life.")
    pacing: PacingInfo | None = Field(default=None, exclude_if=is_absent)


class QueueList(Document):
    queues: list[QueueInfo]
