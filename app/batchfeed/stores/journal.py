"""One durable queue on disk: an SQLite file with a snapshot, the commands since, and the records in chunks.

Every call blocks, and all are made from one thread. docs/durability.md describes the format.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import orjson

from batchfeed.core.commands import Append, Command
from batchfeed.errors import DataLoss, InvalidArgument
from batchfeed.protocol import Identity
from batchfeed.records.records import Records
from batchfeed.records.rows import Ints
from batchfeed.schema.queue import QueueSpec, resolve_components
from batchfeed.stores import files
from batchfeed.stores.headers import FORMAT_VERSION, PAGE_BYTES, check_queue_file, check_version
from batchfeed.stores.state import QueueState
from batchfeed.wire import binary_records, safetensors

RECORD_OVERHEAD = 16  # About what a record takes on disk beyond its data: its id, and a length.

_LOG_BYTES = 16 * 2**20
_SPARE_BYTES = 256 * 1024  # For commands, which are written even when there is no room to claim.
# Upkeep pauses for waiting commits after about this much work, which must also fit a full disk's reserve.
_UPKEEP_BYTES = 2 * 2**20
_COMMANDS: dict[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}
_TABLES = (
    "CREATE TABLE queue (container TEXT NOT NULL, name TEXT NOT NULL, incarnation TEXT NOT NULL, spec BLOB NOT NULL)",
    "CREATE TABLE snapshot (state BLOB NOT NULL, ids BLOB NOT NULL)",
    "CREATE TABLE commands (number INTEGER PRIMARY KEY, commands BLOB NOT NULL)",
    "CREATE TABLE chunks (first_id INTEGER PRIMARY KEY, last_id INTEGER NOT NULL, count INTEGER NOT NULL,"
    " crc INTEGER NOT NULL, records BLOB NOT NULL)",
)


class Entry(NamedTuple):
    """A command and, for an `Append`, its records with their ids."""

    command: Command
    records: Records | None


class Snapshot(NamedTuple):
    """The core's state, with the ids and sizes of its records."""

    state: dict[str, Any]
    ids: Ints
    sizes: Ints


class _Chunk(NamedTuple):
    first_id: int
    records: int
    nbytes: int
    live: slice  # Its part of the sorted live ids.


class Journal:
    def __init__(self, path: Path, new: Identity | None = None) -> None:
        """Open the file, or create it for a `new` queue. `identity` is None if its creation was cut short."""
        self.path = path
        if new:
            files.create_file(path)
        else:
            check_queue_file(path)
            files.make_private(path, *(path.with_name(path.name + end) for end in ("-wal", "-shm", "-journal")))
        self._db = sqlite3.connect(path, isolation_level=None)
        try:
            with self._reading():
                self.identity = self._open(new)
        except BaseException:
            self._db.close()
            raise
        # Kept open, because closing any descriptor of a file drops SQLite's lock on it.
        self._file = path.open("r+b", buffering=0)
        self._components = resolve_components(self.identity.spec) if self.identity else ()

    def _open(self, new: Identity | None) -> Identity | None:
        # Exclusive locking does without the memory-mapped index, which a full disk would turn into a crash.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = self._pragma("user_version")
        check_version(self.path, version)
        settings = [f"page_size = {PAGE_BYTES}", "auto_vacuum = INCREMENTAL"] if new else []
        settings += ["journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = OFF"]
        settings += [f"wal_autocheckpoint = {_LOG_BYTES // PAGE_BYTES}", f"journal_size_limit = {2 * _LOG_BYTES}"]
        if not new and version == 0 and not self._db.execute("SELECT 1 FROM sqlite_master").fetchall():
            return None
        for setting in settings:
            self._db.execute(f"PRAGMA {setting}").fetchall()
        if new:
            with self._transaction():
                for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    self._db.execute(statement)
                row = new.container, new.name, new.incarnation, orjson.dumps(new.spec.model_dump())
                self._db.execute("INSERT INTO queue VALUES (?, ?, ?, ?)", row)
        [(container, name, incarnation, spec)] = self._db.execute("SELECT * FROM queue").fetchall()
        return Identity(container, name, incarnation, QueueSpec.parse(orjson.loads(spec)))

    @property
    def log_path(self) -> Path:
        return self.path.with_name(self.path.name + "-wal")

    def close(self) -> None:
        self._db.close()
        self._file.close()

    def delete(self) -> None:
        self.close()
        self.path.unlink(missing_ok=True)
        self.log_path.unlink(missing_ok=True)

    def commit(self, entries: Sequence[Entry]) -> None:
        commands = [[type(command).__name__, command] for command, _ in entries]
        with self._transaction():
            for _, records in entries:
                if records is not None:
                    self._insert_chunk(records)
            self._db.execute("INSERT INTO commands (commands) VALUES (?)", (orjson.dumps(commands),))
            if any(records is not None for _, records in entries):
                self._claim_room()

    def note(self, key: str) -> bytes | None:
        with self._reading():
            if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'notes'").fetchall():
                return None
            rows = self._db.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchall()
        return rows[0][0] if rows else None

    def add_note(self, key: str, value: bytes) -> None:
        with self._transaction():
            self._db.execute("CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
            self._db.execute("INSERT OR IGNORE INTO notes VALUES (?, ?)", (key, value))
            self._claim_room()

    def load(self) -> QueueState:
        assert self.identity is not None
        state = QueueState(self.identity.spec)
        with self._reading():
            for snapshot, ids in self._db.execute("SELECT state, ids FROM snapshot").fetchall():
                self._restore(state, orjson.loads(snapshot), np.frombuffer(ids, "<i8"))
            for (commands,) in self._db.execute("SELECT commands FROM commands ORDER BY number"):
                for name, fields in orjson.loads(commands):
                    command = _COMMANDS[name](**fields)
                    state.apply(command, self._chunk(state.core.enqueued) if isinstance(command, Append) else None)
        return state

    def _restore(self, state: QueueState, snapshot: dict[str, Any], ids: Ints) -> None:
        by_id = np.argsort(ids)
        live, slots = ids[by_id], np.full(len(ids), -1)
        for chunk in self._chunks_below(snapshot["enqueued"], live):
            if len(own := live[chunk.live]):
                slots[by_id[chunk.live]] = state.slab.put(self._live_part(chunk.first_id, own), own)
        if (slots < 0).any():
            raise ValueError(f"record {ids[slots.argmin()]} is missing")
        state.restore(snapshot, slots)

    def upkeep(self, snapshot: Snapshot, shrink: bool) -> Iterator[None]:
        """Replace all commands so far by a snapshot, then drop the records it lacks. Commits may come at each yield."""
        with self._transaction(flush=False):
            self._db.execute("DELETE FROM commands")
            self._db.execute("DELETE FROM snapshot")
            self._db.execute(
                "INSERT INTO snapshot VALUES (?, ?)",
                (orjson.dumps(snapshot.state), snapshot.ids.astype("<i8").tobytes()),
            )
            self._claim_room()
        by_id = np.argsort(snapshot.ids)
        live, sizes = snapshot.ids[by_id], snapshot.sizes[by_id]
        # Dead chunks go first, since deleting needs no room on the disk and thinning does.
        dead, thin = [], []
        for chunk in self._chunks_below(snapshot.state["enqueued"], live):
            keep = live[chunk.live]
            if not len(keep):
                dead.append((chunk.first_id, keep))
            elif (
                len(keep) < chunk.records and 2 * (sizes[chunk.live].sum() + RECORD_OVERHEAD * len(keep)) < chunk.nbytes
            ):
                thin.append((chunk.first_id, keep))
        for work in (dead, thin):
            while work:
                yield
                self._rewrite_some(work)
        free = self._pragma("freelist_count")
        if shrink or (free * PAGE_BYTES > 4 * _LOG_BYTES and 2 * free > self._pragma("page_count")):
            for _ in range(0, free, _UPKEEP_BYTES // PAGE_BYTES):
                yield
                self._db.executescript(f"PRAGMA incremental_vacuum({_UPKEEP_BYTES // PAGE_BYTES})")
            self.empty_log()

    def _rewrite_some(self, work: list[tuple[int, Ints]]) -> None:
        done = 0
        with self._transaction(flush=False):
            while work and done < _UPKEEP_BYTES:
                first_id, keep = work.pop()
                records = self._live_part(first_id, keep) if len(keep) else None
                [(size,)] = self._db.execute("SELECT length(records) FROM chunks WHERE first_id = ?", (first_id,))
                self._db.execute("DELETE FROM chunks WHERE first_id = ?", (first_id,))
                if records is not None:
                    self._insert_chunk(records)
                    self._claim_room()
                done += size + 1024

    def empty_log(self) -> None:
        """Give the write-ahead log's room back, if the disk has enough to do it."""
        with suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _chunks_below(self, end_id: int, live: Ints) -> list[_Chunk]:
        query = "SELECT first_id, last_id, count, length(records) FROM chunks WHERE first_id < ?"
        first, last, count, nbytes = np.array(self._db.execute(query, (end_id,)).fetchall(), np.int64).reshape(-1, 4).T
        spans = map(slice, np.searchsorted(live, first).tolist(), np.searchsorted(live, last, "right").tolist())
        return list(map(_Chunk, first.tolist(), count.tolist(), nbytes.tolist(), spans))

    def _live_part(self, first_id: int, ids: Ints) -> Records:
        records = self._chunk(first_id)
        assert records.ids is not None
        part = records if len(ids) == len(records) else records.take(np.flatnonzero(np.isin(records.ids, ids)))
        if len(part) != len(ids):
            raise ValueError(f"records are missing from chunk {first_id}")
        return part

    def _chunk(self, first_id: int) -> Records:
        row = self._db.execute("SELECT crc, records FROM chunks WHERE first_id = ?", (first_id,)).fetchone()
        if row is None or row[0] != zlib.crc32(row[1]):
            raise ValueError(f"chunk {first_id} is missing or fails its checksum")
        return binary_records.from_tensors(self._components, safetensors.read(np.frombuffer(row[1], np.uint8))[0])

    def _insert_chunk(self, records: Records) -> None:
        assert records.ids is not None
        # Not through `blobopen`, which would save a copy: a connection keeps a reference for every blob ever opened.
        file = b"".join(safetensors.write(binary_records.to_tensors(records)))
        row = int(records.ids[0]), int(records.ids[-1]), len(records), zlib.crc32(file), file
        self._db.execute("INSERT INTO chunks VALUES (?, ?, ?, ?, ?)", row)

    def _claim_room(self) -> None:
        """Grow the file before a commit needs it to.

        Otherwise the log could take a commit that the file then has no room for. Such a log can never be emptied,
        and would fill up with the very acknowledgements that should free the disk.
        """
        files.extend(self._file, self._pragma("page_count") * PAGE_BYTES + _SPARE_BYTES)

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchall()[0][0])

    @contextmanager
    def _transaction(self, *, flush: bool = True) -> Iterator[None]:
        """Without `flush`, a power cut may undo the transaction, but only together with all that came after it."""
        self._db.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InvalidArgument:
            raise
        except (sqlite3.DatabaseError, ValueError, LookupError, TypeError) as error:
            raise DataLoss(f"{self.path} cannot be read: {error}") from error
