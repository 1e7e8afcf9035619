"""A batch spec checked against a queue's components, with its options sorted out by component."""

from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.records.rows import Ints
from batchfeed.schema.base import MAX_RECORDS, brief
from batchfeed.schema.batch import BatchSpec, Layout, ShapeOptions, Side
from batchfeed.schema.component import Components
from batchfeed.schema.limits import Limits

PACKING_BYTES = 9  # Each position of a packed row also has a segment id, a position and a mask entry.

_MAX_PACKED_BYTES = Limits().batch_bytes
_MAX_CACHED = 128
_PADDING = ("pad_to", "pad_to_multiple_of", "pad_side")
_OPTIONS = ("max_length", "max_tokens", "pack_to", "truncate_side", *_PADDING)


@dataclass(frozen=True, slots=True)
class LengthOptions:
    """The options of a batch spec that apply to one component."""

    pad_to: int | None = None
    pad_to_multiple_of: int = 1
    pad_side: Side = "right"
    max_length: int | None = None
    truncate_side: Side = "right"
    max_tokens: int | None = None
    pack_to: int | None = None
    buckets: tuple[int, ...] = ()

    @property
    def limit(self) -> int | None:
        """The greatest length that fits a batch."""
        budget = self.max_tokens and self.max_tokens - self.max_tokens % self.pad_to_multiple_of
        limits = (self.pad_to, self.max_length, self.pack_to, budget, *self.buckets[-1:])
        return min((limit for limit in limits if limit is not None), default=None)

    def padded(self, longest: Any) -> Any:
        """The length to which a batch is padded, given its longest record or an array of them."""
        if self.buckets:
            buckets = np.take(self.buckets, np.searchsorted(self.buckets, longest), mode="clip")
            return buckets if buckets.ndim else int(buckets)
        return longest + -longest % self.pad_to_multiple_of if self.pad_to is None else longest * 0 + self.pad_to


NO_OPTIONS = LengthOptions()


class BatchFormat:
    """It is given the components as they are stored. Its options and `components` apply after their pipelines."""

    def __init__(self, spec: BatchSpec, components: Components, as_stored: bool = False) -> None:
        self.spec = spec
        self.training = bool(spec.training)
        self._pipelines = {component.name: component.pipeline for component in components if component.pipeline}
        if as_stored or spec.layout == "raw":
            self._pipelines = {}
        self._check_training()
        self.transforms = bool(self._pipelines)
        components = [component.delivered(self.training) for component in components] if self.transforms else components
        self.components = {component.name: component for component in components}
        self._variable = [component.name for component in components if component.shape and component.variable_axes]
        options: dict[str, dict[str, Any]] = {}
        for option in _OPTIONS:
            for name, value in self._by_component(option).items():
                options.setdefault(name, {})[option] = value
        if spec.layout == "padded":
            self._add_sequence_padding(options)
        self.buckets: tuple[int, ...] = getattr(spec, "buckets", None) or ()
        self.bucketed = self._add_buckets(options) if self.buckets else []
        with_options = [name for name in self.components if name in options]
        self.length_options = {name: self._length_options(name, options[name]) for name in with_options}
        self.limits = {name: each.limit for name, each in self.length_options.items() if each.limit is not None}
        self.budgets = {name: each.max_tokens for name, each in self.length_options.items() if each.max_tokens}
        self.packed = {name: each.pack_to for name, each in self.length_options.items() if each.pack_to}
        self.padded_left = {name for name, each in self.length_options.items() if each.pad_side == "left"}
        has_fillers = spec.ending == "pad" and not self.packed  # Filler rows bring a short batch up to `least_rows`.
        self.least_rows = (1 if self.budgets or spec.batch_size is None else spec.batch_size) if has_fillers else 0
        self.least_rows = getattr(spec, "max_records", None) or self.least_rows
        self.group_by: str | None = getattr(spec, "group_by", None)
        if self.group_by is not None:
            self._check_variable("group_by", self.group_by)
        for name, pipeline in self._pipelines.items():
            is_planned = name in (self.group_by, *self.budgets, *self.packed, *self.bucketed)
            if is_planned and not pipeline.lengths_are_known(self.training):
                raise InvalidArgument(
                    f"batches cannot be planned by the length of {name!r}: it is known only once a custom step has run"
                )
        if spec.too_long == "split":
            self._check_splitting()

    def _check_training(self) -> None:
        augmented = [name for name, pipeline in self._pipelines.items() if pipeline.augments]
        if augmented and self.spec.training is None:
            raise InvalidArgument(
                f"component {augmented[0]!r} has augmentation, so say training=true to have it applied, or "
                "training=false for preprocessing alone"
            )
        if self.spec.training and self.spec.layout == "raw":
            raise InvalidArgument("training=true does not apply to the raw layout, which is never transformed")

    def _add_sequence_padding(self, options: dict[str, dict[str, Any]]) -> None:
        for name, pipeline in self._pipelines.items():
            if (padding := pipeline.padding) is None or "pack_to" in options.get(name, ()):
                continue
            own = {"pad_to": padding.maxlen, "pad_side": "left" if padding.padding == "pre" else None}
            for option, value in own.items():
                if value is not None and options.setdefault(name, {}).setdefault(option, value) != value:
                    raise InvalidArgument(f"{option} of {name!r} must be {value!r}, as its sequence_padding step says")

    def _add_buckets(self, options: dict[str, dict[str, Any]]) -> list[str]:
        """They are for the variable components that have no `pad_to`, which it gives."""
        if self.spec.layout != "padded":
            raise InvalidArgument(f"buckets does not apply to the {self.spec.layout} layout")
        for name in self._variable:
            if len(self.components[name].variable_axes) > 1:
                raise InvalidArgument(f"buckets cannot fix the shape of {name!r}, which has several variable axes")
        if not (bucketed := [name for name in self._variable if "pad_to" not in options.get(name, ())]):
            raise InvalidArgument("buckets needs a component with a variable axis and no pad_to")
        for name in bucketed:
            options.setdefault(name, {})["buckets"] = self.buckets
        return bucketed

    def _check_splitting(self) -> None:
        if not self.packed:
            raise InvalidArgument("too_long='split' needs pack_to")
        if len({self._tie_of(name) for name in self.limits}) > 1:
            raise InvalidArgument(
                f"too_long='split' cuts {list(self.limits)} at the same places, so they must be tied by `like`; or "
                "name only one in pack_to and the other options"
            )
        if 0 in self.limits.values():
            raise InvalidArgument("too_long='split' needs a max_length of at least 1")
        if with_steps := [name for name in self.packed if name in self._pipelines]:
            raise InvalidArgument(f"{with_steps[0]!r} cannot be split, since its steps are meant for whole records")

    def longest(self, lengths: Mapping[str, Ints]) -> Ints:
        """Each record's greatest length among the bucketed components, after any truncation."""
        longest: Ints = np.maximum.reduce([np.minimum(lengths[name], self.limits[name]) for name in self.bucketed])
        return longest

    def bucket_of(self, longest: Any) -> Any:
        return self.length_options[self.bucketed[0]].padded(longest)

    def rows_in(self, bucket: Any) -> Any:
        """The rows of every batch in a bucket, or in each of an array of them."""
        rows = bucket * 0 + (self.spec.batch_size or MAX_RECORDS)
        for name, budget in self.budgets.items():
            rows = np.minimum(rows, budget // np.maximum(self.length_options[name].padded(bucket), 1))
        return rows

    def in_bucket(self, bucket: int) -> "BatchFormat":
        """The format of the batches in one bucket."""
        own = copy(self)
        own.least_rows = int(self.rows_in(bucket))
        own.length_options = self.length_options | {
            name: replace(self.length_options[name], buckets=(bucket,)) for name in self.bucketed
        }
        return own

    def delivered_lengths(self, stored: Mapping[str, Ints]) -> Mapping[str, Ints]:
        """Each variable component's lengths after its pipeline, unless they depend on a custom step."""
        if not self.transforms:
            return stored
        lengths = {}
        for name in self._variable:
            pipeline = self._pipelines.get(name)
            if pipeline is None or pipeline.lengths_are_known(self.training):
                maxlen = pipeline.padding.maxlen if pipeline and pipeline.padding else None
                lengths[name] = stored[name] if maxlen is None else np.minimum(stored[name], maxlen)
        return lengths

    def too_long(self, lengths: Mapping[str, Ints], count: int) -> NDArray[np.bool_]:
        """Which of `count` records are over a limit."""
        over = np.zeros(count, bool)
        for name, limit in self.limits.items():
            if name in lengths:
                over |= lengths[name] > limit
        return over

    def _by_component(self, option: str) -> Mapping[str, Any]:
        given = getattr(self.spec, option, None)
        if given is None:
            return {}
        if self.spec.layout == "raw" or (self.spec.layout != "padded" and option in (*_PADDING, "pack_to")):
            raise InvalidArgument(f"{option} does not apply to the {self.spec.layout} layout")
        if option == "truncate_side" and self.spec.too_long != "truncate":
            raise InvalidArgument("truncate_side needs too_long='truncate'")
        if isinstance(given, dict):
            for name in given:
                self._check_variable(option, name)
            return self._with_tied(option, given)
        if not self._variable:
            raise InvalidArgument(f"{option} needs a component with a variable axis, and the queue has none")
        return dict.fromkeys(self._variable, given)

    def _with_tied(self, option: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for one component holds for all that are tied to it."""
        by_tie: dict[str, str] = {}
        for name, value in given.items():
            if given[first := by_tie.setdefault(self._tie_of(name), name)] != value:
                raise InvalidArgument(f"{option} differs for {first!r} and {name!r}, which are tied by `like`")
        return {name: given[by_tie[tie]] for name in self._variable if (tie := self._tie_of(name)) in by_tie}

    def _tie_of(self, name: str) -> str:
        return self.components[name].like or name

    def _check_variable(self, option: str, name: str) -> None:
        if name not in self._variable:
            raise InvalidArgument(f"{option}: {brief(name)} is not one of the variable components, {self._variable}")

    def _length_options(self, name: str, options: dict[str, Any]) -> LengthOptions:
        own = LengthOptions(**options)
        if own.pack_to and (self.components[name].variable_axes != [0] or options.keys() & set(_PADDING)):
            raise InvalidArgument(
                f"to be packed, {name!r} must vary in its first axis alone, and have no padding option"
            )
        position_bytes = self.components[name].fixed_bytes + PACKING_BYTES
        if (self.spec.batch_size or 0) * (own.pack_to or 0) * position_bytes > _MAX_PACKED_BYTES:
            raise InvalidArgument(f"a packed batch of {name!r} would take over {_MAX_PACKED_BYTES} bytes")
        if own.pad_to is not None and own.pad_to % own.pad_to_multiple_of:
            raise InvalidArgument(f"pad_to of {name!r} is not a multiple of its pad_to_multiple_of")
        if any(bucket % own.pad_to_multiple_of for bucket in own.buckets):
            raise InvalidArgument(f"a bucket is not a multiple of the pad_to_multiple_of of {name!r}")
        if own.max_tokens and own.padded(max(own.buckets, default=1)) > own.max_tokens:
            raise InvalidArgument(f"max_tokens of {name!r} is below the length of one padded row")
        return own


class BatchFormats:
    """A cache of one queue's formats, since callers keep asking for the same few. It is emptied when it is full."""

    def __init__(self) -> None:
        self._made: dict[Hashable, BatchFormat] = {}

    def get(self, key: Hashable, make: Callable[[], BatchFormat]) -> BatchFormat:
        if (batch_format := self._made.get(key)) is None:
            if len(self._made) >= _MAX_CACHED:
                self._made.clear()
            batch_format = self._made[key] = make()
        return batch_format

    def of(self, spec: BatchSpec, components: Components) -> BatchFormat:
        """The spec's `id` is a safe key: the cached format keeps the spec alive, so no other object has that id."""
        return self.get(("spec", id(spec)), lambda: BatchFormat(spec, components))


def peek_batch_format(components: Components, count: int, layout: Layout | None) -> BatchFormat:
    default = "ragged" if any(component.shape is None for component in components) else "padded"
    return BatchFormat(_dequeue_spec(count, False, {"layout": layout or default}), components, as_stored=True)


def single_batch_format(components: Components, layout: Layout | None, training: bool | None) -> BatchFormat:
    if layout not in (None, "raw"):
        raise InvalidArgument(f"a single record has no layout but 'raw'; got {brief(layout)}")
    return BatchFormat(BatchSpec(layout=layout or "ragged", training=training, last="leave"), components)


def dequeue_batch_format(components: Components, count: int, up_to: bool, options: Mapping[str, Any]) -> BatchFormat:
    return BatchFormat(_dequeue_spec(count, up_to, options), components)


def _dequeue_spec(count: int, up_to: bool, options: Mapping[str, Any]) -> BatchSpec:
    if count is None:
        raise InvalidArgument("n must be a number of records")
    if unknown := options.keys() - ShapeOptions.__annotations__.keys():
        raise InvalidArgument(f"{brief(unknown.pop())} is not an option of a plain dequeue")
    return BatchSpec.parse({**options, "n": count, "last": "partial" if up_to else "leave"})
