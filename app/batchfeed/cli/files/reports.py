"""What `load` and `inspect` print about the files that they read."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from rich import progress as bars

from batchfeed.cli import terminal
from batchfeed.engine.monitoring.words import counted
from batchfeed.errors import BatchfeedError
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import Progress


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {terminal.safe(note)}", file=sys.stderr)


def print_components(spec: QueueSpec, lengths: Mapping[str, tuple[int, int]]) -> None:
    width = max(len(component.name) for component in spec.components)
    for component in spec.components:
        shape = "any" if component.shape is None else list(component.shape)
        span = "  lengths {} to {}".format(*lengths[component.name]) if component.name in lengths else ""
        print(f"  {terminal.safe(component.name):{width}}  {component.dtype:7}  {shape}{span}", flush=True)


def skip_summary(progress: Progress) -> str | None:
    parts = [counted(progress.skipped, "record")] if progress.skipped else []
    if progress.skipped_files:
        parts.append(f"the rest of {counted(progress.skipped_files, 'damaged file')}")
    return f"Skipped {' and '.join(parts)}. The first: {terminal.safe(progress.first_skipped)}" if parts else None


@contextmanager
def with_error_codes() -> Iterator[None]:
    """A script can tell damage from a wrong option by the code in front of the message."""
    try:
        yield
    except BatchfeedError as error:
        code = "" if error.code == "invalid_argument" else f"{error.code}: "
        raise type(error)(code + str(error), **error.details) from None


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[..., None]]:
    """The bar is shown only on a terminal. It is given the bytes that have been read, and what to say."""
    console = terminal.console(stderr=True)
    columns = (bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TextColumn("{task.description}"))
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda nbytes, text="surveying": bar.update(task, completed=nbytes, description=text)
