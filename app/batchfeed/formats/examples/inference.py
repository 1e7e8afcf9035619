"""The features that fit a sample of Examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batchfeed.errors import InvalidArgument
from batchfeed.formats.examples import messages as messages
from batchfeed.formats.examples.lists import entries_of, fault, parsed
from batchfeed.schema.base import brief
from batchfeed.schema.feature import Feature, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature

# Fewer lists than this may all have one length by chance.
_CONVINCING = 16


@dataclass
class _Seen:
    dtype: str | None = None
    sizes: set[int] = field(default_factory=set)
    lists: int = 0
    records: int = 0

    def add(self, cell: bytes, record: int, name: str) -> None:
        feature = parsed(messages.FeatureMessage, cell, record, name)
        kind = feature.WhichOneof("kind")
        if kind and self.dtype not in (kind, None):
            raise fault(record, name, f"it holds {kind}, but held {self.dtype} before")
        self.dtype = kind or self.dtype
        self.sizes.add(len(getattr(feature, kind).value) if kind else 0)
        self.lists += 1

    def shape(self) -> list[int] | None:
        """None unless every list is the same size."""
        if self.sizes == {1}:
            return []
        return list(self.sizes) if len(self.sizes) == 1 and 0 not in self.sizes and self.lists >= _CONVINCING else None


def infer_features(payloads: Sequence[bytes]) -> tuple[dict[str, Feature], dict[str, Feature]]:
    """The features and the sequence features, each sorted by name. One that never shows its type is left out."""
    context: dict[str, _Seen] = {}
    lists: dict[str, _Seen] = {}
    for record, payload in enumerate(payloads):
        for entries, found in zip(entries_of(payload, record, with_lists=True), (context, lists), strict=True):
            for key, cell in entries.items():
                name = _name(key, record)
                seen = found.setdefault(name, _Seen())
                seen.records += 1
                for step in parsed(messages.FeatureList, cell, record, name).steps if found is lists else [cell]:
                    seen.add(step, record, name)
    features: dict[str, Feature] = {}
    sequence_features: dict[str, Feature] = {}
    for name, seen in sorted(context.items()):
        shape = seen.shape() if seen.records == len(payloads) else None
        if seen.dtype:
            features[name] = VarLenFeature(seen.dtype) if shape is None else FixedLenFeature(shape, seen.dtype)
    for name, seen in sorted(lists.items()):
        if seen.dtype:
            shape = seen.shape()
            sequence_features[name] = (
                VarLenFeature(seen.dtype) if shape is None else FixedLenSequenceFeature(shape, seen.dtype, True)
            )
    return features, sequence_features


def _name(key: bytes, record: int) -> str:
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"record {record}: the name {brief(key)} is not UTF-8", record=record) from None
