"""The files, pipes and URLs of a user's own command. A pipe is copied to disk for as long as it may be read again."""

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
from batchfeed.ingest.patterns import expand_braces, saved_dataset
from batchfeed.ingest.urls.finding import Urls
from batchfeed.ingest.urls.names import is_url, shown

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
        self._urls, self._url_of = Urls(), dict[str, str]()  # A URL's name leaves out its secrets.

    def find(self, patterns: Iterable[str]) -> FileSet:
        """Patterns are for shells that do not expand them, and for more files than a command line holds."""
        expanded = (
            each for pattern in patterns for each in ([pattern] if os.path.lexists(pattern) else expand_braces(pattern))
        )
        names = [name for pattern in expanded for name in self._match(pattern)]
        files = FileSet.of(self.open, names)
        if sum(name in self._pipes for name in names) > len(self._pipes):
            raise InvalidArgument("a pipe is named twice; --epochs reads it more than once")
        return files

    def _match(self, pattern: str) -> list[str]:
        if is_url(pattern):
            urls = {shown(url): url for url in self._urls.find(pattern)}
            self._url_of |= urls
            return list(urls)
        if os.path.isdir(pattern):
            return saved_dataset(pattern, self.open) or [pattern]
        if pattern == STANDARD_INPUT or os.path.lexists(pattern) or glob.escape(pattern) == pattern:
            return [pattern]
        if found := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
            return found
        raise NotFound(f"no file matches {pattern!r}")

    def open(self, name: str) -> Any:
        if name in self._url_of:
            return self._urls.open(self._url_of[name])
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
