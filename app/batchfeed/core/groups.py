"""A queue's groups and the keys that it has had. A group is a run of ids, so records' entries say nothing of it."""

from array import array
from collections import OrderedDict
from typing import Any, Literal

import numpy as np

from batchfeed.records.groups import Group
from batchfeed.records.rows import Ints

MAX_PAST_KEYS = 100_000
_GROUP_BYTES = 768  # About the memory of a live group's key and numbers, and of its part of a shuffle.
_PAST_KEY_BYTES = 384
_PAST_KEYS_SHARE = 1 / 32  # Of a memory limit. No trainer can free past keys, so they must leave room for records.

Ending = Literal["stored", "discarded", "expired", "overdue", "late"]
# How a key ended, and what a further group with it gets. With None, that is skipped. With a number, the key is that
# of a worker's own ticket, and only a resend of the records with that checksum is skipped.
Outcome = tuple[Ending, int | None]


class Groups:
    def __init__(self) -> None:
        self.stored = 0  # Over the life of the queue.
        self.most_past_keys = MAX_PAST_KEYS
        self._live: dict[int, Group] = {}  # By the id of their first record.
        self._firsts = array("q")  # Those ids in order, with some of groups that are gone.
        self._live_keys: dict[str, Outcome] = {}
        self._past_keys: OrderedDict[str, Outcome] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    @property
    def nbytes(self) -> int:
        return len(self._live) * _GROUP_BYTES + len(self._past_keys) * _PAST_KEY_BYTES

    def fit_past_keys_to(self, memory_limit: int) -> None:
        self.most_past_keys = min(MAX_PAST_KEYS, int(memory_limit * _PAST_KEYS_SHARE) // _PAST_KEY_BYTES)

    def outcome(self, key: str) -> Outcome | None:
        return self._live_keys.get(key) or self._past_keys.get(key)

    def add(self, first_id: int, count: int, key: str, version: int, checksum: int | None) -> None:
        self._live[first_id] = Group(first_id, count, self.stored, version, key)
        self._firsts.append(first_id)
        self._live_keys[key] = "stored", checksum
        self.stored += 1

    def remember(self, key: str, outcome: Outcome) -> None:
        self._past_keys[key] = outcome
        if len(self._past_keys) > self.most_past_keys:
            self._past_keys.popitem(last=False)

    def firsts_of(self, ids: Ints) -> Ints:
        """For each live record, the id of its group's first."""
        firsts = np.frombuffer(self._firsts, np.int64)
        return firsts[np.searchsorted(firsts, ids, "right") - 1]

    def of(self, ids: Ints) -> list[Group]:
        """The groups that have any of these live records, in the order in which they came."""
        return [self._live[first] for first in sorted(set(self.firsts_of(ids).tolist()))]

    def remove(self, ids: Ints) -> None:
        for group in self.of(ids):
            del self._live[group.first_id]
            self.remember(group.key, self._live_keys.pop(group.key))
        if len(self._firsts) > 2 * len(self._live):
            self._firsts = array("q", self._live)

    def snapshot(self) -> dict[str, Any]:
        live = [(*group, self._live_keys[group.key][1]) for group in self._live.values()]
        return {"stored": self.stored, "live": live, "past": self._past_keys}

    def restore(self, state: dict[str, Any]) -> None:
        self.stored = state["stored"]
        for *fields, checksum in state["live"]:
            group = Group(*fields)
            self._live[group.first_id], self._live_keys[group.key] = group, ("stored", checksum)
        self._firsts = array("q", self._live)
        for key, (how, checksum) in state["past"].items():
            self.remember(key, (how, checksum))
