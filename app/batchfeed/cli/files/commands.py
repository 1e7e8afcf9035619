"""`batchfeed load` and `batchfeed inspect`."""

from typing import Annotated, Any

import typer

from batchfeed.cli.connection import CaFileOption, UrlOption, connect
from batchfeed.cli.files import options as shared
from batchfeed.cli.queues.remote import ContainerOption
from batchfeed.errors import InvalidArgument

Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE]...", help="Names or patterns. With none, or -, standard input.", show_default=False),
]


def load(
    queue: Annotated[str, typer.Argument(metavar="QUEUE", help="Created if it does not exist.")],
    files: Files = None,
    close: Annotated[bool, typer.Option("--close", help="Close the queue at the end, or with the error.")] = False,
    epochs: Annotated[str, typer.Option(metavar="N|forever", help="How often to read the files.")] = "1",
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Read the files in a new order in each epoch.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Of --shuffle.")] = 0,
    parallel: Annotated[int, typer.Option(metavar="N", help="Files to read at once, and interleave.")] = 1,
    block_length: Annotated[int, typer.Option(metavar="N", help="Records that each of them gives in its turn.")] = 64,
    producer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Load as this named producer, and go on from where it got to.")
    ] = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Give up an unfinished load of these files, and load them all.")
    ] = False,
    queue_spec: Annotated[
        str | None,
        typer.Option(metavar="JSON", help='The spec of the queue, or part of it, such as {"durable": true}.'),
    ] = None,
    on_error: shared.OnError = None,
    format: shared.Format = None,
    reader: shared.Reader = None,
    features: shared.Features = None,
    compression: shared.Compression = None,
    column: shared.Columns = None,
    dtype: shared.DTypes = None,
    fill: shared.Fill = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    header_line: shared.HeaderLine = None,
    no_quotes: shared.NoQuotes = False,
    max_record_bytes: shared.MaxRecordBytes = None,
    container: ContainerOption = None,
    url: UrlOption = None,
    ca_file: CaFileOption = None,
) -> None:
    """Put the records of files into a queue.

    If it does not get to the end, the same command goes on where it stopped.
    """
    given: dict[str, Any] = dict(locals())
    if epochs != "forever" and not (epochs.isdecimal() and len(epochs) < 19 and int(epochs)):
        raise InvalidArgument(f"--epochs takes a number above 0, or forever; not {epochs!r}")
    order = {"shuffle": shuffle, "seed": seed, "parallel": parallel, "block_length": block_length}
    options = shared.file_options(given, num_epochs=None if epochs == "forever" else int(epochs), **order)
    fields = shared.json_argument("--queue-spec", queue_spec) if queue_spec else {}
    from batchfeed.cli.files.loading import Destination, run_load

    with connect(url, ca_file) as client:
        run_load(Destination(client, queue, container, fields, producer, close, from_start), files or ["-"], options)


def inspect(
    files: Files = None,
    records: Annotated[int, typer.Option("--records", "-n", min=0, metavar="N", help="How many records to show.")] = 5,
    whole: Annotated[bool, typer.Option("--all", help="Read to the end, to count and check every record.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    on_error: shared.OnError = None,
    format: shared.Format = None,
    reader: shared.Reader = None,
    features: shared.Features = None,
    compression: shared.Compression = None,
    column: shared.Columns = None,
    dtype: shared.DTypes = None,
    fill: shared.Fill = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    header_line: shared.HeaderLine = None,
    no_quotes: shared.NoQuotes = False,
    max_record_bytes: shared.MaxRecordBytes = None,
) -> None:
    """Show what is in files, and the spec that their queue would get. It needs no server."""
    options = shared.file_options(dict(locals()))
    from batchfeed.cli.files.inspection import run_inspect

    run_inspect(files or ["-"], options, records, whole, as_json)
