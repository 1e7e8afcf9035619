"""The named producer through which a load sends its records and keeps its checkpoint."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from batchfeed.cli.files.resuming.checkpoints import Checkpoint, Command, State
from batchfeed.cli.files.resuming.fingerprints import FingerprintedStream, Prefix, Run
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
        self._owner = secrets.token_bytes(4)
        self._producer = Producer(name, base)
        self._run: Run | None = None

    @property
    def loaded(self) -> int:
        """The records that this run has added. Unless `count_is_known`, there may be more."""
        return self._stored - self.start

    @property
    def _stored(self) -> int:
        return self._producer.offset - self._base

    def take_over(self) -> tuple[Checkpoint | None, int]:
        """Refuse the earlier writer's requests from now on. Gives its checkpoint, and how many records it stored."""
        earlier = self._checkpoint()
        key = self._owner.hex() if earlier is None else earlier._replace(owner=self._owner).key
        self._producer.offset = self._claim(key)
        self.start = self._stored
        return earlier, self.start

    def send(self, run: Run) -> None:
        self._save(State.RUNNING, run.start.prefix, run.end.prefix)
        self._run, self.count_is_known = run, False
        with numbered_after(self._stored):
            run_blocking(Sender(self._context, self._producer, run.records).send(Deadline(None)))
        self.count_is_known = True

    def stop(self) -> None:
        """Fence off any request still on its way, so that the count is final, and save where the load stopped."""
        deadline = Deadline(_STOP_SECONDS)
        with suppress(BatchfeedError):
            if (saved := self._checkpoint(deadline)) is None or saved.owner != self._owner:
                return
            saved = saved._replace(state=State.STOPPED)
            self._producer.offset = self._claim(saved.key, deadline)
            self.count_is_known = True
            if not self._stored:
                saved = saved._replace(state=State.DONE)
            elif self._run and saved.before.records < self._stored < saved.after.records:
                saved = saved._replace(before=self._run.up_to(self._stored).prefix)
            self._claim(saved.key, deadline)

    def finish(self) -> None:
        name = self._producer.id
        self._call(lambda: self._context.backend.finish_producer(name))

    def mark_done(self) -> None:
        if self._producer.writer is not None:
            with suppress(OffsetGap, NotFound):  # Another load has taken over, or a trainer has deleted the queue.
                self._save(State.DONE, self._stream.position.prefix, self._stream.position.prefix)

    def _save(self, state: State, before: Prefix, after: Prefix) -> None:
        producer, context, stream = self._producer, self._context, self._stream
        if producer.writer is not None:
            # A claim always succeeds, so an empty enqueue comes first. It fails if another writer has taken over.
            nothing = from_records(context.backend.components, [])
            position = ProducerOffset(producer.id, 0, producer.writer)
            self._call(lambda: context.backend.enqueue(nothing, position, Wait(POLL_SECONDS)))
        identity = stream.first, stream.head, self._command, stream.paths_read()
        checkpoint = Checkpoint(state, stream.inferred, self._owner, self._base, before, after, *identity)
        if self._claim(checkpoint.key) != producer.offset:
            self._owner = secrets.token_bytes(4)  # The offset is no longer this load's to report.
            raise OffsetGap(f"producer {producer.id!r} has been taken over by another writer")

    def _checkpoint(self, deadline: Deadline | None = None) -> Checkpoint | None:
        found = (each for each in named_producers(self._context, deadline) if each.id == self._producer.id)
        return next((Checkpoint.read(each.writer) for each in found), None)

    def _claim(self, key: str, deadline: Deadline | None = None) -> int:
        producer = self._producer
        claimed = self._call(lambda: self._context.backend.claim_producer(producer.id, key), deadline)
        producer.writer = key
        return claimed.next_offset

    def _call(self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        return run_blocking(self._context.retries.run(call, deadline))


def named_producers(context: QueueContext, deadline: Deadline | None = None) -> list[ProducerInfo]:
    return run_blocking(context.retries.run(context.backend.info, deadline)).producers


def abandon(context: QueueContext, name: str, checkpoint: Checkpoint) -> None:
    key = checkpoint._replace(state=State.DONE, owner=b"").key
    run_blocking(context.retries.run(lambda: context.backend.claim_producer(name, key)))
