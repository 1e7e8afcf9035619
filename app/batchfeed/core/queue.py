"""The state of one queue: an index of its records, who sends them, and the subscriptions that read them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchfeed.core import commands
from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.core.gate import Gate
from batchfeed.core.index import RecordIndex
from batchfeed.core.producers import Producers
from batchfeed.core.slots import NO_SLOTS
from batchfeed.core.subscription import GENERATIONS_SKIPPED, Refill, Source, Subscription
from batchfeed.records.rows import Ints
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.subscription import DEFAULT_SUBSCRIPTION, SubscriptionSpec

# The attributes that a snapshot keeps as they are. Their names are part of the stored format.
_FIELDS = ("enqueued", "history", "subscribed", "generations")


class QueueCore:
    """A record is stored once, and stays until every subscription that has it is done with it, or with `keep`."""

    def __init__(self, spec: QueueSpec, entry_format: EntryFormat) -> None:
        self.spec = spec
        self.entry_format = entry_format
        self.index = RecordIndex(entry_format.dtype)
        self.source = Source(spec, self.index, entry_format, gate=Gate(spec.pacing) if spec.pacing else None)
        self.subscriptions: dict[str, Subscription] = {}
        self.producers = Producers()
        self.enqueued = 0
        self.history = ""  # That of the log, as of the last `Failover`.
        self.subscribed = 0  # How many subscriptions it has ever had.
        self.generations = 0  # The highest of any that is gone, so that a successor's consumers get others.
        # While a snapshot is read: the lists that still lack slots.
        self._refills: deque[Refill] = deque()
        for name in (DEFAULT_SUBSCRIPTION,) if spec.subscriptions is None else spec.subscriptions:
            self._subscribe(name, SubscriptionSpec())

    @property
    def closed(self) -> bool:
        return self.source.closed

    @property
    def error(self) -> str | None:
        return self.source.error

    @property
    def ready(self) -> int:
        """The most that any subscription has. With none, the records wait for the first."""
        return max((each.ready for each in self.subscriptions.values()), default=len(self.index))

    def apply(
        self, command: commands.Command, entries: Entries | None = None, subscription: str = DEFAULT_SUBSCRIPTION
    ) -> Entries | None:
        """Carry out a command, and give the entries of any records that it freed. An `Append` comes with entries."""
        match command:
            case commands.Append(count, producer):
                assert entries is not None
                entries["id"] = np.arange(self.enqueued, self.enqueued + count)
                if isinstance(command, commands.AppendGroup) and self.spec.kind == "priority":
                    entries["priority"] = entries["priority"][0]  # This keeps the group together in the order.
                slots = self.index.add(entries, readers=len(self.subscriptions))
                for each in self.subscriptions.values():
                    each.add(slots)
                self.enqueued += count
                if producer is not None:
                    self.producers.advance(producer, count)
                elif isinstance(command, commands.AppendGroup):
                    self._add_group(command)
            case commands.Reserve() | commands.PassOn() | commands.GiveUp() | commands.Refund() | commands.Publish():
                self._apply_to_gate(command)
            case commands.Close(error):
                self.source.closed, self.source.error = True, self.error or error
            case commands.Claim(producer, writer):
                self.producers.claim(producer, writer)
            case commands.Finish(producer):
                self.producers.finish(producer)
                self.source.closed |= len(self.producers.finished) == self.spec.producers
            case commands.Report(producer, error):
                self.producers.report(producer, error)
            case commands.Failover(history):
                self.history = history
                self.generations += GENERATIONS_SKIPPED
                for each in self.subscriptions.values():
                    each.apply(command)
            case commands.Drop(ids):
                lost = self.index.find(np.array(ids, np.int64))
                for name, each in self.subscriptions.items():
                    if name != subscription:
                        each.note_lost(lost)
                    each.remove(lost)
                return self._free(lost)
            case commands.Subscribe(fields):
                self._subscribe(subscription, spec := SubscriptionSpec(**fields))
                if spec.start == "new" and len(self.subscriptions) == 1 and not self.spec.keep:
                    return self._free(self.index.in_order(0))  # They waited for a first reader, who passes them over.
            case commands.Unsubscribe():
                gone = self.subscriptions.pop(subscription)
                self.generations = max(self.generations, gone.generations)
                if not self.spec.keep:
                    return self._done_with(np.concatenate([slots() for slots in gone.lists()]))
            case _:
                if len(slots := self.subscriptions[subscription].apply(command)) and not self.spec.keep:
                    return self._done_with(slots)
        return None

    def _add_group(self, group: commands.AppendGroup) -> None:
        checksum = None
        if (gate := self.source.gate) is not None:
            checksum = None if gate.tickets[group.key].via else group.checksum
            gate.store(group.key, group.version)
        self.source.groups.add(self.enqueued - group.count, group.count, group.key, group.version, checksum)

    def _apply_to_gate(self, command: commands.Command) -> None:
        gate = self.source.gate
        assert gate is not None
        match command:
            case commands.Reserve(key, lease, deadline, worker):
                gate.give(key, lease, deadline, worker)
            case commands.PassOn(key, via, keep_lease, version):
                gate.pass_on(key, via, keep_lease, version)
            case commands.GiveUp(key):
                gate.give_up(key)
            case commands.Refund(key, how):
                self.source.groups.remember(key, (how, None if gate.refund(key, how == "discarded").via else 0))
            case commands.Publish(version):
                gate.publish(version)

    def _subscribe(self, name: str, spec: SubscriptionSpec) -> None:
        new = self.subscriptions[name] = Subscription(self.source, spec)
        new.number, new.generations, self.subscribed = self.subscribed, self.generations, self.subscribed + 1
        new.is_named = name != DEFAULT_SUBSCRIPTION
        new.first_id = self.enqueued if spec.start == "new" else 0
        new.add(slots := self.index.in_order(new.first_id))
        self._count_reader(slots)
        self.source.relisted += len(slots)

    def _count_reader(self, slots: Ints) -> None:
        if not self.spec.keep:
            self.index.readers[slots] += 1

    def _done_with(self, slots: Ints) -> Entries | None:
        self.index.readers[slots] = left = self.index.readers[slots] - 1
        return self._free(slots[left == 0] if len(self.subscriptions) != 1 or left.any() else slots)

    def _free(self, slots: Ints) -> Entries | None:
        if not len(slots):
            return None
        entries = self.index.remove(slots)
        if self.source.groups.stored:
            self.source.groups.remove(entries["id"])
        self.shrink(len(slots))
        return entries

    def shrink(self, freed: int) -> bool:
        """Do as much towards a shorter index as `freed` records pay for. Gives whether there is more to do."""
        return not self.spec.keep and self.index.shrink(freed, self._sweep)

    def _sweep(self) -> Iterator[int]:
        """A record that is in several lists must move in all of them at once."""
        if len(self.subscriptions) != 1:
            yield self.index.move_in_all([slots() for each in self.subscriptions.values() for slots in each.lists()])
            return
        [only], subscribed = self.subscriptions.values(), self.subscribed
        for slots in only.lists():
            for work in self.index.sweep(slots):
                yield work
                if self.subscribed != subscribed or not self.subscriptions:
                    return

    def release(self) -> list[Iterator[None]]:
        """Give up all records. Their memory goes back as the results are iterated."""
        orders = [order for each in self.subscriptions.values() for order in each.epochs.orders.values()]
        self.subscriptions = {}
        return self.index.release() + [order.slots.release() for order in orders]

    def snapshot(self) -> tuple[dict[str, Any], list[NDArray[np.uint32]]]:
        """The state as plain data, and copies of all lists of slots. Encode the data before the next command."""
        own = {name: getattr(self, name) for name in (*_FIELDS, "closed", "error")}
        if self.source.holds_groups:
            own |= {"groups": self.source.groups.snapshot(), "gate": self.source.gate and self.source.gate.snapshot()}
        subscriptions = {name: each.snapshot() for name, each in self.subscriptions.items()}
        lists = [slots().astype(np.uint32) for each in self.subscriptions.values() for slots in each.lists()]
        return own | {"producers": self.producers.snapshot(), "subscriptions": subscriptions}, lists

    def restore(self, state: dict[str, Any], slots: Ints = NO_SLOTS) -> None:
        """The inverse of `snapshot`. `slots` are the first of its lists' slots, and `refill` takes the rest."""
        vars(self).update({name: state[name] for name in _FIELDS if name in state})
        self.source.closed, self.source.error = state["closed"], state["error"]
        if "groups" in state:
            self.source.groups.restore(state["groups"])
        if self.source.gate is not None:
            self.source.gate.restore(state["gate"])
        self.producers, self.subscriptions = Producers(), {}
        self.producers.restore(state["producers"])
        for name, saved in state["subscriptions"].items():
            self.subscriptions[name], refills = Subscription.restore(self.source, saved)
            self._refills += refills
        self.refill(slots)

    def refill(self, slots: Ints) -> None:
        while len(slots):
            count, add = self._refills.popleft()
            add(slots[:count])
            self._count_reader(slots[:count])
            if count > len(slots):
                self._refills.appendleft((count - len(slots), add))
            slots = slots[count:]
