"""The state of one queue, and what each command does to it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from batchfeed.batching.plan import even_shares
from batchfeed.core import commands
from batchfeed.core.consumers import NO_SLOTS, Consumer, Step
from batchfeed.core.orders import SlotTable, order_for
from batchfeed.core.philox import Philox
from batchfeed.core.producers import Producers
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec

# The attributes that a snapshot keeps as they are. Their names are part of the stored format.
_QUEUE_FIELDS = ("closed", "error", "enqueued", "acknowledged", "returned", "skipped", "generations")
_CONSUMER_FIELDS = ("name", "generation", "fork_generation", "fork_step", "first_step", "ended", "carried", "skipped")


def slots_of(steps: Iterable[Step]) -> Ints:
    return np.concatenate([NO_SLOTS, *(step.slots for step in steps)])


class QueueCore:
    """Every record is ready (in `order`), held (in `holds` or by a consumer), or acknowledged and gone."""

    def __init__(self, spec: QueueSpec, table: SlotTable, samples_used: int = 0) -> None:
        self.spec = spec
        self._table = table
        self._random = Philox(spec.seed, spec.seed2, samples_used)
        self.order = order_for(spec, table, self._random)
        self.holds: dict[int, Ints] = {}
        self.consumers: dict[str, Consumer] = {}
        self.producers = Producers()
        self.closed = False
        self.error: str | None = None
        self.enqueued = 0
        self.acknowledged = 0
        self.returned = 0
        self.skipped = 0
        self.generations = 0

    @property
    def ready(self) -> int:
        return len(self.order)

    @property
    def held(self) -> int:
        return self.enqueued - self.acknowledged - len(self.order)

    def apply(self, command: commands.Command, new_slots: Ints = NO_SLOTS) -> Ints:
        """Carry out a command, and give the slots that it freed. An `Append` comes with its records' slots."""
        match command:
            case commands.Append(count, producer):
                self.order.add(new_slots)
                self.enqueued += count
                if producer is not None:
                    self.producers.advance(producer, count)
            case commands.Draw(hold, count):
                self.holds[hold] = self.order.take(count)
            case commands.Settle(hold, delivered):
                if delivered:
                    return self._acknowledge(self.holds.pop(hold))
                self._return(self.holds.pop(hold))
            case commands.Close(error):
                self.closed, self.error = True, self.error or error
            case commands.Claim(producer, writer):
                self.producers.claim(producer, writer)
            case commands.Finish(producer):
                self.producers.finish(producer)
                self.closed |= len(self.producers.finished) == self.spec.producers
            case commands.Report(producer, error):
                self.producers.report(producer, error)
            case commands.Open(name, fields):
                spec = ConsumerSpec(**fields)
                self.generations += 1
                self.consumers[name] = Consumer(name, spec, self.generations, [0] * spec.world_size, self.generations)
            case commands.Deal(name, steps, size):
                shares = even_shares(size, self.consumers[name].spec.world_size)
                slots = self.order.take(steps * size)
                weights = self._table.sizes(slots).reshape(steps, size).sum(axis=1).tolist()
                for own, nbytes in zip(slots.reshape(steps, size), weights, strict=True):
                    self.consumers[name].hold(Step(own, nbytes, shares))
            case commands.Gather(name, count):
                self.consumers[name].pool = np.concatenate([self.consumers[name].pool, self.order.take(count)])
            case commands.Plan():
                return self._deal_from_pool(self.consumers[command.consumer], command)
            case commands.Unpool(name):
                self.order.put_back(self.consumers[name].drop_pool())
            case commands.End(name):
                self.order.put_back(self.consumers[name].drop_pool())
                self.consumers[name].ended = True
            case commands.Ack(name, rank, before):
                self.consumers[name].acked[rank] = before
                return self._acknowledge(slots_of(self.consumers[name].drop_acknowledged()))
            case commands.AckAll(name, before):
                consumer = self.consumers[name]
                consumer.acked = [max(acked, before) for acked in consumer.acked]
                return self._acknowledge(slots_of(consumer.drop_acknowledged()))
            case commands.Regroup(name, fields):
                self._return_all(self.consumers[name])
                self.generations += 1
                self.consumers[name].regroup(ConsumerSpec(**fields), self.generations)
            case commands.Leave(name):
                self._return_all(self.consumers.pop(name))
        return NO_SLOTS

    def _hold(self, consumer: Consumer, slots: Ints, shares: Sequence[int]) -> None:
        consumer.hold(Step(slots, self._table.weigh(slots), shares))

    def _deal_from_pool(self, consumer: Consumer, plan: commands.Plan) -> Ints:
        places = np.array(plan.records, np.int64)
        slots, consumer.pool = consumer.pool[places], np.delete(consumer.pool, places)
        consumer.carried = len(consumer.pool)
        too_long, start = slots[: plan.too_long], plan.too_long
        for shares in plan.shares:
            self._hold(consumer, slots[start : (start := start + sum(shares))], shares)
        if len(too_long) and consumer.spec.too_long == "error":
            self._hold(consumer, too_long, ())
            return NO_SLOTS
        consumer.skipped += len(too_long)
        self.skipped += len(too_long)
        return self._acknowledge(too_long)

    def _return_all(self, consumer: Consumer) -> None:
        self._return(slots_of(consumer.drop_all()))
        self.order.put_back(consumer.drop_pool())

    def _acknowledge(self, slots: Ints) -> Ints:
        self.acknowledged += len(slots)
        return slots

    def _return(self, slots: Ints) -> None:
        self.order.put_back(slots)
        self.returned += len(slots)

    def snapshot(self) -> tuple[dict[str, Any], Ints]:
        """The state as plain data, and every slot in use, in the order that `restore` expects them."""
        consumers = self.consumers.values()
        state = {name: getattr(self, name) for name in _QUEUE_FIELDS} | {
            "samples_used": self._random.position,
            "ready": len(self.order),
            "holds": [[hold, len(slots)] for hold, slots in self.holds.items()],
            "producers": self.producers.snapshot(),
            "consumers": [
                {name: getattr(consumer, name) for name in _CONSUMER_FIELDS}
                | {"spec": consumer.spec.model_dump(), "acked": [*consumer.acked]}
                | {"steps": [[len(step.slots), step.shares] for step in consumer.steps], "pool": len(consumer.pool)}
                for consumer in consumers
            ],
        }
        held = [slots for consumer in consumers for slots in (slots_of(consumer.steps), consumer.pool)]
        return state, np.concatenate([self.order.slots(), *self.holds.values(), *held])

    @classmethod
    def restore(cls, spec: QueueSpec, table: SlotTable, state: dict[str, Any], slots: Ints) -> Self:
        """The inverse of `snapshot`. The records may have moved, as long as `slots` says where to."""

        def next_slots(count: int) -> Ints:
            nonlocal slots
            taken, slots = slots[:count].copy(), slots[count:]
            return taken

        core = cls(spec, table, state["samples_used"])
        for name in _QUEUE_FIELDS:
            setattr(core, name, state[name])
        core.producers.restore(state["producers"])
        core.order.add(next_slots(state["ready"]))
        core.holds = {hold: next_slots(count) for hold, count in state["holds"]}
        for saved in state["consumers"]:
            plain = {name: saved[name] for name in _CONSUMER_FIELDS}
            consumer = Consumer(spec=ConsumerSpec(**saved["spec"]), acked=saved["acked"], **plain)
            core.consumers[consumer.name] = consumer
            for count, shares in saved["steps"]:
                core._hold(consumer, next_slots(count), shares)
            consumer.pool = next_slots(saved["pool"])
        return core
