"""The one folder, and the URLs, below which the server reads files.

Whether a name is refused never depends on what exists outside that folder, so refusals tell nothing about it.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from batchfeed.errors import InvalidArgument, NotFound, PermissionDenied
from batchfeed.ingest.patterns import expand_braces, saved_dataset
from batchfeed.ingest.urls.finding import Urls
from batchfeed.ingest.urls.names import check_root, is_url

_WILDCARDS = frozenset("*?[")


class DataRoot:
    """Names are relative to the folder, or absolute and below it. With no folder, every name but a URL is refused."""

    def __init__(self, folder: Path | None = None, urls: Sequence[str] = ()) -> None:
        for url in urls:
            check_root(url)
        self._urls, self.allows_files = Urls(urls), bool(folder or urls)
        if folder is not None and not folder.is_dir():
            raise InvalidArgument(f"--data-root {str(folder)!r} is not a folder")
        self.folder = folder and folder.resolve()
        self._spellings = [] if folder is None else [folder.resolve(), Path(os.path.abspath(folder))]

    def open(self, name: str) -> BinaryIO:
        """The regular file of that name. It may block, as all file access does."""
        if is_url(name):
            return self._urls.open(name)
        try:
            descriptor = self._open_without_links(self._resolve(self._relative(name), name))
        except PermissionError:
            raise PermissionDenied(f"the server's user may not read {name!r}") from None
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"there is no file {name!r} below the server's --data-root") from None
        except OSError as error:
            raise InvalidArgument(f"{name!r} cannot be opened: {error.strerror}") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise InvalidArgument(f"{name!r} is not a regular file")
        return open(descriptor, "rb")

    def expand(self, patterns: Iterable[str]) -> list[str]:
        """The files that the patterns match, as relative names: each pattern's sorted, and none of them twice."""
        names: dict[str, None] = {}
        for pattern in patterns:
            # A file's own name may look like a pattern, as `scores[1].csv` does.
            is_literal = not is_url(pattern) and os.path.isfile(self._resolve(self._relative(pattern), pattern))
            for each in [pattern] if is_literal else expand_braces(pattern):
                names.update(dict.fromkeys(self._urls.find(each) if is_url(each) else self._find(each)))
        return list(names)

    def _find(self, pattern: str) -> list[str]:
        relative = self._relative(pattern)
        if os.path.isfile(path := self._resolve(relative, pattern)):
            return [relative.as_posix()]
        found = saved_dataset(relative.as_posix(), self.open) if os.path.isdir(path) else []
        if found := found or [each.as_posix() for each in sorted(set(self._match(Path(), relative.parts)))]:
            return found
        raise NotFound(f"no file below the server's --data-root matches {pattern!r}")

    def _root(self) -> Path:
        if self.folder is None:
            raise PermissionDenied("this server reads no files of its own machine; start it with --data-root FOLDER")
        return self.folder

    def _relative(self, name: str) -> Path:
        """The name is judged by its spelling alone, so that `..` cannot be used to probe outside the folder."""
        self._root()
        try:
            if b"\0" in os.fsencode(name):
                raise ValueError
        except ValueError:
            raise InvalidArgument(f"{name!r} cannot be a file's name") from None
        path = Path(os.path.normpath(name))
        for root in self._spellings:
            if path.is_relative_to(root):
                return path.relative_to(root)
        if path.anchor or ".." in path.parts:
            raise _outside(name)
        return path

    def _resolve(self, relative: Path, name: str) -> Path:
        """The real path. Each step is checked, so a link that leads outside is never followed further."""
        path = root = self._root()
        for part in relative.parts:
            path = Path(os.path.realpath(path / part))
            if not path.is_relative_to(root):
                raise _outside(name)
        return path

    def _open_without_links(self, path: Path) -> int:
        """Open a real path and follow no link, since one may have been put in its way after it was checked."""
        if os.open not in os.supports_dir_fd:
            return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        descriptor = os.open(self._root(), os.O_RDONLY)
        for part in path.relative_to(self._root()).parts:
            parent = descriptor
            try:
                # Without O_NONBLOCK, opening a named pipe would wait for a writer.
                descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            finally:
                os.close(parent)
        return descriptor

    def _match(self, at: Path, parts: tuple[str, ...]) -> Iterator[Path]:
        path = self._resolve(at, at.as_posix())
        if not parts:
            if os.path.isfile(path):
                yield at
            return
        part, rest = parts[0], parts[1:]
        if _WILDCARDS.isdisjoint(part):
            yield from self._match(at / part, rest)
            return
        entries = [entry for entry in _entries(path) if part.startswith(".") or not entry.name.startswith(".")]
        if part == "**":
            yield from self._match(at, rest or ("*",))
        for entry in entries:
            if part != "**":
                if fnmatchcase(entry.name, part):
                    yield from self._match(at / entry.name, rest)
            elif entry.is_dir(follow_symlinks=False):
                yield from self._match(at / entry.name, parts)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _outside(name: str) -> PermissionDenied:
    return PermissionDenied(f"{name!r} is not below the server's --data-root, once symbolic links are resolved")
