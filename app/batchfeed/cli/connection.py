"""How commands reach a server. The token comes only from BATCHFEED_TOKEN, since flags show in the process list."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from batchfeed.client.clients import Client

UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="BATCHFEED_URL",
        metavar="URL",
        help="The server. Default: http://127.0.0.1:8750. Its token, if it has one, is read from BATCHFEED_TOKEN.",
    ),
]
CaFileOption = Annotated[
    Path | None,
    typer.Option(
        "--ca-file",
        envvar="BATCHFEED_CA_FILE",
        metavar="FILE",
        help="Trust these PEM certificates for an https URL, in place of the system's.",
    ),
]


def connect(url: str | None, ca_file: Path | None, retry_for: float | None = None) -> "Client":
    from batchfeed.client.clients import Client

    return Client(url, ca_file=ca_file, retry_for=retry_for)
