"""The background jobs that keep one cursor supplied and acknowledged."""

import logging
import time
from collections import deque
from contextlib import suppress

from batchfeed.client.consuming import paced_streams
from batchfeed.client.consuming.batch_builder import BatchBuilder
from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.consuming.loop_meter import LoopMeter
from batchfeed.client.context import QueueContext
from batchfeed.client.retry import Deadline, LongWait
from batchfeed.client.runtime import Threads, Work
from batchfeed.client.transport.http import HttpQueue
from batchfeed.client.transport.stream import Pending
from batchfeed.errors import BatchfeedError, DeadlineExceeded, Unavailable
from batchfeed.protocol import Fetch, Steps, Wait
from batchfeed.records.batch import Batch
from batchfeed.schema.batch import ConsumerSpec

_log = logging.getLogger("batchfeed")

# An acknowledgement is sent with the next fetch, or alone after this long. Otherwise trainers at the end of a queue
# would wait for each other's.
ACK_DELAY_SECONDS = 0.03
WARN_AT_PRESSURE = 0.5
# How long a fetch that is sent as credit waits. It is enough for a length-aware consumer's window to fill as usual.
_CREDIT_SECONDS = 0.2
_CREDITS_IN_FLIGHT = 2


class Prefetcher:
    """`on_loop_end` is awaited if the event loop ends while the stream is still open."""

    def __init__(
        self,
        context: QueueContext,
        spec: ConsumerSpec,
        builder: BatchBuilder,
        cursor: Cursor,
        meter: LoopMeter,
        timeout: float,
        on_loop_end: Work,
    ) -> None:
        self._spec = spec
        self._builder = builder
        self._context = context
        self._cursor = cursor
        self._meter = meter
        self._timeout = timeout
        self._lock = context.runtime.lock()
        self._arrived, self._fetch_wanted, self._ack_owed = (context.runtime.condition(self._lock) for _ in range(3))
        self._warned = False
        self._stopped = self._is_fetching = False
        cursor.drop_prefetched()
        meter.begin(time.monotonic())
        self._job = context.runtime.job(self._fetch_all, self._ack_all, on_loop_end=on_loop_end)
        if context.backend.identity.spec.pacing is not None:
            paced_streams.add(self, context.backend.identity.incarnation)

    async def next(self) -> Batch | None:
        """The next batch, or None if the prefetcher was stopped meanwhile."""
        cursor = self._cursor
        with self._lock:
            cursor.ask(time.monotonic())
            self._ack_owed.notify()
            try:
                self._job.start()
                while (upcoming := cursor.upcoming()) is None:
                    if self._stopped:
                        return None
                    self._fetch_wanted.notify()
                    await self._arrived.wait()
            finally:
                cursor.asked_at = None
        # The step counts as handed out last of all, so that Ctrl-C while it is being padded does not skip it.
        try:
            batch = self._builder.step(upcoming, cursor.step)
        except BatchfeedError:
            self._hand_out()
            raise
        self._hand_out()
        return batch

    def _hand_out(self) -> None:
        with self._lock:
            self._cursor.hand_out(time.monotonic())
            if not self._is_fetching and self._cursor.wants_fetch:
                self._fetch_wanted.notify()

    def confirm(self, before: int) -> None:
        with self._lock:
            self._cursor.confirm(before)

    @property
    def updates_handed_out(self) -> int | None:
        return self._cursor.updates_handed_out

    def note_published(self, version: int) -> None:
        with self._lock:
            self._cursor.note_published(version)

    async def stop(self) -> None:
        paced_streams.remove(self)
        with self._lock:
            self._stopped = True
            self._cursor.drop_failure()
            self._arrived.notify()
        self._job.cancel()
        await self._job.join()

    async def _fetch_all(self) -> None:
        while True:
            with self._lock:
                while not self._cursor.wants_fetch:
                    self._is_fetching = False
                    await self._fetch_wanted.wait()
                self._is_fetching = True
            if not ((remote := self._context.remote) and await self._fetch_on_credit(remote)):
                await self._fetch_next()
            with self._lock:
                self._arrived.notify()

    async def _fetch_on_credit(self, remote: HttpQueue) -> bool:
        """Have the server send each answer right after the last, while it has steps ready. False if none was sent for.

        A fetch can be repeated, so a failure is left for `_fetch_next` to meet again, and to wait out or report.
        """
        cursor, builder, has_asked = self._cursor, self._builder, False
        credits: deque[tuple[Fetch, Wait, Pending[Steps]]] = deque()
        with remote.pipeline() as pipeline:
            try:
                while True:
                    with self._lock:
                        fetch = cursor.next_credit(sum(given.max_steps for given, *_ in credits))
                    if fetch is not None and len(credits) < _CREDITS_IN_FLIGHT:
                        wait = LongWait(self._context.name, self._spec.lease).poll(min(_CREDIT_SECONDS, self._timeout))
                        call = remote.fetch_call(
                            cursor.consumer_rank, self._with_report(fetch), wait, builder.server_format, bool(credits)
                        )
                        if (pending := await pipeline.send(call)) is None:
                            return False
                        credits.append((fetch, wait, pending))
                        has_asked = True
                    elif credits:
                        fetch, wait, pending = credits.popleft()
                        self._received(fetch, await builder.transform_ahead(await pending.result(), wait))
                    else:
                        return has_asked
            except Exception as error:
                with self._lock:
                    cursor.credit_failed(error)
                    self._ack_owed.notify()
                return True

    async def _fetch_next(self) -> None:
        cursor, long_wait = self._cursor, LongWait(self._context.name, self._spec.lease)
        while True:
            with self._lock:
                fetch = cursor.next_fetch()
                waited = time.monotonic() - cursor.asked_at if cursor.is_starved and cursor.asked_at else 0.0
            deadline = Deadline(max(0.0, self._timeout - waited))
            # An idle consumer holds no records. A length-aware one never is, since it may hold a window of them.
            idle = not fetch.prefetch and fetch.ack_before == fetch.step and not self._spec.is_length_aware
            try:
                steps = await self._context.retry(self._fetch, fetch, long_wait, deadline, idle, deadline=deadline)
            except Exception as error:
                if isinstance(error, DeadlineExceeded) and long_wait.goes_on:
                    if cursor.is_starved:
                        long_wait.log(error)
                    continue
                with self._lock:
                    cursor.failed(fetch, error)
            else:
                self._received(fetch, steps)
            return

    async def _fetch(self, fetch: Fetch, long_wait: LongWait, deadline: Deadline, is_idle: bool) -> Steps:
        cursor, builder, wait = self._cursor, self._builder, long_wait.poll(deadline.left, lazy=is_idle)
        if builder.transforms_here:
            await builder.prepare(wait)
        # An event loop can be blocked while the answer arrives, so its streams never stop their heartbeats.
        if long_wait.is_lazy and isinstance(self._context.runtime, Threads):
            cursor.parked_until = time.monotonic() + (wait.timeout or 0)
        try:
            steps = await builder.fetch(cursor.consumer_rank, self._with_report(fetch), wait)
        except Unavailable as error:
            if not long_wait.is_lazy or "retry_after" in error.details:
                raise
            long_wait.may_be_lazy = False  # A proxy may not wait that long, which is no outage.
            return await self._fetch(fetch, long_wait, deadline, is_idle)
        finally:
            cursor.parked_until = 0.0
        return await builder.transform_ahead(steps, wait)

    def _with_report(self, fetch: Fetch) -> Fetch:
        report = self._meter.report(time.monotonic())
        return fetch if report is None else fetch._replace(report=report)

    def _received(self, fetch: Fetch, steps: Steps) -> None:
        with self._lock:
            self._cursor.received(fetch, steps)
            self._arrived.notify()
        if steps.pressure >= WARN_AT_PRESSURE and not self._cursor.auto_ack and not self._warned:
            self._warned = True
            _log.warning(
                "steps that consumer %r has not committed take %.0f%% of the bytes that queue %r may hold; "
                "commit more often, or raise the queue's max_bytes, or the server's --max-disk or --max-memory",
                *(self._cursor.consumer_rank.consumer, 100 * steps.pressure, self._context.name),
            )

    async def _ack_all(self) -> None:
        while True:
            await self._ack_next()

    async def _ack_next(self) -> None:
        cursor = self._cursor
        with self._lock:
            while cursor.ack_due <= cursor.ack_sent:
                await self._ack_owed.wait()
            owed = cursor.ack_due
        await self._context.runtime.sleep(ACK_DELAY_SECONDS)
        with self._lock:
            if cursor.ack_sent >= owed:
                return
            before = cursor.ack_sent = cursor.ack_due
        # An error can be ignored: the next fetch, or the close, sends this acknowledgement again and raises it.
        with suppress(BatchfeedError):
            report = self._meter.report(time.monotonic())
            await self._context.retry(self._context.backend.ack, cursor.consumer_rank, before, report)
            self.confirm(before)
