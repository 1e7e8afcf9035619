"""The `batchfeed` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import batchfeed
from batchfeed.errors import BatchfeedError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if size := TypeAdapter(ByteSize).validate_python(text):
            return int(size)
    except ValidationError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size above 0, such as 500MB or 4GiB")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"batchfeed {batchfeed.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Shared queues that turn variable-length records into shuffled, padded batches."""


@app.command()
def serve(
    host: Annotated[str, typer.Option(envvar="BATCHFEED_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="BATCHFEED_PORT", min=0, max=65535, help="0 picks a free one.")] = 8750,
    data_dir: Annotated[
        Path | None,
        typer.Option(envvar="BATCHFEED_DATA_DIR", help="Where durable queues live. Default: your state folder."),
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            envvar="BATCHFEED_MAX_MEMORY",
            parser=_size,
            metavar="SIZE",
            help="For all queues together, such as 4GiB. Default: half of what the machine or cgroup allows.",
        ),
    ] = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous",
            envvar="BATCHFEED_ALLOW_ANONYMOUS",
            help="Listen beyond loopback, although callers are not authenticated.",
        ),
    ] = False,
) -> None:
    """Run the server."""
    from batchfeed.server.run import Server, Settings

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    Server(Settings(host, port, data_dir, max_memory, allow_anonymous)).run()


@app.command()
def demo(
    records: Annotated[int, typer.Option(envvar="BATCHFEED_RECORDS", min=1, help="How many to send.")] = 1_000_000,
) -> None:
    """Run a server, two producers and two trainers, and check that every record arrives once."""
    from batchfeed.cli.demo import run_demo

    run_demo(records)


def main() -> None:
    try:
        app(prog_name="batchfeed")
    except BatchfeedError as error:
        sys.exit(f"batchfeed: {error}")
