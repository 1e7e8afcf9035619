"""One trainer's use of a consumer: joining it, taking batches, saving and resuming, and leaving."""

import asyncio
import logging
import os
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.client.consuming.batch_builder import BatchBuilder
from batchfeed.client.consuming.cursor import Cursor
from batchfeed.client.consuming.heartbeat import beat
from batchfeed.client.consuming.loop_meter import LoopMeter
from batchfeed.client.consuming.prefetch import Prefetcher
from batchfeed.client.consuming.read_ahead import ReadAheadGuard
from batchfeed.client.context import QueueContext
from batchfeed.client.retry import Deadline, check_seconds
from batchfeed.client.runtime import Job, Threads
from batchfeed.errors import BatchfeedError, ConsumerExpired, InvalidArgument, NotFound, OutOfRange, SpecMismatch
from batchfeed.protocol import AUTOMATIC_PREFIX, ConsumerRank, fresh_id
from batchfeed.records.batch import Batch
from batchfeed.schema.base import Count, Name, Positive, Spec
from batchfeed.schema.batch import MAX_CHECKPOINTS, MAX_LEASE, ConsumerSpec, SavedState, TransformOn
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.status import ConsumerInfo

_log = logging.getLogger("batchfeed")

LEASE_SECONDS = 30.0
# How long leaving a loop early keeps trying to reach the server. After that the lease returns the records.
LEAVE_SECONDS = 2.0
# No consumer has this generation. A state with it stands for step 0 of whichever consumer gets the name.
NO_GENERATION = 0


class StreamOptions(Spec):
    consumer: Name | None
    rank: Count
    replica: Count = 0
    ack: Literal["auto", "manual"]
    prefetch: Count | None
    transform_on: TransformOn | None = None
    keep_checkpoints: Annotated[Positive, Field(le=MAX_CHECKPOINTS)] | None = None

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.ack == "manual" and self.consumer is None:
            raise InvalidArgument("ack='manual' needs a named consumer, such as consumer='run-7'")
        if self.keep_checkpoints is not None and self.ack != "manual":
            raise InvalidArgument("keep_checkpoints counts commits, so it needs a named consumer and ack='manual'")
        return self


class Session:
    def __init__(
        self, context: QueueContext, options: StreamOptions, spec: Mapping[str, Any], timeout: float | None
    ) -> None:
        self.context = context
        self._options = options
        self._timeout = check_seconds(timeout, "timeout")
        self._spec = self._spec_from(spec)
        self.format = BatchFormat(self._spec, context.components)
        self._builder = BatchBuilder(context, self.format, options.transform_on, "client")
        process = self._spec.process_number(options.rank, options.replica)
        # Until the consumer is joined, its own is not known. This one tells subscriptions apart as well.
        self._start_incarnation = context.backend.identity.incarnation
        if subscription := context.backend.subscription:
            self._start_incarnation += f"-{zlib.crc32(subscription.encode()):08x}"
        self._incarnation = self._start_incarnation
        self.guard = ReadAheadGuard(
            place=options.consumer and f"{self._start_incarnation}/{options.consumer}/{process}",
            is_manual=options.ack == "manual",
            has_equal_rows=self._spec.layout == "padded" and not self._spec.pack_to,
        )
        self._loop_start = 0  # The step at which the last loop began.
        self._pid = os.getpid()
        self._cursor: Cursor | None = None
        self._has_left = self._has_ended = False
        self.is_entered = self.is_closed = False
        self._reading = threading.Lock()
        self._resumed_from: SavedState | None = None
        self._prefetcher: Prefetcher | None = None
        self._heartbeat: Job | None = None
        self._meter: LoopMeter | None = None

    def _spec_from(self, fields: Mapping[str, Any]) -> ConsumerSpec:
        if self._options.consumer is not None:
            if fields["lease"] is not None:
                raise InvalidArgument("a named consumer has no lease: it holds its steps until the job comes back")
            keeps_all = self._options.ack == "manual" and self.context.backend.identity.spec.keep
            return ConsumerSpec(**fields, keep_checkpoints=self._options.keep_checkpoints or (None if keeps_all else 1))
        lease = LEASE_SECONDS if fields["lease"] is None else fields["lease"]
        spec = ConsumerSpec(**{**fields, "lease": lease})
        return spec if self.context.heartbeat_backend else spec.model_copy(update={"lease": MAX_LEASE})

    @property
    def skipped(self) -> int:
        return self._cursor.skipped if self._cursor else 0

    @property
    def is_running(self) -> bool:
        is_leased = self._cursor is not None and self._options.consumer is None and not self._has_left
        return self._prefetcher is not None or is_leased

    async def enter(self) -> None:
        """Join at once, unless the spec differs: loading a state may yet change the consumer to this one."""
        self.is_closed = False
        with suppress(SpecMismatch):
            await self.open()
        self.is_entered = True

    async def open(self) -> Cursor:
        if self._pid != os.getpid():
            if self._cursor is not None and not self._has_left:
                raise InvalidArgument("this stream belongs to the parent process; call batches() again here")
            self._pid = os.getpid()
        if self._cursor is not None and not self._has_left:
            return self._cursor
        info = await self._join(self._options.consumer or fresh_id(AUTOMATIC_PREFIX))
        if info.drained and info.next_step == 0:
            _log.warning("%s is already closed and drained, so this loop will get no batch", self.context.label)
        return self._start_cursor(info, info.step)

    async def _join(self, consumer: str) -> ConsumerInfo:
        return await self.context.retry(
            self.context.backend.open_consumer,
            consumer,
            self._spec,
            self._options.rank,
            self._options.replica,
            deadline=Deadline(self._timeout),
        )

    def _start_cursor(self, info: ConsumerInfo, step: int) -> Cursor:
        options = self._options
        consumer_rank = ConsumerRank(info.id, info.generation, options.rank, options.replica)
        self._cursor = Cursor(consumer_rank, step, auto_ack=options.ack == "auto", prefetch=options.prefetch)
        self._has_left = self._has_ended = False
        self._loop_start, self._incarnation = step, info.incarnation
        if self._spec.lease is not None:  # Otherwise the first batch is early enough.
            self._start_heartbeat(self._cursor)
        return self._cursor

    def _start_heartbeat(self, cursor: Cursor) -> LoopMeter:
        self._meter = LoopMeter(cursor)
        if (backend := self.context.heartbeat_backend) is not None:
            self._heartbeat = Threads().job(partial(beat, backend, cursor, self._meter, self._spec))
            self._heartbeat.start()
        return self._meter

    async def begin_loop(self) -> None:
        cursor = self._cursor
        if self.guard.end_tuning() and cursor:
            await self._stop_jobs()
            cursor.step = max(self._loop_start, cursor.ack_confirmed)
        self.guard.begin_loop(continues=not self._has_left)
        self._loop_start = cursor.step if cursor else 0

    async def next(self) -> Batch | None:
        """The next batch, or None at the end."""
        if self.guard.checks_due:
            self.guard.check_request(keeps_place=self.is_entered or self._options.consumer is not None)
        if not self._reading.acquire(blocking=False):
            raise InvalidArgument(
                "another thread or task is waiting on this stream, and asking would acknowledge its batch; "
                "give each its own batches()"
            )
        try:
            return await self._next()
        finally:
            self._reading.release()

    async def _next(self) -> Batch | None:
        while not self.is_closed:
            cursor = await self.open()
            if self.is_closed:  # By another thread or task, while this one was joining.
                await self.pause()
                break
            if self._prefetcher is None:
                meter = self._meter or self._start_heartbeat(cursor)
                self._prefetcher = Prefetcher(
                    self.context, self._spec, self._builder, cursor, meter, self._timeout, self.pause
                )
            try:
                return await self._prefetcher.next()
            except OutOfRange as end:
                cursor.skipped = end.details.get("skipped", cursor.skipped)
                if cursor.skipped:
                    _log.warning("%d records of queue %r were skipped as too long", cursor.skipped, self.context.name)
                self._has_ended = True
                self.is_closed = self.is_entered  # Outside a block, another loop starts afresh, and is warned.
                await self.pause(timeout=None)
                break
            except ConsumerExpired as error:
                if self._options.consumer is not None:
                    raise
                _log.warning("%s; its batches went back to queue %r, and may come again", error, self.context.name)
                await self._stop_jobs()
                self._has_left = True
        self.guard.reached_end()
        return None

    async def steps_left(self) -> int | None:
        if self.is_closed or (self._has_ended and self._has_left):
            return 0
        cursor, deadline = await self.open(), Deadline(self._timeout)
        info = await self.context.retry(self.context.backend.consumer, cursor.consumer_rank.consumer, deadline=deadline)
        return None if info.steps_left is None else info.steps_left + info.next_step - cursor.step

    async def _look_up(self) -> ConsumerInfo | None:
        """The named consumer, if it exists. Joining it would fix its spec, which a state may yet change."""
        queue = await self.context.retry(self.context.backend.info, deadline=Deadline(self._timeout))
        return next((info for info in queue.consumers if info.id == self._options.consumer), None)

    async def fetch_state(self, step: int | None) -> dict[str, Any]:
        """As `state_dict`, but a stream that has not joined yet asks the queue where it would start."""
        if self._cursor is None and self._options.consumer is None:
            await self.open()
        return self.state_dict(step, None if self._cursor else await self._look_up())

    def state_dict(self, step: int | None, unjoined: ConsumerInfo | None = None) -> dict[str, Any]:
        state = self._present_state(unjoined)
        if step is None:
            self.guard.check_state()
        elif step >= state.step:
            raise InvalidArgument(f"step {step} has not been handed out; the last was {state.step - 1}")
        else:
            state = SavedState.parse(state.model_dump() | {"step": step + 1})
        return state.model_dump() | ({"step": self._cursor.resumable_step(state.step)} if self._cursor else {})

    def _present_state(self, unjoined: ConsumerInfo | None = None) -> SavedState:
        if cursor := self._cursor:
            consumer, generation, step = cursor.consumer_rank.consumer, cursor.consumer_rank.generation, cursor.step
        elif unjoined:
            consumer, generation, step = unjoined.id, unjoined.generation, unjoined.step
        else:
            consumer, generation, step = self._options.consumer or fresh_id(AUTOMATIC_PREFIX), NO_GENERATION, 0
        incarnation = unjoined.incarnation if unjoined else self._incarnation
        return SavedState(incarnation=incarnation, consumer=consumer, generation=generation, step=step)

    def _is_start(self, state: SavedState) -> bool:
        """Whether the state was taken before this consumer was known."""
        ours = (self._start_incarnation, self._options.consumer, NO_GENERATION, 0)
        return (state.incarnation, state.consumer, state.generation, state.step) == ours

    async def load_state_dict(self, document: Mapping[str, Any]) -> None:
        state, consumer = _parse_state(document), self._options.consumer
        if consumer is None:
            raise InvalidArgument("only a named consumer can resume: use batches(consumer=..., ack='manual')")
        await self._stop_jobs()
        if self._is_start(state):
            found = await self._look_up() or await self._join(consumer)
            state = state.model_copy(update={"incarnation": found.incarnation, "generation": found.generation})
        rank, replica = self._options.rank, self._options.replica
        info = await self.context.retry(self.context.backend.resume, consumer, state, self._spec, rank, replica)
        self._resumed_from, self._pid = state, os.getpid()
        self._start_cursor(info, state.step)
        if self.is_entered:
            self.is_closed = False  # It may have reached its end, and now has steps again.
        self.guard.loaded()

    async def commit(self, document: Mapping[str, Any] | None) -> None:
        if document is None:
            self.guard.check_commit()
        self.guard.committed()
        state = None if document is None else _parse_state(document)
        if state is not None and (state == self._resumed_from or self._is_start(state)):
            return
        cursor = self._cursor or await self.open()
        present = self._present_state()
        state = state or present
        if state.step > present.step or state != present.model_copy(update={"step": state.step}):
            raise InvalidArgument(
                "this stream did not make that state; use load_state_dict() to go on from a saved one"
            )
        if state.step > cursor.ack_confirmed:
            await self.context.retry(self.context.backend.ack, cursor.consumer_rank, state.step)
            (self._prefetcher or cursor).confirm(state.step)

    async def close(self) -> None:
        self.is_entered, self.is_closed = False, True
        await self.pause()

    async def pause(self, timeout: float | None = LEAVE_SECONDS) -> None:
        """Acknowledge what was trained on. An anonymous consumer leaves, and a named one keeps its place."""
        if self._pid != os.getpid():
            return
        try:
            await self._leave(timeout)
        except asyncio.CancelledError:
            # The records should go back even if the caller is cancelled, or its event loop is ending.
            with self.context.runtime.shield():
                await self._leave(LEAVE_SECONDS)
            raise

    async def _leave(self, timeout: float | None) -> None:
        was_looping = self._prefetcher is not None
        await self._stop_jobs()
        cursor, backend, deadline = self._cursor, self.context.backend, Deadline(timeout)
        if cursor is None or self._has_left:
            return
        try:
            if cursor.ack_due > cursor.ack_confirmed:
                await self.context.retry(backend.ack, cursor.consumer_rank, cursor.ack_due, deadline=deadline)
                cursor.confirm(cursor.ack_due)
            if self._options.consumer is None:
                await self.context.retry(backend.delete_consumer, cursor.consumer_rank.consumer, deadline=deadline)
        except BatchfeedError as error:
            # A stream may outlive the block of its unnamed subscription, and then nothing is left to settle.
            if not (isinstance(error, NotFound) and backend.subscription.startswith(AUTOMATIC_PREFIX)):
                _log.warning("the last batches from queue %r could not be settled: %s", self.context.name, error)
        else:
            if was_looping and self._options.consumer is not None:
                await self._report_leaving(cursor)
        self._has_left = self._options.consumer is None

    async def _report_leaving(self, cursor: Cursor) -> None:
        """Otherwise the status page could not tell this from a crash. Nothing else needs it, so it is tried once."""
        left_at = cursor.ack_due if cursor.auto_ack else cursor.step
        report = LoopReport.model_validate(
            {"seconds": 0, "steps": 0, "next_in": 0, "data_share": 0, "left_at": left_at}
        )
        with suppress(BatchfeedError):
            await self.context.backend.ack(cursor.consumer_rank, None, report)

    async def _stop_jobs(self) -> None:
        prefetcher, heartbeat = self._prefetcher, self._heartbeat
        self._prefetcher = self._heartbeat = self._meter = None
        if heartbeat is not None:
            heartbeat.cancel()
        if prefetcher is not None:
            await prefetcher.stop()


def _parse_state(document: Mapping[str, Any]) -> SavedState:
    try:
        return SavedState.parse(document)
    except InvalidArgument as error:
        raise InvalidArgument(f"this is not a state from state_dict(): {error}") from None
