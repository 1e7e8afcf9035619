"""How long a call keeps trying: the caller's timeout, long waits made of short ones, and retries."""

import copy
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from batchfeed.client.runtime import Runtime
from batchfeed.errors import BatchfeedError, DeadlineExceeded, InvalidArgument, Unavailable
from batchfeed.protocol import Wait, waiter_key
from batchfeed.schema.base import brief, plain_number

_log = logging.getLogger("batchfeed")

POLL_SECONDS = 10.0
# An idle trainer's polls are this many times as long, which is still under the minute that proxies tend to allow.
_LAZY_POLLS = 5.5
# The server cannot notice that a caller has died during a poll, so a poll must be much shorter than the lease.
_POLLS_IN_A_LEASE = 3
RETRY_SECONDS = 60.0
# A server that has never answered is more likely a wrong address than one that is restarting.
FIRST_CONTACT_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A proxy's Retry-After is waited out even beyond the default times above, unless it asks for more than this.
_LONGEST_RETRY_AFTER = 600.0

Result = TypeVar("Result")
# The system's generator, so that a trainer's seeded `random` is left alone and forks do not retry in step.
_jitter = random.SystemRandom()


def check_seconds(seconds: object, what: str) -> float:
    """None stands for no limit."""
    seconds = math.inf if seconds is None else plain_number(seconds)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidArgument(f"{what} must be a number of seconds, 0 or more, or None; got {brief(seconds)}")
    return float(seconds)


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = time.monotonic() + check_seconds(timeout, "timeout")

    @property
    def left(self) -> float:
        return max(0.0, self._at - time.monotonic())

    @property
    def timeout(self) -> float | None:
        return None if self._at == math.inf else self.left


class Retries:
    """Repeats calls that got no answer, with growing, jittered pauses."""

    def __init__(self, runtime: Runtime, retry_for: float | None) -> None:
        self._runtime = runtime
        self._retry_for = None if retry_for is None else check_seconds(retry_for, "retry_for")
        self._answered = False

    def on(self, runtime: Runtime) -> "Retries":
        twin = copy.copy(self)
        twin._runtime = runtime
        return twin

    async def run(self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        give_up: Deadline | None = None
        pause = _FIRST_PAUSE
        while True:
            try:
                result = await call()
            except Unavailable as error:
                give_up = give_up or Deadline(self._seconds())
                left = min(give_up.left, deadline.left if deadline else math.inf)
                asked = error.details.get("retry_after", 0.0)
                if not left:
                    raise
                allowed = _LONGEST_RETRY_AFTER if self._retry_for is None else left
                if asked > min(allowed, deadline.left if deadline else math.inf):
                    error.add_note(f"It asks for a wait of {asked:.0f} s, which is longer than this call may take.")
                    raise
                if asked > _LONGEST_PAUSE:
                    _log.warning("%s; retrying in %.0f s, as it asks", error, asked)
                elif pause < _LONGEST_PAUSE <= 2 * pause:
                    _log.warning("%s; retrying for up to %.0f s more", error, left)
            except BatchfeedError:
                self._answered = True
                raise
            else:
                self._answered = True
                return result
            await self._runtime.sleep(asked + min(left, _jitter.uniform(pause / 2, pause)))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _seconds(self) -> float:
        if self._retry_for is not None:
            return self._retry_for
        return RETRY_SECONDS if self._answered else FIRST_CONTACT_SECONDS


class LongWait:
    """One wait as a series of polls that keep their place in line. The server's reason is logged, ever more rarely."""

    def __init__(self, queue: str, lease: float | None = None) -> None:
        self._queue = queue
        self._waiter = waiter_key()
        self._polls = 0
        self._seconds = min(POLL_SECONDS, (lease or math.inf) / _POLLS_IN_A_LEASE)
        # No heartbeat is sent during a lazy poll, so its answer has to arrive within the lease.
        self.may_be_lazy = self._seconds == POLL_SECONDS
        self.is_lazy = False
        self.goes_on = False  # The latest poll was not the last.

    def poll(self, seconds_left: float, lazy: bool = False) -> Wait:
        """A lazy poll is a longer one, to spare a server on which many wait. Its caller must hold no records."""
        self.is_lazy = lazy and self.may_be_lazy and self._polls > 0
        seconds = self._seconds * (_LAZY_POLLS if self.is_lazy else 1)
        self.goes_on = seconds_left > seconds
        return Wait(min(seconds_left, seconds), self._waiter, keep_place=self.goes_on)

    def log(self, timeout: BatchfeedError) -> None:
        self._polls += 1
        if self._polls.bit_count() == 1 and self._polls * self._seconds >= POLL_SECONDS:
            _log.warning("still waiting on queue %r: %s", self._queue, str(timeout).removeprefix("timed out: "))

    async def run(self, call: Callable[[Wait], Awaitable[Result]], deadline: Deadline) -> Result:
        while True:
            wait = self.poll(deadline.left)
            try:
                return await call(wait)
            except DeadlineExceeded as timeout:
                if not wait.keep_place:
                    raise
                self.log(timeout)
