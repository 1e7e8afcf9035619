"""One reading of a queue's records: the order of the ready ones, and who holds the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from batchfeed.batching.batch_format import BatchFormat, BatchFormats
from batchfeed.batching.plan import even_shares
from batchfeed.core import commands
from batchfeed.core.consumers import Consumer, Drawn
from batchfeed.core.entries import EntryFormat
from batchfeed.core.epochs import Epochs
from batchfeed.core.gate import Gate
from batchfeed.core.group_shuffle import GroupShuffle
from batchfeed.core.groups import Groups
from batchfeed.core.index import RecordIndex
from batchfeed.core.pieces import Begun
from batchfeed.core.slots import NO_SLOTS
from batchfeed.core.steps import Run
from batchfeed.core.updates import Update, Updates
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import BatchSpec, ConsumerSpec
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.subscription import SubscriptionSpec

# The attributes that a snapshot keeps as they are. Their names are part of the stored format.
_FIELDS = (
    "number", "first_id", "records", "acknowledged", "returned", "skipped", "generations", "has_dealt", "untold",
    "untold_ids", "is_named", "truncated",
)  # fmt: skip
_CONSUMER_FIELDS = (
    "name", "generation", "fork_generation", "fork_step", "first_step", "ended", "carried", "skipped", "acked", "seen",
    "untold", "commits", "kept_generation", "truncated",
)  # fmt: skip
# Changes that a failover has lost may have handed out the next few generations.
GENERATIONS_SKIPPED = 1000

# A list of slots that a snapshot is read into: how many it takes, and what adds them to it.
Refill = tuple[int, Callable[[Ints], None]]


@dataclass
class Source:
    """What all subscriptions of a queue share."""

    spec: QueueSpec
    index: RecordIndex
    entry_format: EntryFormat
    closed: bool = False
    error: str | None = None
    # The records that new epochs and subscriptions have listed since it was loaded. A few bytes of log stand for them.
    relisted: int = 0
    groups: Groups = field(default_factory=Groups)
    gate: Gate | None = None  # If it is paced. It then has one subscription, with one consumer at most.
    _formats: BatchFormats = field(default_factory=BatchFormats)

    @property
    def holds_groups(self) -> bool:
        """A queue has only groups, or only records that are in none."""
        return self.groups.stored > 0 or self.gate is not None

    def format_of(self, spec: BatchSpec) -> BatchFormat:
        return self._formats.of(spec, self.entry_format.components)

    def lengths_of(self, slots: Ints, spec: BatchSpec) -> Mapping[str, Ints]:
        """Those that the records have after their pipelines."""
        return self.format_of(spec).delivered_lengths(self.entry_format.first_lengths(self.index.get(slots)))

    def count_too_long(self, slots: Ints, spec: BatchSpec) -> int:
        return int(self.format_of(spec).too_long(self.lengths_of(slots, spec), len(slots)).sum())


class Subscription:
    """In each epoch, a record is ready, held (in `holds` or by a consumer), or acknowledged."""

    def __init__(self, source: Source, own_spec: SubscriptionSpec) -> None:
        self.source, self.own_spec, self.spec = source, own_spec, own_spec.applied_to(source.spec)
        self._index = source.index
        self.epochs = Epochs(self.spec, source.index, {0: 0})
        self.holds: dict[int, Drawn] = {}
        self.consumers: dict[str, Consumer] = {}
        self.number = 0  # Tells it from the queue's other subscriptions, earlier ones of its name included.
        self.is_named = False
        self.first_id = 0  # It has no record below this.
        self.records = 0  # Those of one epoch.
        self.unacknowledged = 0
        self.acknowledged = self.returned = self.skipped = self.truncated = self.generations = 0
        self.begun: Begun = {}
        self.untold = 0  # Records that a failover has lost, and that no reader has heard of yet.
        self.has_dealt = False  # In the latest epoch. If one gives nothing, neither would the next.
        self.untold_ids: list[int] = []  # Its records that another subscription has found to be lost.
        self._group_shuffle: GroupShuffle | None = None  # Dropped when records return or are lost, which moves others.

    @property
    def ready(self) -> int:
        """Those of the current epoch."""
        return len(self.epochs.order)

    @property
    def held(self) -> int:
        return self.unacknowledged - len(self.epochs)

    @property
    def error(self) -> str | None:
        return self.source.error

    @property
    def seed(self) -> list[int]:
        """That of the current epoch's draws of groups. It is the same for every consumer."""
        return [self.spec.seed % 2**64, self.spec.seed2 % 2**64, self.epochs.current]

    def group_shuffle(self) -> GroupShuffle:
        """Once the queue is closed it is one that was made after the last group came, so a resume draws the same."""
        shuffle, order, groups = self._group_shuffle, self.epochs.order, self.source.groups
        if shuffle is None or shuffle.order is not order or (self.source.closed and shuffle.stored != groups.stored):
            shuffle = self._group_shuffle = GroupShuffle(order, self._index, groups, self.seed)
        return shuffle

    def add(self, slots: Ints) -> None:
        """Records only come before the queue's end, and so in the first epoch."""
        self.epochs.order_of(0).add(slots)
        self.records += len(slots)
        self.unacknowledged += len(slots)

    def apply(self, command: commands.Command) -> Ints:
        """Carry out a command, and give the slots of the records that this subscription is now done with."""
        match command:
            case commands.Draw(hold, count):
                self.holds[hold], self.has_dealt = Drawn(self.epochs.order.take(count), self.epochs.current), True
            case commands.Settle(hold, delivered, truncated):
                drawn = self.holds.pop(hold)
                self.truncated += truncated
                if delivered:
                    return self._acknowledge(drawn.slots)
                self.epochs.put_back(drawn.epoch, drawn.slots)
                self.returned += len(drawn.slots)
            case commands.Open(name, fields):
                self.generations += 1
                self.consumers[name] = Consumer.new(name, ConsumerSpec(**fields), self.generations, self._index)
                self.consumers[name].untold = [self.untold] * len(self.consumers[name].acked) if self.untold else None
                if self.source.gate is not None:
                    self.consumers[name].updates.next_number = self.source.gate.update
            case commands.Deal(name, steps, size):
                consumer = self.consumers[name]
                shares = even_shares(size, consumer.spec.world_size)
                self._hold(consumer, self.epochs.order.take(steps * size), shares, self.epochs.current, steps)
            case commands.Gather(name, count):
                pool = self.consumers[name].pool
                pool.epoch = self.epochs.current
                pool.add(self.epochs.order.take(count))
            case commands.Plan():
                return self._deal_from_pool(self.consumers[command.consumer], command)
            case commands.DealUpdate():
                self._deal_update(self.consumers[command.consumer], command)
            case commands.DropStale(places):
                assert self.source.gate is not None
                self.source.gate.drop(self._versions(stale := self.epochs.order.take_at(np.array(places))))
                return self._acknowledge(stale)
            case commands.Unpool(name):
                self._unpool(self.consumers[name])
            case commands.End(name):
                self._unpool(self.consumers[name])
                self.consumers[name].ended = True
            case commands.NextEpoch():
                self._next_epoch()
            case commands.Ack(name, rank, before):
                self.consumers[name].acked[rank] = before
                return self._drop_acknowledged(self.consumers[name])
            case commands.AckAll(name, before):
                consumer = self.consumers[name]
                consumer.acked = [max(acked, before) for acked in consumer.acked]
                return self._drop_acknowledged(consumer)
            case commands.Regroup(name, fields):
                self._return_all(self.consumers[name], self._repeats_for(self.consumers[name]))
                self.generations += 1
                self.consumers[name].regroup(ConsumerSpec(**fields), self.generations)
            case commands.GoBack(name, step):
                consumer = self.consumers[name]
                if repeat := self._repeats_for(consumer):
                    self._return_all(consumer, repeat)  # What is returned last comes first.
                consumer.pieces.take_back(step, self.begun)
                self._return(*consumer.go_back(step), repeat)
            case commands.Leave(name):
                self._return_all(consumer := self.consumers.pop(name))
                # A sweep that is under way may still visit its lists, so they must be left empty.
                return self._acknowledge(consumer.kept.drop(consumer.kept.count)[1])
            case commands.Failover(_, lost):
                self.generations += GENERATIONS_SKIPPED
                self.untold += lost
                for consumer in self.consumers.values():
                    consumer.fail_over(lost)
            case commands.Tell():
                self.untold_ids = []
            case commands.See(name, rank, before):
                self.untold = 0
                if name is not None:
                    self.consumers[name].see(rank, before)
        return NO_SLOTS

    def _hold(self, consumer: Consumer, slots: Ints, shares: Sequence[int], epoch: int, steps: int = 1) -> None:
        consumer.steps.add([Run(len(slots) // steps, tuple(shares), steps, epoch, consumer.generation)], slots)
        self.has_dealt = True

    def _deal_from_pool(self, consumer: Consumer, plan: commands.Plan) -> Ints:
        places, pool = np.array(plan.records, np.int64), consumer.pool
        slots, pool.slots = pool.slots[places], np.delete(pool.slots, places)
        consumer.carried = len(pool.slots)
        too_long, start = slots[: plan.too_long], plan.too_long
        for step, rows in enumerate(plan.tables, consumer.next_step):
            if rows:
                consumer.pieces.add(step, pool.epoch, rows, self.begun)
        for shares in plan.shares:
            self._hold(consumer, slots[start : (start := start + sum(shares))], shares, pool.epoch)
        if len(too_long) and consumer.spec.too_long != "skip":
            self._hold(consumer, too_long, (), pool.epoch)
            return NO_SLOTS
        consumer.skipped += len(too_long)
        self.skipped += len(too_long)
        return self._acknowledge(too_long)

    def _drop_acknowledged(self, consumer: Consumer) -> Ints:
        """Truncations are counted only now, so that a record which comes back and is dealt again counts once."""
        if consumer.spec.too_long == "truncate" and (steps := min(consumer.acked) - consumer.first_step):
            slots = consumer.steps.slots.view[: consumer.held - len(consumer.steps.from_step(steps)[1])]
            consumer.truncated += (count := self.source.count_too_long(slots, consumer.spec))
            self.truncated += count
        slots = consumer.drop_acknowledged()
        consumer.pieces.acknowledge(consumer.first_step, consumer.oldest_step)
        return self._acknowledge(slots)

    def _deal_update(self, consumer: Consumer, update: commands.DealUpdate) -> None:
        slots, start = self.epochs.order.take_at(places := np.array(update.places)), 0
        if self._group_shuffle is not None:
            self._group_shuffle.taken(places)
        consumer.updates.add(consumer.next_step, len(update.shares), update.lengths, consumer.oldest_step)
        for shares in update.shares:
            self._hold(consumer, slots[start : (start := start + sum(shares))], shares, self.epochs.current)
        if self.source.gate is not None:
            self.source.gate.deal(self._versions(slots))

    def _versions(self, slots: Ints) -> list[int]:
        return [group.version for group in self.source.groups.of(self._index.ids[slots])]

    def _recount_gate(self, update: int | None = None) -> None:
        if (gate := self.source.gate) is not None:
            gate.go_back(gate.update if update is None else update, self._versions(self.epochs.order.slots.view))

    def _next_epoch(self) -> None:
        """Its order starts from the ids, so that it does not depend on how the earlier epochs went."""
        if self.epochs.current == self.epochs.latest:
            slots = self._index.in_order(self.first_id)
            self.epochs.order_of(self.epochs.latest + 1).add(slots)
            self.unacknowledged += len(slots)
            self.source.relisted += len(slots)
            self.has_dealt = False
        left_over = self.epochs.end_current()
        self.skipped += left_over
        self._count_acknowledged(left_over)

    def _unpool(self, consumer: Consumer) -> None:
        self.epochs.put_back(consumer.pool.epoch, consumer.drop_pool())

    def _repeats_for(self, consumer: Consumer) -> bool:
        """Whether a resume deals the consumer's records again in the same order, so that prefetching leaves no trace.

        The default subscription draws them anew, as TensorFlow's queue and the logs of stored format 1 do.
        """
        return self.is_named and self.source.closed and not (consumer.spec.is_length_aware or consumer.spec.groups)

    def _return_all(self, consumer: Consumer, repeat: bool = False) -> None:
        consumer.pieces.take_back(consumer.first_step, self.begun)
        self._return(*consumer.steps.drop(consumer.steps.count), repeat)
        self._unpool(consumer)
        consumer.updates.undo_from(consumer.first_step)
        self._recount_gate(consumer.updates.next_number)

    def _return(self, runs: Sequence[Run], slots: Ints, repeat: bool) -> None:
        self.epochs.put_back_steps(runs, slots, repeat)
        self.returned += len(slots)
        if len(slots):
            self._group_shuffle = None

    def _acknowledge(self, slots: Ints) -> Ints:
        self._count_acknowledged(len(slots))
        return slots

    def _count_acknowledged(self, count: int) -> None:
        self.acknowledged += count
        self.unacknowledged -= count

    def note_lost(self, lost: Ints) -> None:
        """Remember those that it has yet to give, in this epoch or a later one."""
        if self.own_spec.epochs == self.epochs.latest + 1:
            lost = lost[np.logical_or.reduce([np.isin(lost, slots()) for slots in self.lists()])]
        ids = self._index.ids[lost]
        self.untold_ids = sorted([*self.untold_ids, *ids[ids >= self.first_id].tolist()])

    def remove(self, lost: Ints) -> None:
        """Take records out of wherever they are. They count as acknowledged."""
        count = sum(order.remove(lost) for order in self.epochs.orders.values())
        for consumer in self.consumers.values():
            consumer.carried -= int(np.isin(consumer.pool.slots[: consumer.carried], lost).sum())
            count += consumer.steps.remove(lost) + consumer.kept.remove(lost)
        for drawn in (*self.holds.values(), *(consumer.pool for consumer in self.consumers.values())):
            kept = drawn.slots[~np.isin(drawn.slots, lost)]
            count, drawn.slots = count + len(drawn.slots) - len(kept), kept
        self.records -= int((self._index.ids[lost] >= self.first_id).sum())
        self._group_shuffle = None
        self._recount_gate()
        self._count_acknowledged(count)

    def lists(self) -> Iterator[Callable[[], Ints]]:
        """Every list of its slots, as a function that gives the list as it then is. Records move to the later ones."""
        for order in list(self.epochs.orders.values()):
            yield partial(getattr, order.slots, "view")
        for hold in list(self.holds):
            yield partial(lambda key: self.holds[key].slots if key in self.holds else NO_SLOTS, hold)
        for consumer in list(self.consumers.values()):
            yield partial(getattr, consumer.steps.slots, "view")
            yield partial(getattr, consumer.pool, "slots")
            yield partial(getattr, consumer.kept.slots, "view")

    def snapshot(self) -> dict[str, Any]:
        """The state as plain data. It gives the length of each of `lists`, but not the slots."""
        return {name: getattr(self, name) for name in _FIELDS} | {
            "spec": self.own_spec.model_dump(),
            "epochs": self.epochs.snapshot(),
            "repeats": [(epoch, order.repeats) for epoch, order in self.epochs.orders.items() if order.repeats],
            "holds": [(hold, len(drawn.slots), drawn.epoch) for hold, drawn in self.holds.items()],
            "begun": [(*key, done) for key, done in self.begun.items()],
            "consumers": [
                {name: getattr(consumer, name) for name in _CONSUMER_FIELDS}
                | {"spec": consumer.spec.model_dump(), "pool": consumer.gathered, "pool_epoch": consumer.pool.epoch}
                | {"steps": list(map(tuple, consumer.steps.runs)), "kept": list(map(tuple, consumer.kept.runs))}
                | {"updates": list(map(tuple, consumer.updates.dealt)), "next_update": consumer.updates.next_number}
                | {"pieces": consumer.pieces.snapshot()}
                for consumer in self.consumers.values()
            ],
        }

    @classmethod
    def restore(cls, source: Source, state: dict[str, Any]) -> tuple[Self, list[Refill]]:
        """It is whole once each of its lists has been refilled. A field that is absent has its first value."""
        self = cls(source, SubscriptionSpec(**state.get("spec", {})))
        vars(self).update({name: state[name] for name in _FIELDS if name in state})
        self.epochs = Epochs(self.spec, self._index, {epoch: used for epoch, _, used in state["epochs"]})
        refills: list[Refill] = [(ready, self.epochs.orders[epoch].add) for epoch, ready, _ in state["epochs"]]
        for number, repeats in state.get("repeats", ()):
            self.epochs.orders[number].repeats = repeats
        self.begun = {(epoch, record): done for epoch, record, done in state.get("begun", ())}
        for hold, count, *epoch in state["holds"]:
            self.holds[hold] = Drawn(NO_SLOTS, *epoch)
            refills.append((count, self.holds[hold].add))
        for saved in state["consumers"]:
            consumer = Consumer.new(saved["name"], ConsumerSpec(**saved["spec"]), saved["generation"], self._index)
            vars(consumer).update({name: saved[name] for name in _CONSUMER_FIELDS if name in saved})
            self.consumers[consumer.name], consumer.pool.epoch = consumer, saved.get("pool_epoch", 0)
            consumer.updates = Updates(
                saved.get("next_update", 0), [Update(*each) for each in saved.get("updates", ())]
            )
            consumer.pieces.restore(saved.get("pieces", ((), ())))
            for steps, runs in ((consumer.steps, saved["steps"]), (consumer.kept, saved.get("kept", ()))):
                steps.add(Run(size, tuple(shares), *rest) for size, shares, *rest in runs)
            dealt, kept = (
                (sum(run.steps * run.size for run in steps.runs), steps.add_slots)
                for steps in (consumer.steps, consumer.kept)
            )
            refills += [dealt, (saved["pool"], consumer.pool.add), kept]
        self.unacknowledged = sum(count for count, _ in refills)
        return self, refills
