"""The bodies that only HTTP has.

Those with tensors are here for the API description alone: the data path is columnar, and never builds them.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field, create_model

from batchfeed.schema.base import Document, Spec
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.component import Component
from batchfeed.schema.dtypes import DType
from batchfeed.schema.pipeline import AugmentationStep, PreprocessingStep
from batchfeed.schema.queue import QueueSpec, TensorFlowComponents


def _example(example: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [example]})


def _fields(model: type[Spec]) -> dict[str, Any]:
    return {name: (field.annotation, field) for name, field in model.model_fields.items()}


def _optional(model: type[Spec]) -> dict[str, Any]:
    """The model's fields, with none of them required."""
    return {
        name: (field.rebuild_annotation(), Field(default_factory=tuple, description=field.description))
        if field.is_required()
        else (field.annotation, field)
        for name, field in model.model_fields.items()
    }


_QUEUE = {
    "kind": "random_shuffle",
    "capacity": 50000,
    "components": [Component("tokens", "int32", [-1]).model_dump(), Component("label", "int64").model_dump()],
}
_BATCH = {
    "count": 2,
    "ids": [7, 3],
    "batch": {"tokens": [[5, 6, 7], [8, 0, 0]], "label": [1, 0]},
    "lengths": {"tokens": [3, 1]},
    "shapes": {"tokens": [2, 3], "label": [2]},
}

QueueRequest = create_model(
    "QueueRequest",
    __doc__="A queue spec, with either `components` or TensorFlow's `component_types`, `shapes` and `names`.",
    __config__=_example(_QUEUE) | ConfigDict(extra="forbid"),
    **_optional(QueueSpec),
    **_optional(TensorFlowComponents),
)
NamedQueueRequest = create_model(
    "NamedQueueRequest",
    __doc__="A queue spec with the queue's name. An empty name gives a fresh, generated one.",
    __base__=QueueRequest,
    shared_name=(str | None, None),
    container=(str | None, None),
)
ConsumerRequest = create_model(
    "ConsumerRequest",
    __doc__="A batch spec, with the world size and lease.",
    __config__=_example({"batch_size": 64, "lease": 30}) | ConfigDict(extra="forbid"),
    **_fields(ConsumerSpec),
)
ResumeRequest = create_model(
    "ResumeRequest",
    __doc__="A saved state, and any fields of the consumer's spec that are to change.",
    __config__=_example({"state": {"incarnation": "9f2c", "consumer": "run-7", "generation": 1, "step": 40}}),
    state=(SavedState, ...),
    **_optional(ConsumerSpec),
)


class CloseRequest(Spec):
    model_config = _example({"error": "the tokeniser crashed"})

    error: str | None = Field(None, strict=True, description="Trainers then end with `producer_failed`.")


class ReportRequest(Spec):
    model_config = _example({"error": "OSError: no such file"})

    error: str = Field(strict=True)


class EnqueueRequest(Spec):
    model_config = _example({"records": [{"tokens": [5, 6, 7], "label": 1}, [[8], 0]]})

    records: list[Any] = Field(description="Each an object by component name, or a list by position.")


class BatchAnswer(Document):
    model_config = _example(_BATCH)

    count: int
    ids: list[int] = Field(description="-1 for a row that only fills up a last batch.")
    batch: dict[str, list[Any] | dict[Literal["indices", "values", "dense_shape"], list[Any]]]
    lengths: dict[str, list[int] | list[list[int]]] = Field(description="One entry for each variable component.")
    shapes: dict[str, list[int]] = Field(description="The padded shapes, whatever the layout.")
    skipped: list[int] = Field([], description="The ids of records left out as too long, if any.")


class RecordAnswer(Document):
    model_config = _example(
        {"id": 7, "record": {"tokens": [5, 6, 7], "label": 1}, "shapes": {"tokens": [3], "label": []}}
    )

    id: int
    record: dict[str, Any]
    shapes: dict[str, list[int]]


class StepAnswer(BatchAnswer):
    model_config = _example({"step": 0, **_BATCH})

    step: int
    segment_ids: dict[str, list[list[int]]] = Field({}, description="If packed: 1 + the index in `ids`; 0 is padding.")
    positions: dict[str, list[list[int]]] = Field({}, description="If packed: the position within the record.")
    cumulative_lengths: dict[str, list[int]] = Field({}, description="If packed: the bounds of the records.")


class FetchAnswer(Document):
    steps: list[StepAnswer]
    pressure: float = Field(description="The part of the byte limit that this consumer's held steps take.")
    skipped: int = Field(description="How many records this consumer has left out as too long.")


class Delivered(Document):
    dtype: DType
    batch_shape: tuple[int | None, ...] | None


class Input(Document):
    """A component as it is stored, with its steps and what they make of it."""

    name: str
    dtype: DType
    shape: tuple[int, ...] | None
    batch_shape: tuple[int | None, ...] | None = Field(description="With a batch axis, and null for any size.")
    pad_value: Any
    data_preprocessing: tuple[PreprocessingStep, ...]
    data_augmentation: tuple[AugmentationStep, ...]
    training: Delivered = Field(description="After augmentation and preprocessing.")
    evaluation: Delivered = Field(description="After preprocessing alone.")


class InputList(Document):
    inputs: list[Input]
    fit_records: int
    fitted: bool = Field(description="No statistic is still to be fitted.")


_STATISTICS = {"statistics": {"image": {"mean": [125.3, 123.0, 113.9], "std": 64.2}}}


class StatisticsRequest(Spec):
    model_config = _example(_STATISTICS)

    statistics: dict[str, dict[str, Any]] = Field(description="By component and name.")


class StatisticsAnswer(Document):
    model_config = _example(_STATISTICS)

    statistics: dict[str, dict[str, Any]] = Field(description="By component and name.")


class Health(Document):
    status: Literal["ok"]
    version: str


class Problem(Document):
    """An RFC 9457 problem document. Some codes add fields, such as `accepted`, `remaining` or `component`."""

    model_config = _example(
        {
            "type": "urn:batchfeed:error:invalid_argument",
            "title": "Invalid argument",
            "status": 400,
            "code": "invalid_argument",
            "detail": "record 1, component 'tokens': 1.5 does not fit int32",
        }
    )

    type: str
    title: str
    status: int
    code: str
    detail: str
