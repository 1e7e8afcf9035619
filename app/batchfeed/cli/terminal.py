"""Users' text on a terminal. It cannot move the cursor, reorder a line, or be read as markup."""

import io
import json
import os
import re
import signal
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from batchfeed.errors import InvalidArgument

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_BEYOND_ASCII = re.compile(r"[^ -~]")


class _ClosedInput(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def readinto(self, buffer: object = None, /) -> NoReturn:
        raise InvalidArgument("standard input is closed")

    fileno = readinto


def replace_closed_streams() -> None:
    """A standard stream may be closed from the start, by `>&-`. Writes to it are then dropped, and reading fails."""
    # The descriptor is filled, or the next file or socket would get it, and receive what libraries print.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BufferedReader(_ClosedInput()))
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115


def check_stdout_is_open() -> None:
    """For commands that print records, which a closed output would lose."""
    if sys.__stdout__ is None:
        raise InvalidArgument("standard output is closed, so records would be lost; none was taken")


def set_stdout_encoding() -> None:
    """A pipe or file gets UTF-8, as JSON must be. A terminal gets escapes for what its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def safe(text: object, limit: int | None = None) -> str:
    """One line of at most `limit` characters, with whatever is not printable spelled as in a Python string."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    line = str(text)[: None if limit is None else limit + 1]
    if not line.isprintable():
        line = _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], line)
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def json_line(document: object) -> str:
    """Compact JSON in which every character that is not printable is escaped."""
    line = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    if line.isprintable():
        return line
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], line)


def console(*, stderr: bool = False) -> "Console":
    """A console that interprets no markup, and wraps lines only on a terminal."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 2**14
    return made


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()) -> "Table":
    """A plain table, every cell of which is made safe. The columns named in `right` hold numbers."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(Text(safe(heading)), justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        cells = (Text(safe(cell.plain), cell.style) if isinstance(cell, Text) else Text(safe(cell)) for cell in row)
        made.add_row(*cells)
    return made


def size(nbytes: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {units[power]}"


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """SIGTERM and a closed terminal raise `SystemExit`, so that a command can clean up and say where it stopped."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # `nohup` ignores one.
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
