"""The `serve` command."""

import os
import re
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from batchfeed.cli.logs import LogFormat, LogFormatOption, LogLevel, LogLevelOption, start_logging
from batchfeed.cli.sizes import parse_size

# Kubernetes and Docker's links set BATCHFEED_PORT to the address of a service named batchfeed. That is not a setting.
_PORT_IS_A_LINK = re.fullmatch(r"(tcp|udp|sctp)://.+:\d+", os.environ.get("BATCHFEED_PORT", ""))
_PORT_VARIABLE = None if _PORT_IS_A_LINK else "BATCHFEED_PORT"

_HELP = {
    "HOST": "The address to listen on.",
    "DATA_DIR": "Where durable queues live. Default: one for this port in your state folder.",
    "STORE": "Keep all state in Valkey or Valkey Cluster, as in valkey://HOST:6379, to share it between servers.",
    "MAX_MEMORY": "For all queues together, such as 4GiB. Default: half of what the machine or cgroup allows.",
    "MAX_DISK": "For all durable queues together, such as 500GB. Default: half of what is free for them at the start.",
    "ALLOW_ANONYMOUS": "Listen beyond loopback with no token.",
    "ALLOW_HOST": "A further name by which a server with no token is reached, such as its proxy's. May be repeated.",
    "TOKEN_FILE": "A TOML file of tokens, each with its roles and containers. SIGHUP reads it again.",
    "TLS_CERT": "Serve https with this PEM chain. SIGHUP reads it again.",
    "TLS_KEY": "Its PEM key, if that is a file of its own.",
    "DATA_ROOT": "The folder, or a URL, below which readers and sources may read. Repeat it for URLs. Default: none.",
    "KEEP_ALIVE": "How long an idle connection stays open. Keep it above your load balancer's. Default: 650.",
    "LIMIT": "Change a limit, as in body_bytes=64MiB. May be repeated. `--limit help` lists them.",
}


def _setting(name: str, *flags: str, **more: Any) -> Any:
    """An option that can also be given as the environment variable BATCHFEED_`name`."""
    return typer.Option(*flags, envvar=f"BATCHFEED_{name}", help=_HELP[name], **more)


def serve(
    host: Annotated[str, _setting("HOST")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar=_PORT_VARIABLE, min=0, max=65535, help="0 picks a free one.")] = 8750,
    data_dir: Annotated[Path | None, _setting("DATA_DIR")] = None,
    store: Annotated[str | None, _setting("STORE", metavar="URL")] = None,
    max_memory: Annotated[int | None, _setting("MAX_MEMORY", parser=parse_size, metavar="SIZE")] = None,
    max_disk: Annotated[int | None, _setting("MAX_DISK", parser=parse_size, metavar="SIZE")] = None,
    allow_anonymous: Annotated[bool, _setting("ALLOW_ANONYMOUS", "--allow-anonymous")] = False,
    allow_host: Annotated[list[str] | None, _setting("ALLOW_HOST", metavar="NAME")] = None,
    token_file: Annotated[Path | None, _setting("TOKEN_FILE", metavar="FILE", readable=False)] = None,
    tls_cert: Annotated[Path | None, _setting("TLS_CERT", metavar="FILE")] = None,
    tls_key: Annotated[Path | None, _setting("TLS_KEY", metavar="FILE")] = None,
    data_root: Annotated[list[str] | None, _setting("DATA_ROOT", metavar="FOLDER|URL")] = None,
    keep_alive: Annotated[int | None, _setting("KEEP_ALIVE", min=1, max=86_400, metavar="SECONDS")] = None,
    limit: Annotated[list[str] | None, _setting("LIMIT", metavar="NAME=VALUE")] = None,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.info,
) -> None:
    """Run the server.

    If BATCHFEED_TOKEN is set, every caller must send that token.
    """
    from batchfeed.schema.limits import Limits

    if limit == ["help"]:
        for name, field in Limits.model_fields.items():
            print(f"{f'{name}={field.default}':32}{field.description}")
        return

    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the server has started, and handles it.

    from batchfeed.ingest.urls.names import is_url
    from batchfeed.server.run import KEEP_ALIVE_SECONDS, Server, Settings

    start_logging(log_format, log_level)
    # Typer splits the variable at spaces, which a folder's name may have. It has one root on each line.
    variable = os.environ.get("BATCHFEED_DATA_ROOT", "")
    roots = variable.splitlines() if data_root == variable.split() else data_root or []
    folders = [Path(root) for root in roots if root and not is_url(root)]
    settings = Settings(
        host=host,
        port=port,
        data_dir=data_dir,
        max_memory=max_memory,
        max_disk=max_disk,
        allow_anonymous=allow_anonymous,
        allow_hosts=allow_host or (),
        token=os.environ.get("BATCHFEED_TOKEN"),
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        data_root=folders[-1] if folders else None,
        data_urls=list(filter(is_url, roots)),
        store=store,
        keep_alive=keep_alive or KEEP_ALIVE_SECONDS,
        limits=Limits.from_settings(limit or ()),
    )
    Server(settings).run()
