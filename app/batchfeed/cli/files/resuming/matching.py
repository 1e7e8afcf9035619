"""Finds the earlier load, if any, to resume. The files must begin with all the records that it stored."""

import random
from typing import NamedTuple

from batchfeed.cli.files.reports import counted, print_notes
from batchfeed.cli.files.resuming.checkpoints import Checkpoint, Command, State
from batchfeed.cli.files.resuming.fingerprints import HEAD_RECORDS, FingerprintedStream
from batchfeed.cli.files.resuming.producer import LoadProducer, abandon, named_producers
from batchfeed.client.context import QueueContext
from batchfeed.errors import SpecMismatch
from batchfeed.protocol import LOAD_PREFIX, fresh_id

# A queue never forgets a producer, so the names of finished loads are reused. That begins once there are this many,
# so that two loads which start together are unlikely to pick the same name.
SPARE_NAMES = 1000


class _EarlierLoad(NamedTuple):
    name: str
    checkpoint: Checkpoint
    stored: int


def resume_named(context: QueueContext, stream: FingerprintedStream, name: str) -> LoadProducer:
    """The files are checked before the name is claimed, so that a wrong command does not stop a running load."""
    owner, advice = f"producer {name!r}", "use another name to load these"
    for earlier in _loads(context):
        if earlier.name == name and not _skip_stored(stream, earlier.checkpoint, earlier.stored):
            raise _mismatch(stream, owner, earlier.stored, advice)
    producer = LoadProducer(context, stream, name, 0)
    checkpoint, stored = producer.take_over()
    if not _skip_stored(stream, checkpoint, stored):
        raise _mismatch(stream, owner, stored, advice)
    return producer


def resume_unnamed(context: QueueContext, stream: FingerprintedStream, from_start: bool) -> LoadProducer:
    loads = [each for each in _loads(context) if each.name.startswith(LOAD_PREFIX)]
    unfinished = [each for each in loads if each.checkpoint.state != State.DONE]
    command, are_files = Command.of(stream.files, stream.options), stream.files.nbytes is not None
    first = stream.peek_prefix(1).digest if unfinished else b""

    def has_same_paths(earlier: _EarlierLoad) -> bool:
        return are_files and earlier.checkpoint.command.paths == command.paths

    def has_same_names(earlier: _EarlierLoad) -> bool:
        return earlier.checkpoint.command.names == command.names

    def may_be_this(earlier: _EarlierLoad) -> bool:
        """A load that may still be running is left alone by a different command, even if their records begin alike."""
        saved = earlier.checkpoint
        is_free = saved.state == State.STOPPED or has_same_names(earlier) or saved.command.sizes == command.sizes
        return has_same_paths(earlier) or (is_free and saved.first == first)

    def begins_alike(earlier: _EarlierLoad) -> bool:
        """Only the head is compared, since a pipe cannot be read again and what is read ahead stays in memory."""
        if earlier.stored >= HEAD_RECORDS:
            return stream.peek_prefix(HEAD_RECORDS).digest == earlier.checkpoint.head
        return _begins_with(stream, earlier.checkpoint, earlier.stored)

    changed = None
    candidates = filter(may_be_this, unfinished)
    for earlier in sorted(candidates, key=lambda each: (has_same_names(each), each.stored), reverse=True):
        if from_start:
            abandon(context, earlier.name, earlier.checkpoint)
        elif begins_alike(earlier):
            return _resume(context, stream, earlier)
        elif earlier.stored and are_files and has_same_names(earlier):
            changed = changed or earlier
    if changed:
        raise _changed(stream, changed.stored)
    if not from_start and any(each.checkpoint.state == State.STOPPED or has_same_names(each) for each in unfinished):
        print_notes(["an unfinished load into this queue has other records, so this one begins with its first"])
    spare = [each for each in loads if each.checkpoint.state == State.DONE]
    if len(spare) < SPARE_NAMES:
        return LoadProducer(context, stream, fresh_id(LOAD_PREFIX), 0)
    name, saved, stored = random.choice(spare)
    return LoadProducer(context, stream, name, saved.base + stored)


def _resume(context: QueueContext, stream: FingerprintedStream, earlier: _EarlierLoad) -> LoadProducer:
    if not _skip_stored(stream, earlier.checkpoint, earlier.stored):
        raise _changed(stream, earlier.stored)
    producer = LoadProducer(context, stream, earlier.name, earlier.checkpoint.base)
    checkpoint, stored = producer.take_over()  # A load that was still running has stored more since.
    if not _skip_stored(stream, checkpoint, stored):
        raise _changed(stream, stored)
    return producer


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
    return stream.position.records == stored


def _changed(stream: FingerprintedStream, stored: int) -> SpecMismatch:
    return _mismatch(stream, "an unfinished load like this one", stored, "pass --from-start to load all of these too")


def _mismatch(stream: FingerprintedStream, owner: str, stored: int, advice: str) -> SpecMismatch:
    failure = f" ({stream.failure})" if stream.failure else ""
    return SpecMismatch(
        f"{owner} has stored {counted(stored, 'record')}, and these files and options do not begin with the "
        f"same{failure}; give it the files and options that it had, or {advice}"
    )
