"""The `serve` command."""

import os
import re
import signal
from pathlib import Path
from typing import Annotated

import typer

from batchfeed.cli.logs import LogFormat, LogFormatOption, LogLevel, LogLevelOption, start_logging
from batchfeed.cli.sizes import parse_size

# Kubernetes and Docker's links set BATCHFEED_PORT to the address of a service named batchfeed. That is not a setting.
_PORT_IS_A_LINK = re.fullmatch(r"(tcp|udp|sctp)://.+:\d+", os.environ.get("BATCHFEED_PORT", ""))


def serve(
    host: Annotated[str, typer.Option(envvar="BATCHFEED_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            envvar=None if _PORT_IS_A_LINK else "BATCHFEED_PORT", min=0, max=65535, help="0 picks a free one."
        ),
    ] = 8750,
    data_dir: Annotated[
        Path | None,
        typer.Option(envvar="BATCHFEED_DATA_DIR", help="Where durable queues live. Default: your state folder."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            envvar="BATCHFEED_STORE",
            metavar="URL",
            help="Keep all state in Valkey or Valkey Cluster, as in valkey://HOST:6379, to share it between servers.",
        ),
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            envvar="BATCHFEED_MAX_MEMORY",
            parser=parse_size,
            metavar="SIZE",
            help="For all queues together, such as 4GiB. Default: half of what the machine or cgroup allows.",
        ),
    ] = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous",
            envvar="BATCHFEED_ALLOW_ANONYMOUS",
            help="Listen beyond loopback with no token.",
        ),
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="BATCHFEED_ALLOW_HOST",
            metavar="NAME",
            help="A further name by which a server with no token is reached, such as its proxy's. May be repeated.",
        ),
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(
            envvar="BATCHFEED_TOKEN_FILE",
            metavar="FILE",
            readable=False,
            help="A TOML file of tokens, each with its roles and containers. SIGHUP reads it again.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            envvar="BATCHFEED_TLS_CERT", metavar="FILE", help="Serve https with this PEM chain. SIGHUP reads it again."
        ),
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(envvar="BATCHFEED_TLS_KEY", metavar="FILE", help="Its PEM key, if that is a file of its own."),
    ] = None,
    data_root: Annotated[
        Path | None,
        typer.Option(
            envvar="BATCHFEED_DATA_ROOT",
            help="The folder below which readers and sources may read files. Default: none.",
        ),
    ] = None,
    keep_alive: Annotated[
        int | None,
        typer.Option(
            envvar="BATCHFEED_KEEP_ALIVE",
            min=1,
            max=86_400,
            metavar="SECONDS",
            help="How long an idle connection stays open. Keep it above your load balancer's. Default: 650.",
        ),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            envvar="BATCHFEED_LIMIT",
            metavar="NAME=VALUE",
            help="Change a limit, as in body_bytes=64MiB. May be repeated. `--limit help` lists them.",
        ),
    ] = None,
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

    from batchfeed.server.run import KEEP_ALIVE_SECONDS, Server, Settings

    start_logging(log_format, log_level)
    settings = Settings(
        host=host,
        port=port,
        data_dir=data_dir,
        max_memory=max_memory,
        allow_anonymous=allow_anonymous,
        allow_hosts=allow_host or (),
        token=os.environ.get("BATCHFEED_TOKEN"),
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        data_root=data_root,
        store=store,
        keep_alive=keep_alive or KEEP_ALIVE_SECONDS,
        limits=Limits.from_settings(limit or ()),
    )
    Server(settings).run()
