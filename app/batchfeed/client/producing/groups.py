"""Sends groups to a queue and asks it for tickets, through timeouts and lost answers. Their keys make that safe."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from batchfeed.client.context import QueueContext
from batchfeed.client.producing.combiner import Combiner
from batchfeed.client.producing.heartbeats import Heartbeats
from batchfeed.client.retry import Deadline, LongWait
from batchfeed.client.runtime import Tasks
from batchfeed.errors import BatchfeedError, InvalidArgument, TicketExpired
from batchfeed.protocol import GroupLabel, Wait, waiter_key
from batchfeed.records.convert import from_any
from batchfeed.records.records import Records, joined
from batchfeed.schema.base import Count, Name, Spec
from batchfeed.schema.rollouts import TicketInfo, TicketRequest
from batchfeed.transforms.checks import check_records

_SHARED_BYTES = 2**16  # A larger group gains little from sharing a request.

AnyRecords = Mapping[str, Any] | Iterable[Any]


class GroupOptions(Spec):
    key: Name
    version: Annotated[Count, Field(lt=10**18)] | None


class GroupSender:
    def __init__(self, context: QueueContext) -> None:
        self.context, self.heartbeats = context, Heartbeats(context)
        # Other queues are often full, and a shared request would then be sent in vain.
        can_share = isinstance(context.runtime, Tasks) and context.backend.identity.spec.pacing is not None
        self._shared = context.remote if can_share else None
        self._groups: Combiner[tuple[Records, GroupLabel], bool] = Combiner()
        self._reservations: Combiner[TicketRequest, TicketInfo] = Combiner()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.context,)

    async def send(self, records: AnyRecords, key: str, version: int | None, deadline: Deadline) -> bool:
        """False if the queue had had the key."""
        context, options = self.context, GroupOptions(key=key, version=version)
        if not len(checked := from_any(context.components, records)):
            raise InvalidArgument("a group needs at least one record")
        check_records(checked)
        call, label = context.backend.enqueue_groups, GroupLabel(key, len(checked), options.version)
        is_shared = self._shared is not None and checked.nbytes <= _SHARED_BYTES
        if is_shared and await self._groups.share((checked, label), self._send_together):
            return True
        enqueued = await LongWait(context.name).run(
            lambda wait: context.retry(call, checked, [label], wait, deadline=deadline), deadline
        )
        return enqueued.accepted > 0

    async def _send_together(self, groups: list[tuple[Records, GroupLabel]]) -> list[bool]:
        runs, labels = zip(*groups, strict=True)
        enqueued = await self.context.backend.enqueue_groups(joined(runs), labels, Wait(0))
        return [enqueued.accepted > 0] * len(groups)

    async def reserve(self, lease: float, deadline: float | None, worker: str | None, timeout: Deadline) -> TicketInfo:
        while True:
            request = TicketRequest(key=waiter_key(), lease=lease, deadline=deadline, worker=worker)
            try:
                return await self._reserve(request, timeout)
            except TicketExpired:
                continue  # It was given, but the answer was lost, and the next attempt came too late.
            except (asyncio.CancelledError, KeyboardInterrupt):
                # A ticket may have been given just then, and an update would wait out its lease.
                with suppress(BatchfeedError), self.context.runtime.shield():
                    await self.context.backend.discard_ticket(request.key)
                raise

    async def _reserve(self, request: TicketRequest, deadline: Deadline) -> TicketInfo:
        context = self.context
        if self._shared is not None and (ticket := await self._reservations.share(request, self._shared.reserve_many)):
            return ticket
        return await LongWait(context.name).run(
            lambda wait: context.retry(context.backend.reserve, request, wait, deadline=deadline), deadline
        )
