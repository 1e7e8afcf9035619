"""The bodies that only HTTP has.

Those with tensors are here for the API description alone: the data path is columnar, and never builds them.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from batchfeed.schema.base import Document, Name, Spec
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.dtypes import DType
from batchfeed.schema.feature import Features
from batchfeed.schema.pipeline import AugmentationStep, PreprocessingStep
from batchfeed.schema.queue import QueueSpec, TensorFlowComponents


def _fields(model: type[BaseModel], without: str, **changes: Any) -> dict[str, Any]:
    return {name: (field.annotation, field) for name, field in model.model_fields.items() if name != without} | changes


TensorFlowQueueSpec = create_model(
    "TensorFlowQueueSpec",
    __doc__="A queue spec with TensorFlow's spelling of the components.",
    __base__=TensorFlowComponents,
    **_fields(QueueSpec, without="components"),
)
ExampleQueueSpec = create_model(
    "ExampleQueueSpec",
    __doc__="A queue spec whose `features` and `sequence_features` declare the components.",
    __base__=Spec,
    **_fields(QueueSpec, without="components", features=(Features | None, ...)),
)
AnyQueueSpec = QueueSpec | TensorFlowQueueSpec | ExampleQueueSpec


class NamedQueueSpec(QueueSpec):
    """A queue spec with the queue's name. The components may be spelled in any way that PUT takes."""

    shared_name: Name | None = Field(None, description="Without it, the queue gets a fresh, generated name.")
    container: Name | None = None


class ResumeRequest(ConsumerSpec):
    """A saved state, and any fields of the consumer's spec that are to change."""

    state: SavedState


class CloseRequest(Spec):
    error: str | None = Field(None, strict=True, description="Trainers then end with `producer_failed`.")


class ReportRequest(Spec):
    error: str = Field(strict=True)


class EnqueueRequest(Spec):
    records: list[Any] = Field(description="Each an object by component name, or a list by position.")


_EPOCH = "The subscription's epoch plus the one that the records were sent in. Left out when it is 0."
_BATCH: dict[str, Any] = {
    "count": 2,
    "ids": [0, 1],
    "batch": {"tokens": [[5, 6, 7], [8, 0, 0]], "label": [1, 0]},
    "lengths": {"tokens": [3, 1]},
    "shapes": {"tokens": [2, 3], "label": [2]},
}


class BatchAnswer(Document):
    model_config = ConfigDict(json_schema_extra={"examples": [_BATCH]})

    epoch: int = Field(0, description=_EPOCH)
    count: int
    ids: list[int] = Field(description="-1 for a row that only fills up a last batch.")
    batch: dict[str, list[Any] | dict[Literal["indices", "values", "dense_shape"], list[Any]]]
    lengths: dict[str, list[int] | list[list[int]]] = Field(description="One entry for each variable component.")
    shapes: dict[str, list[int]] = Field(description="The padded shapes, whatever the layout.")
    skipped: list[int] = Field([], description="The ids of records left out as too long, if any.")


class RecordAnswer(Document):
    id: int
    epoch: int = Field(0, description=_EPOCH)
    record: dict[str, Any]
    shapes: dict[str, list[int]]


class StepAnswer(BatchAnswer):
    model_config = ConfigDict(json_schema_extra={"examples": [{"step": 0, **_BATCH}]})

    step: int
    segment_ids: dict[str, list[list[int]]] = Field({}, description="If packed: 1 + the index in `ids`; 0 is padding.")
    positions: dict[str, list[list[int]]] = Field({}, description="If packed: the position within the record.")
    cumulative_lengths: dict[str, list[int]] = Field({}, description="If packed: the bounds of the records.")
    update: int = Field(0, description="This and the fields after it are given to a consumer that takes `groups`.")
    ends_update: bool = False
    update_lengths: dict[str, int] = Field({}, description="Each component's total over all ranks and steps.")
    groups: list[int] = Field([], description="For each record, its group's number; -1 for a filler.")
    versions: list[int] = Field([], description="For each record, its group's version.")
    keys: list[str] = Field([], description="For each record, its group's key.")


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


class StatisticsDocument(Spec):
    statistics: dict[str, dict[str, Any]] = Field(description="By component and name.")


class ReadAnswer(Document):
    """A string that is not UTF-8 is spelled {"b64": ...}."""

    keys: list[str | dict[str, str]]
    values: list[str | dict[str, str]]


class Health(Document):
    status: Literal["ok"]
    version: str


class Problem(Document):
    """An RFC 9457 problem document. Some codes add fields beyond these, such as `component` or `limit`."""

    type: str
    title: str
    status: int
    code: str = Field(description="What a program should look at.")
    detail: str = Field(description="The cause, for a person.")
    accepted: int | None = Field(None, description="Of an enqueue: how many records went in; null if that is unknown.")
    cause: str | None = Field(None, description="With `partly_accepted`: the code of what ended it, if not a timeout.")
    next_offset: int | None = Field(None, description="Of an enqueue with a `producer`: where that is to go on.")
    remaining: int | None = Field(None, description="With `out_of_range`: records that are too few for a batch.")
