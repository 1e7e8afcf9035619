"""Refuses the uses of a stream in which a library that reads ahead would lose or repeat records."""

from typing import NoReturn

from batchfeed.client.consuming.frameworks import Caller, find_caller
from batchfeed.errors import InvalidArgument

# Asking for the second batch acknowledges the first, and the first may have been a look by other code.
_CHECKS_PER_LOOP = 2


class ReadAheadGuard:
    """One stream's guard. It looks at a loop's first requests only, since reading the call stack is slow."""

    def __init__(self, *, is_manual: bool, has_equal_rows: bool) -> None:
        self._is_manual, self._has_equal_rows = is_manual, has_equal_rows
        self.checks_due = _CHECKS_PER_LOOP
        self._holder: Caller | None = None  # The library that has batches which are not trained on.
        self._is_in_its_loop = self._was_read = self._was_loaded = False

    def check_again(self) -> None:
        self.checks_due = _CHECKS_PER_LOOP

    def begin_loop(self) -> None:
        if self._was_read and (caller := find_caller()) and caller.evaluates:
            _refuse(caller, "evaluates again, and would miss the batches that this stream has already given")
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
        self.checks_due -= 1

    def _check(self, caller: Caller, keeps_place: bool) -> None:
        if caller.fault:
            _refuse(caller, caller.fault)
        if caller.evaluates and not self._is_manual:
            _refuse(caller, "would use up the records in its first evaluation or sanity check")
        if caller.asks_early and not self._is_manual:
            _refuse(caller, "reads ahead, so batches would be acknowledged before they were trained on")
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

    def reached_end(self) -> None:
        self._is_in_its_loop = False
        if self._holder and not self._holder.holds_many:
            self._holder = None

    def loaded(self) -> None:
        self._holder, self._was_read, self._was_loaded = None, False, True
        self.check_again()


def refuse_faulty_caller() -> None:
    if (caller := find_caller()) and caller.fault:
        _refuse(caller, caller.fault)


def _refuse(caller: Caller, reason: str) -> NoReturn:
    raise InvalidArgument(f"{caller.name} {reason}. {caller.advice}")
