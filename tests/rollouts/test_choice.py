"""The choice of an update's groups, in the core alone."""

from collections import Counter

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.core import commands
from batchfeed.core.entries import EntryFormat
from batchfeed.core.group_choice import next_groups
from batchfeed.core.groups import Groups
from batchfeed.core.queue import QueueCore


class Queue:
    def __init__(self, kind):
        spec = bf.QueueSpec(components=[bf.Component("priority", "int64")], kind=kind, seed=1, seed2=2)
        self.core = QueueCore(spec, EntryFormat(spec, np.dtype("<u8")))
        [self.subscription] = self.core.subscriptions.values()
        self.core.apply(commands.Open("job", {"groups": 1}))

    def add(self, *priorities):
        entries = np.zeros(len(priorities), self.core.entry_format.dtype)
        if self.core.spec.kind == "priority":
            entries["priority"] = priorities
        self.core.apply(commands.AppendGroup(len(entries), None, str(self.core.enqueued), 0, None), entries)

    def deal(self, count):
        choice, job = next_groups(self.subscription, count), self.subscription.consumers["job"]
        self.core.apply(commands.DealUpdate("job", choice.places.tolist(), [[len(choice.places)]], [0]))
        ids = [each for group in choice.groups for each in range(group.first_id, group.first_id + group.size)]
        assert self.core.index.ids[job.steps.slots.view].tolist() == ids
        self.core.apply(commands.AckAll("job", job.next_step))
        return [group.number for group in choice.groups]


@pytest.mark.parametrize("kind", ["fifo", "priority", "random_shuffle"])
def test_a_drain_gives_each_group_whole_and_reads_a_few_ids_for_each_record(kind, monkeypatch):
    queue, random = Queue(kind), np.random.default_rng(0)
    priorities = [random.integers(0, 50, random.integers(1, 9)) for _ in range(1500)]
    for own in priorities:
        queue.add(*own)
    read, firsts_of = [], Groups.firsts_of
    monkeypatch.setattr(Groups, "firsts_of", lambda self, ids: read.append(len(ids)) or firsts_of(self, ids))
    updates = [queue.deal(5) for _ in range(300)]
    assert sum(read) < 10 * queue.core.enqueued  # Reading all ready records for each update would make it 150.
    assert sorted(number for update in updates for number in update) == list(range(1500))
    order = sorted(range(1500), key=lambda number: priorities[number][0] if kind == "priority" else 0)
    assert (updates == [sorted(order[start : start + 5]) for start in range(0, 1500, 5)]) == (kind != "random_shuffle")


def test_a_shuffle_favours_no_group_for_its_age_or_size():
    queue, ready, ages, sizes = Queue("random_shuffle"), [], Counter(), Counter()
    for number in range(1604):
        queue.add(*[0] * (1 + number % 2 * 7))
        ready.append(number)
        if len(ready) == 4:
            [drawn] = queue.deal(1)
            ages[ready.index(drawn)] += 1
            sizes[drawn % 2] += number - drawn
            ready.remove(drawn)
    assert all(330 < ages[place] < 470 for place in range(4)), ages
    assert 0.8 < sizes[0] / sizes[1] < 1.25
