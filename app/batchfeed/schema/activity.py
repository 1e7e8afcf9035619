"""The documents behind the status page and the status commands. They stay small however large a queue is."""

from operator import not_
from typing import Literal

from pydantic import Field

from batchfeed.schema.base import Document, is_absent
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.rollouts import PacingInfo
from batchfeed.schema.status import Counters, WaiterInfo

Cause = Literal[
    "producers", "producer_error", "floor", "statistics", "memory", "delivery", "slow_rank", "straggler",
    "unpublished", "second_stage", "step", "trainers", "no_trainer", "uncommitted", "ending", "failed", "finished",
    "none",
]  # fmt: skip
Tone = Literal["good", "plain", "warn", "bad"]
TROUBLED: tuple[Tone, ...] = "warn", "bad"


class Measured(Document):
    """What the server that owns the queue has seen since it loaded it."""

    waiting_trainers: int
    waiting_producers: int
    starved_share: float = Field(description="The part of the recent time in which some trainer found no batch ready.")
    blocked_share: float = Field(description="The part of the recent time in which some producer found no room.")
    starved_seconds: float = Field(description="Summed over trainers, with waits that are still going on.")
    blocked_seconds: float
    padding_efficiency: float | None = Field(description="The real part of the elements of recent padded batches.")
    rank_lag_seconds: float = Field(description="The greatest `lag_seconds` of any running consumer's ranks.")
    peer_share: float = Field(description="The greatest `peer_share` that a running rank reports.")
    resent: int = Field(description="Records in steps that a rank was sent again.")


class SubscriptionSummary(Document):
    """How one subscription is doing. The fields that a queue's summary has too mean the same."""

    id: str = Field(description="Empty for the default one.")
    cause: Cause
    headline: str
    tone: Tone
    verdict: str
    size: int
    held: int
    kept: int
    epoch: int = Field(description="The one that is being dealt, from 0.")
    epochs: int | None = Field(description="null for ever.")
    consumer_count: int
    min_after_dequeue: int
    default_floor: int | None
    counters: Counters
    delivery_rate: float
    this_server: Measured


class QueueSummary(Document):
    """How a queue is doing, and what holds it up. What concerns trainers is that of one subscription."""

    name: str
    container: str
    incarnation: str
    cause: Cause
    headline: str = Field(description="The cause in a few words, for people.")
    tone: Tone = Field(description="A queue is troubled if it is `warn` or `bad`.")
    verdict: str = Field(description="The cause in full, for people.")
    kind: str
    size: int
    held: int
    kept: int = Field(description="Acknowledged records that are kept for going back. Here they count as acknowledged.")
    bytes: int
    capacity: int | None = Field(description="null for no bound.")
    min_after_dequeue: int = Field(description="The floor that every draw leaves: the stated one, or 0.")
    default_floor: int | None = Field(
        None, description="What consumers leave at present, in a shuffle queue that states no floor; otherwise null."
    )
    max_bytes: int | None
    closed: bool
    counters: Counters
    enqueue_rate: float = Field(description="Records a second, over the last 10 s, or whole periods of bursts.")
    delivery_rate: float
    this_server: Measured
    subscription: str = Field(
        default="",
        exclude_if=not_,
        description="That subscription: the one asked for, or else the one that most needs a look.",
    )
    subscriptions: list[SubscriptionSummary] = Field(
        default=[], exclude_if=not_, description="All of them, unless the queue has only the one that needs no name."
    )
    pacing: PacingInfo | None = Field(default=None, exclude_if=is_absent)


class ProducerStatus(Document):
    id: str
    records: int = Field(description="All of a named producer's; of another, those that came through this server.")
    finished: bool
    idle_seconds: float | None = Field(description="Since its last record came through this server.")
    error: str | None


class RankStatus(Document):
    rank: int
    replica: int | None = Field(default=None, exclude_if=is_absent, description="If the consumer has replicas.")
    acked: int = Field(description="The first step that it has not acknowledged.")
    asked: int | None = Field(description="The step that it last asked for.")
    lag: int = Field(description="Steps behind the leading rank: by `acked`, or by `asked` where those are level.")
    lag_seconds: float = Field(description="How long ago the leading rank was where this one is.")
    is_slow: bool = Field(description="It is the one that the verdict names.")
    idle_seconds: float | None = Field(
        default=None, description="Since its last call; null if this owner has had none."
    )
    has_left: bool = Field(default=False, description="It has said that its loop is over.")
    loop: LoopReport | None = Field(default=None, description="Its own report, if it has sent one lately.")


class ConsumerStatus(Document):
    id: str
    world_size: int
    step: int
    next_step: int
    held: int
    held_bytes: int
    ended: bool
    ranks: list[RankStatus] = Field(description="Of a large world, those furthest behind.")


class Lengths(Document):
    """`min` and `max` are exact, over `records`. The rest is of a sample of the latest ones."""

    component: str
    unit: Literal["elements", "bytes"] = Field(description="Along the first variable axis; bytes for fixed strings.")
    records: int = Field(description="Those that the queue's owner found stored, or has had since.")
    start: int
    width: int
    counts: list[int] = Field(description="Bin i begins at `start + i * width`. The last also takes any longer.")
    min: int
    median: int
    p99: int
    max: int


class History(Document):
    """Records that went through this server in each of the last 120 whole seconds."""

    enqueued: list[int]
    delivered: list[int]


class QueueStatus(QueueSummary):
    """A queue in detail. Its lists are cut short, and put first what most needs a look."""

    spec: QueueSpec
    error: str | None
    waiters: list[WaiterInfo]
    producers: list[ProducerStatus]
    producer_count: int
    consumers: list[ConsumerStatus]
    consumer_count: int
    lengths: list[Lengths] = Field(default=[])
    history: History


class ServerStatus(Document):
    """The queues that the caller may see. Troubled ones come first."""

    version: str
    containers: list[str]
    allowed_containers: list[str] | None = Field(default=None, description="Those of the token; null for any.")
    queue_count: int = Field(description="Those that match, including any beyond `limit`.")
    troubled_count: int = Field(default=0, description="Of those that have the text of `match`.")
    queues: list[QueueSummary]


class ValuePreview(Document):
    component: str
    shape: list[int]
    text: str = Field(description="The beginning of the value.")
    image: str | None = Field(description="A `data:` URL, if the value is a picture or has the shape of one.")
    image_left_out: bool = Field(default=False, description="It is a picture, but the answer has no room for it.")


class RecordPreview(Document):
    id: int
    values: list[ValuePreview]


class Preview(Document):
    """Ready records as stored, cut short."""

    records: list[RecordPreview]
    components_left_out: int = 0
