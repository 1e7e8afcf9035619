"""The waiting room: a line of producers, and one of trainers for each subscription, which take turns at the store.

Only the head of a line gets a turn, so callers are served in arrival order. A waiter is woken with no records and takes
them itself: asyncio can still cancel a task that has been woken, and records handed to it would then be lost. As in
TensorFlow, a line goes on for as long as it can before another line moves. Seeded orders depend on that.
"""

import asyncio
import time
from bisect import bisect_left, insort
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

from batchfeed.clock import Alarm, Clock, listening_time
from batchfeed.engine.monitoring.rolling_sums import WaitClock
from batchfeed.errors import BatchfeedError, DeadlineExceeded, Unavailable
from batchfeed.protocol import Wait

# How long a place is kept for a caller who said that it would call again.
KEEP_PLACE_SECONDS = 5.0

Call = TypeVar("Call")


class CallerLeft(Unavailable):
    """The caller hung up before it was answered."""


@dataclass(eq=False)
class _KeptPlace:
    """The place of a caller who counts as waiting, though it has no call in line at the moment."""

    ticket: int
    since: float
    timer: Alarm | None = None


@dataclass(eq=False)
class Line(Generic[Call]):
    places: list["Place[Call]"] = field(default_factory=list)
    kept: dict[str, _KeptPlace] = field(default_factory=dict)
    expired: set["Place[Call]"] = field(default_factory=set)  # The places whose timeout has passed.
    due: bool = False  # Something has changed since the head last tried.
    waits: WaitClock = field(default_factory=WaitClock)
    timed_out: Call | None = None  # The last call to leave, if it did so in vain. Its caller may be polling.

    def __bool__(self) -> bool:
        return bool(self.places or self.kept)

    def has(self, waiter: str | None) -> bool:
        return waiter is not None and (waiter in self.kept or any(place.waiter == waiter for place in self.places))


class Place(Generic[Call]):
    """One call in a line. A lower `ticket` arrived earlier."""

    def __init__(
        self, room: "WaitingRoom", line: Line[Call], call: Call, wait: Wait, ticket: int, since: float
    ) -> None:
        self.call = call
        self.ticket = ticket
        self.since = since
        self.line = line
        self.lingering = False
        self.timed_out = False
        self.will_return = False
        self.waiter = wait.waiter
        self._room = room
        self._wait = wait
        self._tried = False
        self._dismissed = False
        self._error: BatchfeedError | None = None
        self._wakeup: asyncio.Future[None] | None = None
        self._has_slept = False
        self._alarms: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        self._retry: asyncio.TimerHandle | None = None

    @property
    def ahead(self) -> int:
        places = self.line.places
        return places.index(self, bisect_left(places, self.ticket, key=lambda place: place.ticket))

    async def turn(self) -> bool:
        """Wait for a turn, giving up the previous one. Returns False if the call has timed out or was dismissed."""
        if self._tried:
            self._room.give_up_turn(self)
        while True:
            if self._error is not None:
                raise self._error
            if self._dismissed or self.timed_out:
                return False
            if self._room.has_turn(self):
                self._tried = True
                return True
            # A call does not time out while its line is moving: it only waits for those ahead of it to run.
            if self in self.line.expired and not self._room.is_moving(self.line):
                self.timed_out = True
                return False
            await self._sleep()

    def linger(self, seconds: float) -> None:
        if seconds:
            self.lingering = True
            self._alarms.append(asyncio.get_running_loop().call_later(seconds, self._stop_lingering))

    def _stop_lingering(self) -> None:
        self.lingering = False
        self._room.changed(self.line)

    def retry_in(self, seconds: float) -> None:
        """Have the head of the line try again by then, even if nothing changes."""
        if self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(seconds, self._retry_now)

    def _retry_now(self) -> None:
        self._retry = None
        self._room.changed(self.line)

    def dismiss(self, error: BatchfeedError | None = None) -> None:
        """Make `turn` raise `error`, or without one return False."""
        self._dismissed, self._error = True, self._error or error
        self.wake()

    def wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    async def _sleep(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._has_slept:
            self._has_slept = True
            self.line.waits.start(time.monotonic())
            if self._wait.timeout is not None:
                self._alarms.append(loop.call_later(self._wait.timeout, self._expire))
            if self._wait.abandoned is not None:
                self._alarms.append(loop.create_task(self._watch(self._wait.abandoned)))
        self._wakeup = loop.create_future()
        await self._wakeup

    def _expire(self) -> None:
        self.line.expired.add(self)
        self.wake()

    async def _watch(self, abandoned: Callable[[], Awaitable[None]]) -> None:
        await abandoned()
        self.dismiss(CallerLeft("the caller went away"))

    def release(self) -> None:
        """Drop the error and the alarms. Both refer back to this place, and a cycle would keep the request alive."""
        self._error = None
        if self._has_slept:
            self.line.waits.stop(time.monotonic(), self.timed_out)
        while self._alarms:
            self._alarms.pop().cancel()
        if self._retry is not None:
            self._retry.cancel()


class WaitingRoom:
    def __init__(self, *lines: Line[Any], clock: Clock = listening_time) -> None:
        self.lines = list(lines)
        self._clock = clock
        self._tickets = count()
        self._turn: Place[Any] | None = None
        self._line = lines[0]
        # The ticket at which `_line` began to move. Later arrivals wait for the other lines.
        self._line_began = 0
        self._awaiting_settled: list[tuple[int, asyncio.Future[None]]] = []

    @contextmanager
    def join(self, line: Line[Call], call: Call, wait: Wait, linger: float = 0) -> Iterator[Place[Call]]:
        """Take a place in line. It gets a further turn after `linger` seconds, or half its timeout if that is less."""
        line.waits.called(now := time.monotonic())
        kept = self._pop_kept(line, wait.waiter) or _KeptPlace(next(self._tickets), now)
        place = Place(self, line, call, wait, kept.ticket, kept.since)
        place.linger(min(linger, linger if wait.timeout is None else wait.timeout / 2))
        insort(line.places, place, key=lambda place: place.ticket)
        line.due |= line.places[0] is place
        self._pass_turn()
        try:
            yield place
        finally:
            place.release()
            del line.places[place.ahead]
            line.expired.discard(place)
            line.timed_out = call if place.timed_out else None
            if (place.will_return or (place.timed_out and wait.keep_place)) and wait.waiter is not None:
                self._keep(line, wait.waiter, kept)
            if self._turn is place:
                self._turn = None
            self.changed()

    @contextmanager
    def expect(self, line: Line[Any], waiter: str, keep_place: bool) -> Iterator[None]:
        """Count a caller as waiting who cannot join yet, because its request is still on its way in."""
        kept = self._pop_kept(line, waiter) or _KeptPlace(next(self._tickets), time.monotonic())
        expected = line.kept[waiter] = _KeptPlace(kept.ticket, kept.since)
        try:
            yield
        except DeadlineExceeded:
            if keep_place and line.kept.get(waiter) is expected:
                self._keep(line, waiter, expected)
            raise
        finally:
            if line.kept.get(waiter) is expected:
                self._forget(line, waiter)

    def _keep(self, line: Line[Any], waiter: str, place: _KeptPlace) -> None:
        self._pop_kept(line, waiter)
        timer = Alarm(KEEP_PLACE_SECONDS, partial(self._forget, line, waiter), self._clock)
        line.kept[waiter] = _KeptPlace(place.ticket, place.since, timer)

    def changed(self, *lines: Line[Any]) -> None:
        """Have the heads of these lines, or of all, try again."""
        for line in lines or self.lines:
            line.due = True
        self._pass_turn()

    def dismiss_all(self, line: Line[Any], error: Callable[[], BatchfeedError]) -> None:
        for place in line.places:
            place.dismiss(error())
        for waiter in list(line.kept):
            self._pop_kept(line, waiter)
        self.changed()

    async def settled(self) -> None:
        """Let the waiters whom an earlier call has released finish first, as if that call had served them."""
        if self._turn is not None:
            future = asyncio.get_running_loop().create_future()
            self._awaiting_settled.append((next(self._tickets), future))
            await future

    def has_turn(self, place: Place[Any]) -> bool:
        return self._turn is place

    def is_moving(self, line: Line[Any]) -> bool:
        return line.due or (self._turn is not None and self._turn.line is line)

    def give_up_turn(self, place: Place[Any]) -> None:
        """The head could not be served, so neither can those behind it. Those whose timeout has passed now end."""
        self._turn = None
        for other in sorted(place.line.expired, key=lambda other: other.ticket):
            other.timed_out = True
            other.wake()
        self._pass_turn()

    def _pass_turn(self) -> None:
        if self._turn is not None:
            return
        due = [line for line in self.lines if line.due and line.places]
        if due:
            if self._line not in due or self._line.places[0].ticket > self._line_began:
                # The lines go round, so that none starves.
                later = self.lines[self.lines.index(self._line) + 1 :] if self._line in self.lines else []
                self._line = next((line for line in later if line in due), due[0])
                self._line_began = next(self._tickets)
            self._line.due = False
            self._turn = self._line.places[0]
            self._turn.wake()
        while self._awaiting_settled and (self._turn is None or self._awaiting_settled[0][0] < self._turn.ticket):
            _, future = self._awaiting_settled.pop(0)
            if not future.done():
                future.set_result(None)

    def _pop_kept(self, line: Line[Any], waiter: str | None) -> _KeptPlace | None:
        kept = None if waiter is None else line.kept.pop(waiter, None)
        if kept is not None and kept.timer is not None:
            kept.timer.cancel()
        return kept

    def _forget(self, line: Line[Any], waiter: str) -> None:
        self._pop_kept(line, waiter)
        self.changed()
