"""Why a caller is waiting, in one sentence."""

import re
import time
from dataclasses import dataclass

from batchfeed.engine.fitter import Fitter
from batchfeed.protocol import AUTOMATIC_PREFIX, ConsumerRank
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec, record_limit
from batchfeed.schema.status import ConsumerInfo
from batchfeed.stores.base import Status

# The Python client's waiter keys are a number after a stem that is the same throughout a process.
_PROCESS_STEM = re.compile(r"[0-9a-f]{16}(?=\.\d+$)")


@dataclass(slots=True)
class Offer:
    """A waiting enqueue, and how far it has got."""

    count: int
    producer: str | None
    accepted: int = 0
    skipped: int = 0
    next_offset: int | None = None
    safe: tuple[int, int] = (0, 0)  # Those two, as of the last sync.

    @property
    def done(self) -> int:
        return self.accepted + self.skipped


@dataclass(frozen=True, slots=True)
class Demand:
    """A waiting dequeue or, with a seat, a waiting fetch."""

    count: int
    consumer_rank: ConsumerRank | None = None
    prefetch: bool = False
    fit: Fitter | None = None  # If it came before the queue had its statistics.


def process_of(waiter: str | None) -> str | None:
    """Which process a call comes from, if its key tells."""
    return stem[0] if waiter and (stem := _PROCESS_STEM.match(waiter)) else None


class Roster:
    """A status with its consumers looked through once, since a thousand waiters may each need a reason from it."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.since = time.monotonic()
        self.by_id = {each.id: each for each in status.consumers}
        self.may_return = [each for each in status.consumers if each.held and each.spec.lease][:4]
        self.largest = max(status.consumers, key=lambda each: each.held_bytes, default=None) if status.full else None


def why_offer_waits(spec: QueueSpec, status: Status, offer: Offer, ahead: int) -> str:
    parts = [f"wanted room for {offer.count - offer.done} records"]
    if status.ready >= record_limit(spec):
        parts.append(f"{status.ready} ready fill the capacity of {spec.capacity}")
    elif full := status.full:
        own = f"{status.ready} ready and {status.held} held, with {status.nbytes} bytes"
        parts += (
            [f"{full.setting} is reached", own, full.elsewhere] if full.elsewhere else [f"{own}, reach {full.setting}"]
        )
    return "; ".join(parts + _ahead(ahead))


def why_demand_waits(spec: QueueSpec, roster: Roster, demand: Demand, ahead: int, enqueues_waiting: bool) -> str:
    status, largest = roster.status, roster.largest
    floor = f" above a floor of {spec.min_after_dequeue}" if spec.min_after_dequeue and not status.closed else ""
    own = roster.by_id.get(demand.consumer_rank.consumer) if demand.consumer_rank else None
    wanted = (own and _step_in_tokens(own.spec)) or demand.count
    what = f"wanted {wanted}{floor}"
    if (fit := demand.fit) is not None and not fit.is_fitted:
        setting = f"fit_records={spec.fit_records}"
        what = (
            "the statistics are being fitted"
            if fit.is_fitting
            else f"wanted {fit.wanted} to fit statistics ({setting})"
        )
    parts = [what, f"{status.ready} ready", *_ahead(ahead)]
    if own and own.gathered:
        parts.append(f"{own.gathered} gathered")
    if status.full:
        parts.append(f"{status.full.setting} is reached, with {status.held} records held")
        parts += filter(None, [status.full.elsewhere])
    if status.closed:
        parts.append("the queue is closed")
        for each in [each for each in roster.may_return if each is not own][:3]:
            parts.append(f"{each.held} records may yet come back from consumer {each.id!r}, whose stream is open")
    elif status.full and enqueues_waiting:
        parts.append("an enqueue waits for room")
    elif (last := status.last_enqueue) is None:
        parts.append("no enqueue since the server started" if status.counters.enqueued else "no enqueue yet")
    else:
        named = last.producer is not None and not last.producer.startswith(AUTOMATIC_PREFIX)
        parts.append(f"last enqueue {last.seconds_ago:.0f} s ago" + (f" from {last.producer}" if named else ""))
    if spec.producers and not status.closed:
        parts.append(f"{status.finished_producers} of {spec.producers} producers have finished")
    parts += _rank_behind(status, own) if own else []
    for consumer in filter(None, [own] if own is largest else [own, largest]):
        uneven = consumer is own and max(consumer.acked) > consumer.step
        if uneven or (consumer is largest and consumer.step < consumer.next_step):
            rank = consumer.acked.index(consumer.step)
            parts.append(f"rank {rank} of consumer {consumer.id!r} has not acknowledged step {consumer.step}")
    parts += [f"producer {producer} reported {error!r}" for producer, error in status.reports.items()]
    return "; ".join(parts)


def _step_in_tokens(spec: ConsumerSpec) -> str | None:
    if spec.pack_to:
        return f"enough to fill {spec.step_size} rows of {spec.pack_to}"
    return f"enough to fill {spec.world_size} x max_tokens={spec.max_tokens}" if spec.max_tokens else None


def _rank_behind(status: Status, consumer: ConsumerInfo) -> list[str]:
    asked = [status.asked.get(consumer.id, {}).get(rank, -1) for rank in range(consumer.spec.world_size)]
    if min(asked) == max(asked):
        return []
    how = "has not fetched" if min(asked) < 0 else f"last asked for step {min(asked)}"
    return [f"rank {asked.index(min(asked))} is behind: it {how}"]


def _ahead(count: int) -> list[str]:
    return [f"{count} earlier calls are waiting"] if count else []
