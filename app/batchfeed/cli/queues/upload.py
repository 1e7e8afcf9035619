"""`batchfeed put`: lines of JSON go into a queue in order. Any error names the first line that did not go in."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from batchfeed.client.queues import Queue
from batchfeed.errors import BatchfeedError, InvalidArgument, TooLarge

_READ_BYTES = 2**20


class _Line(NamedTuple):
    number: int
    text: bytes


def _chunks(file: Any, first: int) -> Iterator[list[_Line]]:
    """The whole lines of each read, so that a slow writer's records do not wait for later ones."""
    number, partial = 1, bytearray()
    while (data := file.read1(_READ_BYTES)) or partial:
        whole, newline, rest = (data or b"\n").rpartition(b"\n")
        if newline:
            texts = bytes(partial + whole).split(b"\n")
            yield [_Line(at, text) for at, text in enumerate(texts, number) if at >= first and text.strip()]
            number, partial = number + len(texts), bytearray()
        partial += rest


def _parse(line: _Line) -> Any:
    try:
        return json.loads(line.text.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"not valid JSON: {error}") from None


class Upload:
    def __init__(self, queue: Queue, timeout: float | None, rejects: BinaryIO | None) -> None:
        self.accepted = self.rejected = 0
        self._queue, self._timeout, self._rejects = queue, timeout, rejects

    def send(self, file: BinaryIO, from_line: int) -> None:
        for lines in _chunks(file, from_line):
            self._send(lines)

    def _send(self, lines: list[_Line]) -> None:
        if not lines:
            return
        try:
            self.accepted += self._queue.enqueue_many(list(map(_parse, lines)), timeout=self._timeout)
        except KeyboardInterrupt:
            raise self._stopped("interrupted", lines, certain=False) from None
        except BatchfeedError as error:
            self.accepted += error.accepted or 0
            lines = lines[error.accepted or 0 :]
            if not isinstance(error, InvalidArgument | TooLarge):
                raise self._stopped(str(error), lines, certain=error.accepted is not None) from None
            if len(lines) == 1:
                self._reject(lines[0], error)
            else:  # One bad record makes the queue refuse them all, so find it by bisection.
                self._send(lines[: len(lines) // 2])
                self._send(lines[len(lines) // 2 :])

    def _reject(self, line: _Line, error: BatchfeedError) -> None:
        cause = f"line {line.number}: " + re.sub("^record 0[,:] ", "", str(error))
        if self._rejects is None:
            raise self._stopped(cause, [line], certain=True) from None
        try:
            self._rejects.write(line.text + b"\n")
            self._rejects.flush()
        except OSError as failure:
            raise self._stopped(f"--rejects cannot be written: {failure.strerror}", [line], certain=True) from None
        self.rejected += 1

    def _stopped(self, cause: str, unsent: list[_Line], *, certain: bool) -> BatchfeedError:
        doubt = "" if certain or not unsent else f", though lines up to {unsent[-1].number} may have gone in too"
        advice = f"; to go on, use --from-line {unsent[0].number}" if unsent else ""
        return BatchfeedError(f"{cause}. Records added: {self.accepted:,}{advice}{doubt}")
