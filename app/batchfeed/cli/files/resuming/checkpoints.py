"""What a load leaves on the server.

A queue keeps, for each named producer, its offset and the key of its writer. A load encodes a checkpoint as that key.
Before each run of records it claims its producer again, with a checkpoint that covers the run. So at whatever moment
it dies, the key describes all that it has stored. Queues keep these keys: another layout needs another prefix.
"""

import base64
import os
import re
import socket
import struct
from enum import IntEnum
from typing import NamedTuple, Self

from batchfeed.cli.files.resuming.fingerprints import Prefix, digest_of
from batchfeed.ingest.file_sets import FileSet
from batchfeed.schema.source import FileOptions

_PREFIX = "load1."
_LAYOUT = struct.Struct(">B 8s Q Q8s Q8s 8s 8s 8s8s8s x")
_KEY = re.compile(re.escape(_PREFIX) + f"([A-Za-z0-9_-]{{{_LAYOUT.size * 4 // 3}}})")


class State(IntEnum):
    RUNNING = 0  # A load that was killed stays in this state.
    STOPPED = 1
    DONE = 2


class Command(NamedTuple):
    """Three ways to recognise a command: digests of its options with its files' names, sizes or paths."""

    names: bytes
    sizes: bytes
    paths: bytes  # This includes the host and the folder's inode, since a path may mean other data elsewhere.

    @classmethod
    def of(cls, files: FileSet, options: FileOptions) -> Self:
        given, stats = options.model_dump_json(exclude_defaults=True), files.stats
        folder = os.stat(os.path.dirname(stats[0].name) or ".")
        return cls(
            digest_of(given, [os.path.basename(stat.name) for stat in stats]),
            digest_of(given, [stat.size for stat in stats]),
            digest_of(given, [stat.name for stat in stats], socket.gethostname(), folder.st_dev, folder.st_ino),
        )


class Checkpoint(NamedTuple):
    state: int
    owner: bytes  # Random, for each process.
    base: int  # The producer's offset at the load's first record.
    before: Prefix  # The queue has at least these records.
    after: Prefix  # The queue has at most these records.
    first: bytes  # The digest of the first record.
    head: bytes  # The digest of the first HEAD_RECORDS records.
    command: Command

    @property
    def key(self) -> str:
        packed = _LAYOUT.pack(*self[:3], *self.before, *self.after, self.first, self.head, *self.command)
        return _PREFIX + base64.urlsafe_b64encode(packed).decode()

    @classmethod
    def read(cls, key: str | None) -> Self | None:
        """Gives None for a key that no load has written."""
        if not (found := _KEY.fullmatch(key or "")):
            return None
        fields = _LAYOUT.unpack(base64.urlsafe_b64decode(found[1]))
        state, owner, base, *prefixes, first, head = fields[:9]
        return cls(state, owner, base, Prefix(*prefixes[:2]), Prefix(*prefixes[2:]), first, head, Command(*fields[9:]))
