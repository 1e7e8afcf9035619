"""What a name stands for, wherever the files are: the names in its braces, and the shards of a saved dataset."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from math import prod

from batchfeed.errors import InvalidArgument, NotFound, TooLarge
from batchfeed.formats.streams import BLOCK_BYTES, Opener
from batchfeed.schema.base import brief

MAX_FILES = 200_000

_BRACES = re.compile(r"\{(\d{1,9}\.\.\d{1,9}|[^{},]*(?:,[^{},]*)+)\}")


def expand_braces(pattern: str) -> Iterator[str]:
    """`shard-{00..99}.tar` and `{train,dev}.tsv`, as a shell expands them."""
    parts = _BRACES.split(pattern)
    ranges = {at: _range(parts[at]) for at in range(1, len(parts), 2) if "," not in parts[at]}
    choices = [ranges.get(at) or (part.split(",") if at % 2 else [part]) for at, part in enumerate(parts)]
    if (count := prod(map(len, choices))) > MAX_FILES:
        raise TooLarge(f"the braces stand for {count} names, and at most {MAX_FILES} are read")
    widths = [len(part.partition("..")[0]) if at in ranges else 0 for at, part in enumerate(parts)]
    for chosen in product(*choices):
        yield "".join(str(each).zfill(width) for each, width in zip(chosen, widths, strict=True))


def _range(text: str) -> range:
    first, last = map(int, text.split(".."))
    if first > last:
        raise InvalidArgument(f"{{{text}}} counts down; put the smaller number first")
    return range(first, last + 1)


def saved_dataset(folder: str, opener: Opener) -> list[str]:
    """The shards that `datasets`' `save_to_disk` has put in the folder, in their order. Empty for any other folder.

    A pattern such as `*.arrow` would not do, since the folder may also hold caches and the shards of an earlier save.
    """
    folder = folder.rstrip("/")
    if splits := _listed(f"{folder}/dataset_dict.json", "splits", opener):
        if len(splits) > 1:
            example = f"{folder}/{splits[0]}"
            raise InvalidArgument(f"{folder!r} has the splits {brief(splits)}; name one, as in {example!r}")
        folder = f"{folder}/{splits[0]}"
    return [f"{folder}/{name}" for name in _listed(f"{folder}/state.json", "_data_files", opener)]


def _listed(name: str, key: str, opener: Opener) -> list[str]:
    with suppress(NotFound, ValueError, LookupError, TypeError, RecursionError), opener(name) as file:
        items = json.loads(file.read(16 * BLOCK_BYTES))[key]
        names = [item if isinstance(item, str) else item["filename"] for item in items]
        return names if all(re.fullmatch(r"\w[\w.-]*", each) for each in names) else []
    return []
