"""The decisions: what a queue in a given state allows. They change nothing."""

from typing import Protocol

from batchfeed.core.consumers import Consumer
from batchfeed.core.queue import QueueCore
from batchfeed.core.subscription import Subscription
from batchfeed.errors import (
    ConsumerExpired,
    InvalidArgument,
    NotFound,
    OutOfRange,
    ProducerFailed,
    QueueClosed,
    ResourceExhausted,
)
from batchfeed.protocol import ConsumerRank, Fetch, Identity
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.queue import MAX_SUBSCRIPTIONS, record_limit
from batchfeed.schema.subscription import SubscriptionSpec

MAX_DEFAULT_FLOOR = 10_000
DEFAULT_FLOOR_SECONDS = 5.0


class EndState(Protocol):
    """What the error at a queue's end reports."""

    @property
    def error(self) -> str | None: ...

    @property
    def ready(self) -> int: ...


class EpochEnded(Exception):
    """Too few records of the current epoch are left for a draw."""


def check_can_subscribe(core: QueueCore, spec: SubscriptionSpec) -> None:
    spec.check_suits(core.spec)
    if len(core.subscriptions) >= MAX_SUBSCRIPTIONS:
        raise ResourceExhausted(f"the queue already has {MAX_SUBSCRIPTIONS} subscriptions; delete one first")
    if spec.start is None and (gone := core.enqueued - len(core.index)):
        raise InvalidArgument(
            f"{gone} of the queue's {core.enqueued} records are gone, so a new subscription would miss them; say "
            "start='oldest' for those that are left, or start='new' for those to come"
        )


def room(core: QueueCore) -> int:
    """Held records take no room, so the ready ones can exceed capacity after some return."""
    return max(0, record_limit(core.spec) - core.ready)


def check_takes_records(core: QueueCore, producer: str | None, came_before_close: bool) -> None:
    if core.source.gate is not None:
        raise InvalidArgument("the queue is paced, so it takes only groups, each with a ticket; reserve one first")
    if core.source.groups.stored:
        raise InvalidArgument("the queue holds groups, so it takes no records that are in none; use enqueue_group")
    if producer in core.producers.finished:
        raise QueueClosed(f"producer {producer!r} has finished, so its new records are refused")
    if core.closed and not came_before_close:
        raise QueueClosed("the queue is closed" + (f" with the error {core.error!r}" if core.error else ""))
    if producer is not None:
        core.producers.check_room_for(producer)


def is_sealed(subscription: Subscription, enqueues_waiting: bool) -> bool:
    """Whether no new record can come. From then on `min_after_dequeue` no longer applies."""
    source = subscription.source
    return source.closed and not enqueues_waiting and not (source.gate and source.gate.tickets)


def check_can_fill(subscription: Subscription, count: int, enqueues_waiting: bool) -> None:
    capacity, floor = record_limit(subscription.spec), subscription.spec.stated_floor
    if count + floor > capacity and not is_sealed(subscription, enqueues_waiting):
        raise InvalidArgument(
            f"a draw of {count} can never fill: with min_after_dequeue={floor} it needs {count + floor} ready records, "
            f"and capacity is {capacity}; ask for fewer, or raise capacity"
        )


def has_default_floor(subscription: Subscription, consumer: ConsumerSpec | None, enqueues_waiting: bool) -> bool:
    is_unstated = subscription.spec.kind == "random_shuffle" and subscription.spec.min_after_dequeue is None
    return (
        is_unstated and not is_sealed(subscription, enqueues_waiting) and (consumer is None or consumer.default_floor)
    )


def default_floor(subscription: Subscription, consumer: ConsumerSpec | None, recent: int, fitting: int) -> int:
    """What a consumer leaves in a shuffle queue that states no floor. With no `consumer`, the most that any leaves.

    `recent` records came in the last `DEFAULT_FLOOR_SECONDS`, so nobody waits for the floor longer than that.
    With `shuffle_records` it is the epoch that is coming in, for as long as any record is recent.
    `fitting` more would fit the byte limits. There is always room for a step above it, so a full queue never waits.
    """
    most_ready = min(record_limit(subscription.spec), subscription.ready + fitting)
    step = consumer.least_draw if consumer else 1
    wanted = min(MAX_DEFAULT_FLOOR, recent)
    if recent and subscription.spec.shuffle_records:
        wanted = min(subscription.spec.shuffle_records, subscription.epochs.order.in_last_epoch)
    return max(0, min(wanted, most_ready // 2, most_ready - step))


def above_floor(subscription: Subscription, enqueues_waiting: bool, default_floor: int = 0) -> int:
    return max(
        0,
        subscription.ready
        - (0 if is_sealed(subscription, enqueues_waiting) else subscription.spec.stated_floor or default_floor),
    )


def _others_leased(subscription: Subscription, asker: str | None) -> list[Consumer]:
    return [each for each in subscription.consumers.values() if each.spec.lease is not None and each.name != asker]


def idle_pools(subscription: Subscription, asker: str | None) -> list[str]:
    """Leased consumers with records that they have drawn and not planned.

    Once no new record can come, those records go back for the first in line, since their owner may be behind it.
    """
    return [consumer.name for consumer in _others_leased(subscription, asker) if consumer.gathered]


def has_next_epoch(subscription: Subscription) -> bool:
    epochs, wanted = subscription.epochs, subscription.own_spec.epochs
    if epochs.current < epochs.latest:
        return True
    # A queue that was closed with an error has only a part of its data, which is not to be taken for an epoch.
    return subscription.has_dealt and subscription.error is None and (wanted is None or epochs.latest + 1 < wanted)


def steps_left(subscription: Subscription, spec: ConsumerSpec) -> int | None:
    """How many more steps a closed queue would deal to a consumer that takes them all as they are drawn."""
    if (epochs := subscription.own_spec.epochs) is None:
        return None

    def steps(records: int) -> int:
        return records // spec.step_size if spec.ending == "leave" else -(-records // spec.step_size)

    to_come = 0 if subscription.error is not None else epochs - 1 - subscription.epochs.latest
    return sum(steps(len(order)) for order in subscription.epochs.orders.values()) + to_come * steps(
        subscription.records
    )


def drawable(
    subscription: Subscription,
    count: int,
    *,
    or_fewer: bool,
    enqueues_waiting: bool,
    asker: str | None = None,
    default_floor: int = 0,
) -> int:
    """How many records may be drawn now by a caller who wants `count`: that or more, a last few, or 0 to wait.

    Raises `EpochEnded` if the next epoch is to begin first.
    Raises the end of the queue once nothing more can come, not even back from another consumer whose lease runs out.
    """
    check_can_fill(subscription, count, enqueues_waiting)
    ready = above_floor(subscription, enqueues_waiting, default_floor)
    if not is_sealed(subscription, enqueues_waiting):
        return ready if ready >= count else 0
    if ready >= count or (or_fewer and ready):
        return ready
    if has_next_epoch(subscription):
        raise EpochEnded
    if subscription.holds or any(consumer.held for consumer in _others_leased(subscription, asker)):
        return 0
    raise the_end(subscription)


def the_end(subscription: EndState, **details: int) -> OutOfRange | ProducerFailed:
    if subscription.error is not None:
        return ProducerFailed(
            f"the queue was closed with the error {subscription.error!r}", error=subscription.error, **details
        )
    return OutOfRange(
        f"the queue is closed, and has {subscription.ready} records left", remaining=subscription.ready, **details
    )


def check_current(consumer: Consumer | None, caller: ConsumerRank) -> Consumer:
    """The consumer, if it still exists in the caller's generation."""
    if consumer is None:
        raise ConsumerExpired(f"consumer {caller.consumer!r} is gone: its lease ran out, or it was deleted")
    if consumer.generation != caller.generation:
        raise ConsumerExpired(
            f"consumer {caller.consumer!r} is in generation {consumer.generation}, not {caller.generation}: "
            "it was resumed with another spec, or deleted and made again"
        )
    return consumer


def found(consumer: Consumer | None, name: str, identity: Identity) -> Consumer:
    if consumer is None:
        raise NotFound(f"queue {identity.name!r} has no consumer {name!r}")
    return consumer


def check_acknowledges_only_seen(fetch: Fetch) -> None:
    if fetch.ack_before is not None and fetch.ack_before > fetch.step:
        raise InvalidArgument(f"ack_before={fetch.ack_before} would acknowledge step {fetch.step} unseen")


def check_same_queue(state: SavedState, incarnation: str) -> None:
    if state.incarnation != incarnation:
        raise InvalidArgument(
            "the state is from another history: another queue or subscription, or this one before it was remade"
        )
