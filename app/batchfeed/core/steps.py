"""A row of steps with their records. A queue may hold millions of steps, so none has an object of its own."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchfeed.core.index import RecordIndex
from batchfeed.core.slots import NO_SLOTS, SlotList
from batchfeed.records.rows import Ints


class Run(NamedTuple):
    """Consecutive steps that are alike. The order of the fields is part of the stored format."""

    size: int
    # The number of records for each rank. A step of records that are too long has none: every rank gets them all,
    # so that every rank meets the same error.
    shares: tuple[int, ...]
    steps: int = 1
    epoch: int = 0
    generation: int = 0  # The consumer's, when they were dealt.

    def share_of(self, rank: int, slots: NDArray[Any]) -> NDArray[Any]:
        """One rank's part of the slots of some of these steps, with a row for each step."""
        if len(self.shares) < 2:
            return slots
        start = sum(self.shares[:rank])
        return slots[:, start : start + self.shares[rank]]

    def with_steps(self, steps: int) -> "Run":
        return _run(self.size, self.shares, steps, self.epoch, self.generation)


_run = lru_cache(1024)(Run)  # Planned steps change their shape often, but have few shapes.


class Share(NamedTuple):
    """One rank's part of consecutive steps."""

    counts: list[int]
    slots: Ints
    epochs: list[int]


class StepList:
    def __init__(self, index: RecordIndex) -> None:
        self.runs: deque[Run] = deque()
        self.slots = SlotList()
        self.count = self.nbytes = 0
        self._index = index

    def add(self, runs: Iterable[Run], slots: Ints = NO_SLOTS) -> None:
        for run in runs:
            self.count += (steps := run.steps)
            if self.runs and (last := self.runs[-1])[:2] == run[:2] and last[3:] == run[3:]:
                steps += self.runs.pop().steps
            self.runs.append(run.with_steps(steps))
        self.add_slots(slots)

    def add_slots(self, slots: Ints) -> None:
        self.slots.append(slots)
        self.nbytes += self._index.weigh(slots)

    def drop(self, steps: int, *, last: bool = False) -> tuple[Sequence[Run], Ints]:
        """Take the first steps, or the last ones. They come in their order."""
        self.count -= steps
        runs: list[Run] = []
        while steps:
            run = self.runs.pop() if last else self.runs.popleft()
            if run.steps > steps:
                (self.runs.append if last else self.runs.appendleft)(run.with_steps(run.steps - steps))
                run = run.with_steps(steps)
            runs.append(run)
            steps -= run.steps
        count = sum(run.steps * run.size for run in runs)
        slots = (self.slots.view[len(self.slots) - count :] if last else self.slots.view[:count]).copy()
        self.slots.drop(first=0 if last else count, last=count if last else 0)
        self.nbytes -= self._index.weigh(slots)
        return runs[::-1] if last else runs, slots

    def generation_of(self, step: int) -> int:
        for run in self.runs:
            if (step := step - run.steps) < 0:
                return run.generation
        raise IndexError(step)

    def from_step(self, step: int) -> tuple[list[int], Ints]:
        """The sizes of the steps from `step` on, and their slots."""
        sizes: list[int] = []
        for run in reversed(self.runs):
            if not (missing := self.count - step - len(sizes)):
                break
            sizes += [run.size] * min(run.steps, missing)
        return sizes[::-1], self.slots.view[len(self.slots) - sum(sizes) :]

    def share(self, step: int, count: int, rank: int, most_records: int) -> Share:
        """A rank's share of up to `count` steps from `step` on. Only the first may bring it above `most_records`.

        A step's epoch is that in which it was dealt, plus the one that its first record was sent in.
        """
        later, first, start = [], self.count, len(self.slots)
        for run in reversed(self.runs):  # The steps that are asked for are usually the latest.
            if first <= step:
                break
            later.append(run)
            first, start = first - run.steps, start - run.steps * run.size
        counts: list[int] = []
        epochs: list[int] = []
        shares, skipped, sent_in = [NO_SLOTS], step - first, self._index.entries["epoch"]
        for run in reversed(later):
            stop = start + run.steps * run.size
            whole = self.slots.view[start:stop].reshape(run.steps, run.size)[skipped:]
            own = run.share_of(rank, whole)
            fitting = most_records // size if (size := own.shape[1]) else count
            steps = min(len(own), count - len(counts), max(fitting, int(not counts)))
            counts += [size] * steps
            epochs += (sent_in[whole[:steps, 0]] + run.epoch).tolist() if run.size else [run.epoch] * steps
            shares.append(own[:steps].ravel())
            if steps < len(own) or (most_records := most_records - steps * size) < 0:
                break
            start, skipped = stop, 0
        return Share(counts, np.concatenate(shares), epochs)

    def remove(self, lost: Ints) -> int:
        """Take records out of their steps, which keep their numbers. Gives how many there were."""
        if not (count := int(np.isin(self.slots.view, lost).sum())):
            return 0
        for _ in range(self.count):
            (run,), slots = self.drop(1)
            is_kept = ~np.isin(slots, lost)
            shares = tuple(int(run.share_of(rank, is_kept[None]).sum()) for rank in range(len(run.shares)))
            self.add([run._replace(size=int(is_kept.sum()), shares=shares)], slots[is_kept])
        return count
