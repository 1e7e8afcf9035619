""".npy and .npz, whose first axis counts records. They are read in runs, and never unpickled."""

import io
import math
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from batchfeed.errors import DataLoss
from batchfeed.formats.data_file import DataFile, Place
from batchfeed.formats.numpy.cells import ArrayCells
from batchfeed.formats.streams import BLOCK_BYTES
from batchfeed.formats.table_records import match_columns
from batchfeed.formats.tables import MAX_TABLE_ROWS, Table, Tables
from batchfeed.schema.base import brief
from batchfeed.schema.dtypes import Array

NPY_MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 2**16
# zipfile passes on whatever its decompressors and its own parsing raise.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError, RuntimeError)


class _Array:
    """One array that is being read. `base` is where it starts in its archive."""

    def __init__(self, file: DataFile, read: Callable[[int], bytes], cleanup: ExitStack, label: str, base: int | None):
        self._file, self._read_some, self._cleanup, self._label, self._base = file, read, cleanup, label, base
        self._position = self._row = 0
        self._failure: str | None = None
        self._copy: IO[bytes] | None = None
        self.shape, self._by_column, self.dtype = self._read_header()
        self._start = self._position
        fields = [self.dtype[name].base for name in self.dtype.names or ()] or [self.dtype]
        if self.dtype.hasobject:
            raise file.refusal(f"{label} holds pickled objects, which are never loaded; save numbers or strings")
        if any(not (kind.kind in "biuSUM" or (kind.kind == "f" and kind.itemsize <= 8)) for kind in fields):
            raise file.refusal(f"{label} has the type {self.dtype}, which no component can have")
        if not self.shape:
            raise file.refusal(f"{label} is a single value, with no axis of records; --column picks other arrays")
        self.rows, self.row_bytes = self.shape[0], math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.row_bytes > file.options.max_record_bytes:
            raise file.oversized(self.place(0), f"a row of {label}")
        if self.rows and not self.row_bytes:
            raise file.refusal(f"{label} has the shape {list(self.shape)} and type {self.dtype}, and so no values")

    def _read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer if the file is cut or damaged there."""
        data = bytearray()
        try:
            while len(data) < size and (piece := self._read_some(min(size - len(data), BLOCK_BYTES))):
                data += piece
        except DataLoss as error:
            self._failure = str(error).partition(": ")[2]
        except _ZIP_ERRORS as error:
            self._failure = f"the archive is damaged: {brief(str(error))}"
        self._position += len(data)
        return bytes(data)

    def _read_header(self) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        start = self._read(8)
        length = self._read(2 if start[6:7] == b"\1" else 4)
        try:
            if not start.startswith(NPY_MAGIC) or start[6:7] not in (b"\1", b"\2", b"\3"):
                raise ValueError("it does not start as a .npy file does")
            if (size := int.from_bytes(length, "little")) > _MAX_HEADER_BYTES:
                raise ValueError(f"it claims to have {size} bytes")
            # Version 3 is version 2 in UTF-8. The header is a Python literal, so escaping it makes it version 2.
            encoding = "utf-8" if start[6] == 3 else "latin-1"
            header = self._read(size).decode(encoding).encode("ascii", "backslashreplace")
            with warnings.catch_warnings(action="ignore"):
                shape, by_column, dtype = np.lib.format.read_array_header_2_0(
                    io.BytesIO(len(header).to_bytes(4, "little") + header), _MAX_HEADER_BYTES
                )
            if min(shape, default=0) < 0 or len(shape) > 32 or dtype.shape or bool in map(type, shape):
                raise ValueError(f"its shape is {shape}")
        except (ValueError, TypeError, SyntaxError, TokenError, IndexError, RecursionError, MemoryError) as error:
            cause = self._failure or f"the header of {self._label} is damaged: {brief(str(error))}"
            raise self._file.damage(Place(self._base or 0), cause) from None
        return shape, by_column and len(shape) > 1, dtype

    def place(self, row: int) -> Place:
        stride = self.dtype.itemsize if self._by_column else self.row_bytes
        return Place(self._start + row * stride if self._base is None else self._base, "row", row + 1)

    def take(self, count: int) -> Array:
        """The next rows, or as many of them as are whole."""
        if self._by_column:
            array = self._gather(count)
        else:
            data = self._read(count * self.row_bytes)
            count = len(data) // self.row_bytes
            array = np.frombuffer(data[: count * self.row_bytes], self.dtype).reshape(count, *self.shape[1:])
        self._row += len(array)
        return array

    def _gather(self, count: int) -> Array:
        """Read rows in Fortran order. Each is spread over the whole array, so that is copied to a seekable file."""
        size, width = self.dtype.itemsize, self.row_bytes // self.dtype.itemsize
        if self._copy is None:
            self._copy = self._cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            while block := self._read(min(BLOCK_BYTES, self._start + self.rows * self.row_bytes - self._position)):
                self._file.check_inflation(self._position)
                self._copy.write(block)
        count = max(0, min(count, (self._position - self._start) // size - (width - 1) * self.rows - self._row))
        columns = bytearray()
        for column in range(width if count else 0):
            self._copy.seek((column * self.rows + self._row) * size)
            columns += self._copy.read(count * size)
        return np.frombuffer(columns, self.dtype).reshape((count, *self.shape[1:]), order="F")

    def check_end(self) -> None:
        """Read past the last row, so that a zip archive verifies its checksum and any further array is noticed."""
        more = self._read(1) if self._row == self.rows else b""
        if self._failure or self._row < self.rows or more:
            cause = f"{self._label} is cut short: it has {self._row} of {self.rows} rows"
            cause = f"{self._label} is followed by more bytes; save one array to a file" if more else cause
            raise self._file.damage(self.place(self._row), self._failure or cause)

    @property
    def run_bytes(self) -> int:
        return 16 * BLOCK_BYTES if self._by_column else BLOCK_BYTES


def npy_tables(file: DataFile) -> Tables:
    with ExitStack() as cleanup:
        yield from _tables(file, {"": _Array(file, file.stream.read, cleanup, "the array", None)})


def npz_tables(file: DataFile) -> Tables:
    with file.seekable() as stored, ExitStack() as cleanup:
        try:
            archive = cleanup.enter_context(zipfile.ZipFile(stored))
        except _ZIP_ERRORS:
            raise file.damage(Place(stored.seek(0, io.SEEK_END)), "the archive's index is damaged or cut off") from None
        members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
        if not members:
            raise file.refusal("it is a zip archive with no .npy file; unpack it, or export a workbook as CSV")
        # A lone array may be structured, and then its fields are the columns. Those are known only once it is open.
        wanted = members if len(members) == 1 else match_columns(file, list(members), _are_named(members)).values()
        arrays = {}
        for name in wanted:
            member = members[name]
            try:
                # With other methods, zipfile puts no bound on how much one read inflates.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise NotImplementedError("NumPy does not compress in that way")
                read = cleanup.enter_context(archive.open(member)).read
            except _ZIP_ERRORS as error:
                cause = f"the array {brief(name)} cannot be read: {brief(str(error))}"
                raise file.damage(Place(max(member.header_offset, 0)), cause) from None
            arrays[name] = _Array(file, read, cleanup, f"the array {brief(name)}", member.header_offset)
        if len({array.rows for array in arrays.values()}) > 1:
            sizes = ", ".join(f"{brief(name)} has {array.rows}" for name, array in list(arrays.items())[:8])
            raise file.refusal(f"its arrays differ in rows: {sizes}; pass --column NAME for each that belongs together")
        yield from _tables(file, arrays)


def _are_named(names: Mapping[str, object]) -> bool:
    return not all(name == "" or name.startswith("arr_") for name in names)


def _tables(file: DataFile, arrays: Mapping[str, _Array]) -> Iterator[Table]:
    first = next(iter(arrays.values()))
    row_bytes = max(sum(array.row_bytes for array in arrays.values()), 1)
    if row_bytes > file.options.max_record_bytes:
        raise file.oversized(first.place(0))
    step = min(max(max(array.run_bytes for array in arrays.values()) // row_bytes, 1), MAX_TABLE_ROWS)
    named = bool(first.dtype.names) or (len(arrays) > 1 and _are_named(arrays))
    for start in range(0, first.rows, step):
        wanted = min(step, first.rows - start)
        runs = {name: array.take(wanted) for name, array in arrays.items()}
        count = min(map(len, runs.values()))
        file.fraction_read = (start + count) / first.rows
        columns: dict[str, Array] = {}
        for name, run in runs.items():
            fields = {f"{name}.{field}".lstrip("."): run[field] for field in run.dtype.names or ()}
            columns |= fields or {name or "value": run}
        yield _table(columns, count, start, first, count * row_bytes, named)
        if count < wanted:
            arrays[min(runs, key=lambda name: len(runs[name]))].check_end()
    for array in arrays.values():
        array.check_end()


def _table(columns: dict[str, Array], count: int, start: int, first: _Array, nbytes: int, named: bool) -> Table:
    def cells(name: str) -> ArrayCells:
        return ArrayCells(columns[name][:count])

    return Table(count, list(columns), cells, lambda row: first.place(start + row), nbytes, named)
