"""Infers the features from Examples."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from batchfeed.errors import InvalidArgument
from batchfeed.formats.examples import messages
from batchfeed.formats.examples.cells import bad_feature, entries_of, parsed
from batchfeed.formats.examples.records import ExampleDecoder, without_record
from batchfeed.schema.base import brief
from batchfeed.schema.feature import Feature, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature, components_of

# It takes this many lists of one length to infer a fixed shape, since fewer may agree by chance.
_MIN_LISTS_FOR_SHAPE = 16
_FIRST_EXAMPLES, _FIRST_BYTES = 5000, 8 * 2**20
_MAX_BAD_EXAMPLES = 20

BothFeatures = tuple[dict[str, Feature], dict[str, Feature]]  # Features, and sequence features.


@dataclass
class _FeatureSummary:
    dtype: str | None = None
    sizes: set[int] = field(default_factory=set)
    lists: int = 0
    records: int = 0

    def shape(self) -> list[int] | None:
        """None unless every list is the same size."""
        if self.sizes == {1}:
            return []
        is_fixed = len(self.sizes) == 1 and 0 not in self.sizes and self.lists >= _MIN_LISTS_FOR_SHAPE
        return list(self.sizes) if is_fixed else None


class FeatureSurvey:
    """The first Examples are taken apart one by one. Of later runs, only those are that the features do not fit."""

    def __init__(self) -> None:
        self.count = self._nbytes = 0
        self._errors: list[InvalidArgument] = []
        self._context: dict[str, _FeatureSummary] = {}
        self._lists: dict[str, _FeatureSummary] = {}

    def add(self, payloads: Sequence[bytes]) -> None:
        """Bad records are passed over, since loading will report them in their place."""
        room = max(_FIRST_EXAMPLES - self.count, 0) if self._nbytes < _FIRST_BYTES else 0
        self._errors += self._add_each(payloads[:room])
        if payloads[room:] and not self._fit(payloads[room:]):
            self._add_each(payloads[room:])

    def _add_each(self, payloads: Sequence[bytes]) -> list[InvalidArgument]:
        errors: list[InvalidArgument] = []
        for record, payload in enumerate(payloads):
            if len(errors) + len(self._errors) >= _MAX_BAD_EXAMPLES:
                break
            try:
                self.add_one(payload, record)
            except InvalidArgument as error:
                errors.append(error)
        return errors

    def _fit(self, payloads: Sequence[bytes]) -> bool:
        features, others = self.features(), set[bytes]()
        with suppress(InvalidArgument):
            if any(features):
                ExampleDecoder(components_of(*features), *features).decode(payloads, others)
                return not others
        return False

    def add_one(self, payload: bytes, record: int) -> None:
        """A bad record raises before it has changed anything."""
        summaries = []
        both = entries_of(payload, record, with_lists=True)
        for entries, found in zip(both, (self._context, self._lists), strict=True):
            for key, cell in entries.items():
                name = _name(key, record)
                steps = parsed(messages.FeatureList, cell, record, name).steps if found is self._lists else [cell]
                dtype, sizes = found[name].dtype if name in found else None, []
                for step in steps:
                    feature = parsed(messages.FeatureMessage, step, record, name)
                    if (kind := feature.WhichOneof("kind")) and dtype not in (kind, None):
                        raise bad_feature(record, name, f"it holds {kind}, but held {dtype} before")
                    dtype = kind or dtype
                    sizes.append(len(getattr(feature, kind).value) if kind else 0)
                summaries.append((found, name, dtype, sizes))
        for found, name, dtype, sizes in summaries:
            seen = found.setdefault(name, _FeatureSummary())
            seen.dtype, seen.lists, seen.records = dtype, seen.lists + len(sizes), seen.records + 1
            seen.sizes.update(sizes)
        self.count, self._nbytes = self.count + 1, self._nbytes + len(payload)

    def features(self) -> BothFeatures:
        """Each sorted by name. One that never shows its type is left out."""
        features: dict[str, Feature] = {}
        sequence_features: dict[str, Feature] = {}
        for name, seen in sorted(self._context.items()):
            shape = seen.shape() if seen.records == self.count else None
            if seen.dtype:
                features[name] = VarLenFeature(seen.dtype) if shape is None else FixedLenFeature(shape, seen.dtype)
        for name, seen in sorted(self._lists.items()):
            if dtype := seen.dtype:
                shape = seen.shape()
                feature = VarLenFeature(dtype) if shape is None else FixedLenSequenceFeature(shape, dtype, True)
                sequence_features[name] = feature
        return features, sequence_features

    def failure(self) -> str | None:
        """Why the features are of no use, if they are not."""
        if any(self.features()) and len(self._errors) < _MAX_BAD_EXAMPLES:
            return None
        if of_features := [error for error in self._errors if "feature" in error.details]:
            advice = "pass --features, and --on-error skip to leave out the records that do not fit them"
            return f"{without_record(of_features[0])}; {advice}"
        why = f" ({without_record(self._errors[0])})" if self._errors else ""
        return f"it holds no Examples with features{why}; --reader tfrecord takes raw records"


def _name(key: bytes, record: int) -> str:
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"record {record}: the name {brief(key)} is not UTF-8", record=record) from None
