"""The producer as which a load sends its records, and keeps its checkpoint."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from batchfeed.cli.files.resuming.checkpoints import Checkpoint, Command, State
from batchfeed.cli.files.resuming.fingerprints import FingerprintedStream, Mark, Run
from batchfeed.client.context import QueueContext
from batchfeed.client.producing.sender import Producer, Sender
from batchfeed.client.retry import POLL_SECONDS, Deadline
from batchfeed.client.runtime import run_blocking
from batchfeed.errors import BatchfeedError, NotFound, OffsetGap
from batchfeed.ingest.numbering import numbered_after
from batchfeed.protocol import ProducerOffset, Wait
from batchfeed.records.convert import from_records
from batchfeed.schema.status import ProducerInfo

_STOP_SECONDS = 5.0

Result = TypeVar("Result")


class LoadProducer:
    """`base` is the producer's offset at the load's first record. Records are counted from there."""

    def __init__(self, context: QueueContext, stream: FingerprintedStream, name: str, base: int) -> None:
        self.start = 0  # The records that earlier runs of the load have stored.
        self.count_is_known = True
        self._context, self._stream, self._base = context, stream, base
        self._command = Command.of(stream.files, stream.options)
        self._owner = secrets.token_bytes(8)
        self._lane = Producer(name, base)
        self._run: Run | None = None

    @property
    def loaded(self) -> int:
        """Unless `count_is_known`, the queue may have more."""
        return self._stored - self.start

    @property
    def _stored(self) -> int:
        return self._lane.offset - self._base

    def take_over(self) -> tuple[Checkpoint | None, int]:
        """Refuse the earlier writer's requests from now on. Gives its checkpoint, and how many records it stored."""
        earlier = self._checkpoint()
        key = self._owner.hex() if earlier is None else earlier._replace(owner=self._owner).key
        self._lane.offset = self._claim(key)
        self.start = self._stored
        return earlier, self.start

    def send(self, run: Run) -> None:
        self._save(State.RUNNING, run.start.mark, run.end.mark)
        self._run, self.count_is_known = run, False
        with numbered_after(self._stored):
            run_blocking(Sender(self._context, self._lane, run.records).send(Deadline(None)))
        self.count_is_known = True

    def stop(self) -> None:
        """Refuse this load's request that may be on its way, so that the count is final, and say where it stopped."""
        deadline = Deadline(_STOP_SECONDS)
        with suppress(BatchfeedError):
            if (saved := self._checkpoint(deadline)) is None or saved.owner != self._owner:
                return
            saved = saved._replace(state=State.STOPPED)
            self._lane.offset = self._claim(saved.key, deadline)
            self.count_is_known = True
            if not self._stored:
                saved = saved._replace(state=State.DONE)
            elif self._run and saved.before.records < self._stored < saved.after.records:
                saved = saved._replace(before=self._run.up_to(self._stored).mark)
            self._claim(saved.key, deadline)

    def finish(self) -> None:
        name = self._lane.id
        self._call(lambda: self._context.backend.finish_producer(name))

    def mark_done(self) -> None:
        if self._lane.writer is not None:
            with suppress(OffsetGap, NotFound):  # Another load has taken over, or a trainer has deleted the queue.
                self._save(State.DONE, self._stream.position.mark, self._stream.position.mark)

    def _save(self, state: State, before: Mark, after: Mark) -> None:
        lane, context, stream = self._lane, self._context, self._stream
        if lane.writer is not None:
            # A claim always succeeds, so first see that nobody else has made one: the queue would refuse this.
            nothing, position = (
                from_records(context.backend.components, []),
                ProducerOffset(lane.id, 0, lane.writer),
            )
            self._call(lambda: context.backend.enqueue(nothing, position, Wait(POLL_SECONDS)))
        checkpoint = Checkpoint(state, self._owner, self._base, before, after, stream.first, stream.head, self._command)
        if self._claim(checkpoint.key) != lane.offset:
            self._owner = secrets.token_bytes(8)  # The offset is no longer this load's to report.
            raise OffsetGap(f"producer {lane.id!r} has been taken over by another writer")

    def _checkpoint(self, deadline: Deadline | None = None) -> Checkpoint | None:
        found = (each for each in named_producers(self._context, deadline) if each.id == self._lane.id)
        return next((Checkpoint.read(each.writer) for each in found), None)

    def _claim(self, key: str, deadline: Deadline | None = None) -> int:
        lane = self._lane
        claimed = self._call(lambda: self._context.backend.claim_producer(lane.id, key), deadline)
        lane.writer = key
        return claimed.next_offset

    def _call(self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        return run_blocking(self._context.retries.run(call, deadline))


def named_producers(context: QueueContext, deadline: Deadline | None = None) -> list[ProducerInfo]:
    return run_blocking(context.retries.run(context.backend.info, deadline)).producers


def give_up(context: QueueContext, name: str, checkpoint: Checkpoint) -> None:
    key = checkpoint._replace(state=State.DONE, owner=b"").key
    run_blocking(context.retries.run(lambda: context.backend.claim_producer(name, key)))
