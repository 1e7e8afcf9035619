"""The options that `load` and `inspect` share."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchfeed.cli.sizes import parse_size
from batchfeed.errors import InvalidArgument

if TYPE_CHECKING:
    from batchfeed.schema.source import FileOptions


def _option(flag: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False, **more)


Format = Annotated[
    str | None,
    _option("--format", "FORMAT", "csv, tsv, json, jsonl, parquet, npy, npz, text or tfrecord. Default: detected."),
]
Reader = Annotated[
    str | None,
    _option("--reader", "KIND", "Take a reader's raw records: a kind such as whole_file, or its spec as JSON."),
]
Features = Annotated[
    str | None, _option("--features", "JSON", "What to take from Examples, as JSON or a JSON file. Default: inferred.")
]
Compression = Annotated[str | None, _option("--compression", "KIND", "gzip, zlib or none. Default: detected.")]
Columns = Annotated[
    list[str] | None, _option("--column", "[NAME=]COLUMN", "Take this column, as the component NAME. Repeatable.")
]
DTypes = Annotated[list[str] | None, _option("--dtype", "NAME=DTYPE", "A component's type. Repeatable.")]
Fill = Annotated[list[str] | None, _option("--fill", "NAME=VALUE", "The value of its empty cells. Repeatable.")]
Encoding = Annotated[str | None, _option("--encoding", "NAME", "Of text. Default: UTF-8, UTF-16 or Windows-1252.")]
Delimiter = Annotated[str | None, _option("--delimiter", "CHAR", "CSV: a character, or tab. Default: detected.")]
Decimal = Annotated[str | None, _option("--decimal", ".|,", "CSV: the decimal mark. The other groups thousands.")]
HeaderLine = Annotated[int | None, _option("--header-line", "N", "CSV: the line that names the columns; 0 for none.")]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="CSV: quotation marks are characters like any other.")]
MaxRecordBytes = Annotated[
    int | None, _option("--max-record-bytes", "SIZE", "Refuse larger records. Default: 64MiB.", parser=parse_size)
]
OnError = Annotated[str | None, _option("--on-error", "fail|skip", "What a bad record does. Default: fail.")]

_FLAGS = {"columns": "column", "dtypes": "dtype", "num_epochs": "epochs", "sequence_features": "features"}
_PLAIN = ("format", "compression", "encoding", "delimiter", "decimal", "header_line", "max_record_bytes", "on_error")


def json_argument(flag: str, text: str) -> dict[str, Any]:
    """An object, given in place or as the name of a file."""
    try:
        document = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{flag} takes a JSON object, or the name of a file that holds one: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgument(f"{flag} takes a JSON object")
    return document


def _pairs(flag: str, settings: list[str] | None, alone: bool = False) -> dict[str, str]:
    pairs = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals and not alone:
            raise InvalidArgument(f"{flag} takes NAME=VALUE, not {setting!r}")
        pairs[name] = value if equals else name
    return pairs


def file_options(given: dict[str, Any], **order: Any) -> "FileOptions":
    """`given` holds a command's arguments by name."""
    from batchfeed.schema.source import FileOptions

    fields = {name: given[name] for name in _PLAIN if given[name] is not None} | order
    fields["quotes"] = not given["no_quotes"]
    fields["columns"] = _pairs("--column", given["column"], alone=True) or None
    fields["dtypes"], fields["fill"] = _pairs("--dtype", given["dtype"]), _pairs("--fill", given["fill"])
    if reader := given["reader"]:
        fields["reader"] = json_argument("--reader", reader) if reader.lstrip().startswith("{") else reader
    if given["features"]:
        features = json_argument("--features", given["features"])
        is_wrapped = features.keys() <= {"features", "sequence_features"} and not any(
            isinstance(each, dict) and isinstance(each.get("kind"), str) for each in features.values()
        )
        fields |= features if is_wrapped else {"features": features}
    try:
        return FileOptions(**fields)
    except InvalidArgument as error:
        found = re.fullmatch(r"(\w+)(?:\.|(?=:))(.*)", str(error), re.DOTALL)
        if not found:
            raise
        flag = _FLAGS.get(found[1], found[1]).replace("_", "-")
        raise InvalidArgument(f"--{flag} {found[2]}".replace(" :", ":", 1)) from None
