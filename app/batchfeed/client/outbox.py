"""A writer's buffer, and the background job that empties it."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from batchfeed.client.link import Link
from batchfeed.client.patience import POLL_SECONDS, Deadline, check_seconds
from batchfeed.client.runtime import Job
from batchfeed.client.shipment import Lane, Shipment
from batchfeed.errors import BatchfeedError, DeadlineExceeded, InvalidArgument, TooLarge
from batchfeed.protocol import AUTOMATIC_PREFIX, Origin, Wait, fresh_id
from batchfeed.records.convert import from_records
from batchfeed.records.record_buffer import RecordBuffer
from batchfeed.schema.base import check_name, printable

_log = logging.getLogger("batchfeed")

FLUSH_BYTES = 2 * 2**20
FLUSH_RECORDS = 2048
# How long a writer that is left by an exception, or dropped, keeps trying to send what it has.
LAST_TRY_SECONDS = 5.0


class Outbox:
    def __init__(self, link: Link, producer: str | None, flush_after: float) -> None:
        if producer is not None and check_name(producer, "producer").startswith(AUTOMATIC_PREFIX):
            raise InvalidArgument(f"a producer's name cannot start with {AUTOMATIC_PREFIX!r}")
        self.link = link
        self._producer = producer
        self._flush_after = check_seconds(flush_after, "flush_after")
        self._key = fresh_id()
        self._closed = self._gave_up = False
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._lock = self.link.runtime.lock()
        self._has_work = self.link.runtime.condition(self._lock)
        self._progress = self.link.runtime.condition(self._lock)
        self._lane = Lane() if self._producer is None else None
        self._offset = 0
        self._refused = 0
        self._after_refusal = False  # The caller has yet to go on from the last refused record.
        self._buffer = self._new_buffer()
        self._send_at = 0.0
        self._shipment: Shipment | None = None
        self._failure: Exception | None = None
        self._job: Job | None = None

    def _new_buffer(self) -> RecordBuffer:
        return RecordBuffer(self.link.backend.forms, self.link.backend.identity.spec.max_bytes)

    @property
    def offset(self) -> int:
        if self._lane is None:
            raise InvalidArgument("a named writer learns its offset when it is entered; use `async with`")
        return self._offset

    @property
    def pending(self) -> int:
        with self._lock:
            return self._buffer.count + (self._shipment.count - self._shipment.done if self._shipment else 0)

    @property
    def _is_full(self) -> bool:
        return self._buffer.nbytes >= FLUSH_BYTES or self._buffer.count >= FLUSH_RECORDS

    async def open(self) -> None:
        if self._pid != os.getpid():
            if self._producer is not None:
                raise InvalidArgument(f"writer {self._producer!r} belongs to the parent process; open another here")
            self._begin()  # What was buffered is the parent's to send.
        if self._lane is None and (producer := self._producer) is not None:
            info = await self.link.retries.run(lambda: self.link.backend.claim_producer(producer, self._key))
            if self._lane is None:
                self._lane, self._offset = Lane(producer, info.next_offset, self._key), info.next_offset

    async def put(self, record: Any, timeout: float | None) -> None:
        await self.open()
        if self._buffer.count and time.monotonic() > self._send_at:
            await self.link.runtime.sleep(0)  # A producer that never waits must still let the sender run.
        with self._lock:
            if self._is_full or self._failure:
                await self._wait_until(lambda: not self._is_full, timeout)
            if self._closed:
                raise InvalidArgument("the writer is closed")
            if self._after_refusal:
                self._wake()
            self._buffer.add(record, self._offset)
            self._offset += 1
            if self._buffer.count == 1:
                self._send_at = time.monotonic() + self._flush_after
            if self._buffer.count == 1 or self._is_full:
                self._wake()

    async def flush(self, timeout: float | None) -> None:
        await self.open()
        try:
            with self._lock:
                target, self._send_at = self._offset + self._refused, 0.0
                await self._wait_until(lambda: self._offset + self._refused - self.pending >= target, timeout)
        finally:
            if self._closed and (job := self._job) is not None:
                self._job = None
                job.cancel()
                await job.join()

    async def close(self, timeout: float | None) -> None:
        if self._pid == os.getpid() or self._producer is None:
            await self.open()
            self._closed = True
            await self.flush(timeout)

    async def finish(self, timeout: float | None) -> None:
        if (producer := self._producer) is None:
            raise InvalidArgument("only a named producer can finish: use queue.writer(producer=...)")
        await self.open()
        await self.close(timeout)
        await self._check_not_taken_over()
        await self.link.retries.run(lambda: self.link.backend.finish_producer(producer))

    async def fail(self, message: str) -> None:
        await self.abandon()
        await self._check_not_taken_over()
        await self.link.retries.run(lambda: self.link.backend.close(False, printable(message) or "no message"))

    async def _check_not_taken_over(self) -> None:
        if self._lane is not None and self._lane.writer is not None:
            nothing, origin = from_records(self.link.backend.forms, []), Origin(self._lane.producer, 0, self._key)
            await self.link.retries.run(lambda: self.link.backend.enqueue(nothing, origin, Wait(POLL_SECONDS)))

    async def leave(self, error: BaseException | None) -> None:
        """The end of a `with` block."""
        if error is None:
            try:
                await self._leave_cleanly()
            except BatchfeedError:
                if self._after_refusal:
                    await self.abandon()
                raise
        else:
            await self.abandon()
            try:
                assert self._lane is not None
                await self.link.backend.report_error(self._lane.producer, printable(f"{type(error).__name__}: {error}"))
            except BatchfeedError as unsent:
                _log.debug("the producer's error could not be reported: %s", unsent)

    async def _leave_cleanly(self) -> None:
        if self._closed and self.pending and not self._gave_up:
            await self.close(None)
        elif not self._closed:
            counted = self._producer is not None and self.link.backend.identity.spec.producers is not None
            await (self.finish(None) if counted and self._pid == os.getpid() else self.close(None))

    async def abandon(self) -> None:
        """Close where no error can be raised."""
        if self._pid != os.getpid() or self._lane is None or self._gave_up or (self._closed and not self.pending):
            return
        self._gave_up = True
        deadline, name = Deadline(LAST_TRY_SECONDS), self.link.name
        # A named producer restarts from the queue's offset, which records sent past a refused one would put wrong.
        while not (self._after_refusal and self._producer is not None and self._failure is None):
            try:
                await self.close(deadline.left)
                return
            except BatchfeedError as error:
                if not self._after_refusal:
                    _log.warning("%d records may not have reached queue %r: %s", self.pending, name, error)
                    return
                _log.warning("queue %r refused a record: %s", name, error)
        self._closed = True
        if self.pending:
            _log.warning("%d records that follow a refused one were not sent to queue %r", self.pending, name)

    async def _wait_until(self, done: Callable[[], bool], timeout: float | None) -> None:
        """Raises the sender's failure once. The records stay, and the next call has them sent again."""
        deadline = Deadline(timeout)
        while True:
            if self._failure is not None:
                self._failure.add_note(f"The writer still has {self.pending} records; flush() tries them again.")
                try:
                    raise self._failure  # In a local it would be in its own traceback, and keep the producer's frame.
                finally:
                    self._failure = self._job = None
            if done():
                return
            self._wake()
            if not deadline.left:
                raise DeadlineExceeded(
                    f"timed out with {self.pending} records unconfirmed, which the writer keeps{await self._reason()}"
                )
            await self._progress.wait(deadline.timeout)

    async def _reason(self) -> str:
        with suppress(BatchfeedError):
            for waiter in (await self.link.backend.info()).waiters:
                if self._lane is not None and waiter.id == self._lane.producer:
                    return f": {waiter.reason}"
        return ""

    def _wake(self) -> None:
        self._after_refusal = False
        self._job = self._job or self.link.runtime.spawn(self._send_all)
        self._has_work.notify()

    async def _send_all(self) -> None:
        try:
            while True:
                shipment = await self._next_shipment()
                try:
                    await shipment.send(Deadline(None))
                except (TooLarge, InvalidArgument) as error:
                    if "record" not in error.details:
                        raise
                    with self._lock:
                        if shipment.isolate(error.details["record"]):
                            return self._give_up_record(error)
                else:
                    with self._lock:
                        self._shipment = None
                        self._progress.notify()
        except asyncio.CancelledError:
            if not self._closed and self.pending:
                self._job = None  # The event loop is ending with the writer still open.
                await self.abandon()
            raise
        except Exception as error:
            with self._lock:
                self._failure = error
                self._progress.notify()

    def _give_up_record(self, refusal: BatchfeedError) -> None:
        """No retry can get it in. The writer is left as if `put` had refused it, and the caller's next call is told."""
        self._offset -= 1
        self._refused += 1
        self._after_refusal = True
        number = self._offset - self.pending
        cause = re.sub(r"^record \d+", f"record {number}", str(refusal))
        self._failure = type(refusal)(cause, **refusal.details | {"record": number, "accepted": None})
        self._failure.add_note(f"The writer has dropped record {number}, and numbers the later ones one lower.")
        self._progress.notify()

    async def _next_shipment(self) -> Shipment:
        with self._lock:
            while self._shipment is None:
                early = self._send_at - time.monotonic()
                if self._buffer.count and (early <= 0 or self._is_full):
                    assert self._lane is not None
                    self._shipment = Shipment(self.link, self._lane, self._buffer.records())
                    self._buffer = self._new_buffer()
                    self._progress.notify()
                else:
                    await self._has_work.wait(min(early, 3600) if self._buffer.count else None)
            return self._shipment
