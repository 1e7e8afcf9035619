"""Refuses the uses of a stream in which a library that reads ahead would lose or repeat records."""

from typing import NoReturn

from batchfeed.client.consuming.frameworks import Caller, find_caller, first_to_claim
from batchfeed.errors import InvalidArgument

# Asking for the second batch acknowledges the first, and the first may have been a look by other code.
_CHECKS_PER_LOOP = 2


class ReadAheadGuard:
    """One stream's guard. It looks at a loop's first requests only, since reading the call stack is slow."""

    def __init__(self, *, place: str | None, is_manual: bool, has_equal_rows: bool) -> None:
        """`place` identifies a named consumer's rank."""
        self._place, self._is_manual, self._has_equal_rows = place, is_manual, has_equal_rows
        self.checks_due = _CHECKS_PER_LOOP
        self._holder: Caller | None = None  # The library that has batches which are not trained on.
        self._is_in_its_loop = self._was_read = self._was_loaded = self._has_ended = False
        self._was_read_by_hand = False  # Outside a framework, since the last commit.
        self._is_tuning = False

    def check_again(self) -> None:
        self.checks_due = _CHECKS_PER_LOOP

    def end_tuning(self) -> bool:
        """Whether a tuner read the last loop to its last request, so that its batches must come again."""
        was_tuning, self._is_tuning = self._is_tuning, False
        if was_tuning:
            self._holder = None
        return was_tuning

    def begin_loop(self, *, continues: bool) -> None:
        """`continues` is false where the batches of earlier loops have returned to the queue."""
        if self._was_read and (caller := find_caller()) and caller.is_framework:
            if caller.validates or (caller.reports_at_end and self._has_ended):
                _refuse(caller, "evaluates again, and would miss the batches that this stream has already given")
            if continues and self._was_read_by_hand:
                raise InvalidArgument(
                    f"{caller.name} would miss the batches that other code took from this stream. If that was only a "
                    "look, make the dataset or stream again. If they were trained on, first call commit()"
                )
        if self._holder and self._is_in_its_loop:
            raise InvalidArgument(
                f"{self._holder.name} read ahead in an earlier loop over this stream, and a new loop would skip those "
                "batches. First call load_state_dict(state_dict(step=batch.step)), with the last batch trained on"
            )
        self.check_again()

    def leave_loop(self) -> None:
        """A loop that is left while the library asks for a batch was only a slice: it will use what it holds."""
        if self._holder and find_caller():
            self._is_in_its_loop = False

    def check_request(self, *, keeps_place: bool) -> None:
        """`keeps_place` is false where leaving a loop returns the batch in hand to the queue."""
        if caller := find_caller():
            self._check(caller, keeps_place)
            if caller.holds_batches:
                self._holder, self._is_in_its_loop = caller, True
        self._was_read = True
        self._was_read_by_hand = not (caller and caller.is_framework)
        self._is_tuning = bool(caller and caller.is_tuning)
        if not self._is_tuning:  # Training may go on in a loop that a tuner began.
            self.checks_due -= 1

    def _check(self, caller: Caller, keeps_place: bool) -> None:
        if caller.fault:
            _refuse(caller, caller.fault)
        if caller.validates and not self._is_manual:
            _refuse(caller, "would use up the records in its first evaluation or sanity check")
        if caller.is_tuning and not self._is_manual:
            _refuse(caller, "would use up records in its tuner, whose training is undone")
        if caller.asks_early and not (self._is_manual or caller.reports_at_end):
            _refuse(caller, "reads ahead, so batches would be acknowledged before they were used")
        if caller.cuts_rows and not self._has_equal_rows:
            _refuse(caller, "would cut every component of a packed or unpadded batch to the first one's length")
        if caller.leaves_loops and not keeps_place:
            _refuse(caller, "leaves its loop after each epoch, so the epoch's last batch would come again")
        if caller.is_resuming and self._is_manual and not self._was_loaded:
            _refuse(
                caller,
                "is resuming, but this stream has loaded no state, so batches would come again. (If the data is new "
                "to the model, call load_state_dict(state_dict()))",
            )
        if self._place and caller.replica is not None and first_to_claim(self._place, caller.replica) != caller.replica:
            _refuse(caller, "has two processes on the same rank of one consumer, so both would train on every record")

    def check_state(self) -> None:
        """Code that runs inside the library's request may take the present state, to keep it beside the batch."""
        if self._holder and not find_caller():
            self.check_commit()

    def check_commit(self) -> None:
        if self._holder:
            _refuse(
                self._holder,
                "has read ahead, so the stream's own position is past batches that were not trained on. "
                "Use state_dict(step=batch.step), with the last batch trained on, and commit that",
            )

    def committed(self) -> None:
        self._was_read_by_hand = False

    def reached_end(self) -> None:
        self._is_in_its_loop, self._has_ended = False, True
        if self._holder and not self._holder.holds_many:
            self._holder = None

    def loaded(self) -> None:
        self._holder, self._was_read, self._was_loaded = None, False, True
        self._has_ended = self._is_tuning = False
        self.check_again()


def refuse_faulty_caller() -> None:
    if (caller := find_caller()) and caller.fault:
        _refuse(caller, caller.fault)


def _refuse(caller: Caller, reason: str) -> NoReturn:
    raise InvalidArgument(f"{caller.name} {reason}. {caller.advice}")
