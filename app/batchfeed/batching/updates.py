"""Shares an update's groups among the ranks, and cuts each rank's share into equally many batches."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from batchfeed.batching.balance import balance
from batchfeed.batching.batch_format import BatchFormat
from batchfeed.batching.plan import Step, Window, plan
from batchfeed.batching.too_long import NO_IDS
from batchfeed.records.rows import Ints, offsets_of
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.batch import ConsumerSpec


@dataclass
class UpdatePlan:
    """If any records are too long, there are no steps."""

    steps: list[Step]
    too_long: Ints
    totals: list[int]  # For each component, the sum of the records' lengths as delivered. A fixed one's length is 1.


def plan_update(batch_format: BatchFormat, spec: ConsumerSpec, sizes: Ints, stored: Mapping[str, Ints]) -> UpdatePlan:
    """The records lie group after group. `sizes` counts each group's, and `stored` has their lengths."""
    count, delivered = int(sizes.sum()), batch_format.delivered_lengths(stored)
    if spec.too_long != "truncate" and (over := batch_format.too_long(delivered, count)).any():
        return UpdatePlan([], np.flatnonzero(over), [])
    lengths = {name: np.minimum(own, batch_format.limits.get(name, MAX_RECORDS)) for name, own in delivered.items()}
    counted = [batch_format.group_by] if batch_format.group_by else [*batch_format.budgets, *batch_format.packed]
    tokens = sum((lengths[name] for name in counted or lengths), start=np.full(count, int(not lengths)))
    ranks = np.repeat(balance(np.add.reduceat(tokens, offsets_of(sizes)[:-1]), spec.world_size), sizes)
    # All ranks have the same bucket in a step, so each bucket's records get steps of their own.
    buckets = batch_format.bucket_of(batch_format.longest(lengths)) if spec.buckets else np.zeros(count)
    steps: list[Step] = []
    for records in (np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)):
        bounds = offsets_of(np.bincount(ranks[records], minlength=spec.world_size))[1:-1]
        shares = np.split(records[np.argsort(ranks[records], kind="stable")], bounds)
        steps += _steps([_batches(batch_format, spec, share, stored) for share in shares], tokens)
    totals = [
        int((lengths.get(name, stored[name])).sum()) if name in stored else count for name in batch_format.components
    ]
    return UpdatePlan(steps, NO_IDS, totals)


def _steps(shares: list[list[Ints]], tokens: Ints) -> list[Step]:
    """A rank with fewer batches than others halves its largest. The costliest come first, so that ranks keep pace."""
    count = max(map(len, shares))
    for batches in shares:
        while len(batches) < count:
            batches += np.array_split(batches.pop(int(np.argmax(list(map(len, batches))))), 2)
        batches.sort(key=lambda batch: -int(tokens[batch].sum()))
    return [list(step) for step in zip(*shares, strict=True)]


def _batches(batch_format: BatchFormat, spec: ConsumerSpec, records: Ints, stored: Mapping[str, Ints]) -> list[Ints]:
    if not len(records) or not (spec.batch_size or spec.max_tokens):
        return [records]
    window = Window(len(records), {name: own[records] for name, own in stored.items()}, flush=True)
    planned = plan(batch_format, spec.model_copy(update={"world_size": 1}), window, np.random.default_rng(0))
    return [records[batch] for (batch,) in planned.steps]
