"""`batchfeed load` and `batchfeed inspect`."""

from typing import Annotated

import typer

from batchfeed.cli.connection import ServerFlags
from batchfeed.cli.files.options import FileFlags, file_options, json_argument
from batchfeed.cli.queues.remote import ContainerOption, DurableOption, KeepOption, SubscriptionsOption, parse_epochs

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...", help="Names, URLs or patterns. With none, or -, standard input.", show_default=False
    ),
]


def load(
    queue: Annotated[str, typer.Argument(metavar="QUEUE", help="Created if it does not exist.")],
    files: Files = None,
    close: Annotated[bool, typer.Option("--close", help="Close the queue at the end, or with the error.")] = False,
    epochs: Annotated[str, typer.Option(metavar="N|forever", help="How often to read the files.")] = "1",
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="A new order of files in each epoch and, in a new queue, of records.")
    ] = False,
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
        typer.Option(metavar="JSON", help='The spec of the queue, or part of it, such as {"capacity": 1000}.'),
    ] = None,
    subscriptions: SubscriptionsOption = None,
    keep: KeepOption = False,
    durable: DurableOption = None,
    *,
    flags: FileFlags,
    container: ContainerOption = None,
    server: ServerFlags,
) -> None:
    """Put the records of files into a queue.

    If it does not get to the end, the same command goes on where it stopped.
    """
    order = {"shuffle": shuffle, "seed": seed, "parallel": parallel, "block_length": block_length}
    options = file_options(flags, num_epochs=parse_epochs(epochs), **order)
    fields = json_argument("--queue-spec", queue_spec) if queue_spec else {}
    given = {"durable": durable, "subscriptions": subscriptions or None, "keep": keep or None}
    fields |= {key: value for key, value in given.items() if value is not None}
    from batchfeed.cli.files.loading import Destination, run_load

    with server.connect() as client:
        run_load(Destination(client, queue, container, fields, producer, close, from_start), files or ["-"], options)


def inspect(
    files: Files = None,
    shown: Annotated[int, typer.Option("--show", "-n", min=0, metavar="N", help="How many records to show.")] = 5,
    whole: Annotated[bool, typer.Option("--all", help="Read to the end, to count and check every record.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    *,
    flags: FileFlags,
) -> None:
    """Show what is in files, and the spec that their queue would get. It needs no server."""
    options = file_options(flags)
    from batchfeed.cli.files.inspection import run_inspect

    run_inspect(files or ["-"], options, shown, whole, as_json)
