"""A reader's entry in the catalog. Whoever changes it first has the records that the change passes over."""

from collections.abc import Callable
from typing import Literal, Self

import orjson

from batchfeed.errors import DataLoss, NotFound
from batchfeed.formats.chunks import Position
from batchfeed.protocol import fresh_id
from batchfeed.schema.base import Document
from batchfeed.schema.reader import ReaderInfo, SharedReaderSpec, WorkItem
from batchfeed.stores.catalog import Catalog, Entry, Key

KIND = "reader"


class Standing(Document):
    """The stored format."""

    format: Literal[1] = 1
    incarnation: str
    spec: SharedReaderSpec
    produced: int = 0
    completed: int = 0
    work: WorkItem | None = None
    visit: str = ""  # Differs each time that an item is begun, since its file may have changed.
    offset: int = 0
    index: int = 0
    # Two servers may each take an item at once. The spare ones count as still queued, so a reset keeps them.
    spare: tuple[WorkItem, ...] = ()

    @classmethod
    def read(cls, key: Key, entry: Entry) -> Self:
        try:
            return cls.model_validate_json(entry.value)
        except ValueError:
            raise DataLoss(f"reader {key.name!r} is damaged, or was stored by a later release; delete it") from None

    def write(self) -> bytes:
        return orjson.dumps(self.model_dump())

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def at(self, position: Position) -> Self:
        return self.changed(offset=position.offset, index=position.index)

    def begin(self, work: WorkItem | None) -> Self:
        return self.changed(work=work, visit=fresh_id(), offset=0, index=0)

    def given(self, work: WorkItem) -> Self:
        return self.begin(work) if self.work is None and not self.spare else self.changed(spare=(*self.spare, work))

    def info(self, key: Key) -> ReaderInfo:
        return ReaderInfo(
            name=key.name,
            container=key.container,
            incarnation=self.incarnation,
            spec=self.spec,
            num_records_produced=self.produced,
            num_work_units_completed=self.completed,
            work=self.work,
            offset=self.offset,
        )


class Ledger:
    """The entry of one incarnation of one reader."""

    def __init__(self, catalog: Catalog, key: Key, entry: Entry) -> None:
        self.key = key
        self._catalog = catalog
        self._known = entry, Standing.read(key, entry)
        self.incarnation, self.spec = self._known[1].incarnation, self._known[1].spec

    def recognise(self, entry: Entry | None) -> Standing | None:
        """What an entry says, unless it is of another incarnation."""
        if entry is None:
            return None
        standing = self._known[1] if entry.version == self._known[0].version else Standing.read(self.key, entry)
        if standing.incarnation != self.incarnation:
            return None
        self._known = entry, standing
        return standing

    async def get(self) -> tuple[Entry, Standing]:
        entry = await self._catalog.get(self.key)
        standing = self.recognise(entry)
        if entry is None or standing is None:
            raise NotFound(f"reader {self.key.name!r} was deleted")
        return entry, standing

    async def swap(self, expected: Entry, standing: Standing) -> bool:
        entry = await self._catalog.swap(self.key, expected, standing.write(), durable=self.spec.durable)
        if entry is not None:
            self._known = entry, standing
        return entry is not None

    async def update(self, change: Callable[[Standing], Standing]) -> None:
        while True:
            entry, standing = await self.get()
            if await self.swap(entry, change(standing)):
                return

    async def remove(self) -> None:
        await self.get()
        await self._catalog.remove(self.key)
