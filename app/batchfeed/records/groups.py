"""Groups of records, and what a batch says of them and of its update."""

import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from batchfeed.records.batch import Batch
from batchfeed.records.records import Records

NO_GROUP = -1


class Group(NamedTuple):
    """Records with consecutive ids. The order of the fields is part of the stored format."""

    first_id: int
    size: int
    number: int
    version: int
    key: str


class UpdateStep(NamedTuple):
    """One rank's step of an update."""

    update: int
    ends_update: bool
    lengths: Sequence[int]  # For each component, the update's total over all ranks.
    groups: Sequence[Group]  # Those that the step has records of, in the order of their ids.

    def label(self, batch: Batch) -> None:
        groups = [Group(NO_GROUP, 0, NO_GROUP, NO_GROUP, ""), *self.groups]  # A filler's id is below all others.
        firsts, _, numbers, versions, keys = zip(*groups, strict=True)
        places = np.searchsorted(firsts, batch.ids, "right") - 1
        batch.groups, batch.versions = np.array([numbers, versions], np.int64)[:, places]
        batch._keys = [keys[place] for place in places.tolist()]
        batch.update, batch.ends_update = self.update, self.ends_update
        batch.update_lengths = dict(zip(batch, self.lengths, strict=True))


def checksums_of(records: Records, sizes: Sequence[int]) -> list[int]:
    """One for each group of the records. It tells a resend from another group."""
    bounds, checksums = list(accumulate(sizes, initial=0)), [0] * len(sizes)
    for part in (part for column in records.columns for part in column.parts):
        data, offsets = part.packed().data, part.offsets[bounds].tolist()
        for group, (start, stop) in enumerate(pairwise(bounds)):
            checksum = zlib.crc32(part.sizes[start:stop].tobytes(), checksums[group])
            checksums[group] = zlib.crc32(data[offsets[group] : offsets[group + 1]], checksum)
    return checksums
