"""Reads files on this machine, and sends their records to a queue."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from batchfeed.cli.files import reports
from batchfeed.cli.files.resuming.fingerprints import FingerprintedStream
from batchfeed.cli.files.resuming.matching import is_unfinished_by_its_creator, start_load
from batchfeed.cli.files.resuming.producer import LoadProducer
from batchfeed.cli.terminal import exit_on_signals
from batchfeed.client.clients import Client
from batchfeed.client.queues import Queue
from batchfeed.engine.monitoring.words import counted
from batchfeed.errors import BatchfeedError, NotFound, QueueClosed, SpecMismatch
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.local_files import LocalFiles
from batchfeed.ingest.planning import check_given_fields, dry_run, infer_queue, needs_inference
from batchfeed.schema.base import check_name
from batchfeed.schema.source import FileOptions


@dataclass(frozen=True)
class Destination:
    client: Client
    name: str
    container: str | None
    fields: Mapping[str, Any]  # The parts of the queue's spec that the user gave.
    producer: str | None
    close: bool
    from_start: bool


def run_load(to: Destination, patterns: Sequence[str], options: FileOptions) -> None:
    if to.producer is not None:
        check_name(to.producer, "--producer")
    with exit_on_signals(), reports.with_error_codes(), closing(LocalFiles()) as local:
        files = local.find(patterns)
        notes: dict[str, None] = {}
        try:
            queue, inferred = _queue_for(to, files, options, notes)
        finally:
            reports.print_notes(notes)
        if options.num_epochs == 1:
            local.stop_copying_pipes()
        with closing(FingerprintedStream(files, options, queue.spec, inferred)) as stream:
            producer = start_load(queue._context, stream, to.producer, to.from_start)
            if producer.start:
                count = counted(producer.start, "record")
                reports.print_notes([f"going on after the {count} that {_earlier(to)} had loaded"])
            try:
                _send(to, queue, stream, producer)
            finally:
                _report(to, stream, producer, notes)
            if to.producer is not None:
                producer.finish()
            if to.close:
                queue.close()
                print(f"Closed {to.name!r}.", flush=True)
            # This comes last, so that after a kill the same command does the steps that are left.
            producer.mark_done()


def _queue_for(to: Destination, files: FileSet, options: FileOptions, notes: dict[str, None]) -> tuple[Queue, bool]:
    """The queue, and whether this load inferred its components."""
    try:
        queue = to.client.queue(to.name, container=to.container)
    except NotFound:
        return _created(to, files, options, notes)
    return _checked(to, queue, files, options, notes)


def _created(to: Destination, files: FileSet, options: FileOptions, notes: dict[str, None]) -> tuple[Queue, bool]:
    with reports.progress_bar(files.nbytes) as show:
        spec = infer_queue(files, options, to.fields, notes.setdefault, show)
    inferred = needs_inference(to.fields)
    dry_run(files, options, spec, notes.setdefault, inferred)
    try:
        queue = to.client.create_queue(to.name, container=to.container, **spec.model_dump())
    except SpecMismatch:  # Another load has just created the queue, from other files.
        return _checked(to, to.client.queue(to.name, container=to.container), files, options, notes)
    print(f"Created queue {to.name!r}:")
    reports.print_components(spec, {})
    return queue, inferred


def _checked(
    to: Destination, queue: Queue, files: FileSet, options: FileOptions, notes: dict[str, None]
) -> tuple[Queue, bool]:
    check_given_fields(to.name, queue.spec, to.fields)
    if error := queue.info().error:
        raise QueueClosed(
            f"queue {to.name!r} was closed with an error, so no load can go on in it; delete it and load everything "
            f"again (a load without --close can go on after a bad record). The error was {error!r}"
        )
    # A pipe may be slow, and its first records should not wait for a sample to fill.
    if files.nbytes is not None:
        dry_run(files, options, queue.spec, notes.setdefault)
    return queue, is_unfinished_by_its_creator(queue._context)


def _send(to: Destination, queue: Queue, stream: FingerprintedStream, producer: LoadProducer) -> None:
    epochs, nbytes = stream.options.num_epochs, stream.files.nbytes
    try:
        with reports.progress_bar(epochs * nbytes if epochs and nbytes else None) as show:
            for run in stream:
                producer.send(run)
                progress = stream.reading.progress()
                show(progress.bytes_read, counted(progress.records, "record"))
    except BaseException as error:
        producer.stop()
        if isinstance(error, QueueClosed) and epochs is None and producer.loaded:
            return
        if isinstance(error, BatchfeedError) and to.close and "file" in error.details:
            queue.close(error=f"batchfeed load failed with {error.code}: {error}")
        raise


def _earlier(to: Destination) -> str:
    return "an unfinished run" if to.producer is None else repr(to.producer)


def _report(to: Destination, stream: FingerprintedStream, producer: LoadProducer, told: Mapping[str, None]) -> None:
    progress = stream.reading.progress()
    reports.print_notes(note for note in progress.notes if note not in told)
    count = counted(producer.loaded, "record")
    earlier = f", after the {producer.start:,} that {_earlier(to)} had loaded" if producer.start else ""
    if producer.count_is_known:
        print(f"Loaded {count} into {to.name!r}{earlier}.", flush=True)
    else:
        print(f"Loaded at least {count} into {to.name!r}{earlier}; whether more went in is not known.", flush=True)
    if skipped := reports.skip_summary(progress):
        print(skipped, flush=True)
