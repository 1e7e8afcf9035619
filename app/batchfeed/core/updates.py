"""A consumer's updates: runs of steps that hold whole groups, and are acknowledged and returned as one."""

from bisect import bisect
from dataclasses import dataclass, field
from typing import NamedTuple


class Update(NamedTuple):
    """The order of the fields is part of the stored format."""

    number: int
    first_step: int
    end_step: int
    lengths: list[int]  # For each component, the total over all ranks.


@dataclass
class Updates:
    next_number: int = 0
    dealt: list[Update] = field(default_factory=list)  # Those that the consumer holds or keeps, and a few before.

    def add(self, first_step: int, steps: int, lengths: list[int], oldest_step: int) -> None:
        del self.dealt[: max(0, self._count_until(oldest_step) - 1)]
        self.dealt.append(Update(self.next_number, first_step, first_step + steps, lengths))
        self.next_number += 1

    def _count_until(self, step: int) -> int:
        return bisect(self.dealt, step, key=lambda update: update.first_step)

    def at(self, step: int) -> Update | None:
        count = self._count_until(step)
        return self.dealt[count - 1] if count and step < self.dealt[count - 1].end_step else None

    def start_of(self, step: int) -> int:
        return update.first_step if (update := self.at(step)) else step

    def number_at(self, step: int) -> int:
        return update.number if (update := self.at(step)) else self.next_number

    def undo_from(self, step: int) -> None:
        self.next_number = self.number_at(step)
        del self.dealt[self._count_until(step - 1) :]
