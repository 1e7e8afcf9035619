"""A reader's spec, its saved state, and the documents that report on it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from batchfeed.errors import InvalidArgument
from batchfeed.schema.base import Count, Document, Flag, Positive, Positive32, Spec, durable_difference, is_absent
from batchfeed.schema.dtypes import encode_string, json_value

MAX_RECORD_BYTES = 256 * 2**20


def _spell_compression(name: object) -> object:
    """TensorFlow spells no compression as an empty string."""
    return (name.upper() or "NONE") if isinstance(name, str) else name


Compression = Annotated[Literal["NONE", "GZIP", "ZLIB", "ZSTD", "XZ", "BZ2"], BeforeValidator(_spell_compression)]
ReaderKind = Literal["identity", "text_line", "whole_file", "fixed_length", "tfrecord"]

_OPTIONS: dict[ReaderKind, set[str]] = {
    "identity": set(),
    "whole_file": {"max_record_bytes"},
    "text_line": {"max_record_bytes", "compression", "skip_header_lines"},
    "fixed_length": {"max_record_bytes", "compression", "record_bytes", "header_bytes", "footer_bytes", "hop_bytes"},
    "tfrecord": {"max_record_bytes", "compression"},
}


class ReaderSpec(Spec):
    """How a work item is cut into records."""

    kind: ReaderKind
    compression: Compression | None = Field(None, description="Detected if absent. Also spelled `encoding`.")
    skip_header_lines: Count = Field(0, description="text_line: lines to leave out at the start of each file.")
    record_bytes: Positive | None = Field(None, description="fixed_length: the size of a record.")
    header_bytes: Count = Field(0, description="fixed_length: bytes before the first record.")
    footer_bytes: Count = Field(0, description="fixed_length: bytes after the last record.")
    hop_bytes: Count = Field(0, description="fixed_length: from one record's start to the next; 0 is record_bytes.")
    max_record_bytes: Positive32 = Field(MAX_RECORD_BYTES, description="A larger record is refused before it is read.")

    @model_validator(mode="before")
    @classmethod
    def _read_tensorflow_spelling(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        fields = dict(fields)
        if (encoding := fields.pop("encoding", None)) is not None:
            if fields.get("compression") is not None:
                raise InvalidArgument("give either compression or encoding, not both")
            fields["compression"] = encoding
        return fields

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, field in ReaderSpec.model_fields.items():
            if option not in {"kind", *_OPTIONS[self.kind]} and getattr(self, option) != field.default:
                raise InvalidArgument(f"{option} is not an option of a {self.kind} reader")
        if self.kind == "fixed_length":
            if self.record_bytes is None:
                raise InvalidArgument("a fixed_length reader needs record_bytes")
            # A record is known not to be part of the footer only after reading a footer's length beyond it.
            if self.record_bytes + self.footer_bytes > self.max_record_bytes:
                raise InvalidArgument(f"record_bytes and footer_bytes exceed max_record_bytes={self.max_record_bytes}")
        return self


class SharedReaderSpec(ReaderSpec):
    """All that defines a reader. It never changes."""

    durable: Flag | None = Field(
        None,
        exclude_if=is_absent,
        description="Give records only once the new position is on disk. If absent, the same as for a queue.",
    )

    def differences(self, wanted: Self) -> dict[str, str]:
        differences = Spec.differences(self, wanted.model_copy(update={"durable": self.durable}))
        return differences | durable_difference(self.durable, wanted.durable)


# A file's name need not be UTF-8, so a work item has the JSON form of a `string` value: text, or {"b64": ...}.
WorkItem = Annotated[str | dict[str, str], BeforeValidator(lambda item: json_value(encode_string(item, "string")))]


class ReaderState(Spec):
    """Where a reader stands, as plain data from which it can go on."""

    format: Literal[1] = 1
    spec: ReaderSpec
    num_records_produced: Count = 0
    num_work_units_completed: Count = 0
    work: WorkItem | None = Field(None, description="The work item that is being read.")
    offset: Count = Field(0, description="Where its next record starts, in the uncompressed stream.")
    index: Count = Field(0, description="How many records or lines come before that.")


class ReaderInfo(Document):
    name: str
    container: str
    incarnation: str = Field(description="Differs from that of an earlier reader of this name.")
    spec: SharedReaderSpec
    num_records_produced: int
    num_work_units_completed: int
    work: WorkItem | None = Field(description="The work item that is being read.")
    offset: int = Field(description="Where its next record starts, in the uncompressed stream.")


class ReaderList(Document):
    readers: list[ReaderInfo]
