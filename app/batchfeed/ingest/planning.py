"""What happens before files are loaded: their queue's spec is inferred or checked, and a sample is tried."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from batchfeed.errors import DataLoss, InvalidArgument, SpecMismatch, TooLarge
from batchfeed.formats.data_file import BadRecords, ColumnFault
from batchfeed.formats.files import open_file, records_in
from batchfeed.formats.inference import Sample
from batchfeed.formats.table_records import padded, unfit_cells
from batchfeed.formats.text import Undecodable
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.padding import with_label_pads
from batchfeed.records.records import Records
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

SAMPLE_BYTES = 8 * 2**20
SAMPLE_FILES = 8
# The default capacity with endless epochs, which would otherwise fill the server. It is enough to keep trainers busy.
ENDLESS_CAPACITY = 10_000
# Trainers wait for no more than this to be loaded, to have it shuffled.
MAX_SHUFFLE_RECORDS, MAX_SHUFFLE_BYTES = 2**24, 4 * 2**30
# A sample may be far from typical, above all that of a sorted file.
_ESTIMATE_MARGIN = 4
_MAX_FAULTS = 100  # The sample of a file ends after this many, since it may hold nothing else.

_COMPONENT_FIELDS = ("components", "component_types", "features", "sequence_features")


def _sampled(files: FileSet) -> Iterator[tuple[str, int]]:
    """Files from all over the set, and how many bytes to sample of each."""
    stats = [stat for stat in files.stats if stat.size != 0] or files.stats
    chosen = stats[:: -(-len(stats) // SAMPLE_FILES)]
    for stat in chosen:
        yield stat.name, SAMPLE_BYTES // len(chosen)


def _sampled_items(
    files: FileSet, options: FileOptions, queue: QueueSpec, on_note: Callable[[str], None] = lambda _: None
) -> Generator[Records | BadRecords | int, None, None]:
    """The sample's records and faults. Damage ends a file's sample, and then comes how many of its bytes were read."""
    for name, nbytes in _sampled(files):
        with open_file(files.opener, name, options, queue, on_note) as file, closing(records_in(file, queue)) as items:
            damaged = 0
            try:
                for item in items:
                    if item is not None:
                        yield item
                    damaged += isinstance(item, BadRecords)
                    if damaged > _MAX_FAULTS or (item is None and file.parsed_bytes >= nbytes):
                        break
            except (DataLoss, TooLarge) as error:
                yield BadRecords(error, records=0)
            yield file.bytes_read


def infer_queue(
    files: FileSet, options: FileOptions, fields: Mapping[str, Any], on_note: Callable[[str], None]
) -> QueueSpec:
    """`fields` are the parts of the spec that the caller has given."""
    fields = dict(fields)
    if options.shuffle:
        fields.setdefault("kind", "random_shuffle")
    if is_inferred := not any(fields.get(key) for key in _COMPONENT_FIELDS):
        sample = Sample(options)
        for name, nbytes in _sampled(files):
            with open_file(files.opener, name, options, None, on_note) as file:
                sample.add(file, nbytes)
        fields |= sample.fields()
    spec, defaults = QueueSpec.parse(fields), dict[str, Any]()
    if is_inferred or options.pad:
        fields.pop("component_types", None)
        fields["components"] = [padded(component, options) for component in spec.components]
        spec = QueueSpec.parse(fields)
    if is_inferred:
        with closing(_sampled_items(files, options, spec)) as items:
            runs = (item for item in items if isinstance(item, Records))
            fields["components"] = with_label_pads(spec.components, runs, options, on_note)
        spec = QueueSpec.parse(fields)
    if options.shuffle and spec.kind == "random_shuffle":
        if not (spec.seed or spec.seed2):
            fields |= {"seed": options.seed, "seed2": 1}  # With two zeros, the queue would pick its own.
        if spec.min_after_dequeue is None:
            defaults["shuffle_records"] = _shuffle_records(files, options, spec)
    if options.num_epochs is None:
        # The default floor takes at most half of the capacity.
        room = 2 * ((defaults | fields).get("shuffle_records") or 0)
        defaults["capacity"] = min(MAX_RECORDS, spec.stated_floor + max(ENDLESS_CAPACITY, room))
    return QueueSpec.parse(defaults | fields)


def _shuffle_records(files: FileSet, options: FileOptions, queue: QueueSpec) -> int:
    """More than an epoch is likely to have, within the limits. The size of a pipe is not known."""
    if files.nbytes is None:
        return ENDLESS_CAPACITY
    records = record_bytes = file_bytes = 0
    for item in _sampled_items(files, options, queue):
        if isinstance(item, Records):
            records, record_bytes = records + len(item), record_bytes + item.nbytes
        elif isinstance(item, int):
            file_bytes += item
    estimate = _ESTIMATE_MARGIN * records * files.nbytes // max(1, file_bytes)
    return max(1, min(estimate, MAX_SHUFFLE_RECORDS, MAX_SHUFFLE_BYTES * records // max(1, record_bytes)))


def check_given_fields(name: str, existing: QueueSpec, fields: Mapping[str, Any]) -> None:
    """Refuse a part of a spec that the queue does not have. Fields that it leaves out may be anything."""
    fields = {key: value for key, value in fields.items() if value or key not in _COMPONENT_FIELDS}
    declares = any(key in fields for key in _COMPONENT_FIELDS)
    others = {"kind": existing.kind, **fields} | ({} if declares else {"components": existing.components})
    given = {"components" if key == "component_types" else key for key in fields}
    differences = existing.differences(QueueSpec.parse(others))
    if differences := {key: how for key, how in differences.items() if key in given}:
        raise SpecMismatch(
            f"queue {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
        )


def dry_run(files: FileSet, options: FileOptions, queue: QueueSpec, on_note: Callable[[str], None]) -> None:
    """Raise the errors that an option would fix, before a queue is made or half filled. The load reports damage."""
    faults: list[ColumnFault] = []
    fitting = 0
    with closing(_sampled_items(files, options, queue, on_note)) as items:
        for item in items:
            if isinstance(item, Records):
                fitting += len(item)
            elif isinstance(item, BadRecords) and options.on_error == "fail":
                if not (faults or item.faults) and isinstance(item.error, InvalidArgument | Undecodable):
                    raise item.error
                faults += item.faults
    if faults:
        raise unfit_cells(faults, can_skip=fitting > 0)
