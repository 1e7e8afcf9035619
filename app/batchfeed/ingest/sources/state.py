"""What the catalog keeps of a source, beyond what it keeps of any job."""

import json
import zlib
from typing import Any

from batchfeed.errors import DataLoss
from batchfeed.ingest.file_sets import FileStat
from batchfeed.ingest.jobs.state import JobRepository, StoredJob
from batchfeed.schema.source import Progress
from batchfeed.storage.catalog.base import Catalog, Key

# Which records a file gives. It is raised when a count under the earlier rules may be no position under the new ones.
READING_RULES = 2


class StoredSource(StoredJob):
    """The stored format. The checkpoint may lag: the producer's offset in the queue says how many records to skip."""

    kind = "source"

    files: int
    nbytes: int
    reading_rules: int = 1  # Those under which it began.
    inferred: bool = False  # Whether it inferred its queue's components.
    checkpoint: dict[str, Any] | None = None
    progress: Progress = Progress()

    @property
    def queue(self) -> str:
        return str(self.spec["queue"])

    @property
    def files_key(self) -> Key:
        return Key("source_files", self.container, self.id)


class SourceRepository(JobRepository[StoredSource]):
    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog, StoredSource)

    async def create(self, source: StoredSource, stats: list[FileStat]) -> bool:
        """Gives False if the name is taken. The list of files is long and never changes, so it has its own entry."""
        listing = zlib.compress(json.dumps(stats).encode())
        await self.catalog.swap(source.files_key, None, listing, durable=source.durable)
        if await self.add(source):
            return True
        await self.catalog.remove(source.files_key)
        return False

    async def stats(self, source: StoredSource) -> list[FileStat]:
        entry = await self.catalog.get(source.files_key)
        if entry is None:
            raise DataLoss(f"the list of the files of source {source.name!r} is lost")
        return [FileStat(*stat) for stat in json.loads(zlib.decompress(entry.value))]

    async def remove(self, job: StoredSource) -> None:
        await super().remove(job)
        await self.catalog.remove(job.files_key)
