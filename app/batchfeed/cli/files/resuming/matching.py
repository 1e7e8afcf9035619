"""Decides whether a load goes on from an earlier one, begins anew, or is refused.

A load repeats an unfinished one if it begins with the same records, or has a file from which that one has stored some.
It must then go on from that one, which it can only if the files begin with all the records that were stored.
"""

import random
from typing import NamedTuple

from batchfeed.cli.files.reports import print_notes
from batchfeed.cli.files.resuming.checkpoints import Checkpoint, Command, State
from batchfeed.cli.files.resuming.fingerprints import HEAD_RECORDS, FingerprintedStream
from batchfeed.cli.files.resuming.producer import LoadProducer, abandon, named_producers
from batchfeed.client.context import QueueContext
from batchfeed.engine.monitoring.words import counted
from batchfeed.errors import InvalidArgument, SpecMismatch
from batchfeed.protocol import LOAD_PREFIX, fresh_id

# A queue never forgets a producer, so the names of finished loads are reused. That begins once there are this many,
# so that two loads which start together are unlikely to pick the same name.
SPARE_NAMES = 1000
_FROM_START = "pass --from-start to give it up and load all of these"


class _EarlierLoad(NamedTuple):
    name: str
    checkpoint: Checkpoint
    stored: int

    @property
    def producer(self) -> str | None:
        """What it was given as `--producer`."""
        return None if self.name.startswith(LOAD_PREFIX) else self.name


def start_load(context: QueueContext, stream: FingerprintedStream, name: str | None, from_start: bool) -> LoadProducer:
    """All is checked before a name is claimed, so that a wrong command does not stop a running load."""
    loads, command = _loads(context), Command.of(stream.files, stream.options)
    # Named producers are independent of each other, so that the same files can be loaded twice on purpose.
    unfinished = [each for each in loads if each.checkpoint.state != State.DONE and not (name and each.producer)]
    paths = set(stream.paths.values())

    def may_take_over(saved: Checkpoint) -> bool:
        """A killed load looks like a running one, and only the same command may end that."""
        return saved.state == State.STOPPED or any(map(bytes.__eq__, saved.command, command))

    def begins_alike(saved: Checkpoint, stored: int) -> bool:
        """Only the head is compared, since a pipe cannot be read again and what is read ahead stays in memory."""
        if stream.peek_prefix(1).digest != saved.first:
            return False
        if stored >= HEAD_RECORDS:
            return stream.peek_prefix(HEAD_RECORDS).digest == saved.head
        return may_take_over(saved) and _begins_with(stream, saved, stored)

    alike = [each for each in unfinished if begins_alike(each.checkpoint, each.stored)]
    repeated = [each for each in unfinished if each in alike or (each.stored and paths & {*each.checkpoint.paths})]
    resumable = [each for each in alike if each.producer == name and may_take_over(each.checkpoint) and not from_start]
    for earlier in repeated:
        if from_start:
            abandon(context, earlier.name, earlier.checkpoint)
        elif earlier.stored and earlier not in resumable:
            raise _would_repeat(earlier)
    if resumable:
        latest = max(resumable, key=lambda each: (each.checkpoint.command.names == command.names, each.stored))
        return _resume(context, stream, latest.name, latest)
    if name is not None:
        own = next((each for each in loads if each.name == name), None)
        if from_start and not repeated:
            raise InvalidArgument("a named producer cannot go back; leave out --from-start, and use another name")
        return _resume(context, stream, name, own)
    if not from_start and any(may_take_over(each.checkpoint) for each in unfinished):
        print_notes(["an unfinished load into this queue has other records, so this one begins with its first"])
    spare = [each for each in loads if each.checkpoint.state == State.DONE and not each.producer]
    if len(spare) < SPARE_NAMES:
        return LoadProducer(context, stream, fresh_id(LOAD_PREFIX), 0)
    reused = random.choice(spare)
    return LoadProducer(context, stream, reused.name, reused.checkpoint.base + reused.stored)


def _resume(context: QueueContext, stream: FingerprintedStream, name: str, seen: _EarlierLoad | None) -> LoadProducer:
    if seen and not _skip_stored(stream, seen.checkpoint, seen.stored):
        raise _mismatch(stream, name, seen.stored)
    producer = LoadProducer(context, stream, name, seen.checkpoint.base if seen else 0)
    checkpoint, stored = producer.take_over()  # A load that was still running has stored more since.
    if not _skip_stored(stream, checkpoint, stored):
        raise _mismatch(stream, name, stored)
    return producer


def is_unfinished_by_its_creator(context: QueueContext) -> bool:
    """Whether the load that inferred the queue has yet to finish. A run that may go on from it keeps to its rules."""
    return any(each.checkpoint.inferred and each.checkpoint.state != State.DONE for each in _loads(context))


def _loads(context: QueueContext) -> list[_EarlierLoad]:
    saved = ((each, Checkpoint.read(each.writer)) for each in named_producers(context))
    return [_EarlierLoad(each.id, found, each.next_offset - found.base) for each, found in saved if found]


def _begins_with(stream: FingerprintedStream, saved: Checkpoint, stored: int) -> bool:
    """A load that has stored nothing is recognised by the run that it was sending."""
    prefix = saved.before if 0 < stored == saved.before.records else saved.after
    return stream.peek_prefix(prefix.records) == prefix


def _skip_stored(stream: FingerprintedStream, saved: Checkpoint | None, stored: int) -> bool:
    """Skip the stored records, and say whether the files match them. With no checkpoint, only the count is checked."""
    if saved is not None and stored and stream.position.records <= saved.after.records:
        stream.skip_to(min(stored, saved.after.records))
        if not _begins_with(stream, saved, stored):
            return False
    stream.skip_to(stored)
    if saved is None and stored and stream.reading.departures:
        raise SpecMismatch(
            f"this producer has stored {counted(stored, 'record')} with no checksum, and "
            f"{min(stream.reading.departures)}. Going on could skip or repeat records; to read it by the new rules, "
            "delete the queue and load again"
        )
    return stream.position.records == stored


def _would_repeat(earlier: _EarlierLoad) -> SpecMismatch:
    named = f"with --producer {earlier.name}" if earlier.producer else "with no --producer"
    running = ", which may still be running," if earlier.checkpoint.state == State.RUNNING else ""
    return SpecMismatch(
        f"an unfinished load{running} has stored {counted(earlier.stored, 'record')}, which these files may repeat; "
        f"to go on, give it the files and options that it had, {named}, or {_FROM_START}"
    )


def _mismatch(stream: FingerprintedStream, name: str, stored: int) -> SpecMismatch:
    is_unnamed = name.startswith(LOAD_PREFIX)
    owner = "an unfinished load like this one" if is_unnamed else f"producer {name!r}"
    failure = f" ({stream.failure})" if stream.failure else ""
    return SpecMismatch(
        f"{owner} has stored {counted(stored, 'record')}, and these files and options do not begin with the "
        f"same{failure}; give it the files and options that it had, or "
        + (_FROM_START if is_unnamed else "use another name to load these")
    )
