"""StallWatches one queue's waiters for a stall. It gathers the state of the queues, and `stalls` judges that."""

import heapq
import time
from dataclasses import dataclass, field, replace
from functools import cache, partial

from batchfeed.engine import stalls
from batchfeed.engine.calls import Calls, PendingDraw
from batchfeed.engine.fitter import Fitter
from batchfeed.engine.stalls import QueueView, RankActivity
from batchfeed.protocol import process_of
from batchfeed.stores.base import Full, Status, Undone
from batchfeed.stores.budget import Share
from batchfeed.stores.clock import Alarm

# A stall can come about with no change to this queue, so at a byte limit the first in line retries this often.
RECHECK_SECONDS = 1.0
# Looking at every queue takes long if there are many, so then each look is followed by a rest in proportion.
_MANY_QUEUES, _REST_SECONDS_PER_QUEUE = 50, 0.001


@dataclass
class StallWatches:
    """The watches of all queues that share one server's memory."""

    by_share: dict[Share, "StallWatch"] = field(default_factory=dict)
    resting_until: float = 0.0


class StallWatch:
    def __init__(self, calls: Calls, fitter: Fitter, watches: StallWatches) -> None:
        self._store = store = calls.store
        self._calls, self._fitter, self._watches = calls, fitter, watches
        self.ranks = RankActivity(store.clock)
        self._recheck: Alarm | None = None
        self._unmet: PendingDraw | None = None  # The draw that was tried in vain since the queue last changed.
        if store.share is not None:
            watches.by_share[store.share] = self

    def queue_changed(self) -> None:
        self._unmet = None

    async def status(self, waited_lately: bool = False) -> Status:
        """The store's status. If callers wait while the server's memory is full, it also says which queues fill it."""
        status = await self._store.status(self._calls.enqueues_waiting)
        if not (self._calls.enqueues or self._calls.draws or waited_lately):
            return status
        full = status.full or (None if self._calls.enqueues or status.sealed else self._reached_elsewhere())
        if full is None or full.scope != "server":
            return status
        return replace(status, full=full._replace(elsewhere=await self._describe_others()))

    async def check(self, draw: PendingDraw) -> None:
        """Raise `Stalled` if the draw that is first in line, and has just been tried, can never be met."""
        if self._fitter.is_fitting:
            return
        self._unmet = draw
        status = await self._store.status_if_stuck(self._calls.enqueues_waiting)
        full = status.full if status else self._reached_elsewhere()
        if full is None:
            if self._store.share is not None:
                self._store.share.budget.watch(self._look_again_soon)
            return
        status = status or await self._store.status(self._calls.enqueues_waiting)
        # A full Valkey store may not stay full: others share it, and it frees memory in its own time.
        if status.sealed or full.scope == "store":
            return
        self._look_again_soon()
        own, processes = self._view(status, draw), cache(partial(self._waiting_processes, draw))
        if stalls.can_go_on(own, processes):
            return
        elsewhere = ""
        if full.scope == "server":
            others = await self._view_others()
            if others is None or stalls.others_may_make_room(own, others, processes):
                return
            elsewhere = await self._describe_others()
        if draw.consumer_rank is not None and not draw.prefetch:
            self.ranks.moved(draw.consumer_rank, was_stalled=True)
        raise stalls.stalled(own, full.setting, elsewhere)

    def stop(self) -> None:
        if self._recheck is not None:
            self._recheck.cancel()
        if self._store.share is not None:
            self._watches.by_share.pop(self._store.share, None)
            self._store.share.budget.unwatch(self._look_again_soon)

    def _look_again_soon(self) -> None:
        if self._recheck is None and self._calls.draws.places:
            self._recheck = Alarm(RECHECK_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._recheck = None
        self._calls.retry_draws()

    def _reached_elsewhere(self) -> Full | None:
        """One producer may feed several queues, so an enqueue that waits for memory at another can starve this one."""
        share = self._store.share
        if share is None:
            return None
        refused = (self._watches.by_share.get(other) for other in share.budget.refused if other is not share)
        waits = any(other is not None and other._calls.enqueues for other in refused)
        return Full(share.budget.setting, "server") if waits else None

    def _waiting_processes(self, asker: PendingDraw) -> set[str | None]:
        return {
            process_of(place.waiter)
            for watch in {self, *self._watches.by_share.values()}
            for place in watch._calls.draws.places
            if place.call is asker or not place.call.prefetch
        }

    @property
    def _nbytes(self) -> int:
        return self._store.share.nbytes if self._store.share else 0

    def _others(self) -> list["StallWatch"]:
        return [other for other in self._watches.by_share.values() if other is not self and other._nbytes]

    async def _view_others(self) -> list[QueueView] | None:
        """The other queues that take memory, or None if they cannot be looked at now."""
        if (now := time.monotonic()) < self._watches.resting_until:
            return None
        if len(others := self._others()) > _MANY_QUEUES:
            self._watches.resting_until = now + len(others) * _REST_SECONDS_PER_QUEUE
        try:
            return [await other._current_view() for other in others]
        except Undone:
            return None  # A queue is being read back from the disk.

    async def _describe_others(self) -> str:
        """A token may be for one container alone, so the queues of other containers are not named."""
        others, container = self._others(), self._store.identity.container
        known = (other for other in others if other._store.identity.container == container)
        largest = heapq.nlargest(stalls.NAMES_SHOWN, known, key=lambda other: other._nbytes)
        try:
            views = [await other._current_view() for other in largest]
        except Undone:
            views = []
        return stalls.describe_others(views, sum(other._nbytes for other in others))

    async def _current_view(self) -> QueueView:
        return self._view(await self._store.status(self._calls.enqueues_waiting), None)

    def _view(self, status: Status, asker: PendingDraw | None) -> QueueView:
        waiting = [place.call for place in self._calls.draws.places]
        head = waiting[0] if waiting else None
        return QueueView(
            self._store.identity,
            status,
            self._store.share,
            self.ranks,
            head,
            waiting_ranks={
                (each.consumer_rank.consumer, each.consumer_rank.rank)
                for each in waiting
                if each.consumer_rank is not None and (each is asker or not each.prefetch)
            },
            is_busy=head is not None and (head is not self._unmet or bool(head.fitter and head.fitter.is_fitting)),
        )
