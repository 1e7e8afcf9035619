"""A file of Examples as a queue's records, with errors that point into the file."""

from collections.abc import Iterable, Iterator

from batchfeed.errors import InvalidArgument
from batchfeed.formats.chunks import Chunk
from batchfeed.formats.data_file import BadRecords, DataFile, place_in
from batchfeed.formats.examples.inference import FeatureSurvey
from batchfeed.formats.examples.records import ExampleDecoder, without_record
from batchfeed.formats.table_records import listing
from batchfeed.records.records import Records
from batchfeed.schema.feature import component_name
from batchfeed.schema.queue import QueueSpec


def check_example_options(file: DataFile) -> None:
    if file.options.records or "json" in file.options.dtypes.values():
        raise file.refusal("features are flat lists, so --records and --dtype NAME=json do not apply to them")
    if file.options.fill or any(name != column for name, column in (file.options.columns or {}).items()):
        raise file.refusal("features cannot be renamed or filled; give --features, with a default_value if need be")


def example_records(file: DataFile, queue: QueueSpec, chunks: Iterable[Chunk]) -> Iterator[Records | BadRecords | None]:
    options = file.options
    check_example_options(file)
    given = options if options.has_features else queue
    features = [given.features or {}, given.sequence_features or {}]
    if options.columns:
        taken = {component.name for component in queue.components}
        features = [{name: each[name] for name in each if component_name(name) in taken} for each in features]
    decoder = ExampleDecoder(queue.components, features[0], features[1])
    for chunk in chunks:
        file.parsed_bytes = chunk.offsets[0]
        yield None
        if chunk.skipped:
            yield BadRecords(chunk.skipped)
            continue
        errors: dict[int, InvalidArgument] = {}
        others = None if options.has_features or options.columns else set[bytes]()
        try:
            records = decoder.decode(chunk.values, others)
        except InvalidArgument as error:
            if "record" not in error.details:
                raise file.refusal(str(error)) from None
            if options.on_error == "skip":
                records, errors = decoder.decode_valid(chunk.values, others)
            else:
                errors = {error.details["record"]: error}
                records = decoder.decode(chunk.values[: error.details["record"]], others)
        names = {name.decode(errors="backslashreplace") for name in others or ()}
        if names and file.inferred:  # A feature that never has a value is no loss.
            (survey := FeatureSurvey()).add(chunk.values)
            names &= {name for features in survey.features() for name in features}
        if names:
            file.leave_out(listing(sorted(names)))
        if not errors:
            yield records
            continue
        first = min(errors)
        cause = without_record(errors[first])
        if "feature" in errors[first].details:
            cause += "; pass --features for a new queue"
            cause += ", or --on-error skip to leave such records out" * (options.on_error == "fail")
        yield records.slice(0, first)
        yield BadRecords(file.error(InvalidArgument, place_in(chunk, first), cause), len(errors))
        yield records.slice(first, len(records))
