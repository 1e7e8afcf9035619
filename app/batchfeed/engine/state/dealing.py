"""Decides one consumer's next steps: as they are drawn or, by way of a window, as they are planned."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import Window, needs_planning, plan
from batchfeed.batching.splitting import plan_pieces
from batchfeed.core import commands, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.entries import EntryFormat
from batchfeed.core.index import RecordIndex
from batchfeed.core.subscription import Source, Subscription
from batchfeed.engine.state.updates import UpdateConditions, UpdateDealer
from batchfeed.errors import OutOfRange, ProducerFailed
from batchfeed.schema.batch import MAX_WINDOW

# A fetch gets later steps only up to about these sizes. Each record keeps the other callers waiting a little.
MAX_FETCH_BYTES = 20 * 2**20
_MAX_FETCH_RECORDS = 2**14
# Where a shuffle mixes epochs, a window is gathered for each of up to this many.
_MAX_WINDOWS = 8
# About this many of the ready records are looked at, to see which epochs they are of.
_EPOCH_SAMPLE = 2**15


class DealConditions(NamedTuple):
    """What the waiting room knows when it asks for a deal."""

    enqueues_waiting: bool
    rivals: int  # Other consumers that are waiting.
    hurry: bool  # A window has had its time to fill.
    default_floor: int = 0
    out_of_bytes: bool = False
    next_enqueue: int = 0  # The records of the first enqueue that waits for room.
    is_awaited: bool = True  # The trainer is waiting, and not only prefetching.


def records_to_send(index: RecordIndex) -> int:
    """About how many of a queue's records make a full answer."""
    return min(_MAX_FETCH_RECORDS, MAX_FETCH_BYTES // (1 + index.nbytes // max(1, len(index))))


def buckets_of(source: Source, consumer: Consumer, step: int, count: int) -> list[int]:
    """The bucket of each of `count` steps from `step` on. It holds the longest record of any rank."""
    sizes, slots = consumer.steps.from_step(step - consumer.first_step)
    batch_format, ends = source.format_of(consumer.spec), np.cumsum(sizes[:count])
    longest = batch_format.longest(source.lengths_of(slots[: ends[-1]], consumer.spec))
    return [batch_format.bucket_of(own.max(initial=0)) for own in np.split(longest, ends[:-1])]


class Dealer:
    def __init__(
        self,
        core: Subscription,
        entry_format: EntryFormat,
        apply: Callable[[commands.Command], None],
        consumer: Consumer,
        batch_format: BatchFormat,
        now: DealConditions,
    ) -> None:
        self._core, self._entry_format, self._apply = core, entry_format, apply
        self._consumer, self._name, self._batch_format, self._now = consumer, consumer.name, batch_format, now

    def deal(self, max_steps: int) -> None:
        try:
            self._deal(max_steps)
        except rules.EpochEnded:
            if self._consumer.gathered:
                self._apply(commands.Unpool(self._name))
            self._apply(commands.NextEpoch())
            self.deal(max_steps)

    def _deal(self, max_steps: int) -> None:
        spec = self._consumer.spec
        if self._consumer.gathered and self._consumer.pool.epoch != self._core.epochs.current:
            self._apply(commands.Unpool(self._name))  # A window never mixes two epochs.
        steps = max(1, min(max_steps, records_to_send(self._core.source.index) // (spec.batch_size or 1)))
        if spec.groups:
            self._deal_updates(steps)
        elif needs_planning(self._batch_format, spec):
            self._deal_planned(steps)
        elif count := self._drawable(size := spec.step_size, or_fewer=spec.ending != "leave"):
            steps = max(1, min(steps, count // size // (1 + self._now.rivals)))
            self._apply(commands.Deal(self._name, steps, min(size, count)))

    def _drawable(self, count: int, *, or_fewer: bool) -> int:
        """Deals the end if the queue is drained, and no record may yet come back."""
        try:
            return rules.drawable(
                self._core,
                count,
                or_fewer=or_fewer,
                enqueues_waiting=self._now.enqueues_waiting,
                asker=self._name,
                default_floor=self._now.default_floor,
            )
        except (OutOfRange, ProducerFailed):
            self._apply(commands.End(self._name))
            return 0

    def _deal_updates(self, steps: int) -> None:
        core, now = self._core, self._now
        is_sealed = rules.is_sealed(core, now.enqueues_waiting)
        dealer = UpdateDealer(core, self._entry_format, self._apply, self._consumer, self._batch_format)
        conditions = UpdateConditions(is_sealed, now.is_awaited, now.default_floor, now.next_enqueue)
        if not dealer.deal(max(1, steps // (1 + now.rivals)), conditions) and is_sealed:
            self._drawable(core.ready + 1, or_fewer=False)

    def _deal_planned(self, steps: int) -> None:
        core, spec, now = self._core, self._consumer.spec, self._now
        size = max(spec.window, spec.step_size) if spec.is_length_aware else spec.step_size * steps
        if spec.is_length_aware and core.spec.kind == "random_shuffle" and not core.spec.shuffle_records:
            size = max(size, min(MAX_WINDOW, size * min(_MAX_WINDOWS, len(self._ready_epochs(_MAX_WINDOWS**2)))))
        ready = rules.above_floor(core, now.enqueues_waiting, now.default_floor)
        # Others who are waiting get their share. If this is too little for a step, the next turn takes more.
        if (count := min(size - self._consumer.gathered, -(-ready // (1 + now.rivals)))) > 0:
            self._apply(commands.Gather(self._name, count))
        is_last, gathered = rules.is_sealed(core, now.enqueues_waiting) and not core.ready, self._consumer.gathered
        cannot_wait = is_last or now.hurry or now.out_of_bytes or not spec.is_length_aware
        if gathered and (cannot_wait or gathered >= size or count < ready):
            flush = spec.ending != "leave" if is_last else gathered >= max(size, MAX_WINDOW)
            # Out of bytes, the default floor sinks as records are gathered, so it is no reason for a short step.
            is_stuck = now.out_of_bytes and count == ready and not is_last and not now.default_floor
            if self._deal_window(flush, is_stuck):
                return  # If it only skipped records, the change brings another turn.
        more = min(rules.above_floor(core, now.enqueues_waiting, now.default_floor), max(size, gathered // 4))
        if gathered >= size and more:
            self._apply(commands.Gather(self._name, more))  # The window is too small for one step, and must grow.
        if is_last:
            self._drawable(1, or_fewer=True)

    def _deal_window(self, flush: bool, is_stuck: bool) -> bool:
        consumer = self._consumer
        command = self._plan(self._window(flush, is_stuck=False))
        # A short step is better than a wait that no commit could end: an epoch may end early, and a token budget is
        # only an upper bound.
        if command is None and is_stuck and consumer.first_step == consumer.next_step:
            flush = bool(self._batch_format.budgets) and consumer.gathered >= consumer.spec.world_size
            command = self._plan(self._window(flush, is_stuck=True))
        if command is not None:
            self._apply(command)
        return command is not None

    def _window(self, flush: bool, is_stuck: bool) -> Window:
        consumer = self._consumer
        entries = self._core.source.index.get(consumer.pool.slots)
        window = Window(len(entries), self._entry_format.first_lengths(entries), consumer.carried, flush)
        if consumer.spec.is_length_aware and (consumer.pool.epoch or entries["epoch"].any()):
            sent = entries["epoch"].astype(np.int64)
            # An epoch has ended if a later record is of another, and none of its own is ready or can be drawn.
            ended = set(np.unique(sent).tolist()) - {sent.item(entries["id"].argmax())}
            if ended and not is_stuck:
                ended -= self._ready_epochs(_EPOCH_SAMPLE)
            window.epochs, window.is_stuck = sent + consumer.pool.epoch, is_stuck
            window.ended = {epoch + consumer.pool.epoch for epoch in ended}
        return window

    def _ready_epochs(self, sample: int) -> set[int]:
        """Those in which the ready records were sent. Of more than `sample` records, a rare epoch may be missed."""
        slots = self._core.epochs.order.slots.view
        return set(np.unique(self._core.source.index.entries["epoch"][slots[:: 1 + len(slots) // sample]]).tolist())

    def _plan(self, window: Window) -> commands.Plan | None:
        consumer, spec = self._consumer, self._core.spec
        random = np.random.default_rng([spec.seed % 2**64, spec.seed2 % 2**64, consumer.next_step])
        if consumer.spec.too_long == "split":
            ids, begun = self._core.source.index.ids[consumer.pool.slots], self._core.begun
            starts = np.array([begun.get((consumer.pool.epoch, record), 0) for record in ids.tolist()], np.int64)
            planned = plan_pieces(self._batch_format, consumer.spec, window, ids, starts, random)
        else:
            planned = plan(self._batch_format, consumer.spec, window, random)
        if not planned.steps and not len(planned.too_long):
            return None
        records = np.concatenate([planned.too_long, *chain.from_iterable(planned.steps)])
        shares = [[len(batch) for batch in step] for step in planned.steps]
        return commands.Plan(consumer.name, records.tolist(), len(planned.too_long), shares, planned.tables)
