"""The public subscriptions: a queue's reading calls, with an order and consumers of their own."""

import logging
import os
import weakref
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, TypedDict

from batchfeed.client.consuming.session import LEASE_SECONDS, LEAVE_SECONDS
from batchfeed.client.consuming.streams import AsyncBatchStream, BatchStream
from batchfeed.client.context import QueueContext
from batchfeed.client.reading import AsyncReadable, BaseReadable, Readable, Stream
from batchfeed.client.retry import Deadline
from batchfeed.client.runtime import Job, Runtime, run_blocking
from batchfeed.errors import BatchfeedError, InvalidArgument, NotFound
from batchfeed.protocol import AUTOMATIC_PREFIX, QueueBackend, fresh_id
from batchfeed.schema.base import check_name
from batchfeed.schema.subscription import SubscriptionSpec

_log = logging.getLogger("batchfeed")

_RANKS_CONSUMER = "ranks"


class SubscriptionFields(TypedDict, total=False):
    epochs: int | None
    seed: int
    seed2: int
    kind: str | None
    min_after_dequeue: int | None
    start: Literal["oldest", "new"] | None
    lease: float | None


class Terms(NamedTuple):
    """What `subscribe` knew of a subscription when it made it."""

    lease: float | None = None
    is_unnamed: bool = False
    is_repeatable: bool = False  # Its queue keeps its records and was closed, so an equal one deals the same steps.


async def subscribe(context: QueueContext, name: str | None, fields: SubscriptionFields) -> tuple[QueueContext, Terms]:
    if name is None and fields.get("lease") is None:
        fields = {**fields, "lease": LEASE_SECONDS}
    spec = SubscriptionSpec.parse(fields)
    # A generated name is made here, so that the request is safe to resend.
    context = context.at(fresh_id(AUTOMATIC_PREFIX) if name is None else check_name(name, "subscription"))
    await context.cleanups.finish()
    info = await context.retry(context.backend.subscribe, spec)
    return context, Terms(spec.lease, name is None, info.closed and info.spec.keep)


async def _keep_alive(backend: QueueBackend, runtime: Runtime, lease: float) -> None:
    while True:
        with suppress(BatchfeedError):
            await backend.info()
        await runtime.sleep(lease / 4)


class _Subscription(BaseReadable[Stream]):
    def __init__(self, context: QueueContext, terms: Terms = Terms()) -> None:  # noqa: B008 - It is immutable.
        super().__init__(context)
        self._terms = terms
        self._owner = os.getpid() if terms.is_unnamed else None  # The process whose `with` block deletes it.
        self._heartbeats: list[Job] = []  # One for each block that is open.
        weakref.finalize(self, _cancel_all, self._heartbeats)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._context.remote is None:
            raise TypeError(
                "an in-process subscription cannot be pickled; to share one between processes, use a server"
            )
        return type(self), (self._context, self._terms), {"_owner": None}

    @property
    def name(self) -> str:
        return self._context.backend.subscription

    @property
    def queue_name(self) -> str:
        return self._context.name

    def _consumer_for(self, consumer: str | None, is_alone: bool) -> str | None:
        """Each rank may have made an unnamed subscription of its own, and then takes its share of the same steps."""
        if not self._terms.is_unnamed or is_alone:
            return consumer
        if not self._terms.is_repeatable:
            raise InvalidArgument(
                "ranks can each use an unnamed subscription only if the queue has keep=True and was closed first; "
                "otherwise their shares could overlap, so give them one subscription with a name"
            )
        return _RANKS_CONSUMER if consumer is None else consumer

    def _enter(self) -> None:
        context, lease = self._context, self._terms.lease
        if lease is not None:
            backend, runtime = context.for_heartbeats()
            self._heartbeats.append(runtime.job(partial(_keep_alive, backend, runtime, lease)))
            self._heartbeats[-1].start()

    async def _exit(self) -> None:
        if self._heartbeats:
            self._heartbeats.pop().cancel()
        if self._owner == os.getpid() and not self._heartbeats:
            try:
                with self._context.runtime.shield():
                    await self._delete(LEAVE_SECONDS)
            except BatchfeedError as error:
                _log.warning("%s could not be deleted, and goes when its lease ends: %s", self._context.label, error)

    async def _delete(self, timeout: float | None) -> None:
        context = self._context
        await context.cleanups.finish()
        with suppress(NotFound):
            await context.retry(context.backend.unsubscribe, deadline=Deadline(timeout))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} of {self.container}/{self.queue_name}>"


def _cancel_all(jobs: list[Job]) -> None:
    for job in jobs:
        job.cancel()


class Subscription(_Subscription[BatchStream], Readable):
    """One reading of all a queue's records. It has a queue's reading methods, and pickles as a queue does.

    A `with` block keeps one that has a lease alive. At its end it deletes an unnamed one, but not through a copy.
    """

    def delete(self) -> None:
        """Drop the subscription and its consumers, and leave the queue. It is no error if it is already gone."""
        run_blocking(self._delete(None))

    def __enter__(self) -> Self:
        self._enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_blocking(self._exit())


class AsyncSubscription(_Subscription[AsyncBatchStream], AsyncReadable):
    """The twin of `Subscription`, whose methods are awaited."""

    async def delete(self) -> None:
        await self._delete(None)

    async def __aenter__(self) -> Self:
        self._enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._exit()
