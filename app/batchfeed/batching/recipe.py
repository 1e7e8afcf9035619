"""A batch spec checked against a queue's components, with its options sorted out by component."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchfeed.errors import InvalidArgument
from batchfeed.records.rows import Ints
from batchfeed.schema.base import brief
from batchfeed.schema.batch import BatchSpec, Layout, ShapeOptions, Side
from batchfeed.schema.component import Form

MAX_PADDING_BYTES = 2**30

_PACKING_BYTES = 9  # A segment id, a position and a mask.
_SIDES = ("pad_side", "truncate_side")
_PADDING = ("pad_to", "pad_to_multiple_of", "pad_side")
_OPTIONS = ("max_length", "max_tokens", "pack_to", "truncate_side", *_PADDING)


@dataclass(frozen=True, slots=True)
class Shaping:
    """The options of one component."""

    pad_to: int | None = None
    pad_to_multiple_of: int = 1
    pad_side: Side = "right"
    max_length: int | None = None
    truncate_side: Side = "right"
    max_tokens: int | None = None
    pack_to: int | None = None

    @property
    def limit(self) -> int | None:
        """The greatest length that fits a batch."""
        budget = self.max_tokens and self.max_tokens - self.max_tokens % self.pad_to_multiple_of
        return min(
            (each for each in (self.pad_to, self.max_length, self.pack_to, budget) if each is not None), default=None
        )

    def padded(self, longest: Any) -> Any:
        """The length to which a batch is padded, given its longest record or an array of them."""
        return longest + -longest % self.pad_to_multiple_of if self.pad_to is None else longest * 0 + self.pad_to


PLAIN = Shaping()


class Recipe:
    def __init__(self, spec: BatchSpec, forms: Sequence[Form]) -> None:
        self.spec = spec
        self.forms = {form.name: form for form in forms}
        self._variable = [form.name for form in forms if form.shape and form.variable_axes]
        options: dict[str, dict[str, Any]] = {}
        for option in _OPTIONS:
            for name, value in self._by_component(option).items():
                options.setdefault(name, {})[option] = value
        self.shapings = {name: self._shaping(name, options[name]) for name in self.forms if name in options}
        self.limits = {name: each.limit for name, each in self.shapings.items() if each.limit is not None}
        self.budgets = {name: each.max_tokens for name, each in self.shapings.items() if each.max_tokens}
        self.packed = {name: each.pack_to for name, each in self.shapings.items() if each.pack_to}
        self.group_by: str | None = getattr(spec, "group_by", None)
        if self.group_by is not None:
            self._check_variable("group_by", self.group_by)

    def too_long(self, lengths: Mapping[str, Ints], count: int) -> NDArray[np.bool_]:
        """Which of `count` records are over a limit."""
        over = np.zeros(count, bool)
        for name, limit in self.limits.items():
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
            return given
        if not self._variable or (len(self._variable) > 1 and option not in _SIDES):
            raise InvalidArgument(
                f"{option} must say which component it is for; the variable ones are {self._variable}"
            )
        return dict.fromkeys(self._variable, given)

    def _check_variable(self, option: str, name: str) -> None:
        if name not in self._variable:
            raise InvalidArgument(f"{option}: {brief(name)} is not one of the variable components, {self._variable}")

    def _shaping(self, name: str, options: dict[str, Any]) -> Shaping:
        shaping = Shaping(**options)
        if shaping.pack_to and (self.forms[name].variable_axes != [0] or options.keys() & set(_PADDING)):
            raise InvalidArgument(
                f"to be packed, {name!r} must vary in its first axis alone, and have no padding option"
            )
        position_bytes = self.forms[name].fixed_elements * self.forms[name].dtype.itemsize + _PACKING_BYTES
        if (self.spec.batch_size or 0) * (shaping.pack_to or 0) * position_bytes > MAX_PADDING_BYTES:
            raise InvalidArgument(f"a packed batch of {name!r} would take over {MAX_PADDING_BYTES} bytes")
        if shaping.pad_to is not None and shaping.pad_to % shaping.pad_to_multiple_of:
            raise InvalidArgument(f"pad_to of {name!r} is not a multiple of its pad_to_multiple_of")
        if shaping.max_tokens and shaping.padded(1) > shaping.max_tokens:
            raise InvalidArgument(f"max_tokens of {name!r} is below the length of one padded row")
        return shaping


def peek_recipe(forms: Sequence[Form], count: int, layout: Layout | None) -> Recipe:
    default = "ragged" if any(form.shape is None for form in forms) else "padded"
    return dequeue_recipe(forms, count, False, {"layout": layout or default})


def dequeue_recipe(forms: Sequence[Form], count: int, up_to: bool, options: Mapping[str, Any]) -> Recipe:
    if count is None:
        raise InvalidArgument("n must be a number of records")
    if unknown := options.keys() - ShapeOptions.__annotations__.keys():
        raise InvalidArgument(f"{brief(unknown.pop())} is not an option of a plain dequeue")
    return Recipe(BatchSpec.parse({**options, "n": count, "last": "partial" if up_to else "leave"}), forms)
