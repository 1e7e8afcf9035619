"""Decides a consumer's next steps, as the commands that deal them."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from batchfeed.batching.plan import Window, needs_planning, plan
from batchfeed.batching.recipe import Recipe
from batchfeed.core import commands, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.queue import QueueCore
from batchfeed.errors import OutOfRange, ProducerFailed
from batchfeed.schema.batch import MAX_WINDOW
from batchfeed.stores.base import Circumstances
from batchfeed.stores.slab import Slab


def deal(core: QueueCore, slab: Slab, consumer: Consumer, steps: int, now: Circumstances) -> Iterator[commands.Command]:
    """Each command must be applied before the next is asked for. `steps` is how many the caller would like."""
    recipe = Recipe(consumer.spec, slab.forms)
    try:
        if needs_planning(recipe, consumer.spec):
            yield from _deal_planned(core, slab, consumer, recipe, steps, now)
        else:
            yield from _deal_as_drawn(core, consumer, steps, now)
    except (OutOfRange, ProducerFailed):
        yield commands.End(consumer.name)


def _drawable(core: QueueCore, consumer: Consumer, count: int, or_fewer: bool, now: Circumstances) -> int:
    return rules.drawable(core, count, or_fewer=or_fewer, enqueues_waiting=now.enqueues_waiting, asker=consumer.name)


def _deal_as_drawn(core: QueueCore, consumer: Consumer, steps: int, now: Circumstances) -> Iterator[commands.Command]:
    size = consumer.spec.step_size
    if count := _drawable(core, consumer, size, consumer.spec.ending != "leave", now):
        yield commands.Deal(consumer.name, max(1, min(steps, count // size // (1 + now.rivals))), min(size, count))


def _deal_planned(
    core: QueueCore, slab: Slab, consumer: Consumer, recipe: Recipe, steps: int, now: Circumstances
) -> Iterator[commands.Command]:
    spec = consumer.spec
    size = max(spec.window, spec.step_size) if spec.is_length_aware else spec.step_size * steps
    ready = rules.above_floor(core, now.enqueues_waiting)
    # Others who are waiting get their share. If this is too little for a step, the next turn takes more.
    if (count := min(size - len(consumer.pool), -(-ready // (1 + now.rivals)))) > 0:
        yield commands.Gather(consumer.name, count)
    is_last = rules.is_sealed(core, now.enqueues_waiting) and not len(core.order)
    is_full = len(consumer.pool) >= size
    is_due = is_last or is_full or now.hurry or now.out_of_bytes or count < ready or not spec.is_length_aware
    if len(consumer.pool) and is_due:
        flush = spec.ending != "leave" if is_last else len(consumer.pool) >= max(size, MAX_WINDOW)
        command = _plan(core, slab, consumer, recipe, flush)
        # A token budget is only an upper bound, so a short step is better than a wait that no commit could end.
        if command is None and recipe.budgets and now.out_of_bytes and not consumer.steps and count == ready:
            command = _plan(core, slab, consumer, recipe, flush=len(consumer.pool) >= spec.world_size and not is_last)
        if command is not None:
            yield command
            return  # If it only skipped records, the change brings another turn.
    if is_full and (more := min(rules.above_floor(core, now.enqueues_waiting), max(size, len(consumer.pool) // 4))):
        yield commands.Gather(consumer.name, more)  # The window is too small for one step, and must grow.
    if is_last:
        _drawable(core, consumer, 1, True, now)  # Raises the end, unless records may yet come back.


def _plan(core: QueueCore, slab: Slab, consumer: Consumer, recipe: Recipe, flush: bool) -> commands.Plan | None:
    window = Window(len(consumer.pool), slab.lengths(consumer.pool), consumer.carried, flush)
    random = np.random.default_rng([core.spec.seed % 2**64, core.spec.seed2 % 2**64, consumer.next_step])
    planned = plan(recipe, consumer.spec, window, random)
    if not planned.steps and not len(planned.too_long):
        return None
    records = np.concatenate([planned.too_long, *chain.from_iterable(planned.steps)])
    shares = [[len(batch) for batch in step] for step in planned.steps]
    return commands.Plan(consumer.name, records.tolist(), len(planned.too_long), shares)
