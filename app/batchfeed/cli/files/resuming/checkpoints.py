"""What a load leaves on the server.

A queue keeps, for each named producer, its offset and the key of its writer. A load encodes a checkpoint as that key.
Before each run of records it claims its producer again, with a checkpoint that covers the run. So at whatever moment
it dies, the key describes all that it has stored. Queues keep these keys: another layout needs another prefix.
"""

import os
import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from enum import IntEnum
from typing import NamedTuple, Self

from batchfeed.cli.files.resuming.fingerprints import Prefix, digest_of
from batchfeed.ingest.file_sets import FileSet
from batchfeed.schema.source import FileOptions

_PREFIX = "load1."
_LAYOUT = struct.Struct(">B ? 4s Q Q6s Q6s 6s 6s 6s6s 24s")  # 90 bytes, all that fits in a key.
_KEY = re.compile(re.escape(_PREFIX) + f"([A-Za-z0-9_-]{{{_LAYOUT.size * 4 // 3}}})")


class State(IntEnum):
    RUNNING = 0  # A load that was killed stays in this state.
    STOPPED = 1
    DONE = 2


class Command(NamedTuple):
    """Two ways to recognise a command: digests of its options with its files' names, or with their sizes."""

    names: bytes
    sizes: bytes

    @classmethod
    def of(cls, files: FileSet, options: FileOptions) -> Self:
        given = options.model_dump_json(exclude_defaults=True)
        names = [os.path.basename(stat.name) for stat in files.stats]
        return cls(digest_of(given, names), digest_of(given, [stat.size for stat in files.stats]))


class Checkpoint(NamedTuple):
    state: int
    inferred: bool  # Whether the load's first run inferred the queue.
    owner: bytes  # Random, for each process.
    base: int  # The producer's offset at the load's first record.
    before: Prefix  # The queue has at least these records.
    after: Prefix  # The queue has at most these records.
    first: bytes  # The digest of the first record.
    head: bytes  # The digest of the first HEAD_RECORDS records.
    command: Command
    paths: tuple[bytes, ...]  # Digests of the files that have given records. The key has room for the first four.

    @property
    def key(self) -> str:
        paths = b"".join(self.paths)
        packed = _LAYOUT.pack(*self[:4], *self.before, *self.after, self.first, self.head, *self.command, paths)
        return _PREFIX + urlsafe_b64encode(packed).decode()

    @classmethod
    def read(cls, key: str | None) -> Self | None:
        """Gives None for a key that no load has written."""
        if not (found := _KEY.fullmatch(key or "")):
            return None
        fields = _LAYOUT.unpack(urlsafe_b64decode(found[1]))
        state, inferred, owner, base, *prefixes, first, head, names, sizes, joined = fields
        paths = tuple(path for (path,) in struct.iter_unpack("6s", joined))
        before, after = Prefix(*prefixes[:2]), Prefix(*prefixes[2:])
        return cls(state, inferred, owner, base, before, after, first, head, Command(names, sizes), paths)
