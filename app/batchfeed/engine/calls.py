"""The calls that are in progress on one queue: the lines in which they wait, and how each begins and ends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Set
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass

from batchfeed.engine.fitter import Fitter
from batchfeed.engine.state.committer import Failure
from batchfeed.engine.state.store import Store
from batchfeed.engine.state.subscription import SubscriptionStore
from batchfeed.engine.waiting import Line, Place, WaitingRoom
from batchfeed.errors import BatchfeedError
from batchfeed.protocol import ConsumerRank


@dataclass(slots=True)
class PendingEnqueue:
    """An enqueue of `count` records, and how far it has got."""

    count: int
    producer: str | None
    accepted: int = 0
    skipped: int = 0
    is_group: bool = False

    @property
    def done(self) -> int:
        return self.accepted + self.skipped


@dataclass(frozen=True, slots=True)
class PendingDraw:
    """A call that needs `count` ready records: a dequeue, a fit or, if it has a `consumer_rank`, a fetch."""

    count: int
    consumer_rank: ConsumerRank | None = None
    prefetch: bool = False
    fitter: Fitter | None = None  # Set if the call also needs statistics, and the queue had none when it came.


class Calls:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.enqueues: Line[PendingEnqueue] = Line()
        self.room = WaitingRoom(self.enqueues, clock=store.clock)
        # Makes the error that every call gets once this owner has given the queue up.
        self.refusal: Failure | None = None
        # For each producer, the end of its latest enqueue that is writing payloads before it joins the line.
        self.putting_ahead: dict[str | None, asyncio.Event] = {}

    @property
    def enqueues_waiting(self) -> bool:
        return bool(self.enqueues)

    @property
    def next_enqueue(self) -> int:
        """The records of the first enqueue in line, or 0."""
        return self.enqueues.places[0].call.count if self.enqueues.places else 0

    def came_before_close(self, waiter: str | None) -> bool:
        return not self.store.core.closed or self.enqueues.has(waiter)

    @asynccontextmanager
    async def call(self, *, settle: bool = True, check: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """Enclose a call, so that neither its answer nor its error leaves before the store has made it safe.

        With `settle`, the waiters that earlier calls have released finish first.
        """
        if settle:
            await self.room.settled()
        self.raise_if_refused()
        try:
            check()
            yield
        except BatchfeedError:
            await self.store.sync()
            raise
        await self.store.sync()

    def raise_if_refused(self) -> None:
        if self.refusal is not None:
            raise self.refusal()

    def retry_enqueues(self) -> None:
        self.room.changed(self.enqueues)

    def retry_draws(self) -> None:
        if lines := self.room.lines[1:]:
            self.room.changed(*lines)


class ReadCalls:
    """The calls of one subscription. They have a line of their own, in the queue's waiting room."""

    def __init__(self, queue: Calls, store: SubscriptionStore) -> None:
        self.queue, self.store = queue, store
        self.room, self.enqueues = queue.room, queue.enqueues
        self.draws: Line[PendingDraw] = Line()
        self.room.lines.append(self.draws)
        self.refusal: Failure | None = None  # Set once the subscription is deleted, or the queue given up.
        self._fetches: dict[str, list[Place[PendingDraw]]] = {}
        self.waiting_consumers: Set[str] = self._fetches.keys()  # A view, so it is always up to date.

    @property
    def enqueues_waiting(self) -> bool:
        return bool(self.enqueues)

    def call(self, *, settle: bool = True) -> AbstractAsyncContextManager[None]:
        return self.queue.call(settle=settle, check=self.raise_if_refused)

    def raise_if_refused(self) -> None:
        if self.refusal is not None:
            raise self.refusal()

    def refuse_all(self, error: Failure) -> None:
        if self.refusal is None:
            self.room.lines.remove(self.draws)
        self.refusal = error
        self.room.dismiss_all(self.draws, error)

    def retry_draws(self) -> None:
        self.room.changed(self.draws)

    @contextmanager
    def waiting_fetch(self, consumer: str, place: Place[PendingDraw]) -> Iterator[None]:
        """List a waiting fetch under its consumer too, so that finding it does not mean walking a long line."""
        self._fetches.setdefault(consumer, []).append(place)
        try:
            yield
        finally:
            self._fetches[consumer].remove(place)
            if not self._fetches[consumer]:
                del self._fetches[consumer]

    def wake_fetches(self, consumer: str) -> None:
        """Have the waiting ranks of a consumer that has changed look again, wherever they are in line."""
        for place in self._fetches.get(consumer, ()):
            place.dismiss()
