"""The queues of one process, by container and name."""

import asyncio
from contextlib import suppress

from batchfeed.engine.queue import QueueService
from batchfeed.engine.stall_watch import StallWatches
from batchfeed.errors import NotFound, SpecMismatch, Unavailable
from batchfeed.protocol import Identity, fresh_id
from batchfeed.schema.limits import Limits
from batchfeed.schema.queue import QueueSpec, resolve_components, with_seeds
from batchfeed.schema.status import QueueInfo
from batchfeed.stores.base import Store, Stores
from batchfeed.transforms.checks import check_libraries


def _stopping() -> Unavailable:
    return Unavailable("the server is shutting down")


class Service:
    def __init__(self, stores: Stores, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self.catalog = stores.catalog
        self._stores = stores
        self._queues: dict[tuple[str, str], QueueService] = {}
        self._watches = StallWatches()
        # Not anyio's lock, which needs an event loop: an in-process queue is created without one.
        self._creating = asyncio.Lock()
        self._stopped = False

    async def start(self) -> None:
        await self._stores.start()
        for container, name in await self._stores.places():
            await self._find(container, name)

    async def check_ready(self) -> None:
        """Raise `Unavailable` unless queues can be served."""
        if self._stopped:
            raise _stopping()
        await self._stores.check_ready()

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
            queue = await self._find(container, name)
            if queue is None:
                await self._check_limits(spec)
                identity = Identity(container, name, fresh_id(), with_seeds(spec))
                queue = await self._serve(await self._stores.create(identity))
                if queue.identity.incarnation == identity.incarnation:
                    return queue, True
        existing = queue.identity.spec
        if differences := existing.differences(with_seeds(spec, like=existing)):
            raise SpecMismatch(
                f"queue {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
            )
        return queue, False

    async def _check_limits(self, spec: QueueSpec) -> None:
        self.limits.check_size("components", len(spec.components), "the number of components")
        for component in spec.components:
            self.limits.check_size("rank", len(component.shape or ()), f"the rank of component {component.name!r}")
        self.limits.check_room("queues", len(await self._stores.places()))
        check_libraries(resolve_components(spec))

    async def queue(self, container: str, name: str, incarnation: str | None = None) -> QueueService:
        queue = self._queues.get((container, name))
        if queue is None or queue.identity.incarnation != incarnation:
            queue = await self._find(container, name)  # Another server may have made it, or made it again.
        if queue is None:
            why = "" if incarnation is None else ": it was deleted, or was not durable and the server has restarted"
            raise NotFound(f"there is no queue {name!r} in container {container!r}{why}")
        if incarnation not in (None, queue.identity.incarnation):
            raise NotFound(
                f"queue {name!r} is not the one that this caller attached to: that one was deleted, or lost in a "
                "restart, and this one was created since"
            )
        return queue

    async def places(self) -> list[tuple[str, str]]:
        """The container and name of every queue."""
        return await self._stores.places()

    async def list_queues(self, container: str) -> list[QueueInfo]:
        infos = []
        for queue in await self._queues_in(container):
            with suppress(NotFound):
                infos.append(await queue.info())
        return infos

    async def delete_container(self, container: str) -> None:
        for queue in await self._queues_in(container):
            with suppress(NotFound):
                await queue.delete()
        for key in await self.catalog.list(container=container):
            await self.catalog.remove(key)

    async def _queues_in(self, container: str) -> list[QueueService]:
        names = [name for other, name in await self._stores.places() if other == container]
        return [queue for name in names if (queue := await self._find(container, name))]

    async def _find(self, container: str, name: str) -> QueueService | None:
        store = await self._stores.find(container, name)
        return None if store is None else await self._serve(store)

    async def _serve(self, store: Store) -> QueueService:
        """The one `QueueService` of this store. It replaces that of an earlier queue with the same name."""
        key = store.identity.container, store.identity.name
        if known := self._queues.get(key):
            if known.identity.incarnation == store.identity.incarnation:
                return known
            known.mark_deleted()

        def forget() -> None:
            if self._queues.get(key) is queue:
                del self._queues[key]

        queue = self._queues[key] = QueueService(store, forget, self._watches)
        if self._stopped:
            queue.refuse_all(_stopping)
        else:
            await queue.leases.check()
        return queue
