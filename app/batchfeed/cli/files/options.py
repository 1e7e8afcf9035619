"""The options that `load` and `inspect` share."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchfeed.cli.sizes import parse_size
from batchfeed.errors import InvalidArgument

if TYPE_CHECKING:
    from batchfeed.schema.source import FileOptions

_ALL_BYTES = 2**52


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **more)


@dataclass(frozen=True)
class FileFlags:
    on_error: Annotated[str | None, _option("fail|skip", "What a bad record does. Default: fail.")] = None
    format: Annotated[
        str | None,
        _option("FORMAT", "csv, tsv, json, jsonl, parquet, arrow, tar, npy, npz, text or tfrecord. Default: detected."),
    ] = None
    reader: Annotated[
        str | None, _option("KIND", "Take a reader's raw records: a kind such as whole_file, or its spec as JSON.")
    ] = None
    features: Annotated[
        str | None, _option("JSON", "What to take from Examples, as JSON or a JSON file. Default: inferred.")
    ] = None
    compression: Annotated[str | None, _option("KIND", "gzip, zlib, zstd, xz, bz2 or none. Default: detected.")] = None
    records: Annotated[
        str | None, _option("PATH", "A record for each item of this nested list, such as paragraphs.qas.")
    ] = None
    layout: Annotated[
        str | None, _option("keyed|columns", "Whether one JSON object's members are records or columns.")
    ] = None
    survey_bytes: Annotated[
        int | None,
        _option(
            "SIZE|all",
            "How much to read first, to infer a new queue. Default: 1GiB, but 128MiB of URLs and 8MiB of a pipe.",
            parser=lambda text: _ALL_BYTES if text == "all" else parse_size(text),
        ),
    ] = None
    column: Annotated[
        list[str] | None, _option("[NAME=]COLUMN", "Take this column, as the component NAME. Repeatable.")
    ] = None
    dtype: Annotated[list[str] | None, _option("NAME=DTYPE", "A component's type, or json. Repeatable.")] = None
    fill: Annotated[list[str] | None, _option("NAME=VALUE", "The value of its empty cells. Repeatable.")] = None
    pad: Annotated[list[str] | None, _option("NAME=VALUE", "What it is padded with. Repeatable.")] = None
    encoding: Annotated[str | None, _option("NAME", "Of text. Default: that of its byte order mark, or UTF-8.")] = None
    delimiter: Annotated[str | None, _option("CHAR", "CSV: a character, or tab. Default: detected.")] = None
    decimal: Annotated[str | None, _option(".|,", "CSV: the decimal mark. The other groups thousands.")] = None
    header_line: Annotated[int | None, _option("N", "CSV: the line that names the columns; 0 for none.")] = None
    quotes: Annotated[
        bool | None,
        typer.Option(
            "--quotes/--no-quotes",
            help="CSV: whether quotation marks enclose cells. Default: detected.",
            show_default=False,
        ),
    ] = None
    max_record_bytes: Annotated[
        int | None, _option("SIZE", "Refuse larger records. Default: 64MiB.", parser=parse_size)
    ] = None


_FLAG_OF_FIELD = {"columns": "column", "dtypes": "dtype", "num_epochs": "epochs", "sequence_features": "features"}
_PLAIN = (
    "format", "compression", "records", "encoding", "delimiter", "decimal", "header_line", "quotes",
    "max_record_bytes", "on_error", "layout", "survey_bytes",
)  # fmt: skip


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


def file_options(flags: FileFlags, **order: Any) -> "FileOptions":
    """An error names the flag that the user gave, in place of the field of `FileOptions`."""
    from batchfeed.schema.source import FileOptions

    fields = {name: value for name in _PLAIN if (value := getattr(flags, name)) is not None} | order
    fields["columns"] = _pairs("--column", flags.column, alone=True) or None
    fields["dtypes"], fields["fill"] = _pairs("--dtype", flags.dtype), _pairs("--fill", flags.fill)
    fields["pad"] = _pairs("--pad", flags.pad)
    if reader := flags.reader:
        fields["reader"] = json_argument("--reader", reader) if reader.lstrip().startswith("{") else reader
    if flags.features:
        features = json_argument("--features", flags.features)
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
        flag = _FLAG_OF_FIELD.get(found[1], found[1]).replace("_", "-")
        raise InvalidArgument(f"--{flag} {found[2]}".replace(" :", ":", 1)) from None
