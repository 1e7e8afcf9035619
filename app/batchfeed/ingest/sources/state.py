"""What the catalog keeps of a source. Every server of a store works from this alone."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from batchfeed.errors import DataLoss
from batchfeed.ingest.file_sets import Stamp
from batchfeed.schema.source import Progress, SourceFailure, SourceState
from batchfeed.stores.catalog import Catalog, Entry, Key

VERSION = 1
_SOURCE, _FILES = "source", "source_files"


class Saved(BaseModel):
    """The checkpoint may lag behind the queue, whose offset for the producer says how many records to pass over."""

    version: int = VERSION
    container: str
    name: str
    id: str  # Differs between a source and one made later under its name.
    spec: dict[str, Any]
    incarnation: str  # The queue's.
    durable: bool
    files: int
    nbytes: int
    state: SourceState = "running"
    announced: bool = False  # The queue has been told of the end.
    owner: str | None = None
    lease_until: float = 0.0
    checkpoint: dict[str, Any] | None = None
    progress: Progress = Progress()
    error: SourceFailure | None = None

    @property
    def producer(self) -> str:
        return f"source.{self.name[:100]}.{self.id}"


def _parse(entry: Entry) -> Saved:
    document = json.loads(entry.value)
    if document["version"] > VERSION:
        raise DataLoss(f"source {document.get('name')!r} was saved by a later release of batchfeed")
    return Saved.model_validate(document)


def _encode(saved: Saved) -> bytes:
    return json.dumps(saved.model_dump()).encode()


class Ledger:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    async def get(self, container: str, name: str) -> Saved | None:
        entry = await self.catalog.get(Key(_SOURCE, container, name))
        return entry and _parse(entry)

    async def all(self, container: str | None = None) -> list[Saved]:
        """Those that a later release saved are left to it."""
        entries = (await self.catalog.list(_SOURCE, container)).values()
        return [_parse(entry) for entry in entries if json.loads(entry.value)["version"] <= VERSION]

    async def create(self, saved: Saved, stamps: list[Stamp]) -> bool:
        """False if the name is taken. The list of files is long and never changes, so it is kept apart."""
        files = Key(_FILES, saved.container, saved.id)
        await self.catalog.swap(files, None, zlib.compress(json.dumps(stamps).encode()), durable=saved.durable)
        if await self.catalog.swap(
            Key(_SOURCE, saved.container, saved.name), None, _encode(saved), durable=saved.durable
        ):
            return True
        await self.catalog.remove(files)
        return False

    async def stamps(self, saved: Saved) -> list[Stamp]:
        entry = await self.catalog.get(Key(_FILES, saved.container, saved.id))
        if entry is None:
            raise DataLoss(f"the list of the files of source {saved.name!r} is lost")
        return [Stamp(*stamp) for stamp in json.loads(zlib.decompress(entry.value))]

    async def change(self, saved: Saved, only_if: Callable[[Saved], bool], **changes: Any) -> Saved | None:
        """The source with these changes; None if it is gone, or is not as `only_if` wants it."""
        key = Key(_SOURCE, saved.container, saved.name)
        while entry := await self.catalog.get(key):
            now = _parse(entry)
            if now.id != saved.id or not only_if(now):
                break
            changed = now.model_copy(update=changes)
            if changed == now or await self.catalog.swap(key, entry, _encode(changed), durable=now.durable):
                return changed
        return None

    async def remove(self, saved: Saved) -> None:
        if (now := await self.get(saved.container, saved.name)) and now.id == saved.id:
            await self.catalog.remove(Key(_SOURCE, saved.container, saved.name))
        await self.catalog.remove(Key(_FILES, saved.container, saved.id))
