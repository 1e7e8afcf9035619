"""The public queues. `AsyncQueue` has the logic, and `Queue` runs it on blocking I/O."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Generic, TypeVar, Unpack

from pydantic import Field

from batchfeed.client.consuming import paced_streams
from batchfeed.client.context import QueueContext
from batchfeed.client.producing.groups import AnyRecords, GroupSender
from batchfeed.client.producing.sender import ProducerPool, Sender
from batchfeed.client.producing.tables import is_table, runs_of
from batchfeed.client.producing.tickets import AsyncTicket, Reservation, Ticket
from batchfeed.client.producing.writer_session import WriterSession
from batchfeed.client.producing.writers import AsyncWriter, Writer
from batchfeed.client.reading import AsyncReadable, Readable
from batchfeed.client.retry import Deadline
from batchfeed.client.runtime import run_blocking
from batchfeed.client.subscriptions import AsyncSubscription, Subscription, SubscriptionFields, subscribe
from batchfeed.errors import BatchfeedError, NotFound
from batchfeed.protocol import AUTOMATIC_PREFIX, waiter_key
from batchfeed.records.convert import from_any
from batchfeed.schema.base import Count, Spec, check_name, printable
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.rollouts import TICKET_LEASE_SECONDS, TicketInfo, VersionRequest
from batchfeed.schema.subscription import MAX_SENT_EPOCH
from batchfeed.transforms.checks import check_records

AnyWriter = TypeVar("AnyWriter", Writer, AsyncWriter)


class _EnqueueOptions(Spec):
    epoch: Annotated[Count, Field(le=MAX_SENT_EPOCH)]


class _Queue(Generic[AnyWriter]):
    """What is the same for both queues, because it does no I/O."""

    _context: QueueContext
    _writer_type: type[AnyWriter]

    @property
    def name(self) -> str:
        return self._context.name

    @property
    def incarnation(self) -> str:
        return self._context.backend.identity.incarnation

    @property
    def spec(self) -> QueueSpec:
        return self._context.backend.identity.spec

    def writer(self, producer: str | None = None, *, flush_after: float = 0.05) -> AnyWriter:
        """A buffer that sends when it is full, or `flush_after` seconds after a record was put.

        A named `producer` can be restarted, and goes on from `writer.offset`.
        """
        return self._writer_type(WriterSession(self._context, producer, flush_after))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._context.backend.identity.container}/{self.name}>"


class AsyncQueue(_Queue[AsyncWriter], AsyncReadable):
    """The twin of `Queue`, whose methods are awaited."""

    _writer_type = AsyncWriter

    def __init__(self, context: QueueContext) -> None:
        super().__init__(context)
        self._producers = ProducerPool()
        self._groups = GroupSender(context)

    async def enqueue(self, record: Any, *, timeout: float | None = None) -> None:
        await self.enqueue_many([record], timeout=timeout)

    async def enqueue_many(
        self, records: Mapping[str, Any] | Iterable[Any], *, epoch: int = 0, timeout: float | None = None
    ) -> int:
        if is_table(records):
            return await self._enqueue_table(records, _EnqueueOptions(epoch=epoch).epoch, Deadline(timeout))
        deadline, checked = Deadline(timeout), from_any(self._context.components, records)
        checked.epoch = _EnqueueOptions(epoch=epoch).epoch
        check_records(checked)
        await self._context.cleanups.finish()
        producer = self._producers.take()
        await Sender(self._context, producer, checked).send(deadline)
        self._producers.give_back(producer)
        return len(checked)

    async def _enqueue_table(self, table: Any, epoch: int, deadline: Deadline) -> int:
        await self._context.cleanups.finish()
        components, producer = self._context.components, self._producers.take()
        runs = runs_of(components, table, self.spec.max_bytes)
        sender = Sender(self._context, producer, from_any(components, []))
        while True:
            await sender.send(deadline)
            try:
                run = await self._context.runtime.compute(partial(next, runs, None))
            except Exception as error:
                error.add_note(f"The first {sender.done} records went in." if sender.done else "No record went in.")
                if isinstance(error, BatchfeedError):
                    error.details["accepted"] = sender.done
                raise
            if run is None:
                self._producers.give_back(producer)
                return sender.done
            sender.add(replace(run, epoch=epoch))

    async def enqueue_group(
        self, records: AnyRecords, key: str | None = None, version: int | None = None, *, timeout: float | None = None
    ) -> bool:
        key = AUTOMATIC_PREFIX + waiter_key() if key is None else key
        return await self._groups.send(records, key, version, Deadline(timeout))

    def reserve(
        self,
        *,
        timeout: float | None = None,
        lease: float = TICKET_LEASE_SECONDS,
        deadline: float | None = None,
        worker: str | None = None,
    ) -> Reservation:
        return Reservation(lambda: self._reserve(timeout, lease, deadline, worker))

    async def _reserve(
        self, timeout: float | None, lease: float, deadline: float | None, worker: str | None
    ) -> AsyncTicket:
        return AsyncTicket(self._groups, await self._groups.reserve(lease, deadline, worker, Deadline(timeout)))

    async def discard(self, key: str) -> bool:
        return await self._retry(lambda: self._context.backend.discard_ticket(check_name(key, "key")))

    async def tickets(self) -> list[TicketInfo]:
        return (await self._retry(self._context.backend.tickets)).tickets

    async def publish(self, version: int) -> None:
        version, streams = VersionRequest(version=version).version, paced_streams.of(self.incarnation)
        paced_streams.check_can_publish(streams, version)
        await self._retry(lambda: self._context.backend.publish(version))
        for stream in streams:
            stream.note_published(version)

    async def close(self, cancel_pending_enqueues: bool = False, *, error: str | None = None) -> None:
        message = None if error is None else printable(error)
        await self._retry(lambda: self._context.backend.close(bool(cancel_pending_enqueues), message))

    async def delete(self) -> None:
        with suppress(NotFound):
            await self._retry(self._context.backend.delete)

    def subscription(self, name: str) -> AsyncSubscription:
        return AsyncSubscription(self._context.at(check_name(name, "subscription")))

    async def subscribe(self, name: str | None = None, **spec: Unpack[SubscriptionFields]) -> AsyncSubscription:
        return AsyncSubscription(*await subscribe(self._context, name, spec))


class Queue(_Queue[Writer], Readable):
    """A queue on a server. It pickles, survives a fork, and may be shared by threads.

    Calls wait without end unless they are given a `timeout` in seconds.
    """

    _writer_type = Writer
    _calls: AsyncQueue

    def __init__(self, context: QueueContext) -> None:
        super().__init__(context)
        self._calls = AsyncQueue(context)
        self._groups = self._calls._groups

    def enqueue(self, record: Any, *, timeout: float | None = None) -> None:
        """Add one record: a mapping by component name, or a list by position."""
        run_blocking(self._calls.enqueue(record, timeout=timeout))

    def enqueue_many(
        self, records: Mapping[str, Any] | Iterable[Any], *, epoch: int = 0, timeout: float | None = None
    ) -> int:
        """Add a mapping of columns, or a list of records, and give their number. One bad record refuses them all.

        A Hugging Face data set, an Arrow table or a data frame is sent a few megabytes at a time. If it has no length,
        the records before a bad one may have gone in, as the error's `accepted` says.

        A producer that sends its data several times says which `epoch` this is.
        """
        return run_blocking(self._calls.enqueue_many(records, epoch=epoch, timeout=timeout))

    def enqueue_group(
        self, records: AnyRecords, key: str | None = None, version: int | None = None, *, timeout: float | None = None
    ) -> bool:
        """Add records that are stored, shuffled and dealt together. False if it skips them, having had the `key`.

        `version` is that of the policy that made them: 0 by default. On a paced queue the key is that of an open
        ticket, whose version is the default.
        """
        return run_blocking(self._calls.enqueue_group(records, key, version, timeout=timeout))

    def reserve(
        self,
        *,
        timeout: float | None = None,
        lease: float = TICKET_LEASE_SECONDS,
        deadline: float | None = None,
        worker: str | None = None,
    ) -> Ticket:
        """Wait until a group that is begun now will be fresh enough for this paced queue, and give a ticket for it.

        The ticket is refunded `lease` seconds after this process dies or, even if it lives, after `deadline` seconds.
        `worker` names this caller in waits and in `tickets()`.
        """
        return Ticket(run_blocking(self._calls._reserve(timeout, lease, deadline, worker)))

    def discard(self, key: str) -> bool:
        """Refund an open ticket, such as one that was passed on to a second stage. False if it had ended already."""
        return run_blocking(self._calls.discard(key))

    def tickets(self) -> list[TicketInfo]:
        """The open ones, oldest first."""
        return run_blocking(self._calls.tickets())

    def publish(self, version: int) -> None:
        """Say that workers can get the weights that came of the updates before this one. Every rank may do so."""
        run_blocking(self._calls.publish(version))

    def close(self, cancel_pending_enqueues: bool = False, *, error: str | None = None) -> None:
        """Refuse new records. With an `error`, trainers end with `ProducerFailed` after the stored ones."""
        run_blocking(self._calls.close(cancel_pending_enqueues, error=error))

    def delete(self) -> None:
        """Drop the queue and its records. It is no error if it is already gone."""
        run_blocking(self._calls.delete())

    def subscription(self, name: str) -> Subscription:
        """One that exists. The server is not asked until it is used."""
        return Subscription(self._context.at(check_name(name, "subscription")))

    def subscribe(self, name: str | None = None, **spec: Unpack[SubscriptionFields]) -> Subscription:
        """Create a subscription, which gets every record, or attach to one with an equal spec.

        `epochs` other than 1 needs a queue with `keep`, and None is for ever. `kind`, `min_after_dequeue` and `seed`
        default to the queue's. Once any record is gone, say where to `start`: "oldest" or "new".

        Without a name it is for one `with` block, and is deleted at the block's end, or `lease` seconds (30) after this
        process dies.
        """
        return Subscription(*run_blocking(subscribe(self._context, name, spec)))
