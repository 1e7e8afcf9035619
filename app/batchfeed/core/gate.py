"""The gate of a paced queue: when a worker may start a group, and when an update may be dealt.

Update u is trained under version u, so a group of version v must be in update v + max_lag at the latest. Groups are
dealt oldest version first. The gate keeps it possible to deal every stored group and open ticket in time: it gives a
ticket only for a place that is early enough, and lets an update go only if what stays behind still fits the later ones.

With `too_stale="drop"` it waits for no straggler. A ticket then loses its place once its version is too stale, or once
it is given up because an idle trainer could get its groups in no other way.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchfeed.schema.rollouts import Pacing

# The attributes that a snapshot keeps as they are. Their names, and those of a ticket's fields, are stored data.
_FIELDS = ("published", "highest", "update", "dropped", "discarded", "expired", "lags")


@dataclass(slots=True)
class Ticket:
    version: int
    lease: float | None  # None once it has been passed on.
    deadline: float | None = None
    worker: str | None = None
    via: str | None = None
    made_with: int | None = None  # The version of the group that goes through `via`.
    is_given_up: bool = False


class Gate:
    def __init__(self, pacing: Pacing) -> None:
        self.pacing = pacing
        self.published = 0
        self.highest = 0  # That was ever published. A resume may have gone back from it.
        self.update = 0  # The next to be dealt.
        self.tickets: dict[str, Ticket] = {}  # The open ones, in the order in which they were given.
        self.ready: Counter[int] = Counter()  # By version, the groups that are stored and not dealt.
        self._open: Counter[int] = Counter()  # By version, the open tickets that are not given up.
        self.dropped = self.discarded = self.expired = 0
        self.lags = [0] * (pacing.max_lag + 1)

    # Decisions

    @property
    def expected(self) -> int:
        """How many open tickets have a place."""
        oldest = self.oldest_fresh
        return sum(count for version, count in self._open.items() if version >= oldest)

    def version_needed(self, ahead: int = 0) -> int:
        """What must be published before a worker gets a ticket, if so many others get theirs first."""
        places = self.ready.total() + self.expected + ahead
        return max(0, self.update + places // self.pacing.groups_per_version - self.pacing.max_lag)

    @property
    def is_open(self) -> bool:
        return self.version_needed() <= self.published

    @property
    def oldest_fresh(self) -> int:
        """The oldest version that the next update may have."""
        return self.update - self.pacing.max_lag

    @property
    def has_stale(self) -> bool:
        return min(self.ready, default=self.update) < self.oldest_fresh

    @property
    def drops(self) -> bool:
        return self.pacing.too_stale == "drop"

    @property
    def lacks_groups(self) -> bool:
        return self.ready.total() < self.pacing.groups_per_version

    @property
    def is_held_up(self) -> bool:
        """Whether an idle trainer that need not wait for stragglers lacks groups, and no other worker may make them."""
        return self.drops and self.published >= self.update and self.lacks_groups and not self.is_open

    def can_deal(self, is_awaited: bool) -> bool:
        """Whether a whole update may go now, once any stale groups are dropped. `is_awaited`: the trainer is idle.

        Stragglers are given up only for a trainer that is done with the update before, and never for a prefetch.
        """
        if self.lacks_groups:
            return False
        gives_up = self.drops and (is_awaited or self.published >= self.update)
        return gives_up or self.straggling_version() is None

    def straggling_version(self) -> int | None:
        """If the next update went now, the groups up to this version would no longer all fit the updates after it."""
        size = room = self.pacing.groups_per_version
        left_behind = 0
        for version in sorted(each for each in {*self.ready, *self._open} if each >= self.oldest_fresh):
            taken = min(room, self.ready[version])
            room -= taken
            left_behind += self.ready[version] - taken + self._open[version]
            if left_behind > (version - self.oldest_fresh) * size:
                return version
        return None

    def stragglers(self) -> list[str]:
        """The keys of the tickets of which the next update needs some."""
        if (version := self.straggling_version()) is None:
            return []
        return [key for key, ticket in self.tickets.items() if self.has_place(ticket) and ticket.version <= version]

    def has_place(self, ticket: Ticket) -> bool:
        return not ticket.is_given_up and ticket.version >= self.oldest_fresh

    # Changes

    def give(self, key: str, lease: float, deadline: float | None, worker: str | None) -> None:
        self.tickets[key] = ticket = Ticket(self.published, lease, deadline, worker)
        self._count(ticket, 1)

    def pass_on(self, key: str, via: str, keep_lease: bool, version: int) -> None:
        ticket = self.tickets[key]
        ticket.via, ticket.made_with = via, version
        if not keep_lease:  # The worker can no longer send a group of the ticket's own version instead.
            self._count(ticket, -1)
            ticket.version, ticket.lease, ticket.deadline = version, None, None
            self._count(ticket, 1)

    def give_up(self, key: str) -> None:
        self._count(self.tickets[key], -1)
        self.tickets[key].is_given_up = True

    def store(self, key: str, version: int) -> None:
        self._close(key)
        self.ready[version] += 1

    def refund(self, key: str, was_discarded: bool) -> Ticket:
        self.discarded += was_discarded
        self.expired += not was_discarded
        return self._close(key)

    def _close(self, key: str) -> Ticket:
        self._count(ticket := self.tickets.pop(key), -1)
        return ticket

    def _count(self, ticket: Ticket, change: int) -> None:
        if not ticket.is_given_up:
            self._open[ticket.version] += change
            if not self._open[ticket.version]:
                del self._open[ticket.version]

    def publish(self, version: int) -> None:
        self.published, self.highest = version, max(self.highest, version)

    def deal(self, versions: Iterable[int]) -> None:
        for version, count in (dealt := Counter(versions)).items():
            self.lags[max(0, self.update - version)] += count  # It is below 0 only if older groups were lost.
        self.ready -= dealt
        self.update += 1

    def drop(self, versions: Iterable[int]) -> None:
        self.ready -= (stale := Counter(versions))
        self.dropped += stale.total()

    def go_back(self, update: int, ready_versions: Iterable[int]) -> None:
        """The updates from this one on have returned, so the versions that were trained on them no longer count."""
        self.update, self.published, self.ready = update, min(self.published, update), Counter(ready_versions)

    def snapshot(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS} | {
            "tickets": self.tickets,
            "ready": [*self.ready.items()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _FIELDS})
        self.tickets = {key: Ticket(**fields) for key, fields in state["tickets"].items()}
        self.ready = Counter(dict(state["ready"]))
        self._open = Counter(ticket.version for ticket in self.tickets.values() if not ticket.is_given_up)
