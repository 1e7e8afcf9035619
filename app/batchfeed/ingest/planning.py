"""What happens before files are loaded: their queue's spec is inferred or checked, and a sample is tried."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from batchfeed.errors import InvalidArgument, SpecMismatch
from batchfeed.formats.data_file import SURVEY_ALL, BadRecords, ColumnFault, survey_limit
from batchfeed.formats.files import records_in
from batchfeed.formats.inference import Survey, parts_in
from batchfeed.formats.labels import with_label_pads
from batchfeed.formats.table_records import padded, unfit_cells
from batchfeed.formats.text import Undecodable
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.scans import Scan
from batchfeed.ingest.urls.names import is_url
from batchfeed.records.records import Records
from batchfeed.schema.base import MAX_RECORDS
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions, SourceSpec

SAMPLE_BYTES = 8 * 2**20
# A client waits 30 s for a source to be created, which takes two to five passes over its files.
_SOURCE_PASS_SECONDS = 4.0
# The default capacity with endless epochs, which would otherwise fill the server. It is enough to keep trainers busy.
ENDLESS_CAPACITY = 10_000
# Trainers wait for no more than this to be loaded, to have it shuffled.
MAX_SHUFFLE_RECORDS, MAX_SHUFFLE_BYTES = 2**24, 4 * 2**30
# A sample may be far from typical, above all that of a sorted file.
_ESTIMATE_MARGIN = 4

_COMPONENT_FIELDS = ("components", "component_types", "features", "sequence_features")


def needs_inference(fields: Mapping[str, Any]) -> bool:
    return not any(fields.get(key) for key in _COMPONENT_FIELDS)


def _seconds_for(options: FileOptions) -> float:
    return _SOURCE_PASS_SECONDS if isinstance(options, SourceSpec) else math.inf


def _runs(scan: Scan, options: FileOptions, queue: QueueSpec) -> Generator[Records, None, None]:
    with closing(scan.items(partial(records_in, queue=queue), options, queue)) as items:
        yield from (item for _, item in items if isinstance(item, Records))


def _survey(scan: Scan, options: FileOptions, on_note: Callable[[str], None]) -> tuple[Survey, dict[str, Any]]:
    """The notes are held back, since those of a reading that is given up would mislead."""
    notes: dict[str, None] = {}
    read = partial(scan.items, parts_in, queue=None, on_note=notes.setdefault)
    try:
        survey = Survey(options, read)
        if agreed := survey.agreed_options():
            notes.clear()
            survey = Survey(agreed, read)
        return survey, survey.fields()
    finally:
        for note in notes:
            on_note(note)


def infer_queue(
    files: FileSet,
    options: FileOptions,
    fields: Mapping[str, Any],
    on_note: Callable[[str], None],
    on_progress: Callable[[int], None] = lambda _: None,
) -> QueueSpec:
    """`fields` are the parts of the spec that the caller has given."""
    fields, survey = dict(fields), None
    if options.shuffle:
        fields.setdefault("kind", "random_shuffle")
    limit = survey_limit(options, any(is_url(stat.name) for stat in files.stats))
    if files.nbytes is None:  # A pipe may be slow, and must be copied for as long as it is surveyed.
        limit = options.survey_bytes or SAMPLE_BYTES
    scan = Scan(files, limit, _seconds_for(options), on_progress)
    if needs_inference(fields):
        survey, found = _survey(scan, options, on_note)
        fields |= found
        if scan.is_partial:
            on_note(f"the components are inferred from a part of the input; {SURVEY_ALL} looks at all of it")
    spec, defaults = QueueSpec.parse(fields), dict[str, Any]()
    if survey or options.pad:
        fields.pop("component_types", None)
        fields["components"] = [padded(component, options) for component in spec.components]
        spec = QueueSpec.parse(fields)
    if survey:
        names = [component.name for component in spec.components if survey.may_hold_ignored(component.name)]
        with closing(_runs(scan, options, spec)) as runs:
            fields["components"] = with_label_pads(spec.components, names, runs, options, on_note)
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
    scan, records, record_bytes = Scan(files, SAMPLE_BYTES, _seconds_for(options)), 0, 0
    for run in _runs(scan, options, queue):
        records, record_bytes = records + len(run), record_bytes + run.nbytes
    estimate = _ESTIMATE_MARGIN * records * files.nbytes // max(1, scan.bytes_read)
    return max(1, min(estimate, MAX_SHUFFLE_RECORDS, MAX_SHUFFLE_BYTES * records // max(1, record_bytes)))


def check_given_fields(name: str, existing: QueueSpec, fields: Mapping[str, Any]) -> None:
    """Refuse a part of a spec that the queue does not have. Fields that it leaves out may be anything."""
    fields = {key: value for key, value in fields.items() if value or key not in _COMPONENT_FIELDS}
    others = {"kind": existing.kind, **fields} | (
        {"components": existing.components} if needs_inference(fields) else {}
    )
    given = {"components" if key == "component_types" else key for key in fields}
    differences = existing.differences(QueueSpec.parse(others))
    if differences := {key: how for key, how in differences.items() if key in given}:
        raise SpecMismatch(
            f"queue {name!r} exists with another spec: {'; '.join(differences.values())}", fields=list(differences)
        )


def dry_run(
    files: FileSet, options: FileOptions, queue: QueueSpec, on_note: Callable[[str], None], inferred: bool = False
) -> None:
    """Raise the errors that an option would fix, before a queue is made or half filled. The load reports damage."""
    faults: list[ColumnFault] = []
    fitting = 0
    scan = Scan(files, SAMPLE_BYTES, _seconds_for(options))
    with closing(scan.items(partial(records_in, queue=queue), options, queue, on_note, inferred)) as items:
        for _, item in items:
            if isinstance(item, Records):
                fitting += len(item)
            elif isinstance(item, BadRecords) and options.on_error == "fail":
                if not (faults or item.faults) and isinstance(item.error, InvalidArgument | Undecodable):
                    raise item.error
                faults += item.faults
    if faults:
        raise unfit_cells(faults, can_skip=fitting > 0)
