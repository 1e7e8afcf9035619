"""Tar shards. Neighbouring members whose paths agree up to the first dot of the name are one record."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from batchfeed.errors import BatchfeedError, DataLoss, TooLarge
from batchfeed.formats.data_file import BadRecords, DataFile, Place
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.tables import Table, Tables
from batchfeed.formats.tar.members import Archive, Member
from batchfeed.formats.text import decoded
from batchfeed.formats.value_cells import TextCells
from batchfeed.schema.base import brief
from batchfeed.schema.queue import MAX_COMPONENTS

_TEXT = ("txt", "cls", "json")
_WATCHED_KEYS = 2**14


@dataclass
class _Sample:
    key: str
    place: Place
    values: dict[str, bytes | str] = field(default_factory=dict)
    nbytes: int = 0
    error: BatchfeedError | None = None


def tar_tables(file: DataFile) -> Tables:
    run: list[_Sample] = []
    start = 0
    try:
        for sample in _samples(file):
            run += [] if sample.error else [sample]
            if sample.error or file.stream.tell() - start >= BLOCK_BYTES:
                yield _table(run, file.stream.tell() - start)
                run, start = [], file.stream.tell()
            if sample.error:
                yield BadRecords(sample.error)
    except (DataLoss, TooLarge):
        yield _table(run, 0)
        raise
    yield _table(run, file.stream.tell() - start)


def _table(run: list[_Sample], nbytes: int) -> Table:
    rows = [{"key": sample.key} | sample.values for sample in run]
    names = list({name: None for row in rows for name in row})
    return Table(
        len(rows), names, lambda name: TextCells([row.get(name) for row in rows]), lambda row: run[row].place, nbytes,
        sparse=True,
    )  # fmt: skip


def _samples(file: DataFile) -> Iterator[_Sample]:
    archive, sample, count, total = Archive(file), None, 0, 0
    seen: dict[str, frozenset[str]] = {}
    for member in archive.members():
        total += member.size
        if member.size > file.options.max_record_bytes:
            raise file.oversized(Place(member.offset), f"the member {brief(member.path)}")
        file.check_inflation(total)
        folder, slash, name = member.path.rpartition("/")
        stem, _, column = name.partition(".")
        if not (stem and column):
            file.note("members that are hidden or have no extension are left out")
            continue
        if sample is None or sample.key != folder + slash + stem:
            if sample is not None:
                yield _checked(file, sample, seen)
            count += 1
            sample = _Sample(folder + slash + stem, Place(member.offset, "record", count))
        sample.nbytes += member.size
        if sample.nbytes > file.options.max_record_bytes or len(sample.values) > MAX_COMPONENTS:
            raise file.oversized(sample.place)
        _add(file, sample, member, column.lower(), archive)
    if sample is not None:
        yield _checked(file, sample, seen)


def _add(file: DataFile, sample: _Sample, member: Member, column: str, archive: Archive) -> None:
    is_text = column.split(".")[-1] in _TEXT
    content = archive.content(member) if is_text or file.components is not None else b""  # A survey needs no bytes.
    try:
        if fault := member.fault or ((column == "key" or column in sample.values) and f"is a second {brief(column)}"):
            raise file.damage(sample.place, f"the member {brief(member.path)} {fault}")
        sample.values[column] = decoded(file, content, sample.place) if is_text else content
    except DataLoss as error:
        sample.error = sample.error or error.with_traceback(None)


def _checked(file: DataFile, sample: _Sample, seen: dict[str, frozenset[str]]) -> _Sample:
    """An archive that was packed in no order would give each sample in pieces, as several records."""
    if (earlier := seen.get(sample.key)) and sample.values and earlier.isdisjoint(sample.values):
        raise file.refusal(f"the members of {brief(sample.key)} are not neighbours; pack it again with tar --sort=name")
    if len(seen) < _WATCHED_KEYS:
        seen[sample.key] = frozenset(sample.values)
    return sample
