"""The options for reading files, the spec of a source, and the documents that report on a source."""

import codecs
import json
from collections.abc import Mapping
from operator import not_
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import Count, Document, Flag, Name, Positive, Positive32, Spec, brief, is_absent
from batchfeed.schema.dtypes import DType, dtype_name, is_long_integer, json_value
from batchfeed.schema.feature import Features, FeatureSpec
from batchfeed.schema.queue import Seed
from batchfeed.schema.reader import Compression, ReaderSpec

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "arrow", "tar", "npy", "npz", "text", "tfrecord"]
JsonLayout = Literal["keyed", "columns"]
SourceState = Literal["running", "finished", "stopped", "failed"]

MAX_PARALLEL = 64

_Text = Annotated[str, Field(strict=True, max_length=4096)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _by_own_name(columns: object) -> object:
    names = _listed(columns)
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return dict(zip(names, names, strict=True)) if is_list else columns  # type: ignore[call-overload]


def _by_kind(reader: object) -> object:
    return {"kind": reader} if isinstance(reader, str) else reader


def _column_type(dtype: object) -> object:
    return dtype if isinstance(dtype, str) and dtype == "json" else dtype_name(dtype)


def _spelled(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return list(map(_spelled, value)) if isinstance(value, list | tuple) else json_value(value)


def _holds_long_integer(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return any(map(_holds_long_integer, items)) if isinstance(items, list) else is_long_integer(value)


class FileOptions(Spec):
    """What is in the files, and in which order they are read."""

    format: Format | None = Field(None, description="Detected if absent.")
    reader: Annotated[ReaderSpec | None, BeforeValidator(_by_kind, json_schema_input_type=ReaderSpec | str | None)] = (
        Field(None, description="In place of a format: a reader's spec or kind, whose records are `key` and `value`.")
    )
    features: Features | None = Field(None, description="For Examples. By default the queue's, or inferred.")
    sequence_features: Features | None = Field(None, description="For SequenceExamples.")
    compression: Compression | None = Field(None, description="Detected if absent.")
    columns: Annotated[
        dict[_Text, _Text] | None,
        BeforeValidator(_by_own_name, json_schema_input_type=dict[str, str] | list[str] | None),
    ] = Field(None, description="The columns to take: their names, or {component: column}.")
    records: Annotated[_Text, Field(min_length=1)] | None = Field(
        None, exclude_if=is_absent, description="The nested list whose items are the records, such as `paragraphs.qas`."
    )
    layout: JsonLayout | None = Field(
        None, exclude_if=is_absent, description="Whether the members of one JSON object are records or columns."
    )
    survey_bytes: Positive | None = Field(
        None, exclude_if=is_absent, description="How much is read first, to infer a new queue and a table's quoting."
    )
    dtypes: dict[_Text, Annotated[Literal[DType, "json"], BeforeValidator(_column_type)]] = Field(
        {}, description="By component: its column's type, in place of an inferred one. `json` keeps values whole."
    )
    fill: dict[_Text, Any] = Field({}, description="By component: the value of an empty cell or a null.")
    pad: dict[_Text, Any] = Field({}, exclude_if=not_, description="By component: its `pad_value` in a new queue.")
    encoding: _Text | None = Field(None, description="Of text. Without a byte order mark, the default is UTF-8.")
    delimiter: _Text | None = Field(None, description="CSV: one character. Detected if absent.")
    decimal: Literal[".", ","] | None = Field(None, description="CSV: the decimal mark; the other groups thousands.")
    header_line: Count | None = Field(None, description="CSV: the line that names the columns; 0 if none does.")
    quotes: Flag | None = Field(
        None, exclude_if=is_absent, description="CSV: whether quotation marks enclose cells. Detected if absent."
    )
    max_record_bytes: Positive32 = Field(64 * 2**20, description="A larger record is refused before it is parsed.")
    on_error: Literal["fail", "skip"] = Field("fail", description="What a damaged or unfitting record does.")
    num_epochs: Positive | None = Field(1, description="How often the files are read; null is for ever.")
    shuffle: Flag = Field(False, description="A new order of files in each epoch and, in a new queue, of records.")
    seed: Seed = Field(0, description="Of the shuffle.")
    parallel: Annotated[Positive, Field(le=MAX_PARALLEL)] = Field(1, description="Files that are read at once.")
    block_length: Positive = Field(64, description="Records that each of those files gives in its turn.")

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            # Python also has codecs that are not character sets, such as zlib and unicode_escape. They fail this test.
            if encoding is None or (b"\\n\0\0".decode(encoding, "replace") != "\n\0\0"):
                return encoding and codecs.lookup(encoding).name
        except (LookupError, ValueError):
            pass
        raise InvalidArgument(f"{brief(encoding)} is not a known encoding; try utf-8, cp1252 or shift_jis")

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
            raise InvalidArgument(f"{brief(delimiter)} is not one ASCII character, or 'tab'")
        return delimiter

    @field_validator("fill", "pad")
    @classmethod
    def _spell_as_json(cls, fill: dict[str, Any]) -> dict[str, Any]:
        """A source's spec travels as JSON, which has no bytes or arrays, and would turn NaN into null.

        A value with an integer of over 64 bits becomes JSON text, as on a command line, so that it stays exact.
        """
        values = {name: _spelled(value) for name, value in fill.items()}
        as_text = {name: json.dumps(own, default=repr) for name, own in values.items() if _holds_long_integer(own)}
        return values | as_text

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.format and self.reader:
            raise InvalidArgument("give either format or reader, not both")
        if self.has_features:
            FeatureSpec(features=self.features, sequence_features=self.sequence_features)
            if self.format not in (None, "tfrecord"):
                raise InvalidArgument(f"features are for Examples, which a {self.format} file does not hold")
        return self

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.sequence_features)


class SourceSpec(FileOptions):
    """Files below the server's data root, and the queue that they feed."""

    files: Annotated[tuple[_Text, ...], BeforeValidator(_listed, json_schema_input_type=list[str] | str)] = Field(
        min_length=1, description="Names, URLs or patterns, with `*`, `?`, `[...]`, `**` and `{0..9}`."
    )
    queue: Name = Field(description="In the source's container.")
    queue_spec: Mapping[str, Any] | None = Field(
        None, description="The queue's spec, or part of it. A queue that exists must have these fields."
    )
    close: Flag | None = Field(None, description="Close the queue at the end. By default, unless it counts producers.")


class Progress(Document):
    """How far the reading of some files has got. The counts run over all epochs."""

    records: int = Field(default=0, description="Records that are in the queue, or have been.")
    epoch: int = Field(default=0, description="Epochs completed.")
    files_read: int = Field(default=0, description="Files that are done with, `skipped_files` included.")
    bytes_read: int = Field(default=0, description="Of the files as they are stored.")
    current_files: list[str] = Field(default=[], description="The files that are being read.")
    skipped: int = Field(default=0, description="Records left out by `on_error: skip`.")
    skipped_files: int = Field(default=0, description="Files whose rest it left out, after a cut or damage.")
    first_skipped: str | None = Field(default=None, description="The cause of the first skip.")
    notes: list[str] = Field(default=[], description="What was detected or left out, such as a title or a column.")


class SourceFailure(Document):
    """Why a source failed."""

    code: str
    detail: str
    file: str | None = None
    offset: int | None = Field(default=None, description="In the uncompressed file.")


class SourceInfo(Progress):
    """A source as it stood at most a second ago."""

    name: str
    container: str
    spec: SourceSpec
    state: SourceState
    producer: str = Field(description="Its name among the queue's producers.")
    files: int = Field(description="How many the patterns matched.")
    bytes_total: int | None = Field(description="What `bytes_read` will reach; null if it reads for ever.")
    error: SourceFailure | None


class SourceList(Document):
    sources: list[SourceInfo]
