"""Reads files on this machine, and sends their records to a queue."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from batchfeed.cli.file_reports import counted, print_components, print_notes, progress_bar, skips, with_codes
from batchfeed.client.clients import Client
from batchfeed.client.patience import Deadline
from batchfeed.client.queues import Queue
from batchfeed.client.runtime import run_blocking
from batchfeed.client.shipment import Lane, Shipment
from batchfeed.errors import BatchfeedError, NotFound, QueueClosed, SpecMismatch
from batchfeed.ingest.file_sets import FileSet
from batchfeed.ingest.local_files import LocalFiles
from batchfeed.ingest.numbering import numbered_after
from batchfeed.ingest.planning import infer_queue, rehearse
from batchfeed.ingest.reading import Reading
from batchfeed.protocol import fresh_id
from batchfeed.schema.base import check_name
from batchfeed.schema.source import FileOptions


@dataclass(frozen=True)
class Destination:
    client: Client
    name: str
    container: str | None
    fields: Mapping[str, Any]  # Of a new queue's spec.
    producer: str | None
    close: bool


def run_load(to: Destination, patterns: Sequence[str], options: FileOptions) -> None:
    if to.producer is not None:
        check_name(to.producer, "--producer")
    with with_codes(), closing(LocalFiles()) as local:
        files = local.find(patterns)
        notes: dict[str, None] = {}
        try:
            queue = _queue_for(to, files, options, notes)
        finally:
            print_notes(notes)
        if options.num_epochs == 1:
            local.read_only_once_more()
        lane = _lane(queue, to.producer)
        start = lane.offset
        with closing(Reading(files, options, queue.spec, start=start)) as reading:
            try:
                _send(queue, lane, reading, options.num_epochs and files.nbytes and options.num_epochs * files.nbytes)
            except QueueClosed:
                if options.num_epochs is not None or lane.offset == start:
                    raise
            except BatchfeedError as error:
                if to.close and "file" in error.details:
                    queue.close(error=f"batchfeed load failed with {error.code}: {error}")
                raise
            finally:
                progress = reading.progress()
                print_notes(note for note in progress.notes if note not in notes)
                earlier = f", after the {start:,} that {to.producer!r} had loaded" if start else ""
                print(f"Loaded {counted(lane.offset - start, 'record')} into {to.name!r}{earlier}.")
                if skipped := skips(progress):
                    print(skipped)
        if (producer := to.producer) is not None:
            link = queue._link
            run_blocking(link.retries.run(lambda: link.backend.finish_producer(producer)))
        if to.close:
            queue.close()
            print(f"Closed {to.name!r}.")


def _queue_for(to: Destination, files: FileSet, options: FileOptions, notes: dict[str, None]) -> Queue:
    with suppress(NotFound):
        return _existing(to, files, options)
    spec = infer_queue(files, options, to.fields, notes.setdefault)
    rehearse(files, options, spec)
    try:
        queue = to.client.create_queue(to.name, container=to.container, **spec.model_dump())
    except SpecMismatch:
        return _existing(to, files, options)  # Another load has just made it, from other files.
    print(f"Created queue {to.name!r}:")
    print_components(spec, {})
    return queue


def _existing(to: Destination, files: FileSet, options: FileOptions) -> Queue:
    queue = to.client.queue(to.name, container=to.container)
    # A pipe may be slow, and its first records should not wait for a sample to fill.
    if files.nbytes is not None:
        rehearse(files, options, queue.spec)
    return queue


def _lane(queue: Queue, producer: str | None) -> Lane:
    if producer is None:
        return Lane()
    link, writer = queue._link, fresh_id()
    claimed = run_blocking(link.retries.run(lambda: link.backend.claim_producer(producer, writer)))
    return Lane(producer, claimed.next_offset, writer)


def _send(queue: Queue, lane: Lane, reading: Reading, total: int | None) -> None:
    sent = lane.offset
    with progress_bar(total or None) as show:
        for records in reading:
            with numbered_after(sent):
                run_blocking(Shipment(queue._link, lane, records).send(Deadline(None)))
            sent += len(records)
            show(reading.progress())
