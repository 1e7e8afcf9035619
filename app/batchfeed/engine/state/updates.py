"""Deals a consumer's next updates, and says which update and groups a dealt step belongs to."""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.updates import plan_update
from batchfeed.core import commands, group_choice, rules
from batchfeed.core.consumers import Consumer
from batchfeed.core.entries import EntryFormat
from batchfeed.core.subscription import Subscription
from batchfeed.errors import Stalled, TooLarge
from batchfeed.records.groups import UpdateStep
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.base import brief
from batchfeed.schema.queue import record_limit

# A fetch gets further updates only until it has looked at this many records, since others wait meanwhile.
_MOST_LOOKED_AT = 2**12


class UpdateConditions(NamedTuple):
    is_sealed: bool
    is_awaited: bool  # The trainer is waiting, and not only prefetching.
    default_floor: int
    next_enqueue: int  # The records of the first enqueue that waits for room.


class UpdateDealer:
    def __init__(
        self,
        core: Subscription,
        entry_format: EntryFormat,
        apply: Callable[[commands.Command], None],
        consumer: Consumer,
        batch_format: BatchFormat,
    ) -> None:
        self._core, self._entry_format, self._apply = core, entry_format, apply
        self._consumer, self._batch_format = consumer, batch_format

    def deal(self, steps: int, now: UpdateConditions) -> bool:
        """Whole updates, until they make about that many steps. False if not even one could be dealt."""
        consumer, looked_at = self._consumer, 0
        first_step = consumer.next_step
        while consumer.next_step < first_step + steps and looked_at < _MOST_LOOKED_AT:
            is_first = consumer.next_step == first_step
            if (choice := self._choose(now._replace(is_awaited=now.is_awaited and is_first))) is None:
                break
            try:
                self._apply(self._plan(choice))
            except TooLarge:
                if is_first:
                    raise
                break
            looked_at += choice.looked_at
        if consumer.next_step == first_step:
            self._check_room_suffices(now)
        return consumer.next_step > first_step

    def _choose(self, now: UpdateConditions) -> group_choice.Choice | None:
        core, spec, gate = self._core, self._consumer.spec, self._core.source.gate
        assert spec.groups is not None
        if gate is not None:
            if gate.has_stale:
                self._apply(commands.DropStale(group_choice.stale_groups(core, gate).places.tolist()))
            if not now.is_sealed and not gate.can_deal(now.is_awaited):
                return None
        least = 1 if now.is_sealed and spec.ending != "leave" else spec.groups
        if core.ready < least or len((choice := group_choice.next_groups(core, spec.groups)).groups) < least:
            return None
        # The default floor gives way to an enqueue that waits, which might otherwise wait for it.
        available = rules.above_floor(core, not now.is_sealed, 0 if now.next_enqueue else now.default_floor)
        return choice if len(choice.places) <= available else None

    def _check_room_suffices(self, now: UpdateConditions) -> None:
        core = self._core
        if now.next_enqueue and core.ready + now.next_enqueue > (capacity := record_limit(core.spec)):
            raise Stalled(
                f"an update of {self._consumer.spec.groups} groups can never fill: {core.ready} records are ready, "
                f"with min_after_dequeue={core.spec.stated_floor}, and the next group's {now.next_enqueue} do not fit "
                f"the capacity of {capacity}; ask for fewer groups, or raise capacity"
            )

    def _plan(self, choice: group_choice.Choice) -> commands.DealUpdate:
        consumer = self._consumer
        entries = self._core.source.index.get(self._core.epochs.order.slots.view[choice.places])
        sizes = np.array([group.size for group in choice.groups], np.int64)
        planned = plan_update(self._batch_format, consumer.spec, sizes, self._entry_format.first_lengths(entries))
        if len(ids := entries["id"][planned.too_long]):
            keys = [group.key for group in self._core.source.groups.of(ids)]
            raise TooLarge(
                f"records {brief(ids.tolist())} of groups {brief(keys)} are longer than a batch allows, "
                f"{self._batch_format.limits}, so their update is not dealt. Allow more, or set too_long='truncate' "
                "(a named consumer changes by resuming from a state)",
                ids=ids.tolist(),
            )
        places = choice.places[np.concatenate(list(chain.from_iterable(planned.steps)))]
        assert len(places) == len(choice.places), "the plan has left a part of a group out"
        shares = [list(map(len, step)) for step in planned.steps]
        return commands.DealUpdate(consumer.name, places.tolist(), shares, planned.totals)


def describe_steps(
    core: Subscription, consumer: Consumer, first_step: int, counts: Sequence[int], ids: Ints
) -> list[UpdateStep]:
    """`ids` are one rank's records of consecutive steps, which have `counts` each."""
    described = []
    for step, (start, stop) in enumerate(pairwise(offsets_of(np.array(counts, np.int64)).tolist()), first_step):
        update = consumer.updates.at(step)
        assert update is not None
        groups = core.source.groups.of(ids[start:stop])
        described.append(UpdateStep(update.number, step + 1 == update.end_step, update.lengths, groups))
    return described
