"""The spec of a queue."""

import math
import re
import secrets
from collections import Counter
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import (
    MAX_INT64,
    MAX_RECORDS,
    Count,
    Flag,
    Integer,
    Name,
    Positive,
    Positive32,
    Spec,
    brief,
    counted_as,
    durable_difference,
    is_absent,
)
from batchfeed.schema.component import DEFAULT_INPUT_NAME, Component, ResolvedComponent
from batchfeed.schema.dtypes import DType, dtype_name
from batchfeed.schema.feature import Features, FeatureSpec, check_fit, declare_components
from batchfeed.schema.rollouts import Pacing
from batchfeed.schema.shapes import Shape
from batchfeed.schema.steps import MAX_ZCA_FEATURES

UNBOUNDED = -1
MAX_COMPONENTS = 1024
MAX_SUBSCRIPTIONS = 64
DEFAULT_FIT_RECORDS = 1000
MAX_FITTED_NUMBERS = 2 * MAX_ZCA_FEATURES**2 + 2**20


def _seed_from_text(seed: object) -> object:
    """JavaScript cannot hold 64 bits in a number, so a seed may come as a string."""
    return int(seed) if isinstance(seed, str) and re.fullmatch(r"-?[0-9]{1,20}", seed) else seed


Seed = Annotated[
    Integer,
    Field(ge=-(2**63), lt=2**64),
    AfterValidator(lambda seed: seed - 2**64 if seed > MAX_INT64 else seed),
    BeforeValidator(_seed_from_text, json_schema_input_type=int | str),
]
Kind = Annotated[
    Literal["fifo", "padding_fifo", "random_shuffle", "priority"],
    AfterValidator(lambda kind: "fifo" if kind == "padding_fifo" else kind),
]


class TensorFlowComponents(Spec):
    """TensorFlow's spelling, which a queue spec accepts in place of `components`."""

    component_types: tuple[Annotated[DType, BeforeValidator(dtype_name)], ...] = Field(min_length=1)
    shapes: tuple[Shape | None, ...] | None = Field(None, description="One per type. Without them any shape goes in.")
    names: tuple[str, ...] | None = Field(None, description="One per type; c0, c1, ... by default.")

    def components(self) -> list[dict[str, Any]]:
        count = len(self.component_types)
        for field, given in (("shapes", self.shapes), ("names", self.names)):
            if given and len(given) != count:
                raise InvalidArgument(f"{field} has {len(given)} entries for {count} component_types")
        names = self.names or [f"c{index}" for index in range(count)]
        return [
            {"name": name, "dtype": dtype, "shape": shape}
            for name, dtype, shape in zip(names, self.component_types, self.shapes or [None] * count, strict=True)
        ]


class QueueSpec(Spec):
    """All that defines a queue. It never changes."""

    kind: Kind = Field("fifo", description="The order in which records come out. Every kind pads.")
    components: Annotated[tuple[Component, ...], Field(max_length=MAX_COMPONENTS), counted_as("components")]
    capacity: Annotated[Integer, Field(le=MAX_RECORDS)] | None = Field(
        UNBOUNDED, description="The most ready records; negative for no bound."
    )
    min_after_dequeue: Count | None = Field(
        None,
        exclude_if=is_absent,
        description="The floor: records that stay behind while the queue is open. If absent it is 0, but a shuffle "
        "queue's consumers leave up to 10,000 of the records of the last 5 s.",
    )
    shuffle_records: Positive32 | None = Field(
        None,
        exclude_if=is_absent,
        description="For a shuffle queue: give the epochs in which records were sent one after another. With no "
        "`min_after_dequeue`, leave up to this many records of the last epoch until none has come for 5 s.",
    )
    seed: Seed = Field(0, description="If both seeds are 0, the queue picks a pair and publishes it.")
    seed2: Seed = 0
    max_bytes: Positive | None = Field(None, description="The most bytes in ready and held records together.")
    producers: Positive | None = Field(None, description="Close once this many named producers have finished.")
    durable: Flag | None = Field(
        None,
        exclude_if=is_absent,
        description="Answer only when a change is on disk; false keeps the queue in memory alone. If absent it is "
        "true, but on Valkey an answer waits for the connected replicas only.",
    )
    subscriptions: (
        Annotated[tuple[Name, ...], Field(max_length=MAX_SUBSCRIPTIONS), counted_as("subscriptions")] | None
    ) = Field(
        None,
        exclude_if=is_absent,
        description="It starts with these, and each gets every record. If absent it has one, which needs no name.",
    )
    keep: Flag = Field(False, exclude_if=not_, description="Records stay until the queue is deleted.")
    pacing: Pacing | None = Field(
        None, exclude_if=is_absent, description="It takes only groups, each by a ticket that bounds its staleness."
    )
    fit_records: Positive32 = Field(
        DEFAULT_FIT_RECORDS,
        exclude_if=lambda count: count == DEFAULT_FIT_RECORDS,
        description="Statistics that preprocessing was not given are fitted over this many of the first records.",
    )
    features: Features | None = Field(
        None, exclude_if=not_, description="How Examples become records. Without `components`, they declare them."
    )
    sequence_features: Features | None = Field(
        None, exclude_if=not_, description="The same, for a SequenceExample's feature lists."
    )

    @model_validator(mode="before")
    @classmethod
    def _read_tensorflow_spelling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        spelling = {key: fields[key] for key in TensorFlowComponents.model_fields if fields.get(key) is not None}
        fields = {key: value for key, value in fields.items() if key not in TensorFlowComponents.model_fields}
        if not spelling:
            return declare_components(fields)
        if "components" in fields:
            raise InvalidArgument(f"give either components or {' and '.join(spelling)}, not both")
        components = TensorFlowComponents(**spelling).components()
        if fields.get("kind") == "priority":
            components.insert(0, {"name": "priority", "dtype": "int64", "shape": []})
        return declare_components({**fields, "components": components})

    @field_validator("components")
    @classmethod
    def _number_default_names(cls, components: tuple[Component, ...]) -> tuple[Component, ...]:
        numbered = list(components)
        unnamed = [index for index, component in enumerate(components) if component.name == DEFAULT_INPUT_NAME]
        for number, index in enumerate(unnamed[1:], 1):
            numbered[index] = components[index].model_copy(update={"name": f"{DEFAULT_INPUT_NAME}_{number}"})
        return tuple(numbered)

    @field_validator("subscriptions")
    @classmethod
    def _sort_subscriptions(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise InvalidArgument(f"the name {Counter(names).most_common(1)[0][0]!r} is used twice")
        return names and tuple(sorted(names))

    @field_validator("capacity")
    @classmethod
    def _check_capacity(cls, capacity: int | None) -> int:
        if capacity == 0:
            raise InvalidArgument("0 would let no record in; use -1 for no bound")
        return UNBOUNDED if capacity is None else max(capacity, UNBOUNDED)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if not self.components:
            raise InvalidArgument("components: a queue needs at least one")
        [(name, uses)] = Counter(component.name for component in self.components).most_common(1)
        if uses > 1:
            raise InvalidArgument(f"components: the name {name!r} is used {uses} times")
        if self.stated_floor >= (limit := record_limit(self)):
            raise InvalidArgument(f"min_after_dequeue ({self.min_after_dequeue}) must be below capacity ({limit})")
        if self.shuffle_records and self.kind != "random_shuffle":
            raise InvalidArgument(f"shuffle_records is for a random_shuffle queue, not a {self.kind} one")
        if self.pacing is not None:
            self._check_pacing()
        first = self.components[0]
        if self.kind == "priority" and (first.dtype, first.shape) != ("int64", ()):
            raise InvalidArgument(f"a priority queue's first component, {first.name!r}, must be an int64 scalar")
        if self.features or self.sequence_features:
            check_fit(self.components, FeatureSpec(features=self.features, sequence_features=self.sequence_features))
        if any(component.data_preprocessing or component.data_augmentation for component in self.components):
            _check_pipelines(resolve_components(self))
        if any(component.like is not None for component in self.components):
            _check_ties(resolve_components(self))
        return self

    def _check_pacing(self) -> None:
        holds_back = "could hold back a group that an update waits for, and max_lag already bounds the queue"
        conflicts = {
            f"capacity {holds_back}": self.capacity != UNBOUNDED,
            f"min_after_dequeue {holds_back}": self.stated_floor,
            f"shuffle_records {holds_back}": self.shuffle_records,
            "keep is for reading records again, and each group is trained on once": self.keep,
            "subscriptions are for several readers, and it trains one model": self.subscriptions is not None,
        }
        for conflict in (conflict for conflict, applies in conflicts.items() if applies):
            raise InvalidArgument(f"on a queue with pacing, {conflict}")

    @property
    def stated_floor(self) -> int:
        """The floor that every draw leaves."""
        return self.min_after_dequeue or 0

    def differences(self, wanted: Self) -> dict[str, str]:
        """What keeps a caller who wants that spec from attaching to a queue that has this one."""
        settled: dict[str, object] = {"min_after_dequeue": wanted.stated_floor, "durable": self.durable}
        settled["shuffle_records"] = wanted.shuffle_records or self.shuffle_records
        if not (wanted.seed or wanted.seed2):
            settled |= {"seed": self.seed, "seed2": self.seed2}
        ours = self.model_copy(update={"min_after_dequeue": self.stated_floor})
        differences = Spec.differences(ours, wanted.model_copy(update=settled))
        return differences | durable_difference(self.durable, wanted.durable)


def _check_pipelines(components: tuple[ResolvedComponent, ...]) -> None:
    pipelines = [component.pipeline for component in components if component.pipeline]
    numbers = sum(math.prod(pipeline.fitted_shape(stage)) for pipeline in pipelines for stage in pipeline.fitted)
    if numbers > MAX_FITTED_NUMBERS:
        raise InvalidArgument(
            f"the fitted statistics would be {numbers} numbers, over the limit of {MAX_FITTED_NUMBERS}"
        )
    # Custom steps run in a client, on records that it holds through a consumer, and a consumer needs declared shapes.
    has_custom_step = any(pipeline.custom(True) for pipeline in pipelines)
    if has_custom_step and any(component.shape is None for component in components):
        raise InvalidArgument("a queue with a custom step needs a declared shape for every component")


def _check_ties(components: tuple[ResolvedComponent, ...]) -> None:
    by_name = {component.name: component for component in components}
    for component in components:
        if component.like is None:
            continue
        tie, other = f"component {component.name!r} is like {brief(component.like)}", by_name.get(component.like)
        if other is None or other is component:
            raise InvalidArgument(f"{tie}, which is not one of the others")
        if other.like is not None:
            raise InvalidArgument(f"{tie}, which is itself like {brief(other.like)}; tie them all to one component")
        for each in (component, other):
            if not (each.shape and each.variable_axes):
                raise InvalidArgument(f"{tie}, so {each.name!r} needs a declared shape with a variable axis")
            if not _keeps_length(each):
                raise InvalidArgument(f"{tie}, so no step of {each.name!r} may change its length or its padding")


def _keeps_length(component: ResolvedComponent) -> bool:
    if (pipeline := component.pipeline) is None:
        return True
    same_axes = all(component.delivered(mode).variable_axes == component.variable_axes for mode in (True, False))
    return same_axes and pipeline.padding is None and pipeline.lengths_are_known(training=True)


def record_limit(spec: QueueSpec) -> int:
    return MAX_RECORDS if spec.capacity in (None, UNBOUNDED) else spec.capacity


def resolve_components(spec: QueueSpec) -> tuple[ResolvedComponent, ...]:
    return tuple(map(ResolvedComponent, spec.components))


def with_defaults(spec: QueueSpec, durable: bool | None) -> QueueSpec:
    """The spec of a new queue: absent seeds become a fresh pair, and only a shuffle's floor may stay absent."""
    settled: dict[str, object] = {"durable": durable} if spec.durable is None else {}
    if not (spec.seed or spec.seed2):
        settled |= {"seed": 1 + secrets.randbits(31), "seed2": secrets.randbits(31)}
    if spec.kind != "random_shuffle" or spec.pacing:
        settled["min_after_dequeue"] = spec.stated_floor
    return spec.model_copy(update=settled)
