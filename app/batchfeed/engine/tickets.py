"""A paced queue's tickets at its owner: the line of workers, the leases, and publishing."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from batchfeed.clock import Alarm
from batchfeed.core import commands, group_rules
from batchfeed.core.gate import Gate, Ticket
from batchfeed.engine.calls import Calls
from batchfeed.engine.pacing_reasons import UpdateWait, update_wait, worker_reason
from batchfeed.engine.state.committer import Failure
from batchfeed.engine.waiting import Line, WaitingRoom
from batchfeed.errors import DeadlineExceeded
from batchfeed.protocol import Passing, Wait
from batchfeed.schema.rollouts import PacingInfo, TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import WaiterInfo

# A check walks all tickets, so those that fall due this close together share one.
_LEAST_SECONDS = 0.1
_TICKETS_SHOWN = 5
# A worker that hangs looks like a slow one, so a ticket is a straggler's once it is this many times as old as the
# latest tickets usually were when their groups came, and at least that many seconds old.
_STRAGGLER_TIMES, _STRAGGLER_SECONDS, _TICKETS_TIMED = 4, 1.0, 64
_STRAGGLER_CHECK_SECONDS = 0.25


@dataclass(slots=True)
class _Times:
    """They are not stored: when the queue is loaded, each lease and deadline starts in full."""

    given: float  # By the wall clock. The others are by the store's, which stands still while nobody is heard.
    start: float
    lease_end: float
    deadline: float


class TicketDesk:
    def __init__(self, calls: Calls, gate: Gate) -> None:
        self._calls, self._store, self.gate = calls, calls.store, gate
        # Workers have a room of their own, so that they are woken only when the gate is open.
        self.workers: Line[TicketRequest] = Line()
        self._room = WaitingRoom(self.workers, clock=self._store.clock)
        self._times: dict[str, _Times] = {}  # It may still have those of tickets that have ended.
        self._durations: deque[float] = deque(maxlen=_TICKETS_TIMED)
        self._timer: Alarm | None = None
        self._timer_due = math.inf
        for key, ticket in gate.tickets.items():
            self._start_times(key, ticket)
        self.queue_changed()

    # Calls

    async def reserve(self, request: TicketRequest, wait: Wait) -> TicketInfo:
        async with self._calls.call(settle=False):
            if (ticket := self._attempt(request, is_first=not self.workers)) is not None:
                return ticket
            with self._room.join(self.workers, request, wait) as place:
                while await place.turn():
                    if (ticket := self._attempt(request, is_first=True)) is not None:
                        return ticket
                raise DeadlineExceeded(f"timed out: {worker_reason(self.gate, place.ahead)}")

    async def reserve_many(self, requests: Sequence[TicketRequest]) -> TicketList:
        """Tickets for as many of the first requests as need not wait."""
        async with self._calls.call(settle=False):
            for request in requests:
                if request.key not in self.gate.tickets:
                    group_rules.check_can_reserve(self._store.core, self.gate, request.key)
            given = takewhile(bool, (self._attempt(request, is_first=not self.workers) for request in requests))
            return TicketList(tickets=list(filter(None, given)))

    def _attempt(self, request: TicketRequest, is_first: bool) -> TicketInfo | None:
        key = request.key
        if key not in self.gate.tickets:
            group_rules.check_can_reserve(self._store.core, self.gate, key)
            if not (is_first and self.gate.is_open):
                return None
            self._store.apply(commands.Reserve(key, request.lease, request.deadline, request.worker))
            self._start_times(key, self.gate.tickets[key])
        else:
            self._renew(key)  # The request was sent again.
        return self.describe(key)

    async def renew(self, key: str, passing: Passing | None) -> None:
        async with self._calls.call(settle=False):
            has_passed = passing is not None and not passing.keep_lease
            if group_rules.can_renew(self._store.core, self.gate, key, has_passed):
                if passing is not None:
                    version = group_rules.checked_version(self.gate, key, passing.version)
                    self._store.apply(commands.PassOn(key, passing.via, passing.keep_lease, version))
                self._renew(key)

    async def discard(self, key: str) -> bool:
        async with self._calls.call(settle=False):
            if is_open := group_rules.can_discard(self._store.core, self.gate, key):
                self._store.apply(commands.Refund(key, "discarded"))
            return is_open

    def discard_all(self) -> None:
        for key in list(self.gate.tickets):
            self._store.apply(commands.Refund(key, "discarded"))

    async def publish(self, version: int) -> None:
        async with self._calls.call(settle=False):
            group_rules.check_can_publish(self.gate, version)
            if version > self.gate.published:
                self._store.apply(commands.Publish(version))

    async def tickets(self) -> TicketList:
        async with self._calls.call():
            return TicketList(tickets=list(map(self.describe, self.gate.tickets)))

    def queue_changed(self) -> None:
        if self.workers.places and (self.gate.is_open or self._store.core.closed):
            self._room.changed()
        if self._gives_stragglers_up and self._timer_due > (due := self._store.clock() + _STRAGGLER_CHECK_SECONDS):
            self._set_timer(due)

    def note_stored(self, keys: Iterable[str]) -> None:
        now = self._store.clock()
        self._durations.extend(now - self._times.pop(key).start for key in keys if key in self._times)

    def refuse_all(self, error: Failure) -> None:
        self._set_timer(math.inf)
        self._room.dismiss_all(self.workers, error)

    # Leases, deadlines and stragglers

    def _start_times(self, key: str, ticket: Ticket) -> None:
        now = self._store.clock()
        times = _Times(time.monotonic(), now, now + (ticket.lease or math.inf), now + (ticket.deadline or math.inf))
        if len(self._times) > 2 * len(self.gate.tickets):
            self._times = {key: own for key, own in self._times.items() if key in self.gate.tickets}
        self._times[key] = times
        if (due := min(times.lease_end, times.deadline)) < self._timer_due:
            self._set_timer(due)

    def _renew(self, key: str) -> None:
        times, ticket = self._times[key], self.gate.tickets[key]
        if ticket.lease is None:
            times.lease_end = times.deadline = math.inf
        else:
            times.lease_end = self._store.clock() + ticket.lease

    def _set_timer(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due, clock = None, due, self._store.clock
        if due < math.inf:
            self._timer = Alarm(max(due - clock(), _LEAST_SECONDS), self.expire, clock)

    def expire(self) -> None:
        """Refund the tickets that are overdue, and check again when the next falls due."""
        now, next_due = self._store.clock(), math.inf
        for key in list(self.gate.tickets):
            times = self._times[key]
            if (due := min(times.lease_end, times.deadline)) <= now:
                self._store.apply(commands.Refund(key, "overdue" if due == times.deadline else "expired"))
            else:
                next_due = min(next_due, due)
        self._set_timer(next_due)
        if self._gives_stragglers_up:
            self._give_stragglers_up(now)
            self.queue_changed()

    @property
    def _gives_stragglers_up(self) -> bool:
        gate = self.gate
        if not self._store.core.closed:
            return gate.is_held_up
        return (
            gate.pacing.too_stale == "drop"
            and bool(gate.tickets)
            and gate.ready.total() < gate.pacing.groups_per_version
        )

    def _give_stragglers_up(self, now: float) -> None:
        """Tickets that are passed on stay, since another worker's group would have to go through the same stage."""
        usual = statistics.median(self._durations) if self._durations else None
        for key, ticket in list(self.gate.tickets.items()):
            if ticket.lease is None:
                continue
            longest = ticket.lease if usual is None else max(_STRAGGLER_SECONDS, _STRAGGLER_TIMES * usual)
            if now - self._times[key].start < longest:
                continue
            if self._store.core.closed:
                self._store.apply(commands.Refund(key, "late"))
            elif self.gate.has_place(ticket):
                self._store.apply(commands.GiveUp(key))

    # Status

    def describe(self, key: str) -> TicketInfo:
        ticket = self.gate.tickets[key]
        return TicketInfo(
            key=key,
            version=ticket.version,
            worker=ticket.worker,
            seconds=round(time.monotonic() - self._times[key].given, 3),
            lease=ticket.lease,
            deadline=ticket.deadline,
            via=ticket.via,
            has_place=self.gate.has_place(ticket),
        )

    def update_wait(self) -> UpdateWait:
        return update_wait(self.gate, self.describe, self._store.core.closed)

    def waiters(self) -> Iterator[WaiterInfo]:
        for ahead, place in enumerate(self.workers.places):
            seconds, reason = round(time.monotonic() - place.since, 3), worker_reason(self.gate, ahead)
            yield WaiterInfo(operation="reserve", id=place.call.worker, seconds=seconds, reason=reason)

    def info(self) -> PacingInfo:
        gate = self.gate
        return PacingInfo(
            spec=gate.pacing,
            published=gate.published,
            next_update=gate.update,
            ready=gate.ready.total(),
            open_tickets=len(gate.tickets),
            passed_tickets=sum(ticket.lease is None for ticket in gate.tickets.values()),
            waiting_workers=len(self.workers.places),
            stored=self._store.core.source.groups.stored,
            dropped=gate.dropped,
            discarded=gate.discarded,
            expired=gate.expired,
            lags=gate.lags,
            oldest_tickets=list(map(self.describe, islice(gate.tickets, _TICKETS_SHOWN))),
        )
