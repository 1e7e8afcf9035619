"""What the queue commands share: their options, and their calls to the server."""

from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from batchfeed.cli.connection import ServerFlags
from batchfeed.errors import InvalidArgument

if TYPE_CHECKING:
    from batchfeed.client.queues import Queue
    from batchfeed.client.reading import Readable
    from batchfeed.schema.activity import Preview, QueueStatus, ServerStatus
    from batchfeed.schema.base import Document

Answer = TypeVar("Answer", bound="Document")

NameArgument = Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")]
ContainerOption = Annotated[
    str | None,
    typer.Option("--container", envvar="BATCHFEED_CONTAINER", metavar="NAME", help="The queue's. Default: default."),
]
AnyContainerOption = Annotated[
    str | None,
    typer.Option("--container", envvar="BATCHFEED_CONTAINER", metavar="NAME", help="Only this one. Default: all."),
]
DurableOption = Annotated[
    bool | None,
    typer.Option(
        "--durable/--no-durable",
        help="--no-durable makes a scratch queue, which is faster and ends with its server. Default: durable.",
        show_default=False,
    ),
]
SubscriptionOption = Annotated[
    str | None, typer.Option("--subscription", metavar="NAME", help="Go through this subscription of the queue.")
]
SubscriptionsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--subscription",
        metavar="NAME",
        help="A subscription that the queue starts with. Each gets every record. Repeatable.",
    ),
]
KeepOption = Annotated[bool, typer.Option("--keep", help="Records stay until the queue is deleted, to be read again.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


class Remote:
    """Calls are not retried, since someone is waiting at the prompt."""

    def __init__(self, server: ServerFlags, container: str | None) -> None:
        from batchfeed.schema.base import check_container

        self.container = check_container(container) if container else None
        self.client = server.connect(retry_for=0)
        self._server = server

    def queue(self, name: str) -> "Queue":
        return self.client.queue(name, container=self.container)

    def retrying_queue(self, name: str) -> "Queue":
        """A queue whose calls are retried, so that a long transfer outlasts a restart of the server."""
        self.queue(name)  # A server that is down from the start is still reported at once.
        return self._server.connect().queue(name, container=self.container)

    def overview(self, match: str, limit: int) -> "ServerStatus":
        from batchfeed.schema.activity import ServerStatus
        from batchfeed.schema.base import printable

        return self._read(ServerStatus, "/v1/status", match=printable(match), limit=limit)

    def details(self, name: str, subscription: str | None) -> "QueueStatus":
        from batchfeed.schema.activity import QueueStatus

        return self._read(QueueStatus, _route(name, "status"), **_query_for(subscription))

    def preview(self, name: str, subscription: str | None, count: int) -> "Preview":
        from batchfeed.schema.activity import Preview

        return self._read(Preview, _route(name, "preview"), n=count, **_query_for(subscription))

    def _read(self, model: type[Answer], path: str, **query: object) -> Answer:
        from batchfeed.client.runtime import run_blocking

        return run_blocking(self.client._server.call_for(model, "GET", path, query | {"container": self.container}))


def through(queue: "Queue", subscription: str | None) -> "Readable":
    return queue if subscription is None else queue.subscription(subscription)


def parse_epochs(text: str) -> int | None:
    """None is for ever."""
    if text != "forever" and not (text.isdecimal() and len(text) < 19 and int(text)):
        raise InvalidArgument(f"--epochs takes a number above 0, or forever; not {text!r}")
    return None if text == "forever" else int(text)


def _query_for(subscription: str | None) -> dict[str, str]:
    from batchfeed.schema.base import check_name

    return {} if subscription is None else {"subscription": check_name(subscription, "subscription")}


def _route(name: str, ending: str) -> str:
    from batchfeed.schema.base import check_name

    return f"/v1/queues/{check_name(name)}/{ending}"
