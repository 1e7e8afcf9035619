"""Cuts a window of records into steps. It sees only their lengths, and refers to them by their index in the window."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import numpy as np

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.packing import best_fit, spread
from batchfeed.records.rows import Ints
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.batch import ConsumerSpec

Step = list[Ints]  # One batch for each rank.
Sort = Callable[[Ints, Ints], Ints]  # Puts records in the order of a key.
_NONE: Ints = np.empty(0, np.int64)
# How far the jitter moves a record: in places, and as a share of the records that are sorted.
_LEAST_JITTER, _JITTER_SHARE = 16, 1 / 256
_PAIRS_JITTER = 32  # Two records meet again by chance far more often than three or more do.


def even_shares(count: int, world_size: int) -> list[int]:
    each, extra = divmod(count, world_size)
    return [each + (rank < extra) for rank in range(world_size)]


def needs_planning(batch_format: BatchFormat, spec: ConsumerSpec) -> bool:
    return spec.is_length_aware or bool(batch_format.limits and spec.too_long != "truncate")


@dataclass
class Plan:
    """Records that are in no step and not too long are left over, and come first in the next window."""

    steps: list[Step]
    too_long: Ints
    tables: Sequence[list[list[int]]] = ()  # For each step that has a piece of a split record: see `StepTable`.


@dataclass
class Window:
    """The first `carried` records were left over by the last plan. With `flush`, this plan may leave none over."""

    count: int
    lengths: Mapping[str, Ints]
    carried: int = 0
    flush: bool = False
    epochs: Ints | None = None  # Of each record, unless all are in the first.
    ended: Collection[int] = ()  # Epochs of which no more records are expected.
    is_stuck: bool = False  # No more records can come until some are dealt.


def plan(batch_format: BatchFormat, spec: ConsumerSpec, window: Window, random: np.random.Generator) -> Plan:
    """Each epoch is planned by itself: copies of a record are equally long, so a sort would put them side by side."""
    delivered = batch_format.delivered_lengths(window.lengths)
    over = batch_format.too_long(delivered, window.count) & (spec.too_long != "truncate")
    lengths = {name: np.minimum(own, batch_format.limits.get(name, MAX_RECORDS)) for name, own in delivered.items()}

    least_jitter = _PAIRS_JITTER if spec.batch_size == 2 else _LEAST_JITTER

    def steps_of(records: Ints, epoch: int, flush: bool) -> list[Step]:
        """They are planned as a window of their own, so that the work does not grow with the whole window's size."""
        sort, places = partial(_sorted, jitter=random if epoch else None, least=least_jitter), np.arange(len(records))
        own = {name: each[records] for name, each in lengths.items()}
        if batch_format.packed:
            carried = int(np.searchsorted(records, window.carried))
            full, last = _packed_steps(batch_format, spec, places, own, sort, carried, flush)
        elif batch_format.buckets:
            full, last = _bucket_steps(batch_format, spec, places, own, sort, flush), []
        elif batch_format.budgets:
            full, last = _budget_steps(batch_format, spec, places, own, sort, flush), []
        else:
            key = own[batch_format.group_by] if batch_format.group_by else None
            full, last = _sized_steps(spec, places, key, sort, flush)
        steps = (_shuffled(full, spec.world_size, random) if spec.is_length_aware else full) + last
        return steps if len(records) == window.count else [[records[batch] for batch in step] for step in steps]

    steps: list[Step] = []
    remainders, may_wait = [_NONE], False
    for epoch, records in _by_epoch(np.flatnonzero(~over), window.epochs):
        has_ended = epoch in window.ended
        if may_wait and not has_ended:
            continue
        steps += (own := steps_of(records, epoch, window.flush or (has_ended and spec.ending != "leave")))
        # A sort of the next epoch's first few records would pad much, so they wait for the next window.
        may_wait |= has_ended and bool(own) and not window.flush and not batch_format.packed
        if has_ended and spec.ending == "leave":
            remainders.append(np.setdiff1d(records, np.concatenate([_NONE, *chain.from_iterable(own)]), True))
    # What `last="leave"` leaves of each epoch would pile up for ever, so in the end it makes whole steps together.
    if len(rest := np.sort(np.concatenate(remainders))) > (0 if window.is_stuck else spec.window // 2):
        steps += steps_of(rest, 0, False)
    return Plan(steps, np.flatnonzero(over))


def _by_epoch(records: Ints, epochs: Ints | None) -> list[tuple[int, Ints]]:
    if not len(records) or epochs is None:
        return [(0, records)] if len(records) else []
    records = records[np.argsort(epochs[records], kind="stable")]
    return [(epochs.item(own[0]), own) for own in np.split(records, np.flatnonzero(np.diff(epochs[records])) + 1)]


def _sorted(records: Ints, key: Ints, jitter: np.random.Generator | None, least: int) -> Ints:
    """With `jitter`, each record then moves by a few places. An exact sort would give every epoch the same batches."""
    records, count = records[np.argsort(key[records], kind="stable")], len(records)
    if jitter is None:
        return records
    places = np.arange(count) + jitter.random(count) * max(least, count * _JITTER_SHARE)
    return records[np.argsort(places, kind="stable")]


def _shuffled(steps: list[Step], world_size: int, random: np.random.Generator) -> list[Step]:
    """A step's batches are sorted by cost. Each step is rotated, so that no rank always gets the costliest batch."""
    turns = random.integers(world_size, size=len(steps)).tolist()
    shuffled = [steps[index] for index in random.permutation(len(steps))]
    return [step[turn:] + step[:turn] for step, turn in zip(shuffled, turns, strict=True)]


def _cut(records: Ints, sizes: list[int]) -> list[Ints]:
    return [records[start:stop] for start, stop in pairwise(np.cumsum([0, *sizes]).tolist())]


def _grouped(batches: list[Ints], world_size: int) -> list[Step]:
    return [batches[start : start + world_size] for start in range(0, len(batches), world_size)]


def _sized_steps(
    spec: ConsumerSpec, records: Ints, key: Ints | None, sort: Sort, flush: bool
) -> tuple[list[Step], list[Step]]:
    whole = len(records) - len(records) % spec.step_size
    records = records if flush else records[:whole]
    if key is not None:
        records = sort(records, key)
    full = _grouped(list(records[:whole].reshape(-1, spec.step_size // spec.world_size)), spec.world_size)
    rest = records[whole:]
    return full, [_cut(rest, even_shares(len(rest), spec.world_size))] if len(rest) else []


def _budget_steps(
    batch_format: BatchFormat, spec: ConsumerSpec, records: Ints, lengths: Mapping[str, Ints], sort: Sort, flush: bool
) -> list[Step]:
    budgets, length_options = batch_format.budgets, batch_format.length_options
    key = batch_format.group_by or next(iter(budgets))
    widths = {name: np.maximum(length_options[name].padded(lengths[name]), 1) for name in budgets}
    # For each record, the most rows that a batch which holds it can have.
    rows = np.minimum.reduce([budget // widths[name] for name, budget in budgets.items()])
    rows = np.minimum(rows, spec.batch_size or MAX_RECORDS)
    batches = _batches_within(rows, sort(records, -lengths[key]), spec.world_size, flush)
    if spec.world_size > 1:
        cost = sum(widths.values(), start=np.zeros_like(rows))
        batches.sort(key=lambda batch: -len(batch) * int(cost[batch].max(initial=0)))
    return _grouped(batches, spec.world_size)


def _bucket_steps(
    batch_format: BatchFormat, spec: ConsumerSpec, records: Ints, lengths: Mapping[str, Ints], sort: Sort, flush: bool
) -> list[Step]:
    """A step is planned as one large batch, since all its ranks get the same bucket."""
    longest, ranks = batch_format.longest(lengths), spec.world_size
    rows = batch_format.rows_in(batch_format.bucket_of(longest)) * ranks
    key = lengths[batch_format.group_by] if batch_format.group_by else longest
    return [
        [step[rank::ranks] for rank in range(ranks)] for step in _batches_within(rows, sort(records, -key), 1, flush)
    ]


def _batches_within(rows: Ints, longest_first: Ints, multiple: int, flush: bool) -> list[Ints]:
    """A number of batches that is a `multiple`, none of them larger than the `rows` of any of its records."""
    sizes = _batch_sizes(rows[longest_first])
    if not flush:
        complete = len(sizes) - (sizes[-1] < rows[longest_first[-sizes[-1] :]].min())
        wanted = complete - complete % multiple
        if not wanted:
            return []
        # Leave the newest records over, and as few of them as it takes for the batches to make whole steps.
        stop = _longest_prefix(rows, longest_first, wanted, len(sizes))
        longest_first = longest_first[longest_first < stop]
        sizes = _batch_sizes(rows[longest_first])
    while len(sizes) % multiple:
        largest = sizes.index(max(sizes))
        sizes[largest : largest + 1] = even_shares(sizes[largest], 2)
    return _cut(longest_first, sizes)


def _batch_sizes(rows: Ints) -> list[int]:
    """Cut records, in this order, into batches that are each as large as all their records allow."""
    first_is_tightest = bool((rows[1:] >= rows[:-1]).all())
    sizes, start, count = [], 0, len(rows)
    while start < count:
        size = rows.item(start)
        if not first_is_tightest:
            allowed = np.minimum.accumulate(rows[start : start + size])
            size = int((allowed > np.arange(len(allowed))).sum())
        sizes.append(size)
        start += size
    if sizes:
        sizes[-1] -= start - count
    return sizes


def _longest_prefix(rows: Ints, order: Ints, wanted: int, batches: int) -> int:
    """The longest start of the window that makes at most `wanted` batches. The whole window makes `batches`."""

    def too_many(stop: int) -> bool:
        return len(_batch_sizes(rows[order[order < stop]])) > wanted

    end = len(rows)
    start = max(0, end - 2 * (batches - wanted + 1) * end // batches)
    return bisect_left(range(end + 1), True, 0 if too_many(start) else start, key=too_many) - 1


def _packed_steps(
    batch_format: BatchFormat,
    spec: ConsumerSpec,
    records: Ints,
    lengths: Mapping[str, Ints],
    sort: Sort,
    carried: int,
    flush: bool,
) -> tuple[list[Step], list[Step]]:
    sizes = np.stack([lengths[name] for name in batch_format.packed], axis=1)
    widths = list(batch_format.packed.values())
    rows_needed = (np.cumsum(sizes[records], axis=0) / widths).max(axis=1)
    batch_size, max_records = spec.step_size // spec.world_size, spec.max_records
    if max_records:
        rows_needed = np.maximum(rows_needed, np.arange(1, len(records) + 1) * batch_size / max_records)
    row_count = len(records) if flush else int(rows_needed[-1]) // spec.step_size * spec.step_size
    if not row_count:
        return [], []
    # Carried records go in first, then enough records to fill the rows, longest first. The newest only fill gaps.
    carried = 0 if flush else carried
    chosen = records[carried : max(carried, int(np.searchsorted(rows_needed, row_count, "right")))]
    longest_first = sort(chosen, -sizes[:, 0])
    order = np.concatenate([records[:carried], longest_first, records[carried + len(chosen) :]])
    rows = [order[row] for row in best_fit(sizes[order].tolist(), widths, row_count, max_records)]
    if max_records:
        step_count = (
            math.ceil(max(len(rows), rows_needed[-1]) / spec.step_size) if flush else row_count // spec.step_size
        )
        batches = [np.concatenate([_NONE, *own]) for own in spread(rows, step_count * spec.world_size, batch_size)]
        # A batch that has too many all the same leaves its newest over.
        batches = [batch[batch <= np.sort(batch)[:max_records].max(initial=0)] for batch in batches]
        rest = np.setdiff1d(records, np.concatenate(batches), True) if flush else _NONE
        last = _packed_steps(batch_format, spec, rest, lengths, sort, 0, True) if len(rest) else ()
        return _grouped(batches, spec.world_size), list(chain.from_iterable(last))
    # The rows opened last are the emptiest, so a flush keeps them out of the shuffle even if they make a whole step.
    whole = (len(rows) - flush) // spec.step_size * spec.step_size
    shares = [batch_size] * (whole // spec.step_size * spec.world_size)
    if flush and whole < len(rows):
        shares += even_shares(len(rows) - whole, spec.world_size)
    spans = pairwise(np.cumsum([0, *shares]).tolist())
    steps = _grouped([np.concatenate([_NONE, *rows[start:stop]]) for start, stop in spans], spec.world_size)
    return steps[: whole // spec.step_size], steps[whole // spec.step_size :]
