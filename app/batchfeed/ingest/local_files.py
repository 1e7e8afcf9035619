"""Files and pipes on the user's own machine. A pipe is copied to disk for as long as it may be read again."""

import glob
import io
import os
import sys
import tempfile
from collections.abc import Iterable
from typing import IO, Any

from batchfeed.errors import InvalidArgument, NotFound
from batchfeed.formats.streams import cannot_open
from batchfeed.ingest.file_sets import FileSet

STANDARD_INPUT = "-"


class _Pipe:
    """What is read from the source is copied to a temporary file, while `is_copying` is set."""

    def __init__(self, source: IO[bytes]) -> None:
        self.source, self.is_copying = source, True
        self.copy = tempfile.TemporaryFile()  # noqa: SIM115

    def read_at(self, position: int, size: int) -> bytes:
        self.copy.seek(position)
        if data := self.copy.read(size):
            return data
        data = self.source.read(size)
        if self.is_copying:
            self.copy.write(data)
        return data


class _PipeReader(io.RawIOBase):
    def __init__(self, pipe: _Pipe) -> None:
        self._pipe, self._position = pipe, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data = self._pipe.read_at(self._position, size)
        self._position += len(data)
        return data


class LocalFiles:
    def __init__(self) -> None:
        self._pipes: dict[str, _Pipe] = {}

    def find(self, patterns: Iterable[str]) -> FileSet:
        """Patterns are for shells that do not expand them, and for more files than a command line holds."""
        names = []
        for pattern in patterns:
            if pattern == STANDARD_INPUT or os.path.lexists(pattern) or glob.escape(pattern) == pattern:
                names.append(pattern)
            elif found := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
                names += found
            else:
                raise NotFound(f"no file matches {pattern!r}")
        files = FileSet.of(self.open, names)
        if sum(name in self._pipes for name in names) > len(self._pipes):
            raise InvalidArgument("a pipe is named twice; --epochs reads it more than once")
        return files

    def open(self, name: str) -> Any:
        if name not in self._pipes:
            if name == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
                raise InvalidArgument("nothing is piped in; name a file, or pipe one in")
            if os.path.isdir(name):
                raise InvalidArgument(f"{name!r} is a folder; name its files, as in {os.path.join(name, '*')!r}")
            try:
                file = io.FileIO(sys.stdin.fileno(), closefd=False) if name == STANDARD_INPUT else io.FileIO(name)
            except (OSError, ValueError) as error:
                raise cannot_open(name, error) from None
            if os.path.isfile(name) and name != STANDARD_INPUT and not name.startswith("/dev/"):
                return file
            self._pipes[name] = _Pipe(file)
        return _PipeReader(self._pipes[name])

    def stop_copying_pipes(self) -> None:
        """After this, each pipe can be read only once more."""
        for pipe in self._pipes.values():
            pipe.is_copying = False

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.source.close()
            pipe.copy.close()
