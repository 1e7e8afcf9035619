"""The timer that returns the records of consumers who have gone quiet."""

import asyncio
import logging
from collections.abc import Collection

from batchfeed.errors import BatchfeedError
from batchfeed.stores.base import Store
from batchfeed.stores.clock import Alarm

_log = logging.getLogger("batchfeed")
_RETRY_SECONDS = 1.0
# A check walks all leases, so those that fall due this close together share one.
_LEAST_SECONDS = 0.25


class LeaseTimer:
    def __init__(self, store: Store, waiting: Collection[str]) -> None:
        """`waiting` is a live view of the consumers that wait in a fetch, whose leases do not run out."""
        self._store = store
        self._waiting = waiting
        self._timer: Alarm | None = None
        self._stopped = False
        self._running: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Expire what is overdue, and check again when the next lease falls due."""
        try:
            delay = await self._store.expire_leases(self._waiting)
            await self._store.sync()
        except BatchfeedError as error:
            _log.warning("leases of queue %r could not be checked: %s", self._store.identity.name, error)
            delay = _RETRY_SECONDS
        self._cancel_timer()
        if delay is not None and not self._stopped:
            self._timer = Alarm(max(delay, _LEAST_SECONDS), self._fire, self._store.clock)

    def stop(self) -> None:
        self._stopped = True
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _fire(self) -> None:
        self._running = asyncio.create_task(self.check())  # Kept, since the event loop holds tasks only weakly.
