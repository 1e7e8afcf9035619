"""The state of one queue, and what each command does to it."""

from typing import Any, Self

import numpy as np

from batchfeed.core import commands
from batchfeed.core.consumers import Consumer, Step
from batchfeed.core.orders import SlotTable, order_for
from batchfeed.core.philox import Philox
from batchfeed.core.producers import Producers
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.schema.queue import QueueSpec

NO_SLOTS: Ints = np.empty(0, np.int64)

_PLAIN_FIELDS = ("closed", "error", "enqueued", "acknowledged", "returned", "generations")
_PLAIN_CONSUMER_FIELDS = ("name", "generation", "fork_generation", "fork_step", "first_step", "ended")


def slots_of(steps: list[Step]) -> Ints:
    return np.concatenate([NO_SLOTS, *(step.slots for step in steps)])


class QueueCore:
    """Every record is ready (in `order`), held (in `holds` or a consumer's steps), or acknowledged and gone."""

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
        self.generations = 0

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
                self._hold_steps(self.consumers[name], list(self.order.take(steps * size).reshape(steps, size)))
            case commands.End(name):
                self.consumers[name].ended = True
            case commands.Ack(name, rank, before):
                self.consumers[name].acked[rank] = before
                return self._acknowledge(slots_of(self.consumers[name].drop_acknowledged()))
            case commands.AckAll(name, before):
                consumer = self.consumers[name]
                consumer.acked = [max(acked, before) for acked in consumer.acked]
                return self._acknowledge(slots_of(consumer.drop_acknowledged()))
            case commands.Regroup(name, fields):
                self._return(slots_of(self.consumers[name].drop_all()))
                self.generations += 1
                self.consumers[name].regroup(ConsumerSpec(**fields), self.generations)
            case commands.Leave(name):
                self._return(slots_of(self.consumers.pop(name).drop_all()))
        return NO_SLOTS

    def _hold_steps(self, consumer: Consumer, steps: list[Ints]) -> None:
        for slots in steps:
            consumer.hold(Step(slots, self._table.weigh(slots)))

    def _acknowledge(self, slots: Ints) -> Ints:
        self.acknowledged += len(slots)
        return slots

    def _return(self, slots: Ints) -> None:
        self.order.put_back(slots)
        self.returned += len(slots)

    def snapshot(self) -> tuple[dict[str, Any], Ints]:
        """The state as plain data, and every slot in use, in the order that `restore` expects them."""
        consumers = self.consumers.values()
        state = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "samples_used": self._random.position,
            "ready": len(self.order),
            "holds": [[hold, len(slots)] for hold, slots in self.holds.items()],
            "producers": self.producers.snapshot(),
            "consumers": [
                {name: getattr(consumer, name) for name in _PLAIN_CONSUMER_FIELDS}
                | {"spec": consumer.spec.model_dump(), "acked": [*consumer.acked]}
                | {"steps": [len(step.slots) for step in consumer.steps]}
                for consumer in consumers
            ],
        }
        steps = [step for consumer in consumers for step in consumer.steps]
        return state, np.concatenate([self.order.slots(), *self.holds.values(), slots_of(steps)])

    @classmethod
    def restore(cls, spec: QueueSpec, table: SlotTable, state: dict[str, Any], slots: Ints) -> Self:
        """The inverse of `snapshot`. The records may have moved, as long as `slots` says where to."""

        def next_slots(count: int) -> Ints:
            nonlocal slots
            taken, slots = slots[:count].copy(), slots[count:]
            return taken

        core = cls(spec, table, state["samples_used"])
        for name in _PLAIN_FIELDS:
            setattr(core, name, state[name])
        core.producers.restore(state["producers"])
        core.order.add(next_slots(state["ready"]))
        core.holds = {hold: next_slots(count) for hold, count in state["holds"]}
        for saved in state["consumers"]:
            plain = {name: saved[name] for name in _PLAIN_CONSUMER_FIELDS}
            consumer = Consumer(spec=ConsumerSpec(**saved["spec"]), acked=saved["acked"], **plain)
            core.consumers[consumer.name] = consumer
            core._hold_steps(consumer, [next_slots(count) for count in saved["steps"]])
        return core
