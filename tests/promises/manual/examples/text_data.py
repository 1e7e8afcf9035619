"""What the text examples share: reading a labelled CSV, tokenising, and the queue."""

import csv
import re
import unicodedata
import zlib
from itertools import pairwise
from pathlib import Path

import batchfeed as bf

VOCABULARY = 2**17  # Tokens are hashed into this many ids, so producers need no shared word list. 0 is padding.
TEXT_COLUMNS = ("text", "sentence")
LABEL_COLUMNS = ("label", "category")


def open_queue(name: str, producers: int) -> bf.Queue:
    """Whoever comes first creates the queue, and the others attach to it."""
    return bf.Client().create_queue(
        name,
        kind="random_shuffle",
        capacity=50_000,
        min_after_dequeue=10_000,
        producers=producers,
        components=[bf.Component("tokens", "int32", [-1]), bf.Component("label", "text")],
    )


def tokenise(sentence: str) -> list[int]:
    """Words, pairs of words, and the first letters of each word, which stand in for its stem."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", sentence).lower())
    pieces = [*words, *map(" ".join, pairwise(words)), *(word[:4] + "~" for word in words)]
    return [1 + zlib.crc32(piece.encode()) % (VOCABULARY - 1) for piece in pieces]


def read_labelled(path: Path) -> list[tuple[str, str]]:
    """The (sentence, label) rows of a UTF-8 file with a header, separated by commas, semicolons or tabs."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = file.readline()
            file.seek(0)
            reader = csv.reader(file, delimiter=max(",;\t", key=header.count), skipinitialspace=True, strict=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8; save it as 'CSV UTF-8'") from None
    except (OSError, csv.Error) as error:
        raise SystemExit(f"{path} cannot be read: {error}") from None
    names = [name.lower() for name in rows[0][1]] if rows else []
    text, label = (_column(path, names, wanted) for wanted in (TEXT_COLUMNS, LABEL_COLUMNS))
    for line, row in rows[1:]:
        if len(row) <= max(text, label) or any(row[len(names) :]) or not row[label]:
            raise SystemExit(f"{path}, line {line}: expected the columns {names}, with a label; got {row}")
    if len(rows) < 2:
        raise SystemExit(f"{path} has a header and no sentences")
    return [(row[text], row[label]) for _, row in rows[1:]]


def _column(path: Path, names: list[str], wanted: tuple[str, ...]) -> int:
    found = [index for index, name in enumerate(names) if name in wanted]
    if len(found) != 1:
        raise SystemExit(f"{path}: the first line must name one column {' or '.join(wanted)}; it has {names}")
    return found[0]
