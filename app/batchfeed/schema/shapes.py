"""A record's shape, as a spec declares it."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from batchfeed.schema.base import MAX_RECORDS, Integer, counted_as

VARIABLE = -1
MAX_RANK = 32
MAX_ELEMENTS = MAX_RECORDS


def _variable_as_minus_one(size: object) -> object:
    return VARIABLE if size is None or (size == 0 and not isinstance(size, bool | float)) else size


Dimension = Annotated[
    Integer,
    Field(ge=VARIABLE, le=MAX_ELEMENTS),
    BeforeValidator(_variable_as_minus_one, json_schema_input_type=int | None),
]
Shape = Annotated[tuple[Dimension, ...], Field(max_length=MAX_RANK), counted_as("axes")]
