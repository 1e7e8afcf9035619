"""A writer's life: claiming its name, waiting for its background job, and the ways in which it ends."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from batchfeed.client.context import QueueContext
from batchfeed.client.producing import exit_flush
from batchfeed.client.producing.send_queue import SendQueue
from batchfeed.client.producing.sender import Producer
from batchfeed.client.producing.tables import is_table, runs_of
from batchfeed.client.retry import Deadline, check_seconds
from batchfeed.client.runtime import Job, Threads, run_blocking
from batchfeed.errors import (
    BatchfeedError,
    DataLoss,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    OffsetGap,
    QueueClosed,
)
from batchfeed.protocol import AUTOMATIC_PREFIX, fresh_id
from batchfeed.records.record_buffer import checked_copy, copied
from batchfeed.schema.base import check_name, printable
from batchfeed.transforms.checks import check_records

_log = logging.getLogger("batchfeed")

# How long a writer that is left by an exception, or dropped, makes its caller wait while it sends what it has.
LAST_TRY_SECONDS = 5.0
# A process that ends normally waits for its writers until no record has gone in for this long.
EXIT_SECONDS = 30.0

_all: "weakref.WeakSet[WriterSession]" = weakref.WeakSet()


class WriterSession:
    def __init__(self, context: QueueContext, producer: str | None, flush_after: float) -> None:
        if producer is not None and check_name(producer, "producer").startswith(AUTOMATIC_PREFIX):
            raise InvalidArgument(f"a producer's name cannot start with {AUTOMATIC_PREFIX!r}")
        self.context = context
        self._name = producer
        self._flush_after = check_seconds(flush_after, "flush_after")
        self._key = fresh_id()
        self._gave_up = False
        self._pid = os.getpid()
        self._begin()
        _all.add(self)

    def reset(self) -> None:
        """A forked child begins empty, since what was buffered is the parent's to send."""
        was_closed = self._queue.is_closed
        self._begin()
        self._queue.is_closed = was_closed

    def _begin(self) -> None:
        self._queue = SendQueue(self.context, Producer() if self._name is None else None, self._flush_after)
        self._job: Job | None = None
        self._is_exiting = False  # No thread can be started, so callers do the sending.
        self._caller_gave_up = False  # Its last call ended early, so it does not want a long wait at exit either.
        self._caller_knows = False  # It has been told that what is left will not go in.
        self._has_lost = False
        self.is_entered = False  # A `with` block of this process will flush it.
        self._is_unbuffered = False  # Nothing would flush it when the process ends, so each put waits.

    @property
    def offset(self) -> int:
        if self._queue.producer is None:
            raise InvalidArgument("a named writer learns its offset when it is entered; use `async with`")
        return self._queue.offset

    @property
    def pending(self) -> int:
        return self._queue.pending

    @property
    def _is_after_exit(self) -> bool:
        return exit_flush.has_begun and isinstance(self.context.runtime, Threads)

    @property
    def _is_parents(self) -> bool:
        return self._name is not None and self._pid != os.getpid()

    async def open(self) -> None:
        if self._queue.producer is None and (producer := self._name) is not None:
            if self._is_parents:
                raise InvalidArgument(f"writer {producer!r} belongs to the parent process; open another here")
            info = await self.context.retry(self.context.backend.claim_producer, producer, self._key)
            if self._queue.producer is None:
                self._queue.offset = info.next_offset
                self._queue.producer = Producer(producer, info.next_offset, self._key)

    async def put_many(self, given: Any, timeout: float | None) -> int:
        if is_table(given):
            return await self._put_table(given, Deadline(timeout))
        records = checked_copy(self.context.components, given, self.context.backend.identity.spec.max_bytes)
        check_records(records)
        if len(records):
            await self.put(records, timeout, is_run=True)
        return len(records)

    async def _put_table(self, table: Any, deadline: Deadline) -> int:
        runs, count = runs_of(self.context.components, table, self.context.backend.identity.spec.max_bytes), 0
        try:
            while (run := await self.context.runtime.compute(partial(next, runs, None))) is not None:
                await self.put(copied(run), deadline.timeout, is_run=True)
                count += len(run)
        except Exception as error:
            error.add_note(f"The writer has taken {count} records of this call.")
            raise
        return count

    async def put(self, record: Any, timeout: float | None, is_run: bool = False) -> None:
        await self.open()
        if self._queue.is_overdue:
            await self.context.runtime.sleep(0)  # A producer that never waits must still let the sender run.
        with self._queue.lock:
            if self._queue.is_full or self._queue.failure:
                with self._for_caller():
                    await self._wait_until(lambda: not self._queue.is_full, timeout)
            if self._queue.is_closed:
                raise InvalidArgument("the writer is closed")
            if self._queue.after_refusal:
                self._wake()
            was_empty = self._queue.add(record, is_run)
            self._caller_gave_up = self._caller_knows = False
            if was_empty and self.context.heartbeat_backend is not None:  # An in-process queue ends with the process.
                exit_flush.register(self)
                self._is_unbuffered = exit_flush.may_end_unnoticed() and not self.is_entered
            if was_empty or self._queue.is_full:
                self._wake()
            if self._is_unbuffered and not self._is_after_exit:
                await self._confirm(Deadline(timeout))
        if self._is_after_exit:
            exit_flush.flush_all()

    async def _confirm(self, deadline: Deadline) -> None:
        """Wait until the records are in. The record has been taken, so a failure is left for the next call."""
        self._queue.make_due()
        self._wake()
        while self.pending and self._queue.failure is None and deadline.left:
            await self._queue.progress.wait(deadline.timeout)

    @contextmanager
    def _for_caller(self) -> Iterator[None]:
        """Note what a wait raises to the caller, since that decides how the process exits."""
        try:
            yield
        except BaseException as error:
            self._caller_gave_up = True
            self._caller_knows = self._queue.is_closed or isinstance(error, QueueClosed | NotFound | OffsetGap)
            raise

    async def flush(self, timeout: float | None) -> None:
        await self.open()
        with self._for_caller():
            await self._flush(timeout)

    async def _flush(self, timeout: float | None) -> None:
        try:
            with self._queue.lock:
                self._queue.make_due()
                target = self._queue.settled + self.pending
                await self._wait_until(lambda: self._queue.settled >= target, timeout)
        finally:
            if self._queue.is_closed and (job := self._job) is not None:
                self._job = None
                job.cancel()
                await job.join()
        self._unregister_if_done()

    def _unregister_if_done(self) -> None:
        if self._queue.is_closed and not (self.pending or self._has_lost):
            exit_flush.unregister(self)

    async def close(self, timeout: float | None) -> None:
        if not self._is_parents:
            await self.open()
            self._queue.is_closed = True
            await self.flush(timeout)

    async def finish(self, timeout: float | None) -> None:
        if (producer := self._name) is None:
            raise InvalidArgument("only a named producer can finish: use queue.writer(producer=...)")
        await self.open()
        await self.close(timeout)
        await self._check_not_taken_over()
        await self.context.retry(self.context.backend.finish_producer, producer)

    async def fail(self, message: str) -> None:
        self._caller_knows = True
        await self._abandon()
        await self._check_not_taken_over()
        await self.context.retry(self.context.backend.close, False, printable(message) or "no message")

    async def _check_not_taken_over(self) -> None:
        if self._queue.producer is not None and self._queue.producer.writer is not None:
            await self.context.retry(self._queue.producer.stored_offset, self.context)

    async def leave(self, error: BaseException | None) -> None:
        """The end of a `with` block."""
        if isinstance(error, SystemExit) and not error.code:
            await self.close(None)
        elif error is None:
            try:
                await self._leave_cleanly()
            except BatchfeedError:
                if self._queue.after_refusal:
                    await self._abandon()
                raise
        elif self._queue.producer is not None:
            self._caller_gave_up = True
            self._caller_knows |= self._name is not None  # Its next start goes on from the queue's offset.
            await self._abandon()
            try:
                await self.context.backend.report_error(
                    self._queue.producer.id, printable(f"{type(error).__name__}: {error}")
                )
            except BatchfeedError as unsent:
                _log.debug("the producer's error could not be reported: %s", unsent)

    async def _leave_cleanly(self) -> None:
        if self._queue.is_closed and self.pending and not self._gave_up:
            await self.close(None)
        elif not self._queue.is_closed:
            counted = self._name is not None and self.context.backend.identity.spec.producers is not None
            await (self.finish(None) if counted and not self._is_parents else self.close(None))

    async def drop(self) -> None:
        """Nothing refers to the writer any more. What cannot be sent at once goes on in the background."""
        await self._abandon()
        with self._queue.lock:
            if self._caller_knows:
                exit_flush.unregister(self)
            elif self.pending:
                self._wake()

    def flush_at_exit(self, is_normal: bool) -> bool:
        if not self._is_exiting:
            self._stop_background()
        with self._queue.lock:
            if (self.pending or self._queue.failure) and not (self._caller_knows and self._gave_up):
                run_blocking(self._send_rest(is_patient=is_normal and not self._caller_gave_up))
            return self._caller_knows or not (self.pending or self._has_lost)

    def _stop_background(self) -> None:
        with self._queue.lock:
            self._is_exiting, job, self._job = True, self._job, None
        if not isinstance(self.context.runtime, Threads):  # Its event loop is gone, and the job with it.
            self.context = self.context.blocking()
            self._queue.move_to(self.context)
        elif job is not None:
            job.cancel()
            run_blocking(job.join())
        with self._queue.lock:
            if not (self._queue.after_refusal or isinstance(self._queue.failure, DataLoss)):
                self._queue.failure = None  # It may have passed, so the records get one more try.
            self._queue.progress.notify()

    async def _abandon(self) -> None:
        """Close for a caller that cannot take an error. Failures are logged."""
        if self._queue.producer is not None and not self._gave_up:
            self._gave_up = self._queue.is_closed = True
            with self.context.runtime.shield():
                await self._send_rest(is_patient=False)

    async def _send_rest(self, is_patient: bool) -> None:
        deadline, name = Deadline(LAST_TRY_SECONDS), self.context.name
        # A named producer restarts from the queue's offset. So it must send nothing after a refused record.
        while not (self._queue.after_refusal and self._name is not None and self._queue.failure is None):
            pending = self.pending
            try:
                await self._flush(EXIT_SECONDS if is_patient else deadline.left)
                return
            except BatchfeedError as error:
                if self._queue.after_refusal:
                    self._has_lost = True
                    _log.warning("queue %r refused a record: %s", name, error)
                elif isinstance(error, DataLoss) and "lost" in error.details:
                    self._has_lost = True
                    _log.warning("%s", error)
                elif not (is_patient and self.pending < pending):
                    _log.warning("%d records may not have reached queue %r: %s", self.pending, name, error)
                    return
        if self.pending:
            _log.warning("%d records that follow a refused one were not sent to queue %r", self.pending, name)

    async def _wait_until(self, done: Callable[[], bool], timeout: float | None) -> None:
        """Raises the sender's failure once. The records stay, and the next call has them sent again."""
        deadline = Deadline(timeout)
        while True:
            if self._queue.failure is not None:
                self._queue.failure.add_note(f"The writer still has {self.pending} records; flush() tries them again.")
                try:
                    raise self._queue.failure  # Not through a local, which would form a cycle with the traceback.
                finally:
                    self._queue.failure = self._job = None
            if done():
                return
            self._wake()
            if self._is_exiting:
                await self._queue.send_next(deadline)
                continue
            if not deadline.left:
                raise DeadlineExceeded(
                    f"timed out with {self.pending} records unconfirmed, which the writer keeps{await self._reason()}"
                )
            await self._queue.progress.wait(deadline.timeout)

    async def _reason(self) -> str:
        with suppress(BatchfeedError):
            for waiter in (await self.context.backend.info()).waiters:
                if self._queue.producer is not None and waiter.id == self._queue.producer.id:
                    return f": {waiter.reason}"
        return ""

    def _wake(self) -> None:
        self._queue.after_refusal = False
        if not (self._is_exiting or self._is_after_exit):
            self._job = self._job or self.context.runtime.job(self._send_all, on_loop_end=self._on_loop_end)
            self._job.start()
        self._queue.has_work.notify()

    async def _send_all(self) -> None:
        await self._queue.send_all()
        self._unregister_if_done()

    async def _on_loop_end(self) -> None:
        self._job = None
        if self.pending and not self._queue.is_closed:
            await self._abandon()


def _reset_all() -> None:
    for session in [*_all]:
        session.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
