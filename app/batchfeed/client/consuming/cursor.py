"""A trainer's place in a consumer's steps: what to fetch and what to acknowledge. No I/O; it is told the time."""

from bisect import bisect
from collections import deque

from batchfeed.errors import DataLoss, DeadlineExceeded, Stalled, Unavailable
from batchfeed.protocol import ConsumerRank, Fetch, Steps

# By default a cursor holds what the trainer uses in this time, so that a slow trainer keeps little from the others.
PREFETCH_SECONDS = 0.1
MIN_PREFETCH, MAX_PREFETCH = 2, 512
MAX_PREFETCH_BYTES = 64 * 2**20
# Credit is given in parts of the depth: one for the trainer to work on, one on its way, and one being dealt.
_CREDIT_PARTS = 3
_LEAST_CREDIT = 2
_LARGE_ANSWER_BYTES = 4 * 2**20
_UPDATES_KEPT = 4096


class Cursor:
    def __init__(self, consumer_rank: ConsumerRank, step: int, *, auto_ack: bool, prefetch: int | None) -> None:
        self.consumer_rank = consumer_rank
        self.step = step  # The next to hand out.
        self.ack_due = self.ack_sent = self.ack_confirmed = step
        self.skipped = 0
        self.failure: Exception | None = None
        self.asked_at: float | None = None  # Since when the trainer has been waiting.
        self.parked_until = 0.0  # A fetch waits on the server until then, and so no heartbeat is needed.
        self.auto_ack = auto_ack
        self._has_backlog = False  # The latest answer suggests that the queue has more steps ready.
        self._prefetch = prefetch
        self._ready: deque[Steps] = deque()  # For each fetched step, the answer that has it.
        self._held_off = False
        self._handed_at: float | None = None
        self.pace = PREFETCH_SECONDS  # The trainer's usual time for a batch.
        self._worked = 0.0
        self._batch_bytes = 1
        self._update_ends = [step]  # For a consumer that takes groups, the steps that follow an update's last.
        self.updates_handed_out: int | None = None  # The number of the first that it has not handed out whole.

    def ask(self, now: float) -> None:
        """The trainer wants a batch, and so is done with all that it has had."""
        self.asked_at = now
        if self.auto_ack:
            self.ack_due = self.step
        if self._handed_at is not None:
            self.pace = 0.7 * self.pace + 0.3 * (now - self._handed_at)
            self._worked += now - self._handed_at
            self._handed_at = None

    def hand_out(self, now: float) -> None:
        steps = self._ready.popleft()
        self._handed_at = now
        self.step += 1
        if steps.updates:
            handed = steps.updates[self.step - 1 - steps.first]
            self.updates_handed_out = handed.update + handed.ends_update
            if handed.ends_update:
                self._update_ends.append(self.step)
                del self._update_ends[:-_UPDATES_KEPT]

    def note_published(self, version: int) -> None:
        """The trainer is done with the updates before that version, even if it never asks for another batch."""
        if self.auto_ack and version == self.updates_handed_out:
            self.ack_due = max(self.ack_due, self._update_ends[-1])

    def resumable_step(self, step: int) -> int:
        """Where a model goes on that has had the steps before this one. It has not learnt from half an update."""
        if self.updates_handed_out is None or step < self._update_ends[0]:
            return step
        return self._update_ends[bisect(self._update_ends, step) - 1]

    @property
    def steps_done(self) -> int:
        return self.step - (self._handed_at is not None)

    def working_seconds(self, now: float) -> float:
        """All the time in which the trainer has had a batch, and was not asking for the next."""
        return self._worked + now - (self._handed_at or now)

    def upcoming(self) -> Steps | None:
        """The answer with the next step, or None. After the last fetched step, a fetch's failure is raised, once."""
        if self._ready:
            return self._ready[0]
        if self.failure is not None:
            self.asked_at, self._held_off = None, True
            try:
                raise self.failure  # Not through a local, which would form a cycle with the traceback.
            finally:
                self.failure = None
        return None

    def drop_prefetched(self) -> None:
        self._ready.clear()
        self._has_backlog = False
        self._held_off, self.ack_sent = False, self.ack_confirmed
        self.drop_failure()

    def drop_failure(self) -> None:
        """The next fetch meets any failure again, but for a loss. That is kept, without the cycle of its traceback."""
        loss = self.failure if isinstance(self.failure, DataLoss) else None
        self.failure = loss and loss.with_traceback(None)

    @property
    def is_starved(self) -> bool:
        return self.asked_at is not None and not self._ready

    @property
    def depth(self) -> int:
        if self._prefetch is not None:
            return self._prefetch
        by_time = int(PREFETCH_SECONDS / max(self.pace, 1e-6))
        return max(MIN_PREFETCH, min(by_time, MAX_PREFETCH, MAX_PREFETCH_BYTES // self._batch_bytes))

    @property
    def wants_fetch(self) -> bool:
        if self.failure is not None:
            return False
        # Fetch once a third of the depth is free. One answer can fill half, and the next fetch should follow at once.
        return self.is_starved or (not self._held_off and 0 < 2 * self.depth >= 3 * len(self._ready))

    def next_fetch(self) -> Fetch:
        self.ack_sent = self.ack_due
        room = self.depth - len(self._ready) + self.is_starved
        return Fetch(self.step + len(self._ready), max(1, room), self.ack_due, prefetch=not self.is_starved)

    def next_credit(self, given: int) -> Fetch | None:
        """A fetch to send while others for `given` steps are unanswered. None unless that would keep the server busy.

        Where the trainer waits for producers, it would only turn each enqueue into an answer of its own.
        """
        part, room = self.depth // _CREDIT_PARTS, self.depth - len(self._ready) - given
        if not self._has_backlog or part < _LEAST_CREDIT or 2 * room < part:
            return None
        if not given:  # Behind another fetch, its acknowledgement may have to wait.
            self.ack_sent = self.ack_due
        return Fetch(self.step + len(self._ready), min(room, part), self.ack_due, prefetch=True)

    def credit_failed(self, error: Exception) -> None:
        self._has_backlog, self.ack_sent = False, self.ack_confirmed
        self._held_off = isinstance(error, Unavailable)
        if isinstance(error, DataLoss):
            self.failure = error  # The queue reports a loss only once, so no later fetch would meet it.

    def received(self, fetch: Fetch, steps: Steps) -> None:
        self._ready.extend([steps] * len(steps.counts))
        self.skipped = steps.skipped
        self._held_off = False
        self._has_backlog = len(steps.counts) == fetch.max_steps or (
            len(steps.counts) > 1 and steps.nbytes >= _LARGE_ANSWER_BYTES
        )
        self._batch_bytes = 1 + steps.nbytes // len(steps.counts)
        self.confirm(fetch.ack_before or 0)

    def failed(self, fetch: Fetch, error: Exception) -> None:
        """A prefetch that only got no records is not an error. It is tried again once the trainer waits."""
        if isinstance(error, Stalled | DeadlineExceeded | Unavailable) and (fetch.prefetch or not self.is_starved):
            self._held_off = True
        else:
            self.failure = error

    def confirm(self, before: int) -> None:
        self.ack_confirmed = max(self.ack_confirmed, before)
        self.ack_sent = max(self.ack_sent, before)
        self.ack_due = max(self.ack_due, before)
