"""The `serve` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if size := TypeAdapter(ByteSize).validate_python(text):
            return int(size)
    except ValidationError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size above 0, such as 500MB or 4GiB")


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
