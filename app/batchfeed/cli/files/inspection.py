"""Reads files as a load would, and shows the outcome."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from batchfeed.cli import terminal
from batchfeed.cli.files import reports
from batchfeed.engine.monitoring.words import counted
from batchfeed.errors import BatchfeedError
from batchfeed.formats.files import format_of, open_file
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.local_files import LocalFiles
from batchfeed.ingest.planning import SAMPLE_BYTES, infer_queue
from batchfeed.ingest.reading import RecordStream
from batchfeed.records.records import Records
from batchfeed.schema.dtypes import Array, is_bfloat16, json_value
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions

_CELL_WIDTH = 90


class _Summary:
    def __init__(self, wanted: int) -> None:
        self.wanted, self.nbytes = wanted, 0
        self.records: list[dict[str, Array]] = []
        self.lengths: dict[str, tuple[int, int]] = {}  # The shortest and longest, on the first variable axis.

    def add(self, run: Records) -> None:
        self.nbytes += run.nbytes + len(run)
        first = run.slice(0, min(self.wanted - len(self.records), len(run)))
        names = [column.component.name for column in run.columns]
        rows = zip(*(column.arrays() for column in first.columns), strict=True)
        self.records += [dict(zip(names, row, strict=True)) for row in rows]
        for name, column in zip(names, run.columns, strict=True):
            if column.lengths.size:
                seen = np.append(column.lengths[:, 0], self.lengths.get(name, column.lengths[0, 0]))
                self.lengths[name] = int(seen.min()), int(seen.max())


def run_inspect(patterns: Sequence[str], options: FileOptions, shown: int, whole: bool, as_json: bool) -> None:
    with reports.with_error_codes(), closing(LocalFiles()) as local:
        files, notes = local.find(patterns), dict[str, None]()
        try:
            with reports.progress_bar(files.nbytes) as show:
                spec = infer_queue(files, options, {}, notes.setdefault, show)
        except BatchfeedError:
            reports.print_notes(notes)
            raise
        about = _describe(files, options)
        local.stop_copying_pipes()
        summary, complete, failure = _Summary(shown), False, None
        total = files.nbytes if whole else None
        with closing(RecordStream(files, options, spec, inferred=True)) as stream, reports.progress_bar(total) as show:
            try:
                for run in stream:
                    summary.add(run)
                    progress = stream.progress()
                    show(progress.bytes_read, counted(progress.records, "record"))
                    if not whole and summary.nbytes > 2 * SAMPLE_BYTES and len(summary.records) == shown:
                        break
                else:
                    complete = True
            except BatchfeedError as error:
                failure = error
            progress = stream.progress()
        notes |= dict.fromkeys(progress.notes)
        if as_json:
            counts = progress.model_dump(include={"skipped", "skipped_files", "first_skipped"})
            records = [{name: _plain(value) for name, value in record.items()} for record in summary.records]
            about |= {"count": progress.records, "complete": complete, "spec": _spec_document(spec), "records": records}
            print(terminal.json_line(about | counts | {"lengths": summary.lengths, "notes": list(notes)}))
        else:
            reports.print_notes(notes)
            count = counted(progress.records, "record")
            count += "" if complete else " before the error" if failure else " so far; --all reads the rest"
            _print(files, about, count, spec, summary)
            if skipped := reports.skip_summary(progress):
                print(skipped)
        if failure:
            raise failure


def _describe(files: FileSet, options: FileOptions) -> dict[str, Any]:
    about: dict[str, Any] = {"files": len(files.stats), "bytes": files.nbytes, "format": None}
    with open_file(files.opener, files.stats[0].name, options, None, lambda _: None) as file:
        with suppress(BatchfeedError):
            about["format"] = options.reader.kind if options.reader else format_of(file)
        return about | {"compression": file.stream.compression}


def _spec_document(spec: QueueSpec) -> dict[str, Any]:
    """The spec as the body of a request to create the queue."""
    fields = spec.model_dump(mode="json", include={"features", "sequence_features"}, exclude_none=True)
    always = {"name", "dtype", "shape"}
    components = [
        each.model_dump(include=always | {"pad_value"} if each.pad_value else always) for each in spec.components
    ]
    return {"components": components} | fields


def _plain(array: Array) -> Any:
    # A narrow float is widened through text, so that 0.1 is not printed as 0.10000000149011612.
    narrow = array.dtype.kind == "f" and array.itemsize < 8
    wide = array.astype(str).astype(float) if narrow else array.astype(float) if is_bfloat16(array.dtype) else array
    spelled = np.empty(array.size, object)
    spelled[:] = [json_value(value) for value in wide.ravel().tolist()]
    return spelled.reshape(array.shape).tolist()


def _cell(array: Array) -> str:
    if array.ndim == 0 and isinstance(value := array.item(), bytes | str):
        with suppress(UnicodeDecodeError):
            return terminal.safe(value if isinstance(value, str) else value.decode(), _CELL_WIDTH)
        return f"<{counted(len(value), 'byte')}>"
    if array.ndim > 1:
        return terminal.safe(f"{'x'.join(map(str, array.shape))}: {_cell(array.ravel()[:_CELL_WIDTH])}", _CELL_WIDTH)
    return terminal.safe(terminal.json_line(_plain(array[:_CELL_WIDTH] if array.ndim else array)), _CELL_WIDTH)


def _print(files: FileSet, about: dict[str, Any], count: str, spec: QueueSpec, summary: _Summary) -> None:
    name = terminal.safe(files.stats[0].name) if len(files.stats) == 1 else counted(len(files.stats), "file")
    compression = None if about["compression"] == "NONE" else about["compression"].lower()
    facts = [about["format"], compression, terminal.size(files.nbytes) if files.nbytes else None, count]
    print(f"{name}: {', '.join(filter(None, facts))}\n")
    reports.print_components(spec, summary.lengths)
    for number, record in enumerate(summary.records, 1):
        print(f"\nrecord {number}")
        width = max(map(len, record))
        for component, value in record.items():
            print(f"  {terminal.safe(component):{width}}  {_cell(value)}".rstrip())
    print(f"\nspec: {terminal.json_line(_spec_document(spec))}")
