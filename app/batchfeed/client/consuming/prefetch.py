"""The background jobs that keep one cursor supplied, acknowledged and alive."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from batchfeed.client.consuming.batch_builder import BatchBuilder
from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.context import QueueContext
from batchfeed.client.retry import Deadline, LongWait
from batchfeed.client.runtime import Threads
from batchfeed.errors import BatchfeedError, DeadlineExceeded, Unavailable
from batchfeed.protocol import Fetch, QueueBackend, Steps
from batchfeed.records.batch import Batch
from batchfeed.schema.batch import ConsumerSpec

_log = logging.getLogger("batchfeed")

# An acknowledgement waits this long for a fetch to ride on. The bound is what keeps trainers at the end of a queue
# from waiting on each other.
ACK_DELAY_SECONDS = 0.03
WARN_AT_PRESSURE = 0.5


class Prefetcher:
    """`on_loop_end` is awaited if the event loop cancels the jobs before `stop` does."""

    def __init__(
        self,
        context: QueueContext,
        spec: ConsumerSpec,
        builder: BatchBuilder,
        cursor: Cursor,
        timeout: float,
        on_loop_end: Callable[[], Awaitable[None]],
    ) -> None:
        self._spec = spec
        self._builder = builder
        self._context = context
        self._cursor = cursor
        self._timeout = timeout
        self._on_loop_end = on_loop_end
        self._lock = context.runtime.lock()
        self._arrived, self._fetch_wanted, self._ack_owed = (context.runtime.condition(self._lock) for _ in range(3))
        self._warned = False
        self._stopped = self._is_fetching = False
        cursor.drop_prefetched()
        self._jobs = [context.runtime.job(self._fetch_all), context.runtime.job(self._ack_all)]
        self._is_started = False

    async def next(self) -> Batch | None:
        """The next batch, or None if the feed was stopped meanwhile."""
        cursor = self._cursor
        with self._lock:
            cursor.ask(time.monotonic())
            self._ack_owed.notify()
            try:
                if not self._is_started:
                    for job in self._jobs:
                        job.start()
                    self._is_started = True
                while (upcoming := cursor.upcoming()) is None:
                    if self._stopped:
                        return None
                    self._fetch_wanted.notify()
                    await self._arrived.wait()
            finally:
                cursor.asked_at = None
        # The step counts as handed out last of all, so that Ctrl-C while it is being padded does not skip it.
        try:
            batch = self._builder.step(*upcoming)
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

    def cancel(self) -> None:
        with self._lock:
            self._stopped = True
            self._cursor.failure = None  # Its traceback leads back here, and the next feed asks again.
            self._arrived.notify()
        for job in self._jobs:
            job.cancel()

    async def join(self) -> None:
        jobs, self._jobs = self._jobs, []  # A cancelled task leads back here.
        for job in jobs:
            await job.join()

    async def _fetch_all(self) -> None:
        while True:
            with self._lock:
                while not self._cursor.wants_fetch:
                    self._is_fetching = False
                    await self._fetch_wanted.wait()
                self._is_fetching = True
            await self._fetch_next()
            with self._lock:
                self._arrived.notify()

    async def _fetch_next(self) -> None:
        cursor, long_wait = self._cursor, LongWait(self._context.name, self._spec.lease)
        while True:
            with self._lock:
                fetch = cursor.next_fetch()
                waited = time.monotonic() - cursor.asked_at if cursor.is_starved and cursor.asked_at else 0.0
            deadline = Deadline(max(0.0, self._timeout - waited))
            # A length-aware consumer holds a window of records that its trainer has not seen.
            idle = not fetch.prefetch and fetch.ack_before == fetch.step and not self._spec.is_length_aware
            try:
                steps = await self._context.retries.run(
                    partial(self._fetch, fetch, long_wait, deadline, idle), deadline
                )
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
        if builder.is_here:
            await builder.prepare(wait)
        # An event loop can be blocked while the answer arrives, so its streams never stop their heartbeats.
        if long_wait.is_lazy and isinstance(self._context.runtime, Threads):
            cursor.parked_until = time.monotonic() + (wait.timeout or 0)
        try:
            steps = await builder.fetch(cursor.consumer_rank, fetch, wait)
        except Unavailable:
            long_wait.may_be_lazy &= not long_wait.is_lazy  # A proxy may not wait that long.
            raise
        finally:
            cursor.parked_until = 0.0
        return await builder.get_ahead(steps, wait)

    def _received(self, fetch: Fetch, steps: Steps) -> None:
        with self._lock:
            self._cursor.received(fetch, steps)
        if steps.pressure >= WARN_AT_PRESSURE and not self._cursor.auto_ack and not self._warned:
            self._warned = True
            _log.warning(
                "steps that consumer %r has not committed take %.0f%% of the byte limit of queue %r; "
                "commit more often, or raise max_bytes or --max-memory",
                *(self._cursor.consumer_rank.consumer, 100 * steps.pressure, self._context.name),
            )

    async def _ack_all(self) -> None:
        try:
            while True:
                await self._ack_next()
        except asyncio.CancelledError:
            if not self._stopped:
                await self._on_loop_end()
            raise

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
        # Whatever is wrong, the next fetch or the closing meets it too, and carries this acknowledgement.
        with suppress(BatchfeedError):
            await self._context.retries.run(lambda: self._context.backend.ack(cursor.consumer_rank, before))
            self.confirm(before)


async def keep_alive(backend: QueueBackend, cursor: Cursor, lease: float) -> None:
    """Renew a lease for ever. It runs on a thread of its own."""
    while True:
        await Threads().sleep(lease / 4)
        if time.monotonic() >= cursor.parked_until:
            with suppress(BatchfeedError):
                await backend.ack(cursor.consumer_rank, None)
