"""How commands reach a server. The token comes only from BATCHFEED_TOKEN, since flags show in the process list."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from batchfeed.client.clients import Client

_URL_HELP = "The server. Default: http://127.0.0.1:8750. Its token, if it has one, is read from BATCHFEED_TOKEN."
_CA_FILE_HELP = "Trust these PEM certificates for an https URL, in place of the system's."


@dataclass(frozen=True)
class ServerFlags:
    url: Annotated[str | None, typer.Option("--url", envvar="BATCHFEED_URL", metavar="URL", help=_URL_HELP)] = None
    ca_file: Annotated[Path | None, typer.Option(envvar="BATCHFEED_CA_FILE", metavar="FILE", help=_CA_FILE_HELP)] = None

    def connect(self, retry_for: float | None = None) -> "Client":
        from batchfeed.client.clients import Client

        return Client(self.url, ca_file=self.ca_file, retry_for=retry_for)
