"""The lengths of a queue's records: exact extremes, and a sample for the rest."""

import math
import time
from array import array

import numpy as np

from batchfeed.core.entries import Entries, EntryFormat
from batchfeed.core.index import RecordIndex
from batchfeed.engine.monitoring.meters import Sampler
from batchfeed.records.rows import Ints
from batchfeed.schema.activity import Lengths
from batchfeed.schema.component import ResolvedComponent

MEASURED_COMPONENTS = 4
LENGTHS_KEPT = 4096
_LENGTHS_PER_REQUEST = 256
_BINS = 40
_STORED_AT_ONCE = 2**13
# A sample at a fixed stride would see only one of two lengths that alternate.
_random = np.random.default_rng(0)


class LengthMeter:
    def __init__(self, entry_format: EntryFormat, stored: RecordIndex) -> None:
        self._entry_format, self._sampler = entry_format, Sampler()
        varying = [each for each in entry_format.components if each.variable_axes or each.is_string]
        self._components = list(map(_ComponentLengths, varying[:MEASURED_COMPONENTS]))
        for start in range(0, len(stored.is_live) if varying else 0, _STORED_AT_ONCE):
            slots = start + np.flatnonzero(stored.is_live[start : start + _STORED_AT_ONCE])
            self._add(stored.get(slots), to_sample=True)

    def enqueued(self, entries: Entries) -> None:
        if self._components:
            self._add(entries, self._sampler.takes(time.monotonic()))

    def _add(self, entries: Entries, to_sample: bool) -> None:
        if len(entries):
            lengths = self._entry_format.lengths(entries)
            for each in self._components:
                each.add(lengths[each.component.name][:, 0], to_sample)

    def histograms(self) -> list[Lengths]:
        return [each.histogram() for each in self._components if each.records]


class _ComponentLengths:
    def __init__(self, component: ResolvedComponent) -> None:
        self.component = component
        self.records = self._least = self._most = 0
        self._sample = array("q")

    def add(self, lengths: Ints, to_sample: bool) -> None:
        least, most = int(np.minimum.reduce(lengths)), int(np.maximum.reduce(lengths))
        self._least, self._most = min(least, self._least if self.records else least), max(most, self._most)
        self.records += len(lengths)
        if to_sample:
            if len(lengths) > _LENGTHS_PER_REQUEST:
                lengths = lengths[_random.integers(len(lengths), size=_LENGTHS_PER_REQUEST)]
            self._sample.frombytes(lengths.tobytes())
            del self._sample[:-LENGTHS_KEPT]

    def histogram(self) -> Lengths:
        """The bins end at the 99th percentile, so that one giant does not squeeze the rest into the first."""
        lengths = np.sort(np.maximum(np.array(self._sample), 0))
        start, median, p99 = (int(lengths[math.ceil(part * (len(lengths) - 1))]) for part in (0, 0.5, 0.99))
        width = (p99 - start) // _BINS + 1
        return Lengths(
            component=self.component.name,
            unit="elements" if self.component.variable_axes else "bytes",
            records=self.records,
            start=start,
            width=width,
            counts=np.bincount((np.minimum(lengths, p99) - start) // width).tolist(),
            min=max(self._least, 0),
            median=median,
            p99=p99,
            max=self._most,
        )
