"""The one reader: it takes work items from a queue, and gives each record of each item to one caller."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from batchfeed.errors import (
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ProducerFailed,
    SpecMismatch,
    Unavailable,
)
from batchfeed.formats.chunks import Position
from batchfeed.formats.streams import Opener
from batchfeed.ingest.readers.cursor import Cursor
from batchfeed.ingest.readers.state import Ledger, Standing
from batchfeed.protocol import QueueBackend, Wait, fresh_id
from batchfeed.schema.dtypes import encode_string, json_value
from batchfeed.schema.limits import Limits
from batchfeed.schema.reader import ReaderInfo, ReaderSpec, ReaderState
from batchfeed.stores.catalog import Entry
from batchfeed.wire.readings import Reading

MAX_READING_BYTES = 32 * 2**20
# While a read waits on the queue, another server may give the reader work, or delete it.
LOOK_AGAIN_SECONDS = 0.5


@dataclass
class _Turns:
    """Callers of one process take turns, so that they neither race for records nor each take a work item."""

    loop: asyncio.AbstractEventLoop
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: asyncio.Lock = field(default_factory=asyncio.Lock)


class ReaderService:
    def __init__(self, ledger: Ledger, opener: Opener, limits: Limits | None = None) -> None:
        self.ledger = ledger
        self.identity = ledger.key
        self.spec = ledger.spec
        self._kind = ReaderSpec.parse(self.spec.model_dump(exclude={"durable"}))
        self._opener = opener
        largest = min(self.spec.max_record_bytes, limits.record_bytes) if limits else self.spec.max_record_bytes
        self._limited_spec = self.spec.model_copy(update={"max_record_bytes": largest})
        self._max_bytes = min(MAX_READING_BYTES, limits.batch_bytes) if limits else MAX_READING_BYTES
        self._cursor: tuple[str, Cursor] | None = None
        self._turns: _Turns | None = None
        self._noting: set[asyncio.Task[None]] = set()

    async def info(self) -> ReaderInfo:
        return (await self.ledger.get())[1].info(self.identity)

    async def reset(self) -> None:
        await self.ledger.update(lambda standing: standing.begin(None).changed(produced=0, completed=0))
        self._cursor = None

    async def save_state(self) -> ReaderState:
        _, standing = await self.ledger.get()
        return ReaderState(
            spec=self._kind,
            num_records_produced=standing.produced,
            num_work_units_completed=standing.completed,
            work=standing.work,
            offset=standing.offset,
            index=standing.index,
        )

    async def restore_state(self, state: ReaderState) -> None:
        # These do not change where records lie.
        theirs = state.spec.model_copy(update=self._kind.model_dump(include={"compression", "max_record_bytes"}))
        if differences := self._kind.differences(theirs):
            raise SpecMismatch(
                f"the state is from another kind of reader: {'; '.join(differences.values())}", fields=list(differences)
            )
        counters = {"produced": state.num_records_produced, "completed": state.num_work_units_completed}
        position = Position(state.offset, state.index)
        await self.ledger.update(lambda standing: standing.begin(state.work).at(position).changed(**counters))
        self._cursor = None

    async def delete(self) -> None:
        await self.ledger.remove()
        self._cursor = None

    async def read(self, queue: QueueBackend, count: int, wait: Wait) -> Reading:
        """Up to `count` records of one work item. Only the wait for an item counts against the timeout."""
        _check_work_queue(queue)
        if not count:
            await self.ledger.get()
            return Reading([], [])
        if self._turns is None or self._turns.loop is not asyncio.get_running_loop():
            self._turns = _Turns(asyncio.get_running_loop())
        turns, deadline = self._turns, time.monotonic() + (math.inf if wait.timeout is None else wait.timeout)
        reason = f"timed out: another caller of the reader is already waiting on queue {queue.identity.name!r}"
        if reading := await self._read_now(queue, count, turns):
            return reading
        with _watching(wait) as (wait, left):
            while True:
                try:
                    await self._wait_for_work(queue, wait, deadline, turns)
                except DeadlineExceeded as error:
                    reason = str(error) or reason
                if left.done():
                    raise Unavailable("the caller went away")
                if reading := await self._read_now(queue, count, turns):
                    return reading
                if time.monotonic() >= deadline:
                    raise DeadlineExceeded(reason)

    async def _read_now(self, queue: QueueBackend, count: int, turns: _Turns) -> Reading | None:
        """None if that needs a work item, and none is ready."""
        async with turns.reading:
            while True:
                entry, standing = await self.ledger.get()
                if standing.work is not None:
                    if reading := await self._read_item(entry, standing, count):
                        return reading
                elif standing.spare:
                    await self.ledger.swap(entry, standing.begin(standing.spare[0]).changed(spare=standing.spare[1:]))
                elif turns.waiting.locked():
                    return None
                else:
                    try:
                        await self._take_work(queue, Wait(0))
                    except DeadlineExceeded:
                        return None

    async def _read_item(self, entry: Entry, standing: Standing, count: int) -> Reading | None:
        """None if the item had no more, or another server was first."""
        if self._cursor is None or self._cursor[0] != standing.visit:
            self._cursor = (
                standing.visit,
                Cursor(self._limited_spec, encode_string(standing.work, "string"), self._opener),
            )
        cursor, wanted = self._cursor[1], (Position(standing.offset, standing.index), count, self._max_bytes)
        try:
            reading, end = cursor.read_held(*wanted) or await asyncio.to_thread(cursor.read, *wanted)
        except (NotFound, PermissionDenied, InvalidArgument):
            # A file that cannot be opened is reported to one caller, and the reader moves on.
            if await self.ledger.swap(entry, standing.begin(None)):
                raise
            return None
        after = standing.begin(None).changed(completed=standing.completed + 1) if end is None else standing.at(end)
        if not await self.ledger.swap(entry, after.changed(produced=standing.produced + len(reading.values))):
            return None
        if end is None:
            self._cursor = None
        return reading if reading.values else None

    async def _wait_for_work(self, queue: QueueBackend, wait: Wait, deadline: float, turns: _Turns) -> None:
        try:
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
                await turns.waiting.acquire()
        except TimeoutError:
            raise DeadlineExceeded("") from None
        try:
            async with turns.reading:  # Its holder may be taking an item.
                if await self._has_work():
                    return
            left = max(deadline - time.monotonic(), 0)
            keep_place = wait.keep_place or left > LOOK_AGAIN_SECONDS
            await self._take_work(queue, replace(wait, timeout=min(left, LOOK_AGAIN_SECONDS), keep_place=keep_place))
        finally:
            turns.waiting.release()

    async def _has_work(self) -> bool:
        _, standing = await self.ledger.get()
        return standing.work is not None or bool(standing.spare)

    async def _take_work(self, queue: QueueBackend, wait: Wait) -> None:
        try:
            [item] = (await queue.dequeue_one(wait)).values()
        except (OutOfRange, ProducerFailed):
            if self._noting:
                await asyncio.wait(self._noting)
            if await self._has_work():
                return
            raise
        if item.size != 1:
            raise InvalidArgument(f"a work item is one string; one of shape {list(item.shape)} was dropped")
        work = json_value(item.item())
        # The item has left the queue, so it is noted even if this caller is cancelled.
        noting = asyncio.create_task(self.ledger.update(lambda standing: standing.given(work)))
        self._noting.add(noting)
        noting.add_done_callback(self._noting.discard)
        await asyncio.shield(noting)


def _check_work_queue(queue: QueueBackend) -> None:
    component, *others = queue.components
    if others or not component.is_string or component.shape not in ((), (1,), None):
        raise InvalidArgument(
            f"queue {queue.identity.name!r} cannot hold work items: it needs one component, a string or text scalar"
        )


@contextmanager
def _watching(wait: Wait) -> Iterator[tuple[Wait, "asyncio.Future[Any]"]]:
    """One watcher for all of a read's short waits, and a future that is done once the caller has gone."""
    loop = asyncio.get_running_loop()
    left = asyncio.ensure_future(wait.abandoned()) if wait.abandoned else loop.create_future()
    try:
        yield replace(wait, waiter=wait.waiter or fresh_id(), abandoned=lambda: asyncio.shield(left)), left
    finally:
        left.cancel()
