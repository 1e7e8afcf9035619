"""One consumer's deal in the memory store, as the commands that make it."""

from collections.abc import Callable, Mapping

from batchfeed.core import commands, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.queue import QueueCore
from batchfeed.errors import OutOfRange, ProducerFailed
from batchfeed.records.rows import Ints
from batchfeed.stores.base import DealConditions
from batchfeed.stores.state import QueueState


class MemoryDealer:
    def __init__(
        self, state: QueueState, apply: Callable[[commands.Command], None], consumer: str, now: DealConditions
    ) -> None:
        self._state = state
        self._apply = apply
        self._name = consumer
        self._now = now

    @property
    def queue(self) -> QueueCore:
        return self._state.core

    @property
    def consumer(self) -> Consumer:
        return self.queue.consumers[self._name]

    async def gather(self, count: int) -> None:
        self._apply(commands.Gather(self._name, count))

    async def pool_lengths(self) -> Mapping[str, Ints]:
        return self._state.slab.lengths(self.consumer.pool)

    async def deal(self, plan: commands.Plan) -> None:
        self._apply(plan)

    async def end_if_drained(self) -> None:
        self._drawable(1, or_fewer=True)

    def deal_as_drawn(self, steps: int) -> None:
        size = self.consumer.spec.step_size
        if count := self._drawable(size, or_fewer=self.consumer.spec.ending != "leave"):
            steps = max(1, min(steps, count // size // (1 + self._now.rivals)))
            self._apply(commands.Deal(self._name, steps, min(size, count)))

    def _drawable(self, count: int, *, or_fewer: bool) -> int:
        try:
            return rules.drawable(
                self.queue, count, or_fewer=or_fewer, enqueues_waiting=self._now.enqueues_waiting, asker=self._name
            )
        except (OutOfRange, ProducerFailed):
            self._apply(commands.End(self._name))
            return 0
