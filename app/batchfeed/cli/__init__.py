"""The `batchfeed` command. Each subcommand imports what it needs only when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

import batchfeed
from batchfeed.cli.files import commands
from batchfeed.cli.option_groups import expand_groups
from batchfeed.cli.queues import (
    admin_commands,
    mix_commands,
    status_commands,
    subscription_commands,
    ticket_commands,
    transfer_commands,
)
from batchfeed.cli.serve import serve
from batchfeed.cli.terminal import replace_closed_streams, safe, set_stdout_encoding
from batchfeed.errors import BatchfeedError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        from batchfeed.kernels.dispatch import compiled

        print(f"batchfeed {batchfeed.__version__} ({'NumPy' if compiled is None else 'compiled'} kernels)")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version, and which kernels run.")
    ] = False,
) -> None:
    """Shared queues that turn variable-length records into shuffled, padded batches."""


for _command in (
    serve,
    admin_commands.create,
    status_commands.ls,
    status_commands.show,
    status_commands.peek,
    commands.load,
    commands.inspect,
    transfer_commands.put,
    transfer_commands.get,
    subscription_commands.subscribe,
    subscription_commands.unsubscribe,
    ticket_commands.tickets,
    ticket_commands.discard,
    admin_commands.close,
    admin_commands.rm,
    status_commands.top,
):
    app.command()(expand_groups(_command))
app.add_typer(mix_commands.app, name="mix")


@app.command()
def demo(
    records: Annotated[int, typer.Option(envvar="BATCHFEED_RECORDS", min=1, help="How many to send.")] = 1_000_000,
) -> None:
    """Run a server, two producers and two trainers.

    It checks that every record arrives once.
    """
    from batchfeed.cli.demo import run_demo

    run_demo(records)


def main() -> None:
    replace_closed_streams()
    set_stdout_encoding()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="batchfeed", standalone_mode=False))
    except BatchfeedError as error:
        sys.exit(f"batchfeed: {safe(error)}")
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "batchfeed")
        print(f"batchfeed: {safe(error.format_message())} (see `{command} --help`)", file=sys.stderr)
        sys.exit(error.exit_code)
