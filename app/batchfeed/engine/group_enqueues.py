"""An enqueue of groups at the queue's owner. It goes in whole or not at all, and its keys make it safe to resend."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from batchfeed.clock import Alarm
from batchfeed.core import group_rules
from batchfeed.core.entries import Entries
from batchfeed.engine.calls import Calls, PendingEnqueue
from batchfeed.engine.enqueues import FULL_STORE_SECONDS, Put, expect_enqueue
from batchfeed.engine.waiting import Place
from batchfeed.errors import DeadlineExceeded, InvalidArgument
from batchfeed.protocol import GroupLabel, Wait, waiter_key
from batchfeed.schema.status import Enqueued


class GroupEnqueue:
    def __init__(
        self, calls: Calls, entries: Entries, put: Put, labels: Sequence[GroupLabel], checksums: Sequence[int | None]
    ) -> None:
        self._store, self._calls = calls.store, calls
        self._entries, self._put, self._groups = entries, put, list(zip(labels, checksums, strict=True))
        self._came_before_close = False

    async def run(self, reason_of: Callable[[Place[PendingEnqueue]], str], wait: Wait) -> Enqueued:
        calls, store, waiter = self._calls, self._store, wait.waiter or waiter_key()
        async with calls.call(settle=False):
            if not store.core.closed:
                store.core.producers.check_not_beside_mix(None)
            group_rules.check_group_size(store.core, len(self._entries))
            store.limits.check_all_fit(self._entries["size"])
            self._came_before_close = calls.came_before_close(wait.waiter)
            if not self._versions():
                return self._skipped()
            with expect_enqueue(calls, waiter, wait.keep_place) if store.payloads.is_remote else nullcontext():
                # With nobody waiting it needs no turn, so callers write to a remote store side by side.
                enqueued = None if calls.enqueues.places else await self._attempt()
                return enqueued or await self._attempt_in_turn(reason_of, wait)

    async def _attempt_in_turn(self, reason_of: Callable[[Place[PendingEnqueue]], str], wait: Wait) -> Enqueued:
        calls = self._calls
        with calls.room.join(calls.enqueues, PendingEnqueue(len(self._entries), None, is_group=True), wait) as place:
            while await place.turn():
                if (enqueued := await self._attempt()) is not None:
                    return enqueued
                calls.retry_draws()  # The waiting trainers may be stalled.
                if self._store.is_storage_full:
                    Alarm(FULL_STORE_SECONDS, calls.retry_enqueues)
            raise DeadlineExceeded(f"timed out: {reason_of(place)}")

    async def _attempt(self) -> Enqueued | None:
        """None if there is no room for all the records."""
        store, entries = self._store, self._entries
        if not (versions := self._versions()):
            return self._skipped()
        if not store.admit_group(entries):
            return None
        with store.putting() if store.payloads.is_remote else nullcontext():
            locations = await self._put(0, len(entries))
            unused = entries[: len(locations)]
            unused["location"], store.is_storage_full = locations, len(locations) < len(entries)
            try:
                if store.payloads.is_remote:  # Its key may have come, or its ticket or room gone, meanwhile.
                    self._calls.raise_if_refused()
                    if not (versions := self._versions()):
                        return self._skipped()
                    if store.is_storage_full or not store.admit_group(entries):
                        return None
                for (label, checksum), version in zip(self._groups, versions, strict=True):
                    store.append_group(unused[: label.size], label.key, version, checksum)
                    unused = unused[label.size :]
            finally:
                if len(unused):
                    store.payloads.free(unused.copy())
        return Enqueued(accepted=len(entries), skipped=0, next_offset=None)

    def _versions(self) -> list[int]:
        """Those with which the groups are to be stored, or none if they are to be skipped."""
        core, came = self._store.core, self._came_before_close
        versions = [group_rules.version_of_new(core, label, checksum, came) for label, checksum in self._groups]
        new = [version for version in versions if version is not None]
        if 0 < len(new) < len(versions):
            raise InvalidArgument("the queue has had some of these groups and not others; send each by itself")
        return new

    def _skipped(self) -> Enqueued:
        return Enqueued(accepted=0, skipped=len(self._entries), next_offset=None)
