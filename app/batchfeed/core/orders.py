"""The orders in which ready records come out. They hold slots of the index."""

import heapq
from abc import ABC, abstractmethod
from bisect import bisect, bisect_left

import numpy as np

from batchfeed.core.index import RecordIndex
from batchfeed.core.philox import Philox
from batchfeed.core.slots import SlotList
from batchfeed.kernels.draw import draw
from batchfeed.kernels.heaps import pop_heap, push_heap
from batchfeed.records.rows import Ints
from batchfeed.schema.queue import QueueSpec


class Order(ABC):
    def __init__(self) -> None:
        self.slots = SlotList()  # Adding these to an empty order gives this one again.
        self.repeats = 0  # How many of the first slots a shuffle gives as they lie, before it draws again.

    def __len__(self) -> int:
        return len(self.slots)

    def add(self, slots: Ints) -> None:
        self.slots.append(slots)

    @abstractmethod
    def take(self, count: int) -> Ints: ...

    def put_back(self, slots: Ints) -> None:
        self.add(slots)

    def repeat(self, slots: Ints) -> None:
        """Put back records that were taken, so that they come out as they did."""
        self.put_back(slots)

    def take_at(self, places: Ints) -> Ints:
        """Take the records at these places of `slots`."""
        front = self.slots.view[: int(places.max()) + 1]
        taken, rest = front[places], np.delete(front, places)
        front[len(taken) :] = rest
        self.slots.drop(first=len(taken))
        return taken

    def remove(self, lost: Ints) -> int:
        """Gives how many of them it had."""
        is_lost = np.isin(self.slots.view, lost)
        if count := int(is_lost.sum()):
            rest = self.slots.view[~is_lost]
            self.repeats -= int(is_lost[: self.repeats].sum())
            self.slots.drop(last=len(self))
            self.add(rest)
        return count

    @property
    def in_last_epoch(self) -> int:
        """How many records it would give from the start of the last epoch that any was sent in."""
        return len(self)

    def peek(self, count: int) -> Ints:
        """Up to `count` slots, changing nothing."""
        slots: Ints = self.slots.view[self.first_places(count)]
        return slots

    def first_places(self, count: int) -> Ints:
        """Where `slots` has the records that a peek shows."""
        return np.arange(min(count, len(self)))


def order_for(spec: QueueSpec, index: RecordIndex, random: Philox) -> Order:
    if spec.kind == "random_shuffle":
        return EpochOrder(index, random) if spec.shuffle_records else RandomOrder(random)
    return PriorityOrder(index) if spec.kind == "priority" else ArrivalOrder(index)


class ArrivalOrder(Order):
    """Lowest id first. Records that are put back go before those that arrived after them."""

    def __init__(self, index: RecordIndex) -> None:
        super().__init__()
        self._index = index

    def take(self, count: int) -> Ints:
        taken = self.slots.view[:count].copy()
        self.slots.drop(first=count)
        return taken

    def put_back(self, slots: Ints) -> None:
        ids = self._index.ids
        earlier = bisect(self.slots.view.data, int(ids[slots].max(initial=-1)), key=ids.item)
        front = np.concatenate([self.peek(earlier), slots])
        self.slots.replace_first(earlier, front[np.argsort(ids[front], kind="stable")])


class Shuffle(Order):
    """Repeated records use no random sample and move no other, so the draws after them are as they would have been."""

    def take(self, count: int) -> Ints:
        if not self.repeats:
            return self._draw(count)
        first = self.peek(min(count, self.repeats))
        self.slots.drop(first=len(first))
        self.repeats -= len(first)
        return first if len(first) == count else np.concatenate([first, self._draw(count - len(first))])

    def take_at(self, places: Ints) -> Ints:
        """The last records move into their places, so the cost does not depend on how many stay."""
        slots, left = self.slots.view, len(self) - len(places)
        taken = slots[places]
        slots[places[places < left]] = np.delete(slots[left:], places[places >= left] - left)
        self.slots.drop(last=len(places))
        return taken

    @abstractmethod
    def _draw(self, count: int) -> Ints: ...


class RandomOrder(Shuffle):
    """TensorFlow's draw, bit for bit: one sample picks a record, and the last record moves into its place."""

    def __init__(self, random: Philox) -> None:
        super().__init__()
        self._random = random

    def repeat(self, slots: Ints) -> None:
        self.slots.replace_first(0, slots)
        self.repeats += len(slots)

    def _draw(self, count: int) -> Ints:
        taken = np.empty(count, np.int64)
        draw(self.slots.view, self._random.take(count), taken)
        self.slots.drop(last=count)
        return taken


class EpochOrder(Shuffle):
    """A random draw among the records that were sent in the earliest epoch. The slots are sorted by epoch."""

    def __init__(self, index: RecordIndex, random: Philox) -> None:
        super().__init__()
        self._index, self._random = index, random

    def _before(self, epoch: int) -> int:
        return bisect_left(self.slots.view.data, epoch, key=self._index.entries["epoch"].item)

    def _sorted(self, *lists: Ints) -> Ints:
        slots = np.concatenate(lists)
        return slots[np.argsort(self._index.entries["epoch"][slots], kind="stable")]

    def add(self, slots: Ints) -> None:
        if len(slots):
            later = self.slots.view[self._before(int(self._index.entries["epoch"][slots].min()) + 1) :].copy()
            self.slots.drop(last=len(later))
            self.slots.append(self._sorted(later, slots))

    def put_back(self, slots: Ints) -> None:
        earlier = self._before(int(self._index.entries["epoch"][slots].max(initial=0)))
        self.slots.replace_first(earlier, self._sorted(self.peek(earlier), slots))

    def repeat(self, slots: Ints) -> None:
        self.put_back(slots)  # That puts them first in their epoch.
        self.repeats += len(slots)

    def _draw(self, count: int) -> Ints:
        taken, done = np.empty(count, np.int64), 0
        while done < count:
            size = self._before(self._index.entries["epoch"].item(self.slots.view[0]) + 1)
            part = min(count - done, size)
            self._draw_from_first(size, taken[done : done + part])
            done += part
        return taken

    def _draw_from_first(self, size: int, taken: Ints) -> None:
        """The first record moves into each drawn one's place, so no other epoch moves, however the draws are split."""
        turns = np.arange(len(taken))
        picks = turns + self._random.take(len(taken)) % (size - turns)
        # `draw` fills from the end, so it is given the places that are touched, backwards.
        places, numbers = np.unique(-np.concatenate([picks, turns]), return_inverse=True)
        touched = self.slots.view[-places]
        draw(touched, numbers[: len(taken)], taken)
        self.slots.view[-places] = touched
        self.slots.drop(first=len(taken))

    @property
    def in_last_epoch(self) -> int:
        return len(self) and len(self) - self._before(self._index.entries["epoch"].item(self.slots.view[-1]))


class PriorityOrder(Order):
    """Smallest priority first, then lowest id. The slots form a binary heap, whose keys stay in the index."""

    def __init__(self, index: RecordIndex) -> None:
        super().__init__()
        self._index = index

    @property
    def _keys(self) -> tuple[Ints, Ints]:
        return self._index.entries["priority"], self._index.ids

    def add(self, slots: Ints) -> None:
        self.slots.append(slots)
        push_heap(self.slots.view, *self._keys, len(slots))

    def take(self, count: int) -> Ints:
        taken = np.empty(count, np.int64)
        pop_heap(self.slots.view, *self._keys, taken)
        self.slots.drop(last=count)
        return taken

    def take_at(self, places: Ints) -> Ints:
        taken = self.slots.view[places]
        first = self.take(len(taken))
        if not np.array_equal(np.sort(first), np.sort(taken)):  # A paced queue goes by versions first.
            self.add(first)
            self.remove(taken)
        return taken

    def first_places(self, count: int) -> Ints:
        """The next record is always a child of one that was already found, so most of the heap is never read."""
        heap, (priorities, ids) = self.slots.view, self._keys
        candidates: list[tuple[int, int, int]] = []
        found: list[int] = []
        children = range(1)
        while len(found) < min(count, len(heap)):
            for place in children:
                heapq.heappush(candidates, (priorities.item(slot := heap.item(place)), ids.item(slot), place))
            found.append(place := heapq.heappop(candidates)[2])
            children = range(2 * place + 1, min(2 * place + 3, len(heap)))
        return np.array(found, np.int64)
