"""What time does to a paced queue's tickets: leases and deadlines run out, and stragglers are given up."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from batchfeed.clock import Alarm
from batchfeed.core import commands
from batchfeed.core.gate import Gate
from batchfeed.engine.state.store import Store

# A check walks all tickets, so those that fall due this close together share one.
_LEAST_SECONDS = 0.1
# A worker that hangs looks like a slow one. So a straggler is one that takes several times as long as the latest
# groups usually did, and at least a second.
_STRAGGLER_TIMES, _STRAGGLER_SECONDS, _GROUPS_TIMED = 4, 1.0, 64
_STRAGGLER_CHECK_SECONDS = 0.25


@dataclass(slots=True)
class _Times:
    """They are not stored: when the queue is loaded, each lease and deadline starts in full."""

    given: float  # By the wall clock. The others are by the store's, which stands still while nobody is heard.
    start: float
    lease_end: float
    deadline: float


class TicketTimers:
    def __init__(self, store: Store, gate: Gate) -> None:
        self._store, self._gate = store, gate
        self._times: dict[str, _Times] = {}  # It may still have those of tickets that have ended.
        self._durations: deque[float] = deque(maxlen=_GROUPS_TIMED)
        self._alarm: Alarm | None = None
        self._alarm_due = math.inf
        for key in gate.tickets:
            self.start(key)
        self.watch_for_stragglers()

    def start(self, key: str) -> None:
        now, tickets = self._store.clock(), self._gate.tickets
        lease, deadline = tickets[key].lease or math.inf, tickets[key].deadline or math.inf
        if len(self._times) > 2 * len(tickets):
            self._times = {each: own for each, own in self._times.items() if each in tickets}
        self._times[key] = _Times(time.monotonic(), now, now + lease, now + deadline)
        self._check_by(now + min(lease, deadline))

    def renew(self, key: str) -> None:
        times, ticket = self._times[key], self._gate.tickets[key]
        if ticket.lease is None:
            times.lease_end = times.deadline = math.inf
        else:
            times.lease_end = self._store.clock() + ticket.lease

    def note_stored(self, keys: Iterable[str]) -> None:
        now = self._store.clock()
        self._durations.extend(now - self._times.pop(key).start for key in keys if key in self._times)

    def seconds_open(self, key: str) -> float:
        return time.monotonic() - self._times[key].given

    def watch_for_stragglers(self) -> None:
        if self._gives_stragglers_up:
            self._check_by(self._store.clock() + _STRAGGLER_CHECK_SECONDS)

    def stop(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self._alarm_due = None, math.inf

    def _check_by(self, due: float) -> None:
        if due < self._alarm_due:
            self.stop()
            clock = self._store.clock
            self._alarm, self._alarm_due = Alarm(max(due - clock(), _LEAST_SECONDS), self._check, clock), due

    def _check(self) -> None:
        self.stop()
        now, next_due = self._store.clock(), math.inf
        for key in list(self._gate.tickets):
            times = self._times[key]
            if (due := min(times.lease_end, times.deadline)) <= now:
                self._store.apply(commands.Refund(key, "overdue" if due == times.deadline else "expired"))
            else:
                next_due = min(next_due, due)
        if self._gives_stragglers_up:
            self._give_stragglers_up(now)
        self._check_by(next_due)
        self.watch_for_stragglers()

    @property
    def _gives_stragglers_up(self) -> bool:
        gate = self._gate
        if self._store.core.closed:
            return gate.drops and gate.lacks_groups and bool(gate.tickets)
        return gate.is_held_up

    def _give_stragglers_up(self, now: float) -> None:
        """Tickets that are passed on stay, since another worker's group would have to go through the same stage."""
        usual = statistics.median(self._durations) if self._durations else None
        for key, ticket in list(self._gate.tickets.items()):
            if ticket.lease is None:
                continue
            longest = ticket.lease if usual is None else max(_STRAGGLER_SECONDS, _STRAGGLER_TIMES * usual)
            if now - self._times[key].start < longest:
                continue
            if self._store.core.closed:
                self._store.apply(commands.Refund(key, "late"))
            elif self._gate.has_place(ticket):
                self._store.apply(commands.GiveUp(key))
