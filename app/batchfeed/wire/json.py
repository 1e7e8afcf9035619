"""Records and batches as JSON, for people with curl."""

import codecs
import json
from typing import Any

import numpy as np
import orjson

from batchfeed.errors import InvalidArgument
from batchfeed.records.batch import Batch, Packing, Record, SparseTensor
from batchfeed.records.convert import from_records
from batchfeed.records.records import Records
from batchfeed.records.rows import Buffer
from batchfeed.schema.base import brief
from batchfeed.schema.component import Components
from batchfeed.schema.dtypes import is_float
from batchfeed.schema.limits import Limits
from batchfeed.wire.json_arrays import nested

MEDIA_TYPE = "application/json"
LINES_MEDIA_TYPE = "application/x-ndjson"

_DEFAULT_LIMITS = Limits()
# Translates each bracket into the change of depth that it makes, +1 or -1, and each quotation mark into 0.
_STEPS = bytes.maketrans(b'[{]}"', b"\1\1\xff\xff\0")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))
_DIGITS_AS_ZEROS = bytes(48 if chr(byte) in "0123456789" else byte if chr(byte) == "." else 32 for byte in range(256))
_LONG_INTEGER = b" " + b"0" * 19


def parse(body: Buffer, limits: Limits = _DEFAULT_LIMITS, exact_integers: bool = True) -> Any:
    text = _as_utf8(body)
    document = _parse(text, limits)
    _check_depth(text, limits)
    return json.loads(text) if exact_integers and may_hold_long_integer(text) else document


def may_hold_long_integer(text: bytes) -> bool:
    """orjson reads an integer of over 64 bits as the nearest float, where Python's own parser keeps it."""
    return _LONG_INTEGER in b" " + text.translate(_DIGITS_AS_ZEROS)


def _has_floats(components: Components) -> bool:
    """Only a float dtype would take a rounded integer, so records without one are not searched for long integers."""
    return any(is_float(component.dtype) for component in components)


def read_records(components: Components, body: Buffer, limits: Limits = _DEFAULT_LIMITS) -> Records:
    match parse(body, limits, exact_integers=_has_floats(components)):
        case {"records": list(records), **rest} if not rest:
            return from_records(components, records)
        case other:
            raise InvalidArgument(
                f'expected {{"records": [...]}}, or one record a line as {LINES_MEDIA_TYPE}; got {brief(other)}'
            )


def read_lines(components: Components, body: Buffer, limits: Limits = _DEFAULT_LIMITS) -> Records:
    text = _as_utf8(body)
    lines = {number: _parse(line, limits, number) for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    _check_depth(text, limits)
    if _has_floats(components) and may_hold_long_integer(text):
        lines = dict(zip(lines, map(json.loads, filter(bytes.strip, text.splitlines())), strict=True))
    try:
        return from_records(components, list(lines.values()))
    except InvalidArgument as error:
        if "record" not in error.details:
            raise
        line = list(lines)[error.details["record"]]
        raise InvalidArgument(f"{error} (line {line})", **error.details, line=line) from None


def _check_depth(valid: bytes, limits: Limits) -> None:
    if b"\\" in valid:
        valid = valid.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = valid.translate(_STEPS, _OTHER_BYTES)
    if marks.count(1) > limits.json_depth:
        steps = np.frombuffer(marks, np.int8)
        in_string = np.logical_xor.accumulate(steps == 0)
        depth = int(np.where(in_string, 0, steps).cumsum(dtype=np.int16).max())
        limits.check_size("json_depth", depth, "the JSON's nesting")


def _as_utf8(body: Buffer) -> bytes:
    """Windows tools start a file with a byte order mark, and PowerShell's `>` writes UTF-16."""
    data = bytes(body)
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode("utf-16").encode()
    except UnicodeError as error:
        raise InvalidArgument(f"the body starts as UTF-16, but is not: {error}") from None


def _parse(text: bytes, limits: Limits, line: int | None = None) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if error.msg.startswith("depth limit"):
            raise limits.too_large("json_depth", "the JSON's nesting is more than 1000") from None
        where = f"line {line or error.lineno} column {error.colno}"
        raise InvalidArgument(f"the body is not valid JSON: {error.msg}: {where}{_hint(text, error, line)}") from None


def _hint(text: bytes, error: orjson.JSONDecodeError, line: int | None) -> str:
    if error.msg.startswith("unexpected content after"):
        return f"; to enqueue one record a line, use {LINES_MEDIA_TYPE} and curl's --data-binary (-d drops newlines)"
    if line is not None and error.msg.startswith("unexpected end"):
        return f'; each line must be a whole record, or else send {{"records": [...]}} as {MEDIA_TYPE}'
    return '; write non-finite floats as "nan", "inf" and "-inf"' if b"NaN" in text or b"Infinity" in text else ""


def _epoch_field(answer: Batch | Record) -> dict[str, int]:
    return {"epoch": answer.epoch} if answer.epoch else {}


def batch_document(batch: Batch) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in batch.items():
        if isinstance(value, SparseTensor):
            values[name] = {key: nested([array])[0] for key, array in value._asdict().items()}
        elif batch.layout != "padded" and name in batch.lengths:
            values[name] = nested(batch.rows(name))
        else:
            values[name] = nested([value])[0]
    document = ({} if batch.step is None else {"step": batch.step}) | {
        **_epoch_field(batch),
        "count": batch.count,
        "ids": batch.ids.tolist(),
        "batch": values,
        "lengths": {name: lengths.tolist() for name, lengths in batch.lengths.items()},
        "shapes": {name: batch._padded_shape(name) for name in batch},
    }
    for field in Packing._fields if batch.segment_ids else ():
        document[field] = {name: array.tolist() for name, array in getattr(batch, field).items()}
    if batch.update is not None:
        document |= {"update": batch.update, "ends_update": batch.ends_update, "update_lengths": batch.update_lengths}
        document |= {"groups": batch.groups.tolist(), "versions": batch.versions.tolist(), "keys": list(batch.keys)}
    return document | ({"skipped": batch.skipped.tolist()} if len(batch.skipped) else {})


def record_document(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        **_epoch_field(record),
        "record": {name: nested([array])[0] for name, array in record.items()},
        "shapes": {name: array.shape for name, array in record.items()},
    }
