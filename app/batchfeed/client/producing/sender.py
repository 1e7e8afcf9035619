"""Gets records into a queue exactly once, through timeouts and lost answers, by the producer's offsets."""

import math
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

from batchfeed.client.context import QueueContext
from batchfeed.client.retry import POLL_SECONDS, Deadline, LongWait
from batchfeed.client.transport.answers import says_what_happened
from batchfeed.client.transport.stream import Pending, Pipeline
from batchfeed.errors import (
    BatchfeedError,
    DataLoss,
    DeadlineExceeded,
    OffsetGap,
    PartlyAccepted,
    TooLarge,
    Unavailable,
)
from batchfeed.protocol import AUTOMATIC_PREFIX, ProducerOffset, Wait, fresh_id
from batchfeed.records.convert import from_records
from batchfeed.records.records import Records
from batchfeed.schema.status import Enqueued

REQUEST_BYTES = 16 * 2**20


@dataclass
class Producer:
    """A producer id and its next offset. Only one `Sender` may `send` with it at a time."""

    id: str = field(default_factory=lambda: fresh_id(AUTOMATIC_PREFIX))
    offset: int = 0
    writer: str | None = None  # Set for a named producer.
    # Lowered once the server, or a proxy before it, has refused a body.
    request_bytes: int = field(default_factory=lambda: REQUEST_BYTES)
    sent_ahead: int = 0  # The offset after the last record that was sent ahead of its turn.

    @property
    def position(self) -> ProducerOffset:
        return ProducerOffset(self.id, self.offset, self.writer)

    async def stored_offset(self, context: QueueContext) -> int:
        """Asks the queue with an empty enqueue, which raises `OffsetGap` if another writer has claimed the name."""
        nothing, start = from_records(context.components, []), ProducerOffset(self.id, 0, self.writer)
        return (await context.backend.enqueue(nothing, start, Wait(POLL_SECONDS))).next_offset or 0


class ProducerPool:
    """Idle automatic producers. One is given back only after a success, since otherwise its offset is in doubt."""

    def __init__(self) -> None:
        self._free: deque[tuple[Producer, int]] = deque()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def take(self) -> Producer:
        with suppress(IndexError):
            while True:
                producer, owner = self._free.pop()
                if owner == os.getpid():
                    return producer
        return Producer()

    def give_back(self, producer: Producer) -> None:
        self._free.append((producer, os.getpid()))


class Sender:
    """After any failure `send` may be called again, and goes on without a gap or a repeat."""

    def __init__(self, context: QueueContext, producer: Producer, records: Records) -> None:
        self.count, self.nbytes = len(records), records.nbytes
        self.done = 0
        self.context = context
        self._producer = producer
        self._parts = deque(records.split(producer.request_bytes))
        # A request may have taken effect unseen, so the queue may rightly have this many more than were confirmed.
        self._in_doubt = 0
        self._done_is_exact = True
        self._long_wait = LongWait(context.name)
        self._ahead: Pending[Enqueued] | None = None

    @property
    def left(self) -> int:
        return self.count - self.done

    def add(self, records: Records) -> None:
        self.count, self.nbytes = self.count + len(records), self.nbytes + records.nbytes
        self._parts += records.split(self._producer.request_bytes)

    def move_to(self, context: QueueContext) -> None:
        self.context, self._ahead = context, None

    async def send_ahead(self, pipeline: Pipeline, before: int) -> bool:
        """Send the records behind `before` others that are unconfirmed, and leave the answer to `send`.

        False if that cannot be done. `send` then meets the cause again, if it lasts.
        """
        if len(self._parts) != 1 or self._in_doubt or (remote := self.context.remote) is None:
            return False
        producer, wait = self._producer, self._long_wait.poll(math.inf)
        position = ProducerOffset(producer.id, producer.offset + before, producer.writer)
        self._in_doubt, self._done_is_exact = self.left, False
        producer.sent_ahead = max(producer.sent_ahead, position.offset + self.left)
        with suppress(BatchfeedError):
            self._ahead = await pipeline.send(remote.enqueue_call(self._parts[0], position, wait))
            if self._ahead is None:
                self._in_doubt, self._done_is_exact = 0, True
        return self._ahead is not None

    async def send(self, deadline: Deadline) -> None:
        long_wait = self._long_wait
        try:
            while self._parts:
                await long_wait.run(lambda wait: self.context.retry(self._request, wait, deadline=deadline), deadline)
        except DeadlineExceeded as timeout:
            reason = re.sub("^timed out[^:]*: ", "", str(timeout))
            if not self._done_is_exact:
                raise Unavailable(
                    f"timed out before learning what a lost answer said: {reason}", accepted=None
                ) from None
            if not self.done:
                raise
            raise PartlyAccepted(
                f"timed out after {self.done} of {self.count} records went in: {reason}", accepted=self.done
            ) from None
        except BatchfeedError as error:
            if "record" in error.details and self.done:
                error.details["record"] += self.done
                error.add_note(f"It is record {error.details['record']} of this call; the first {self.done} went in.")
            error.details["accepted"] = self.done if self._done_is_exact else None
            raise

    def isolate(self, record: int) -> bool:
        """Give the records before a refused one a request of their own. If there are none, give it up, and say so."""
        part, before = self._parts.popleft(), record - self.done
        kept = [part.slice(0, before), part.slice(before, len(part))] if before else [part.slice(1, len(part))]
        self._parts.extendleft(filter(len, reversed(kept)))
        if not before:
            self.count -= 1
        return not before

    async def _request(self, wait: Wait) -> None:
        wait = replace(wait, more=len(self._parts) > 1)
        producer, before = self._producer, (self._in_doubt, self._done_is_exact)
        self._in_doubt, self._done_is_exact = max(self._in_doubt, len(self._parts[0])), False
        ahead, self._ahead = self._ahead, None
        try:
            # An answer is used only if all earlier calls succeeded. So no gap that this sender hears of is its own.
            if ahead is not None and ahead.is_next:
                before = 0, True
                enqueued = await ahead.result()
            else:
                enqueued = await self.context.backend.enqueue(self._parts[0], producer.position, wait)
        except OffsetGap as gap:
            self._in_doubt, self._done_is_exact = before
            if producer.writer is not None:
                raise
            self._start_afresh(gap)
        except BatchfeedError as error:
            if says_what_happened(error):
                self._in_doubt, self._done_is_exact = before
            if isinstance(error, TooLarge) and "record" not in error.details:
                return await self._send_less(error)
            if "next_offset" in error.details:
                stored = self._advance(error.details["next_offset"], error.accepted or 0)
                if error.details.get("record", stored) < stored:
                    return None  # The refused record went in earlier, unseen.
                if "record" in error.details:
                    error.details["record"] -= stored
            if isinstance(error, PartlyAccepted):
                raise DeadlineExceeded(str(error)) from None
            raise
        else:
            self._in_doubt, self._done_is_exact = before
            assert enqueued.next_offset is not None
            self._advance(enqueued.next_offset, enqueued.accepted)

    def _start_afresh(self, gap: OffsetGap) -> None:
        """The queue has fewer of an automatic producer's records than it has confirmed."""
        producer = self._producer
        lost = producer.offset - gap.details.get("next_offset", 0)
        producer.id, producer.offset, producer.sent_ahead = Producer().id, 0, 0
        if not gap.details.get("forgotten"):  # A queue may forget an id that lay idle, and then it has lost nothing.
            raise DataLoss(
                f"queue {self.context.name!r} has lost the last {lost} records that it had confirmed to this "
                "producer, as its store can in a failover",
                lost=lost,
            ) from None

    async def _send_less(self, refusal: TooLarge) -> None:
        part, producer = self._parts[0], self._producer
        # Were the record stored after all, the next one would take its offset and be skipped. So ask the queue.
        if len(part) == 1 and self._in_doubt and self._advance(await producer.stored_offset(self.context), 0):
            return
        if len(part) <= 1:
            if len(part):
                refusal.details["record"] = 0
            raise refusal
        # A body has a header and lengths besides the data. A proxy does not say what its limit is.
        stated = refusal.details.get("maximum", 0) * 9 // 10
        producer.request_bytes = stated if 0 < stated < part.nbytes else max(1, part.nbytes // 2)
        fewer = len(part) if producer.request_bytes < part.nbytes else (len(part) + 1) // 2
        self._parts = deque(piece for old in self._parts for piece in old.split(producer.request_bytes, fewer))

    def _advance(self, next_offset: int, accepted: int) -> int:
        stored = max(0, next_offset - self._producer.offset)
        if next_offset <= self._producer.sent_ahead:
            stored = min(stored, self.left)  # The others are those of later senders.
        if stored > max(accepted, self._in_doubt):
            raise OffsetGap(
                f"producer {self._producer.id!r} is at offset {next_offset}, beyond what this writer has sent: "
                "another writer is using the name",
                next_offset=next_offset,
            )
        self._producer.offset += stored
        self.done += stored
        self._done_is_exact = True
        self._in_doubt = max(0, self._in_doubt - stored)
        left = stored
        while self._parts and len(self._parts[0]) <= left:
            left -= len(self._parts.popleft())
        if left:
            self._parts[0] = self._parts[0].slice(left, len(self._parts[0]))
        return stored
