"""A paced queue's tickets at its owner: the line of workers, the calls on a ticket, and publishing."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from batchfeed.core import commands, group_rules
from batchfeed.core.gate import Gate
from batchfeed.engine.calls import Calls
from batchfeed.engine.pacing_reasons import UpdateWait, update_wait, worker_reason
from batchfeed.engine.state.committer import Failure
from batchfeed.engine.ticket_timers import TicketTimers
from batchfeed.engine.waiting import Line, WaitingRoom
from batchfeed.errors import DeadlineExceeded
from batchfeed.protocol import Passing, Wait
from batchfeed.schema.rollouts import PacingInfo, TicketInfo, TicketList, TicketRequest
from batchfeed.schema.status import WaiterInfo

_TICKETS_SHOWN = 5


class TicketDesk:
    def __init__(self, calls: Calls, gate: Gate) -> None:
        self._calls, self._store, self.gate = calls, calls.store, gate
        # Workers have a room of their own, so that they are woken only when the gate is open.
        self.workers: Line[TicketRequest] = Line()
        self._room = WaitingRoom(self.workers, clock=self._store.clock)
        self.timers = TicketTimers(self._store, gate)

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
            given = []
            for request in requests:
                if (ticket := self._attempt(request, is_first=not self.workers)) is None:
                    break
                given.append(ticket)
            return TicketList(tickets=given)

    def _attempt(self, request: TicketRequest, is_first: bool) -> TicketInfo | None:
        key = request.key
        if key not in self.gate.tickets:
            group_rules.check_can_reserve(self._store.core, self.gate, key)
            if not (is_first and self.gate.is_open):
                return None
            self._store.apply(commands.Reserve(key, request.lease, request.deadline, request.worker))
            self.timers.start(key)
        else:
            self.timers.renew(key)  # The request was sent again.
        return self.describe(key)

    async def renew(self, key: str, passing: Passing | None) -> None:
        async with self._calls.call(settle=False):
            has_passed = passing is not None and not passing.keep_lease
            if group_rules.can_renew(self._store.core, self.gate, key, has_passed):
                if passing is not None:
                    version = group_rules.checked_version(self.gate, key, passing.version)
                    self._store.apply(commands.PassOn(key, passing.via, passing.keep_lease, version))
                self.timers.renew(key)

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
        self.timers.watch_for_stragglers()

    def refuse_all(self, error: Failure) -> None:
        self.timers.stop()
        self._room.dismiss_all(self.workers, error)

    # Status

    def describe(self, key: str) -> TicketInfo:
        ticket = self.gate.tickets[key]
        return TicketInfo(
            key=key,
            version=ticket.version,
            worker=ticket.worker,
            seconds=round(self.timers.seconds_open(key), 3),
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
