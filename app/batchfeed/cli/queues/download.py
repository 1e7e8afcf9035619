"""Records out of a queue, through a leased consumer whose every step is one record.

A stream would acknowledge a batch once it is written; this does so once it has been read.
"""

import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from batchfeed.cli.queues.output import GRACE_SECONDS, Outlet
from batchfeed.cli.queues.record_lines import lines_of
from batchfeed.client.consuming.session import LEASE_SECONDS, LEAVE_SECONDS
from batchfeed.client.context import QueueContext
from batchfeed.client.queues import Queue
from batchfeed.client.retry import POLL_SECONDS, Deadline
from batchfeed.client.runtime import run_blocking
from batchfeed.errors import BatchfeedError, DeadlineExceeded, OutOfRange, ProducerFailed, Stalled
from batchfeed.protocol import AUTOMATIC_PREFIX, ConsumerRank, Fetch, Steps, Wait, fresh_id
from batchfeed.schema.batch import ConsumerSpec

_FETCH_RECORDS = 1024

Result = TypeVar("Result")


def download(queue: Queue, outlet: Outlet, count: int | None, timeout: float | None) -> None:
    taker = _Taker(queue._context, outlet, timeout)
    try:
        try:
            while wanted := min(_FETCH_RECORDS, math.inf if count is None else count - outlet.written):
                records = taker.fetch(int(wanted)).records
                outlet.write(lines_of({column.component.name: column.arrays() for column in records.columns}))
        except (OutOfRange, DeadlineExceeded, ProducerFailed, Stalled) as end:
            outlet.settle()
            if count is not None or isinstance(end, ProducerFailed | Stalled):
                raise BatchfeedError(f"{end}. Records taken: {outlet.written:,}") from None
        outlet.settle()
    except OSError as error:
        raise BatchfeedError(
            f"the output broke: {error.strerror}. Records taken: {outlet.safe:,}; any later ones are back in the queue"
        ) from None
    finally:
        taker.leave()


class _Taker:
    def __init__(self, context: QueueContext, outlet: Outlet, timeout: float | None) -> None:
        self._context, self._outlet, self._timeout = context, outlet, timeout
        self._backend = context.backend
        spec = ConsumerSpec(batch_size=1, layout="raw", lease=LEASE_SECONDS)
        info = self._call(partial(self._backend.open_consumer, fresh_id(AUTOMATIC_PREFIX), spec, None))
        self._seat = ConsumerRank(info.id, info.generation)
        self._left = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def fetch(self, count: int) -> Steps:
        outlet, deadline = self._outlet, Deadline(self._timeout)
        while True:
            outlet.look()
            holding = outlet.safe < outlet.written
            fetch = Fetch(outlet.written, count, outlet.safe, prefetch=holding)
            seconds = min(deadline.left, GRACE_SECONDS if holding else POLL_SECONDS)
            wait = Wait(seconds, self._seat.consumer, keep_place=deadline.left > seconds)
            try:
                return self._call(partial(self._backend.fetch, self._seat, fetch, wait))
            except DeadlineExceeded:
                if not wait.keep_place:
                    raise
            except Stalled:
                if not holding:
                    raise
                outlet.settle()

    def leave(self) -> None:
        self._left.set()
        deadline = Deadline(LEAVE_SECONDS)
        self._call(partial(self._backend.ack, self._seat, self._outlet.safe), deadline)
        self._call(partial(self._backend.delete_consumer, self._seat.consumer), deadline)

    def _keep_alive(self) -> None:
        """A pager may leave the output blocked for longer than the lease."""
        while not self._left.wait(LEASE_SECONDS / 4):
            with suppress(BatchfeedError):
                run_blocking(self._backend.ack(self._seat, None))

    def _call(self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        return run_blocking(self._context.retries.run(call, deadline))
