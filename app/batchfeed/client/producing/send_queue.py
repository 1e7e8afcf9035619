"""A writer's records, from when they are put until the queue has confirmed them."""

import re
import time
from collections import deque
from contextlib import nullcontext
from typing import Any

from batchfeed.client.context import QueueContext
from batchfeed.client.producing.sender import Producer, Sender
from batchfeed.client.retry import Deadline
from batchfeed.client.transport.stream import Pipeline
from batchfeed.errors import BatchfeedError, InvalidArgument, TooLarge
from batchfeed.records.record_buffer import RecordBuffer

FLUSH_BYTES = 4 * 2**20
FLUSH_RECORDS = 8192
# A writer that fills its buffer quickly has this many enqueues unanswered, so that they share a flush of the server's.
IN_FLIGHT = 4
_QUICKLY_SECONDS = 0.02


class SendQueue:
    """A buffer that fills, and earlier ones that are being sent. Callers hold `lock`, except around the sending."""

    def __init__(self, context: QueueContext, producer: Producer | None, flush_after: float) -> None:
        self._context, self._flush_after = context, flush_after
        self._make_locks()
        self.producer = producer  # None until a named one has been claimed.
        self.offset = 0
        self._refused = 0
        self.after_refusal = False  # The caller has yet to go on from the last refused record.
        self.failure: Exception | None = None
        self.is_closed = False
        self._buffer = self._new_buffer()
        self._send_at = 0.0  # When the buffer is due; 0 once a caller has asked for a flush.
        self._senders: deque[Sender] = deque()  # Earlier buffers that are unconfirmed, the oldest first.

    def _make_locks(self) -> None:
        self.lock = self._context.runtime.lock()
        self.has_work = self._context.runtime.condition(self.lock)
        self.progress = self._context.runtime.condition(self.lock)

    def _new_buffer(self) -> RecordBuffer:
        return RecordBuffer(self._context.components, self._context.backend.identity.spec.max_bytes)

    def move_to(self, context: QueueContext) -> None:
        self._context = context
        self._make_locks()
        for sender in self._senders:
            sender.move_to(context)

    @property
    def pending(self) -> int:
        with self.lock:
            return self._buffer.count + self._unconfirmed

    @property
    def _unconfirmed(self) -> int:
        return sum(sender.left for sender in self._senders)

    @property
    def is_full(self) -> bool:
        return self._buffer.nbytes >= FLUSH_BYTES or self._buffer.count >= FLUSH_RECORDS

    @property
    def is_overdue(self) -> bool:
        return self._buffer.count > 0 and time.monotonic() > self._send_at

    @property
    def settled(self) -> int:
        """Counts the records that were confirmed or refused."""
        return self.offset + self._refused - self.pending

    def add(self, record: Any, is_run: bool) -> bool:
        """Gives whether the buffer was empty."""
        before = self._buffer.count
        self._buffer.add_many(record) if is_run else self._buffer.add(record, self.offset)
        self.offset += self._buffer.count - before
        if not before:
            self._send_at = time.monotonic() + self._flush_after
        return not before

    def make_due(self) -> None:
        self._send_at = 0.0

    async def send_all(self) -> None:
        """Returns after a failure, or once it is closed and all is confirmed."""
        with remote.pipeline() if (remote := self._context.remote) else nullcontext() as pipeline:
            while await self._is_due() and await self.send_next(Deadline(None), pipeline):
                pass

    async def _is_due(self) -> bool:
        """Wait until there are records to send. False once there never will be."""
        with self.lock:
            while not self._senders:
                early = self._send_at - time.monotonic()
                if self._buffer.count and (early <= 0 or self.is_full or self.is_closed):
                    break
                if self.is_closed:
                    return False
                await self.has_work.wait(min(early, 3600) if self._buffer.count else None)
            return True

    async def send_next(self, deadline: Deadline, pipeline: Pipeline | None = None) -> bool:
        """False if it has left a failure for the caller."""
        try:
            with self.lock:
                is_quick = not self._senders and self.is_full
                sender = self._senders[0] if self._senders else self._take_buffer()
            if pipeline is not None and (not is_quick or await sender.send_ahead(pipeline, 0)):
                await self._send_ahead(pipeline)
            await sender.send(deadline)
        except Exception as error:
            with self.lock:
                if not (isinstance(error, TooLarge | InvalidArgument) and "record" in error.details):
                    self.failure = error
                elif sender.isolate(error.details["record"]):
                    self._give_up_record(error)
                self.progress.notify()
                return self.failure is None
        with self.lock:
            self._senders.popleft()
            self.progress.notify()
        return True

    def _take_buffer(self) -> Sender:
        assert self.producer is not None
        sender = Sender(self._context, self.producer, self._buffer.records())
        self._buffer = self._new_buffer()
        self._senders.append(sender)
        self.progress.notify()
        return sender

    async def _send_ahead(self, pipeline: Pipeline) -> None:
        """Send further buffers behind those that are unanswered. After a failure, those that are left go singly."""
        while len(pipeline) == len(self._senders) < IN_FLIGHT:
            with self.lock:
                in_flight_bytes = sum(sender.nbytes for sender in self._senders)
                if in_flight_bytes >= IN_FLIGHT * FLUSH_BYTES or not await self._is_due_soon():
                    return
                before, sender = self._unconfirmed, self._take_buffer()
            await sender.send_ahead(pipeline, before)

    async def _is_due_soon(self) -> bool:
        """No answer is read meanwhile, so it does not wait if a caller has asked for a flush."""
        deadline = Deadline(_QUICKLY_SECONDS)
        while self._send_at and not self.is_full and deadline.left:
            await self.has_work.wait(deadline.left)
        return self.is_full or (self._buffer.count > 0 and not self._send_at)

    def _give_up_record(self, refusal: BatchfeedError) -> None:
        """No retry can get it in. The writer is left as if `put` had refused it, and the caller's next call is told."""
        self.offset -= 1
        self._refused += 1
        self.after_refusal = True
        number = self.offset - self.pending
        cause = re.sub(r"^record \d+", f"record {number}", str(refusal))
        self.failure = type(refusal)(cause, **refusal.details | {"record": number, "accepted": None})
        self.failure.add_note(f"The writer has dropped record {number}, and numbers the later ones one lower.")
