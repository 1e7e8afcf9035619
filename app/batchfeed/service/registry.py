"""The queues of one process, by container and name."""

import asyncio
from contextlib import suppress

from batchfeed.errors import NotFound, SpecMismatch, Unavailable
from batchfeed.protocol import Identity, fresh_id
from batchfeed.schema.queue import QueueSpec, with_seeds
from batchfeed.schema.status import QueueInfo
from batchfeed.service.queue import QueueService
from batchfeed.stores.base import Store, Stores


def _stopping() -> Unavailable:
    return Unavailable("the server is shutting down")


class Service:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._queues: dict[tuple[str, str], QueueService] = {}
        self._creating = asyncio.Lock()
        self._stopped = False

    async def start(self) -> None:
        for store in await self._stores.load():
            await self._register(store).leases.check()

    def stop(self) -> None:
        """Wake every waiter with `unavailable`, and refuse what comes later."""
        self._stopped = True
        for queue in self._queues.values():
            queue.refuse_all(_stopping)

    async def aclose(self) -> None:
        self.stop()
        await self._stores.aclose()

    async def create_queue(self, container: str, name: str, spec: QueueSpec) -> QueueService:
        return (await self.put_queue(container, name, spec))[0]

    async def put_queue(self, container: str, name: str, spec: QueueSpec) -> tuple[QueueService, bool]:
        """The queue, and whether this call created it."""
        async with self._creating:
            if self._stopped:
                raise _stopping()
            queue = self._queues.get((container, name))
            if queue is None:
                identity = Identity(container, name, fresh_id(), with_seeds(spec))
                return self._register(await self._stores.create(identity)), True
        existing = queue.identity.spec
        if differences := existing.differences(with_seeds(spec, like=existing)):
            raise SpecMismatch(
                f"queue {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
            )
        return queue, False

    async def queue(self, container: str, name: str, incarnation: str | None = None) -> QueueService:
        queue = self._queues.get((container, name))
        if queue is None:
            why = "" if incarnation is None else ": it was deleted, or was not durable and the server has restarted"
            raise NotFound(f"there is no queue {name!r} in container {container!r}{why}")
        if incarnation not in (None, queue.identity.incarnation):
            raise NotFound(
                f"queue {name!r} is not the one that this caller attached to: that one was deleted, or lost in a "
                "restart, and this one was created since"
            )
        return queue

    async def list_queues(self, container: str) -> list[QueueInfo]:
        infos = []
        for queue in self._queues_in(container):
            with suppress(NotFound):
                infos.append(await queue.info())
        return infos

    async def delete_container(self, container: str) -> None:
        for queue in self._queues_in(container):
            with suppress(NotFound):
                await queue.delete()

    def _queues_in(self, container: str) -> list[QueueService]:
        return [self._queues[key] for key in sorted(self._queues) if key[0] == container]

    def _register(self, store: Store) -> QueueService:
        key = store.identity.container, store.identity.name
        self._queues[key] = QueueService(store, on_delete=lambda: self._queues.pop(key))
        return self._queues[key]
