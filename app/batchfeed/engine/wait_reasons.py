"""Why a caller is waiting, in one sentence."""

import time

from batchfeed.core.rules import DEFAULT_FLOOR_SECONDS
from batchfeed.engine.calls import PendingDraw, PendingEnqueue, ReadCalls
from batchfeed.engine.monitoring.words import counted, is_or_are
from batchfeed.engine.stall_watch import StallWatch
from batchfeed.engine.state.status import Status
from batchfeed.engine.tickets import TicketDesk
from batchfeed.engine.waiting import Place
from batchfeed.errors import DeadlineExceeded
from batchfeed.protocol import AUTOMATIC_PREFIX
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec, record_limit
from batchfeed.schema.status import ConsumerInfo, WaiterInfo

# A status describes every consumer. So once this many are waiting, their timeouts share one status for a while.
_MANY_CONSUMERS, _SHARED_SECONDS = 100, 5.0


class WaitReasons:
    def __init__(self, calls: ReadCalls, stalls: StallWatch, desk: TicketDesk | None) -> None:
        self._calls, self._stalls, self._desk = calls, stalls, desk
        self._index: _IndexedStatus | None = None

    def timeout(self, place: Place[PendingDraw]) -> DeadlineExceeded:
        return DeadlineExceeded(f"timed out: {self.of(place)}")

    def of(self, place: Place[PendingEnqueue] | Place[PendingDraw]) -> str:
        index, are_many = self._index, len(self._calls.waiting_consumers) >= _MANY_CONSUMERS
        if index and are_many and time.monotonic() - index.since < _SHARED_SECONDS:
            return self.describe(index.status, place, place.ahead).reason
        return self.describe(self._stalls.status(), place, place.ahead).reason

    def describe(self, status: Status, place: Place[PendingEnqueue] | Place[PendingDraw], ahead: int) -> WaiterInfo:
        call, spec, seconds = place.call, self._calls.store.core.spec, round(time.monotonic() - place.since, 3)
        if isinstance(call, PendingEnqueue):
            reason = _enqueue_reason(spec, status, call, ahead)
            return WaiterInfo(operation="enqueue", id=call.producer, seconds=seconds, reason=reason)
        if self._index is None or self._index.status is not status:
            self._index = _IndexedStatus(status)
        enqueues_waiting, own = self._calls.enqueues_waiting, self._index.consumer_of(call)
        store = self._calls.store
        default_floor = (
            store.default_floor(own.spec, enqueues_waiting)
            if own
            else store.dequeue_floor(call.count, enqueues_waiting)
        )
        if self._desk is not None and not status.full:
            reason = self._desk.update_wait().reason
        else:
            reason = _draw_reason(spec, self._index, call, ahead, enqueues_waiting, default_floor)
        if call.consumer_rank is None:
            return WaiterInfo(operation="dequeue", id=None, seconds=seconds, reason=reason)
        return WaiterInfo(operation="fetch", id=call.consumer_rank.consumer, seconds=seconds, reason=reason)


class _IndexedStatus:
    """A status whose consumers are indexed once, since a thousand waiters may each need a reason from it."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.since = time.monotonic()
        self._by_id = {each.id: each for each in status.consumers}
        self.may_return = [each for each in status.consumers if each.held and each.spec.lease][:4]
        self.largest = max(status.consumers, key=lambda each: each.held_bytes, default=None) if status.full else None

    def consumer_of(self, draw: PendingDraw) -> ConsumerInfo | None:
        return self._by_id.get(draw.consumer_rank.consumer) if draw.consumer_rank else None


def _enqueue_reason(spec: QueueSpec, status: Status, enqueue: PendingEnqueue, ahead: int) -> str:
    parts = [f"wanted room for {counted(enqueue.count - enqueue.done, 'record')}"]
    if status.ready >= record_limit(spec):
        parts.append(f"{status.ready} ready fill the capacity of {spec.capacity}")
    elif enqueue.is_group and status.ready + enqueue.count > record_limit(spec):
        parts.append(
            f"a group goes in whole, and {status.ready} ready leave too little of the capacity of {spec.capacity}"
        )
    elif full := status.full:
        own = f"{status.ready} ready and {status.held} held, with {status.nbytes} bytes"
        parts += (
            [f"{full.setting} is reached", own, full.elsewhere] if full.elsewhere else [f"{own}, reach {full.setting}"]
        )
    return "; ".join(filter(None, [*parts, status.holding_up, *_ahead(ahead)]))


def default_floor_lasts(spec: QueueSpec) -> str:
    seconds = f"{DEFAULT_FLOOR_SECONDS:.0f} s"
    return (
        f"until their epoch is in, or none has come for {seconds}" if spec.shuffle_records else f"for up to {seconds}"
    )


def _draw_reason(
    spec: QueueSpec, index: _IndexedStatus, draw: PendingDraw, ahead: int, enqueues_waiting: bool, default_floor: int
) -> str:
    status, largest = index.status, index.largest
    floor = f" above a floor of {spec.min_after_dequeue}" if spec.min_after_dequeue and not status.closed else ""
    if default_floor:
        floor = f" above the default floor of {default_floor}, which keeps records {default_floor_lasts(spec)}"
    own = index.consumer_of(draw)
    wanted = (own and _step_in_words(own.spec)) or draw.count
    what = f"wanted {wanted}{floor}"
    if (fitter := draw.fitter) is not None and not fitter.is_fitted:
        sample = f"wanted {fitter.wanted} to fit statistics (fit_records={spec.fit_records})"
        what = "the statistics are being fitted" if fitter.is_fitting else sample
    parts = [what, f"{status.ready} ready", *_ahead(ahead)]
    if own and own.gathered:
        parts.append(f"{own.gathered} gathered")
    if status.full:
        parts.append(f"{status.full.setting} is reached, with {counted(status.held, 'record')} held")
        parts += filter(None, [status.full.elsewhere])
    if status.closed:
        parts.append("the queue is closed")
        for each in [each for each in index.may_return if each is not own][:3]:
            held = counted(each.held, "record")
            parts.append(f"{held} may yet come back from consumer {each.id!r}, whose stream is open")
    elif status.full and enqueues_waiting:
        parts.append("an enqueue waits for room")
    elif (last := status.last_enqueue) is None:
        parts.append("no enqueue since the server started" if status.counters.enqueued else "no enqueue yet")
    else:
        named = last.producer is not None and not last.producer.startswith(AUTOMATIC_PREFIX)
        parts.append(f"last enqueue {last.seconds_ago:.0f} s ago" + (f" from {last.producer}" if named else ""))
    if enqueues_waiting and status.holding_up:
        parts.append(status.holding_up)
    if spec.producers and not status.closed:
        have = "has" if 1 in (status.finished_producers, spec.producers) else "have"
        parts.append(f"{status.finished_producers} of {counted(spec.producers, 'producer')} {have} finished")
    parts += _rank_behind(status, own) if own else []
    for consumer in filter(None, [own] if own is largest else [own, largest]):
        uneven = consumer is own and max(consumer.acked) > consumer.step
        if uneven or (consumer is largest and consumer.step < consumer.next_step):
            rank = consumer.spec.rank_of(consumer.acked.index(consumer.step))
            parts.append(f"rank {rank} of consumer {consumer.id!r} has not acknowledged step {consumer.step}")
    parts += [f"producer {producer} reported {error!r}" for producer, error in status.reports.items()]
    parts += filter(None, [status.mix_waits])
    return "; ".join(parts)


def _step_in_words(spec: ConsumerSpec) -> str | None:
    if spec.groups:
        return counted(spec.groups, "whole group")
    if spec.pack_to:
        return f"enough to fill {counted(spec.step_size, 'row')} of {spec.pack_to}"
    return f"enough to fill {spec.world_size} x max_tokens={spec.max_tokens}" if spec.max_tokens else None


def _rank_behind(status: Status, consumer: ConsumerInfo) -> list[str]:
    asked = [status.asked.get(consumer.id, {}).get(rank, -1) for rank in range(consumer.spec.processes)]
    if min(asked) == max(asked):
        return []
    how = "has not fetched" if min(asked) < 0 else f"last asked for step {min(asked)}"
    return [f"rank {consumer.spec.rank_of(asked.index(min(asked)))} is behind: it {how}"]


def _ahead(count: int) -> list[str]:
    return [f"{counted(count, 'earlier call')} {is_or_are(count)} waiting"] if count else []
