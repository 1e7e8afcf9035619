"""The stores of a server."""

import sqlite3
from pathlib import Path

from batchfeed.errors import DataLoss, InvalidArgument, ResourceExhausted
from batchfeed.protocol import Identity
from batchfeed.stores.base import Store
from batchfeed.stores.budget import MemoryBudget
from batchfeed.stores.disk import Disk
from batchfeed.stores.durable import DurableStore
from batchfeed.stores.folder_catalog import FolderCatalog
from batchfeed.stores.journal import Journal
from batchfeed.stores.memory import MemoryStores, ServedStore


class FolderStores(MemoryStores):
    """A server's stores: durable queues in a folder, and the others in memory.

    Unless `claim_at_start` is set, a folder without queues is left alone until the first durable one is created, so
    that several servers which keep nothing can run with the default folder.
    """

    _store_type = ServedStore

    def __init__(self, folder: Path, budget: MemoryBudget, claim_at_start: bool = True) -> None:
        super().__init__(budget)
        self._disk = Disk(folder)
        self._claim_at_start = claim_at_start
        self.catalog = self._catalog = FolderCatalog(self._disk, self._claim_late)

    async def start(self) -> None:
        if self._claim_at_start or self._disk.has_data:
            self._disk.claim()
            await self._catalog.load()
            for path in self._disk.queue_files():
                await self._open(path, None)

    def _claim_late(self) -> None:
        if not self._disk.is_claimed:
            if self._disk.has_data:
                raise InvalidArgument(
                    f"another server has put queues in {self._disk.folder} since this one started; "
                    "restart this one, or give it its own --data-dir"
                )
            self._disk.claim()

    async def create(self, identity: Identity) -> Store:
        if not identity.spec.durable:
            return await super().create(identity)
        self._claim_late()
        path = self._disk.path_for(identity.incarnation)
        try:
            store = await self._open(path, identity)
        except (DataLoss, sqlite3.Error, OSError) as error:
            for leftover in path.parent.glob(path.name + "*"):
                leftover.unlink()
            raise ResourceExhausted(self._disk.explain(error.__cause__ or error, "the new queue")) from None
        assert store is not None
        return store

    async def _open(self, path: Path, new: Identity | None) -> Store | None:
        journal = await self._disk.run(lambda: Journal(path, new))
        if journal.identity is None:
            await self._disk.run(journal.delete)
            return None
        try:
            state = await self._disk.run(journal.load)
        except BaseException:
            await self._disk.run(journal.close)
            raise
        if new is not None:
            await self._disk.run(self._disk.sync_folder)
        return self._keep(DurableStore(self._disk, journal, state, self._budget))

    async def aclose(self) -> None:
        while self._stores:
            if isinstance(store := self._stores.popitem()[1], DurableStore):
                await store.aclose()
        self._disk.close()
