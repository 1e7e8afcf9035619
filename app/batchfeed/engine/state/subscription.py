"""One subscription's part of a store: the operations of dequeues and consumers. Like the store's, none suspends."""

from collections.abc import Collection, Sequence
from itertools import count as counting
from typing import NamedTuple, NoReturn

from batchfeed.batching.plan import needs_planning
from batchfeed.core import commands, group_rules, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.entries import Entries
from batchfeed.core.leases import Leases
from batchfeed.core.subscription import Subscription
from batchfeed.engine.state.dealing import DealConditions, Dealer, buckets_of, records_to_send
from batchfeed.engine.state.status import Status
from batchfeed.engine.state.store import Store
from batchfeed.engine.state.updates import describe_steps
from batchfeed.errors import DataLoss, InvalidArgument, NotFound
from batchfeed.protocol import MIX_PRODUCER, ConsumerRank, Fetch
from batchfeed.records.groups import UpdateStep
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import BatchSpec, ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo, Counters, SubscriptionInfo

# By then the trainers of a silent server have gone to another, or given up. A short lease asks for less patience.
_LONGEST_PAUSE_SECONDS, _LONGEST_PAUSE_LEASES = 90.0, 15


class DealtSteps(NamedTuple):
    """One rank's entries of consecutive steps. With their payloads, they make `Steps`."""

    spec: ConsumerSpec
    counts: list[int]
    epochs: list[int]
    entries: Entries
    pressure: float
    skipped: int
    updates: Sequence[UpdateStep] = ()
    buckets: Sequence[int] = ()
    spans: Ints | None = None  # Where records are split: the [start, stop] of the piece that each entry stands for.


class SubscriptionStore:
    def __init__(self, store: Store, name: str, core: Subscription) -> None:
        self.queue, self.name, self.core = store, name, core
        self._index, self._clock = store.index, store.clock
        # A state that was saved at one subscription must not fit another, or a later one of this name.
        self._incarnation = store.identity.incarnation + (f".{core.number}" if name else "")
        self._leases = Leases()
        self._called_at = self._clock()
        self._asked: dict[str, dict[int, int]] = {}
        self._hold_ids = counting()
        for hold in list(core.holds):
            self.settle(hold, delivered=False)  # It is from before the queue was loaded, and was never sent.
        for consumer in core.consumers.values():
            self._renew(consumer)

    @property
    def exists(self) -> bool:
        return self.queue.core.subscriptions.get(self.name) is self.core

    def _apply(self, command: commands.Command) -> None:
        if not self.exists and self.queue.failure is None:  # The command would go to a later one of its name.
            raise NotFound(f"subscription {self.name!r} of queue {self.queue.identity.name!r} was deleted")
        self.queue.apply(command, subscription=self.name)

    def _tell_of_dropped(self) -> None:
        if ids := self.core.untold_ids:
            self._apply(commands.Tell())
            raise self.queue.loss_of(ids, "another subscription found that out, and the server's log says how")

    def default_floor(self, consumer: ConsumerSpec | None, enqueues_waiting: bool) -> int:
        if not rules.has_default_floor(self.core, consumer, enqueues_waiting):
            return 0
        fitting = 0 if self.queue.full(enqueues_waiting) else self.queue.limits.room_in_records()
        return rules.default_floor(self.core, consumer, self.queue.recent_arrivals, fitting)

    def dequeue_floor(self, count: int, enqueues_waiting: bool) -> int:
        """A plain dequeue draws as TensorFlow's does, with no default floor, unless there is `shuffle_records`."""
        if not self.core.spec.shuffle_records:
            return 0
        return self.default_floor(ConsumerSpec(batch_size=count), enqueues_waiting)

    def status(self, enqueues_waiting: bool) -> Status:
        queue, core, reports = self.queue, self.core, self.queue.core.producers.reports
        return Status(
            ready=len(core.epochs) if self.exists else len(self._index),  # They wait for a first subscription.
            held=core.held,
            nbytes=self._index.nbytes,
            closed=core.source.closed,
            sealed=rules.is_sealed(core, enqueues_waiting),
            error=core.error,
            counters=self._counters(),
            consumers=[self._describe(consumer, enqueues_waiting) for consumer in core.consumers.values()],
            finished_producers=len(queue.core.producers.finished),
            asked=self._asked,
            reports={key: text for key, text in reports.items() if not MIX_PRODUCER.match(key)},
            awaited_input=next((text for key, text in reports.items() if MIX_PRODUCER.match(key)), None),
            full=queue.full(enqueues_waiting),
            last_enqueue=queue.last_enqueue,
            holding_up=queue.holding_up(),
        )

    def describe(self) -> SubscriptionInfo:
        core = self.core
        return SubscriptionInfo(
            id=self.name,
            spec=core.own_spec,
            size=len(core.epochs),
            held=core.held,
            epoch=core.epochs.current,
            records=core.records,
            counters=self._counters(),
            consumer_count=len(core.consumers),
        )

    def _counters(self) -> Counters:
        core, enqueued = self.core, self.queue.core.enqueued
        return Counters(
            enqueued=enqueued,
            acknowledged=core.acknowledged,
            returned=core.returned,
            skipped=core.skipped,
            truncated=core.truncated,
        )

    # Plain dequeues and peeks

    def draw(self, count: int, or_fewer: bool, enqueues_waiting: bool, floor: int = 0) -> tuple[int, Entries] | None:
        """The id of a hold, and its records, with the epochs that they are delivered in."""
        group_rules.check_reads_groups(self.core, None)
        if self.core.untold:
            self._tell_of_loss(commands.See(None, 0, 0), self.core.untold)
        self._tell_of_dropped()
        self._reclaim_pools(enqueues_waiting, None)
        try:
            ready = rules.drawable(
                self.core, count, or_fewer=or_fewer, enqueues_waiting=enqueues_waiting, default_floor=floor
            )
        except rules.EpochEnded:
            self._apply(commands.NextEpoch())
            return self.draw(count, or_fewer, enqueues_waiting)
        if not (count := min(count, ready)):
            return None
        self._apply(commands.Draw(hold := next(self._hold_ids), count))
        entries = self._index.get(self.core.holds[hold].slots)
        entries["epoch"] += self.core.holds[hold].epoch
        return hold, entries

    def _tell_of_loss(self, told: commands.See, lost: int) -> NoReturn:
        self._apply(told)
        raise DataLoss(
            f"the store has failed over or restarted, and lost the last {lost} records that queue "
            f"{self.queue.identity.name!r} had confirmed; the next call goes on without them",
            lost=lost,
        )

    def settle(self, hold: int, delivered: bool, spec: BatchSpec | None = None) -> None:
        truncated = 0
        if delivered and spec is not None and spec.too_long == "truncate":
            truncated = self.core.source.count_too_long(self.core.holds[hold].slots, spec)
        self._apply(commands.Settle(hold, delivered, truncated))

    def peek(self, count: int) -> Entries:
        return self._index.get(self.core.epochs.order.peek(count) if self.exists else self._index.in_order(0)[:count])

    def earliest(self, count: int) -> Entries:
        """Up to `count` ready records, those with the lowest ids, in that order."""
        return self._index.get(self._index.earliest(self.core.epochs.order.slots.view, count))

    # Consumers

    def consumer(self, consumer: str, enqueues_waiting: bool) -> ConsumerInfo:
        return self._describe(self._find(consumer), enqueues_waiting)

    def open(self, consumer: str, spec: ConsumerSpec, rank: int | None) -> bool:
        """Create a consumer (True) or attach to it. A rank that attaches starts at the first unacknowledged step."""
        self._check_spec(consumer, spec)
        existing = self.core.consumers.get(consumer)
        if existing is None:
            self._apply(commands.Open(consumer, spec.model_dump()))
        else:
            existing.check_attachable(spec)
            if rank is not None:
                self._apply(commands.Ack(consumer, rank, existing.first_step))
        if rank == 0:
            self._restore_version(self.core.consumers[consumer])
        self._renew(self.core.consumers[consumer])
        return existing is None

    def _restore_version(self, consumer: Consumer) -> None:
        """A trainer that starts at update u has the weights of version u, whatever it had published before.

        Only one rank does this, since a rank that joins late must not undo what the others have published since.
        """
        version, gate = consumer.updates.number_at(consumer.first_step), self.core.source.gate
        if gate is not None and gate.published != version:
            self._apply(commands.Publish(version))

    def _check_spec(self, consumer: str, spec: ConsumerSpec) -> None:
        group_rules.check_consumer(self.core, consumer, spec)
        if spec.keep_checkpoints is None and not self.core.spec.keep:
            raise InvalidArgument("keep_checkpoints needs a number, unless the queue was created with keep=True")

    def numbered(self, caller: ConsumerRank) -> ConsumerRank:
        """The caller with its process's number for a rank, as the calls below take it."""
        number = self._current(caller).spec.process_number(caller.rank, caller.replica)
        return caller if number == caller.rank and not caller.replica else ConsumerRank(*caller[:2], number)

    def ack(self, rank: ConsumerRank, before: int | None) -> None:
        consumer = self._current(rank)
        self._renew(consumer)
        # An update is acknowledged only as a whole, so that a resume cannot begin inside a group.
        if before is not None and (before := consumer.updates.start_of(before)) > consumer.acked[rank.rank]:
            consumer.check_seen_before(before, rank.rank)
            consumer.check_dealt_before(before)
            self._apply(commands.Ack(rank.consumer, rank.rank, before))

    def begin_fetch(self, rank: ConsumerRank, fetch: Fetch) -> ConsumerSpec:
        """Check a fetch, and only then apply the acknowledgement that rides on it."""
        consumer = self._current(rank)
        if consumer.untold and (lost := consumer.untold[rank.rank]):
            self._tell_of_loss(commands.See(rank.consumer, rank.rank, 0), lost)
        consumer.check_seen_before(fetch.step, rank.rank)
        consumer.check_fetchable(fetch.step)
        rules.check_acknowledges_only_seen(fetch)
        self.ack(rank, fetch.ack_before)
        self._asked.setdefault(rank.consumer, {})[rank.rank] = fetch.step
        return consumer.spec

    def deal(self, rank: ConsumerRank, fetch: Fetch, now: DealConditions) -> bool:
        """Deal the fetch's step or the end, if it can be, and later steps up to a fair share."""
        consumer = self._current(rank)
        if not consumer.ended and fetch.step == consumer.next_step:
            group_rules.check_reads_groups(self.core, consumer.spec.groups)
            self._reclaim_pools(now.enqueues_waiting, rank.consumer)
            batch_format = self.core.source.format_of(consumer.spec)
            now = now._replace(
                out_of_bytes=self.queue.full(now.enqueues_waiting) is not None, is_awaited=not fetch.prefetch
            )
            Dealer(self.core, self.queue.core.entry_format, self._apply, consumer, batch_format, now).deal(
                fetch.max_steps
            )
        return consumer.ended or fetch.step < consumer.next_step

    def _reclaim_pools(self, enqueues_waiting: bool, asker: str | None) -> None:
        if rules.is_sealed(self.core, enqueues_waiting) or self.queue.full(enqueues_waiting):
            for consumer in rules.idle_pools(self.core, asker):
                self._apply(commands.Unpool(consumer))

    def read(self, rank: ConsumerRank, fetch: Fetch) -> DealtSteps | None:
        """The steps of a fetch that have been dealt. Raises the end if that is what was dealt."""
        consumer = self._current(rank)
        consumer.check_fetchable(fetch.step)
        self._renew(consumer)
        self._tell_of_dropped()
        if fetch.step == consumer.next_step:
            if consumer.ended:
                raise rules.the_end(self.core, skipped=consumer.skipped)
            return None
        place, most_records, spans = fetch.step - consumer.first_step, records_to_send(self._index), None
        own = rank.rank // consumer.spec.replicas
        share = consumer.steps.share(place, fetch.max_steps, own, most_records)
        if consumer.pieces.held:
            _, later = consumer.steps.from_step(place)
            share, spans = consumer.pieces.share(share, fetch.step, own, later, self._index, most_records)
        counts, slots, epochs = share
        buckets = buckets_of(self.core.source, consumer, fetch.step, len(counts)) if consumer.spec.buckets else ()
        if consumer.seen and consumer.seen[rank.rank] < fetch.step + len(counts):
            self._apply(commands.See(rank.consumer, rank.rank, fetch.step + len(counts)))
        entries = self._index.get(slots)
        # With `keep`, an acknowledgement frees nothing, so nothing is gained by hurrying it.
        pressure = 0.0 if self.core.spec.keep else self.queue.limits.pressure(consumer.held, consumer.steps.nbytes)
        updates = describe_steps(self.core, consumer, fetch.step, counts, entries["id"]) if consumer.spec.groups else ()
        epochs = epochs if any(epochs) else []
        return DealtSteps(consumer.spec, counts, epochs, entries, pressure, consumer.skipped, updates, buckets, spans)

    def resume(self, consumer: str, state: SavedState, spec: ConsumerSpec, rank: int | None) -> None:
        self._check_spec(consumer, spec)
        rules.check_same_queue(state, self._incarnation)
        existing = self._find(consumer)
        existing.check_resumable(state, self.core.spec.keep)
        group_rules.check_between_updates(existing, state.step)
        self._asked.pop(consumer, None)
        goes_back = state.step < existing.first_step
        self._apply((commands.GoBack if goes_back else commands.AckAll)(consumer, state.step))
        if goes_back or existing.spec.differences(spec):
            self._apply(commands.Regroup(consumer, spec.model_dump()))
        elif rank is not None:
            self._apply(commands.Ack(consumer, rank, state.step))
        if not rank:
            self._restore_version(existing)
        self._renew(self.core.consumers[consumer])

    def leave(self, consumer: str) -> None:
        if consumer in self.core.consumers:
            self._apply(commands.Leave(consumer))
        self._leases.drop(consumer)
        self._asked.pop(consumer, None)

    def expire_leases(self, waiting: Collection[str]) -> float | None:
        """Remove overdue consumers, except those `waiting` in a fetch. Gives the seconds until the next is due."""
        for consumer in self._leases.overdue(self._clock()):
            if consumer in waiting:
                self._renew(self.core.consumers[consumer])
            else:
                self.leave(consumer)
        return self._leases.next_due_in(self._clock())

    def extend_lease(self, consumer: str, silent_seconds: float) -> bool:
        """Renew a lease for a trainer whose server is silent, unless that has gone on for too long to be a pause."""
        known = self.core.consumers.get(consumer)
        lease = (known and known.spec.lease) or self.core.own_spec.lease or 0
        if known is None or silent_seconds > min(_LONGEST_PAUSE_SECONDS, _LONGEST_PAUSE_LEASES * lease):
            return False
        self._renew(known)
        return True

    def note_call(self) -> None:
        self._called_at = self._clock()

    @property
    def lease_left(self) -> float | None:
        """The seconds until the subscription's own lease runs out, if it has one."""
        return None if (lease := self.core.own_spec.lease) is None else self._called_at + lease - self._clock()

    def _renew(self, consumer: Consumer) -> None:
        self._leases.renew(consumer.name, consumer.spec.lease, self._clock())
        self.note_call()

    def _current(self, rank: ConsumerRank) -> Consumer:
        return rules.check_current(self.core.consumers.get(rank.consumer), rank)

    def _find(self, consumer: str) -> Consumer:
        return rules.found(self.core.consumers.get(consumer), consumer, self.queue.identity)

    def _describe(self, consumer: Consumer, enqueues_waiting: bool) -> ConsumerInfo:
        core, steps_left = self.core, None
        drained = rules.is_sealed(core, False) and not core.unacknowledged and not rules.has_next_epoch(core)
        if rules.is_sealed(core, enqueues_waiting):
            batch_format = core.source.format_of(consumer.spec)
            if consumer.ended or not needs_planning(batch_format, consumer.spec):
                steps_left = 0 if consumer.ended else rules.steps_left(core, consumer.spec)
        return consumer.describe(self._incarnation, self._index.weigh(consumer.pool.slots), drained, steps_left)
