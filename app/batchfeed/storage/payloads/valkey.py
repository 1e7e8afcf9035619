"""One queue's payloads in Valkey. They lie in chunks: hashes with a field for each record, spread over the shards."""

import asyncio
import logging
import secrets
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from batchfeed.core.entries import Entries, weigh
from batchfeed.errors import BatchfeedError
from batchfeed.kernels.valkey import framed_pairs, join_pairs
from batchfeed.protocol import Identity
from batchfeed.records.records import Records
from batchfeed.records.rows import Ints, Rows, as_bytes
from batchfeed.schema.queue import resolve_components
from batchfeed.storage.payloads.base import Locations, PayloadOwner, PayloadsMissing
from batchfeed.storage.payloads.rows import DamagedRows, RowFormat
from batchfeed.storage.valkey import keys
from batchfeed.storage.valkey.checks import StoreChecks
from batchfeed.storage.valkey.node import Framed
from batchfeed.storage.valkey.shards import Command, Shards

_log = logging.getLogger("batchfeed")

# A location is the id of a chunk, and a field of it.
_CHUNK_ID_BYTES = 10
_LOCATION = np.dtype([("chunk", f"V{_CHUNK_ID_BYTES}"), ("field", "V2")])
_CHUNK_BYTES, _CHUNK_RECORDS = 2**20, 2**13
# A store cuts off a replica that falls 256 MB behind, so writes wait for the replicas after about this much. A longer
# row has a chunk to itself, with a field for each part of this size.
_PART_BYTES = 8 * 2**20
_LOCATIONS_AT_ONCE = 2**16
_MISSING = "the store does not have it, most likely after a failover or an eviction"


class _Write(NamedTuple):
    """Some fields of one chunk."""

    first_record: int  # Of the chunk, among those that are being put.
    locations: Locations
    rows: Rows


class ValkeyPayloads:
    location = np.dtype((np.void, _LOCATION.itemsize))
    costs = ()
    is_remote = True

    def __init__(self, shards: Shards, identity: Identity, checks: StoreChecks) -> None:
        self._shards, self._identity, self._checks = shards, identity, checks
        self._rows = RowFormat(resolve_components(identity.spec), checksums=False)
        self._owner: PayloadOwner | None = None
        self._freed: list[Locations] = []
        self._deleting: asyncio.Task[None] | None = None

    @property
    def largest_record(self) -> tuple[int, str]:
        return self._checks.max_record_bytes, f"the store's limit of {self._checks.max_record_bytes}"

    def _command(self, name: str, chunk: bytes, *arguments: Framed) -> Command:
        key = keys.of_chunk(self._identity.incarnation, chunk)
        return Command(key, (name, key, *arguments))

    async def attach(self, owner: PayloadOwner | None) -> None:
        self._owner = owner

    async def put(self, records: Records) -> Locations:
        self._checks.check_keeps_keys()
        locations, sent = np.empty(len(records), _LOCATION), list[_Write]()
        for writes, is_full_size in _in_rounds(self._writes(records, locations)):
            commands = [
                self._command("HSET", each.locations["chunk"][0].tobytes(), _pairs(each.locations, each.rows))
                for each in writes
            ]
            durable = self._identity.spec.durable
            replies = await self._shards.run(commands, safe=(durable or None) if is_full_size else durable)
            sent += writes
            if refused := [each for each, reply in zip(writes, replies, strict=True) if isinstance(reply, Exception)]:
                # A shard is full, and nothing from its first refused chunk on is of any use.
                count = refused[0].first_record
                self._delete_soon(*(each.locations.view(self.location) for each in sent if each.first_record >= count))
                return locations[:count].view(self.location)
        return locations.view(self.location)

    def _writes(self, records: Records, locations: Locations) -> Iterator[_Write]:
        """It fills in the records' `locations` as it goes."""
        first = 0
        for run in records.split(_CHUNK_BYTES, _CHUNK_RECORDS):
            chunk, sizes = secrets.token_bytes(_CHUNK_ID_BYTES), run.sizes() + self._rows.overhead
            locations[first : first + len(run)] = own = _locations_in(chunk, len(run))
            self._rows.write(run, data := np.empty(int(sizes.sum()), np.uint8))
            if len(run) > 1:
                yield _Write(first, own, Rows(sizes, data))
            else:
                fields = _locations_in(chunk, _parts_of(len(data)))
                for number in range(len(fields)):
                    part = data[number * _PART_BYTES : (number + 1) * _PART_BYTES]
                    yield _Write(first, fields[number : number + 1], Rows(np.array([len(part)]), part))
            first += len(run)

    async def flush(self) -> None:
        """Each `put` has waited for itself."""

    async def get(self, entries: Entries) -> Records:
        found, which = list[Any](), np.empty(len(entries), np.int64)  # The row of entry i is `found[which[i]]`.
        if len(entries):
            order = np.argsort(_chunk_numbers(entries["location"]))
            commands = [self._command("HMGET", *each) for each in _by_chunk(entries["location"][order])]
            found += chain.from_iterable(await self._shards.run(commands, reply_bytes=weigh(entries)))
            which[order] = np.arange(len(entries))
        for index, fields in self._parted(entries):
            # Layout 1 kept a row of any length in one field.
            if (row := found[which[index]]) is not None and len(row) == _PART_BYTES:
                found[which[index]] = await self._join_parts(row, fields[1:])
        if not all(found):  # No row is empty.
            raise PayloadsMissing(entries[[not found[place] for place in which]], _MISSING)
        try:
            records = self._rows.read(found, which, np.zeros_like(which), entries["size"].copy(), False)
        except DamagedRows as damaged:
            raise PayloadsMissing(entries[damaged.indices], "the store has other bytes in its place") from None
        return Records(records.columns, entries["id"].copy())

    def _parted(self, entries: Entries) -> Iterator[tuple[int, Locations]]:
        """The index of each entry whose row is in parts, and their locations."""
        for index in np.flatnonzero(entries["size"] > _PART_BYTES - self._rows.overhead).tolist():
            chunk = entries["location"][index].tobytes()[:_CHUNK_ID_BYTES]
            parts = _parts_of(int(entries["size"][index]) + self._rows.overhead)
            yield index, _locations_in(chunk, parts).view(self.location)

    async def _join_parts(self, first: bytes, others: Locations) -> bytearray | None:
        row = bytearray(first)
        for number in range(len(others)):
            [command] = (self._command("HMGET", *each) for each in _by_chunk(others[number : number + 1]))
            [[part]] = await self._shards.run([command], reply_bytes=_PART_BYTES)
            if part is None:
                return None
            row += part
        return row

    def free(self, entries: Entries) -> None:
        self._delete_soon(entries["location"].copy(), *(fields[1:] for _, fields in self._parted(entries)))

    def _delete_soon(self, *runs: Locations) -> None:
        self._freed += runs
        if self._freed and (self._deleting is None or self._deleting.done()):
            self._deleting = asyncio.create_task(self._delete())

    async def _delete(self) -> None:
        while self._freed:
            freed, self._freed = np.concatenate(self._freed), []
            try:
                for start in range(0, len(freed), _LOCATIONS_AT_ONCE):
                    some = freed[start : start + _LOCATIONS_AT_ONCE]
                    some = some[np.argsort(_chunk_numbers(some))]
                    await self._shards.run([self._command("HDEL", *each) for each in _by_chunk(some)])
            except BatchfeedError as error:
                _log.debug("payloads of queue %r are left to the sweep: %s", self._identity.name, error)

    async def finish_deleting(self) -> None:
        if self._deleting is not None:
            await self._deleting

    async def orphans_among(self, chunks: Collection[bytes]) -> list[bytes]:
        """Those that no record is in, or ever will be. Only the owner can tell, so any other server gives none."""
        if (owner := self._owner) is None:
            return []
        await owner.catch_up()
        listed = np.zeros(len(chunks), _LOCATION)
        listed["chunk"] = list(chunks)
        unused = np.unique(numbers := _chunk_numbers(listed))
        with (index := owner.index).keeping_slots():  # A record that moved to a lower slot would be missed.
            for start in range(0, len(index.entries), _LOCATIONS_AT_ONCE):
                part = slice(start, start + _LOCATIONS_AT_ONCE)
                unused = np.setdiff1d(unused, _chunk_numbers(index.entries["location"][part][index.is_live[part]]))
                await asyncio.sleep(0)
        await owner.catch_up()  # A record that has left still needs its payload until the log says so.
        return [chunk.tobytes() for chunk in listed["chunk"][np.isin(numbers, unused)]]


def _locations_in(chunk: bytes, count: int) -> Locations:
    locations = np.empty(count, _LOCATION)
    locations["chunk"], locations["field"] = chunk, np.arange(count, dtype=">u2").view("V2")
    return locations


def _parts_of(row_bytes: int) -> int:
    return -(-row_bytes // _PART_BYTES)


def _in_rounds(writes: Iterator[_Write]) -> Iterator[tuple[list[_Write], bool]]:
    """The writes that go together, and whether they are so large that even a scratch queue waits for the replicas."""
    together, nbytes = [], 0
    for write in writes:
        together.append(write)
        if (nbytes := nbytes + int(write.rows.sizes.sum())) >= _PART_BYTES:
            yield together, True
            together, nbytes = [], 0
    if together:
        yield together, False


def _fields(locations: Locations) -> Locations:
    """Each location's field, framed as an argument."""
    framed = np.empty(len(locations), [("before", "S4"), ("field", "V2"), ("after", "S2")])
    framed["before"], framed["field"], framed["after"] = b"$2\r\n", locations.view(_LOCATION)["field"], b"\r\n"
    return framed.view("V8")


def _pairs(locations: Locations, rows: Rows) -> Framed:
    fields = as_bytes(_fields(locations))
    if rows.are_large:
        return Framed(2 * len(locations), framed_pairs(fields, rows.sizes, rows.pieces()))
    return Framed(2 * len(locations), [join_pairs(fields, rows.sizes, rows.packed())])


def _halves(locations: Locations) -> tuple[Ints, Ints]:
    """A chunk's id as two numbers, which NumPy compares far faster than bytes."""
    halves = locations.view([("first", "i8"), ("second", "i2"), ("field", "V2")])
    return halves["first"], halves["second"].astype(np.int64)


def _chunk_numbers(locations: Locations) -> Ints:
    """One number for each chunk. Should two chunks share one, that only costs further commands, or spares an orphan."""
    numbers: Ints = np.add(*_halves(locations))
    return numbers


def _by_chunk(locations: Locations) -> Iterator[tuple[bytes, Framed]]:
    chunks, fields, (first, second) = locations.view(_LOCATION)["chunk"], _fields(locations), _halves(locations)
    is_new = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    for start, stop in pairwise([0, *(np.flatnonzero(is_new) + 1).tolist(), len(fields)]):
        yield chunks[start].tobytes(), Framed(stop - start, [fields[start:stop].tobytes()])
