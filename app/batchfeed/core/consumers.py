"""A consumer: the steps it has dealt, and how far each rank has acknowledged them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from batchfeed.core.index import RecordIndex
from batchfeed.core.pieces import Pieces
from batchfeed.core.slots import NO_SLOTS
from batchfeed.core.steps import Run, StepList
from batchfeed.core.updates import Updates
from batchfeed.errors import ConsumerExpired, InvalidArgument, SpecMismatch
from batchfeed.records.rows import Ints
from batchfeed.schema.batch import ConsumerSpec, SavedState
from batchfeed.schema.status import ConsumerInfo

# A consumer that keeps all its checkpoints can go back by this many records. Each takes 8 bytes.
MAX_KEPT_RECORDS = 2**26


@dataclass(eq=False)
class Drawn:
    """Records of one epoch that are out of its order, and in no step."""

    slots: Ints
    epoch: int = 0

    def add(self, slots: Ints) -> None:
        self.slots = np.concatenate([self.slots, slots])


@dataclass
class Consumer:
    name: str
    spec: ConsumerSpec
    generation: int
    acked: list[int]  # Here and below, each replica counts as a rank of its own.
    steps: StepList  # Those that are dealt, and not yet acknowledged by every rank.
    kept: StepList  # Acknowledged ones, which it can go back to.
    # Regrouping deals the steps from `fork_step` on again, so a state saved in an earlier generation no longer fits.
    # The exception is one saved exactly at `fork_step`, in `fork_generation` or later.
    fork_generation: int
    fork_step: int = 0
    first_step: int = 0
    ended: bool = False
    carried: int = 0  # How many of the gathered records, the first ones, were left over by the last plan.
    skipped: int = 0
    truncated: int = 0
    pieces: Pieces = field(default_factory=Pieces)
    pool: Drawn = field(default_factory=lambda: Drawn(NO_SLOTS))  # The records that are gathered for the next plan.
    commits: list[int] = field(default_factory=list)  # The steps at which it committed, of those that it keeps.
    kept_generation: int = 0  # That in which the last step before the kept ones was dealt.
    # A failover may lose steps that a rank already has, and their numbers are then dealt again with other records. So
    # from then on each rank may only acknowledge the steps before its `seen`, which are those that it has read since.
    seen: list[int] | None = None
    untold: list[int] | None = None  # For each rank, the lost records that it has yet to hear of.
    updates: Updates = field(default_factory=Updates)  # If its spec has `groups`.

    @classmethod
    def new(cls, name: str, spec: ConsumerSpec, generation: int, index: RecordIndex) -> Self:
        acked, steps, kept = [0] * spec.processes, StepList(index), StepList(index)
        return cls(name, spec, generation, acked, steps, kept, generation, commits=[0], kept_generation=generation)

    @property
    def oldest_step(self) -> int:
        return self.first_step - self.kept.count

    @property
    def next_step(self) -> int:
        return self.first_step + self.steps.count

    @property
    def held(self) -> int:
        """The records of the dealt steps, and not the gathered ones."""
        return len(self.steps.slots)

    @property
    def gathered(self) -> int:
        return len(self.pool.slots)

    def describe(self, incarnation: str, gathered_bytes: int, drained: bool, steps_left: int | None) -> ConsumerInfo:
        return ConsumerInfo(
            id=self.name,
            spec=self.spec,
            incarnation=incarnation,
            generation=self.generation,
            step=self.first_step,
            next_step=self.next_step,
            acked=self.acked,
            ended=self.ended,
            held=self.held + self.gathered,
            held_bytes=self.steps.nbytes + gathered_bytes,
            gathered=self.gathered,
            skipped=self.skipped,
            truncated=self.truncated,
            drained=drained,
            oldest_step=self.oldest_step,
            kept=len(self.kept.slots),
            steps_left=steps_left,
        )

    def check_attachable(self, spec: ConsumerSpec) -> None:
        if differences := self.spec.differences(spec):
            raise SpecMismatch(
                f"consumer {self.name!r} exists with another spec: {'; '.join(differences.values())}. "
                "To change it, resume from a saved state, or delete the consumer",
                fields=list(differences),
            )

    def check_dealt_before(self, step: int) -> None:
        if step > self.next_step:
            raise InvalidArgument(
                f"step {step} is ahead of consumer {self.name!r}, whose next step to deal is {self.next_step}"
            )

    def check_seen_before(self, step: int, rank: int | None) -> None:
        if self.seen and step > (latest := min(self.seen) if rank is None else self.seen[rank]):
            raise ConsumerExpired(
                f"the store has failed over or restarted, and lost the steps of consumer {self.name!r} from {latest} "
                f"on. Go on from a state at step {latest} or before, or delete the consumer; their records come again"
            )

    def check_fetchable(self, step: int) -> None:
        self.check_dealt_before(step)
        if step < self.first_step:
            raise ConsumerExpired(
                f"step {step} of consumer {self.name!r} was acknowledged and is gone; it is now at step "
                f"{self.first_step}. Is another trainer using the same name and rank?"
            )

    def check_resumable(self, state: SavedState, queue_keeps: bool) -> None:
        if state.generation == self.generation:
            self.check_seen_before(state.step, None)
        if state.step < self.oldest_step and state.consumer == self.name:
            raise InvalidArgument(
                f"the state is at step {state.step}, but consumer {self.name!r} can go back only to step "
                f"{self.oldest_step}: {self._why_no_further(queue_keeps)}"
            )
        if self.oldest_step <= state.step < self.first_step:
            in_history = self._generation_before(state.step) <= state.generation <= self.generation
        else:
            at_fork = self.fork_generation <= state.generation <= self.generation and state.step == self.fork_step
            in_history = state.generation == self.generation or at_fork
        if state.consumer != self.name or not in_history or state.step > self.next_step:
            raise InvalidArgument(
                f"the state (consumer {state.consumer!r}, generation {state.generation}, step {state.step}) is from "
                f"another history: consumer {self.name!r} is in generation {self.generation}, at step {self.first_step}"
            )

    def _why_no_further(self, queue_keeps: bool) -> str:
        if (checkpoints := self.spec.keep_checkpoints) is None:
            return f"it keeps the steps of its last {MAX_KEPT_RECORDS} records; load a later checkpoint"
        if checkpoints > 1:
            return (
                f"with keep_checkpoints={checkpoints} it keeps only the steps since its last {checkpoints} commits; "
                "load a later checkpoint"
            )
        gone = "" if queue_keeps else " and their records are gone"
        return (
            f"it has acknowledged the steps before that{gone}; load the latest checkpoint, and use ack='manual'. "
            "To go back further, a run needs keep_checkpoints above 1"
        )

    def drop_acknowledged(self) -> Ints:
        """The slots that it no longer needs, now that the ranks have got as far as `acked`."""
        if not (steps := min(self.acked) - self.first_step):
            return NO_SLOTS
        self.first_step += steps
        runs, slots = self.steps.drop(steps)
        if (checkpoints := self.spec.keep_checkpoints) == 1 and not self.kept.count:
            self.kept_generation = self.generation
            return slots
        self.kept.add(runs, slots)
        if checkpoints is None:
            return self._release(self._steps_over(MAX_KEPT_RECORDS))
        self.commits = [*self.commits, self.first_step][-checkpoints:]
        return self._release(self.commits[0] - self.oldest_step if len(self.commits) == checkpoints else 0)

    def _steps_over(self, most_records: int) -> int:
        """How many of the oldest kept steps must go, for the rest to have no more records than that."""
        steps, over = 0, len(self.kept.slots) - most_records
        for run in self.kept.runs:
            if over <= 0:
                break
            count = min(run.steps, -(-over // max(1, run.size)))
            steps, over = steps + count, over - count * run.size
        return steps

    def _release(self, steps: int) -> Ints:
        runs, slots = self.kept.drop(max(0, steps))
        if runs:
            self.kept_generation = runs[-1].generation
        return slots

    def go_back(self, step: int) -> tuple[Sequence[Run], Ints]:
        self.fork_step, self.fork_generation = step, self._generation_before(step)
        steps, self.first_step = self.first_step - step, step
        self.commits = [*(each for each in self.commits if each < step), step]
        return self.kept.drop(steps, last=True)

    def _generation_before(self, step: int) -> int:
        """A state at `step` fits this history if it was saved in this generation, or a later one."""
        if step == self.oldest_step:
            return self.kept_generation
        return self.kept.generation_of(step - 1 - self.oldest_step)

    def drop_pool(self) -> Ints:
        slots, self.pool.slots, self.carried = self.pool.slots, NO_SLOTS, 0
        return slots

    def regroup(self, spec: ConsumerSpec, generation: int) -> None:
        if self.fork_step != self.first_step:
            self.fork_step, self.fork_generation = self.first_step, self.generation
        self.spec, self.generation, self.ended = spec, generation, False
        self.acked, self.seen = [self.first_step] * spec.processes, None
        self.untold = self.untold and [max(self.untold)] * spec.processes

    def fail_over(self, lost: int) -> None:
        self.seen = self.seen or [self.next_step] * self.spec.processes
        self.untold = [untold + lost for untold in self.untold or [0] * self.spec.processes]

    def see(self, rank: int, before: int) -> None:
        if self.seen:
            self.seen[rank] = max(self.seen[rank], before)
        if self.untold:
            self.untold[rank] = 0
