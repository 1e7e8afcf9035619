"""Decides how a consumer's window is gathered and planned. It is the same for every store."""

from collections.abc import Mapping
from itertools import chain
from typing import Protocol

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import Window, plan
from batchfeed.core import commands, rules
from batchfeed.core.consumers import Progress
from batchfeed.protocol import Fetch
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import MAX_WINDOW, ConsumerSpec
from batchfeed.stores.base import DealConditions

# A fetch gets later steps only up to about these sizes. Each record keeps the other callers waiting a little.
MAX_FETCH_BYTES = 20 * 2**20
_MAX_FETCH_RECORDS = 2**14


class Dealer(Protocol):
    """A store's side of one consumer's deal. `queue` and `consumer` follow each change."""

    @property
    def queue(self) -> rules.QueueFacts: ...

    @property
    def consumer(self) -> Progress: ...

    async def gather(self, count: int) -> None: ...

    async def pool_lengths(self) -> Mapping[str, Ints]: ...

    async def deal(self, plan: commands.Plan) -> None: ...

    async def end_if_drained(self) -> None:
        """Deal the end, unless records may yet come back."""


def records_to_send(count: int, nbytes: int) -> int:
    """About how many records of a queue with these totals make a full answer."""
    return min(_MAX_FETCH_RECORDS, MAX_FETCH_BYTES // (1 + nbytes // max(1, count)))


def steps_to_deal(spec: ConsumerSpec, fetch: Fetch, count: int, nbytes: int) -> int:
    return max(1, min(fetch.max_steps, records_to_send(count, nbytes) // (spec.batch_size or 1)))


async def deal_planned(dealer: Dealer, batch_format: BatchFormat, steps: int, now: DealConditions) -> None:
    """`steps` is how many the caller would like."""
    spec = dealer.consumer.spec
    size = max(spec.window, spec.step_size) if spec.is_length_aware else spec.step_size * steps
    ready = rules.above_floor(dealer.queue, now.enqueues_waiting)
    # Others who are waiting get their share. If this is too little for a step, the next turn takes more.
    if (count := min(size - dealer.consumer.gathered, -(-ready // (1 + now.rivals)))) > 0:
        await dealer.gather(count)
    is_last = rules.is_sealed(dealer.queue, now.enqueues_waiting) and not dealer.queue.ready
    gathered = dealer.consumer.gathered
    is_due = is_last or gathered >= size or now.hurry or now.out_of_bytes or count < ready or not spec.is_length_aware
    if gathered and is_due:
        flush = spec.ending != "leave" if is_last else gathered >= max(size, MAX_WINDOW)
        is_stuck = now.out_of_bytes and count == ready and not is_last
        if await _deal_window(dealer, batch_format, flush, is_stuck):
            return  # If it only skipped records, the change brings another turn.
    more = min(rules.above_floor(dealer.queue, now.enqueues_waiting), max(size, gathered // 4))
    if gathered >= size and more:
        await dealer.gather(more)  # The window is too small for one step, and must grow.
    if is_last:
        await dealer.end_if_drained()


async def _deal_window(dealer: Dealer, batch_format: BatchFormat, flush: bool, is_stuck: bool) -> bool:
    lengths, consumer = await dealer.pool_lengths(), dealer.consumer
    command = _plan(dealer, batch_format, lengths, flush)
    # A token budget is only an upper bound, so a short step is better than a wait that no commit could end.
    if command is None and batch_format.budgets and is_stuck and consumer.first_step == consumer.next_step:
        command = _plan(dealer, batch_format, lengths, flush=consumer.gathered >= consumer.spec.world_size)
    if command is not None:
        await dealer.deal(command)
    return command is not None


def _plan(dealer: Dealer, batch_format: BatchFormat, lengths: Mapping[str, Ints], flush: bool) -> commands.Plan | None:
    consumer, spec = dealer.consumer, dealer.queue.spec
    random = np.random.default_rng([spec.seed % 2**64, spec.seed2 % 2**64, consumer.next_step])
    planned = plan(batch_format, consumer.spec, Window(consumer.gathered, lengths, consumer.carried, flush), random)
    if not planned.steps and not len(planned.too_long):
        return None
    records = np.concatenate([planned.too_long, *chain.from_iterable(planned.steps)])
    shares = [[len(batch) for batch in step] for step in planned.steps]
    return commands.Plan(consumer.name, records.tolist(), len(planned.too_long), shares)
