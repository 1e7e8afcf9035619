"""The server's log: one line for each event, for people or as JSON. No text in it can forge a line."""

import logging
import traceback
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer

from batchfeed.cli.terminal import json_line, safe


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    info = "info"
    warning = "warning"
    error = "error"


LogFormatOption = Annotated[LogFormat, typer.Option(envvar="BATCHFEED_LOG_FORMAT", help="How the log is written.")]
LogLevelOption = Annotated[LogLevel, typer.Option(envvar="BATCHFEED_LOG_LEVEL", help="The least that is logged.")]


def _traceback(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    return "".join(traceback.format_exception(error)).rstrip() if error else ""


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {safe(record.getMessage().strip())}"
        return "\n    ".join([line, *map(safe, _traceback(record).splitlines())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
        }
        return json_line(event | {"traceback": text} if (text := _traceback(record)) else event)


def start_logging(log_format: LogFormat = LogFormat.text, level: LogLevel = LogLevel.info) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == LogFormat.json else _Text())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
