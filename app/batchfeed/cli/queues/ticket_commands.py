"""The commands for a paced queue's tickets: `tickets` and `discard`."""

from typing import Annotated

import typer

from batchfeed.cli.connection import ServerFlags
from batchfeed.cli.queues.remote import ContainerOption, JsonOption, NameArgument, Remote
from batchfeed.cli.terminal import console, json_line


def tickets(
    name: NameArgument, container: ContainerOption = None, as_json: JsonOption = False, *, server: ServerFlags
) -> None:
    """List the open tickets of a paced queue, oldest first."""
    from batchfeed.cli.queues import views

    listed = Remote(server, container).queue(name).tickets()
    if as_json:
        for ticket in listed:
            print(json_line(ticket.model_dump(mode="json")))
    else:
        console().print(*views.tickets(listed, len(listed)) if listed else ["no ticket is open"])


def discard(
    name: NameArgument,
    key: Annotated[str, typer.Argument(metavar="KEY", help="As `tickets` or a wait names it.")],
    container: ContainerOption = None,
    as_json: JsonOption = False,
    *,
    server: ServerFlags,
) -> None:
    """Refund an open ticket, so that no update waits for it."""
    refunded = Remote(server, container).queue(name).discard(key)
    in_words = f"refunded ticket {key}" if refunded else f"ticket {key} had ended already, so nothing was refunded"
    print(json_line({"key": key, "refunded": refunded}) if as_json else in_words)
