"""Every state that a small paced queue can reach, with the real gate, judged by rules that know nothing of it."""

from collections import Counter
from typing import NamedTuple

import pytest

from batchfeed.core.gate import Gate
from batchfeed.schema.rollouts import Pacing


class State(NamedTuple):
    published: int = 0
    highest: int = 0
    dealt: tuple = ()  # The versions in each update.
    ready: tuple = ()
    tickets: tuple = ()
    given_up: tuple = ()


class Model:
    def __init__(self, size, lag, too_stale, updates, gate=Gate):
        self.size, self.lag, self.waits, self.updates = size, lag, too_stale == "wait", updates
        self._new_gate, self._pacing = gate, Pacing(size, lag, too_stale)

    def gate(self, state):
        gate = self._new_gate(self._pacing)
        for key, version in enumerate(state.tickets + state.given_up):
            gate.publish(version)
            gate.give(key, 1.0, None, None)
            if key >= len(state.tickets):
                gate.give_up(key)
        gate.publish(state.highest)
        gate.go_back(len(state.dealt), state.ready)
        gate.publish(state.published)
        return gate

    def after(self, state, change, *arguments, dealt=None):
        gate = self.gate(state)
        change(gate, *arguments)
        dealt = state.dealt if dealt is None else dealt
        assert gate.update == len(dealt)
        tickets = (
            tuple(sorted(each.version for each in gate.tickets.values() if each.is_given_up == is_given_up))
            for is_given_up in (False, True)
        )
        return State(gate.published, gate.highest, dealt, tuple(sorted(gate.ready.elements())), *tickets)

    def work(self, state):
        """What living workers and a trainer do."""
        gate, update = self.gate(state), len(state.dealt)
        if gate.is_open:
            yield self.after(state, Gate.give, "new", 1.0, None, None)
        for version in set(tickets := state.tickets + state.given_up):
            for made_with in range(version, state.highest + 1):
                yield self.after(state, Gate.store, tickets.index(version), made_with)
        for version in range(state.published + 1, update + 1):
            yield self.after(state, Gate.publish, version)
        if gate.has_stale:
            assert not self.waits, f"a group is too stale in {state}"
            yield self.after(state, Gate.drop, [each for each in state.ready if each < update - self.lag])
        elif update < self.updates and (gate.can_deal(True) or gate.can_deal(False)):
            versions = state.ready[: self.size]
            assert len(versions) == self.size
            assert all(0 <= update - version <= self.lag for version in versions), f"too stale in {state}"
            yield self.after(state, Gate.deal, versions, dealt=(*state.dealt, versions))

    def mishaps(self, state):
        """A worker dies; a trainer resumes at any update, with those after it returned or still dealt.

        Or a straggler is given up. To keep the states few, that happens here only while no other is.
        """
        if self.gate(state).is_held_up and state.tickets and not state.given_up:
            yield self.after(state, Gate.give_up, 0)
        for version in set(state.tickets):
            yield self.after(state, Gate.refund, state.tickets.index(version), False)
        for update in range(len(state.dealt) + 1):
            returned = [version for versions in state.dealt[update:] for version in versions]
            yield self.after(state, Gate.go_back, update, [*state.ready, *returned], dealt=state.dealt[:update])
            yield self.after(state, Gate.publish, update)

    def fits(self, versions, first_update):
        """Whether each can be given a place in time. Unlike the gate, it fills the latest places first."""
        taken = Counter()
        for version in versions:
            free = [update for update in range(first_update, version + self.lag + 1) if taken[update] < self.size]
            if not free:
                return False
            taken[free[-1]] += 1
        return True

    def is_small(self, state):
        """Stragglers' places are given out again without end, so the search stops at one more than the run needs."""
        made = len(state.dealt) * self.size + len(state.ready + state.tickets + state.given_up)
        return self.waits or made <= self.updates * self.size + 1

    def check(self):
        """Gives the number of states."""
        moves, unvisited = {}, [State()]
        while unvisited:
            if (state := unvisited.pop()) in moves:
                continue
            self.check_state(state, work := list(self.work(state)))
            moves[state] = list(filter(self.is_small, work))
            unvisited += [*moves[state], *self.mishaps(state)]
            if not self.waits:
                self.check_hung_workers_stop_nothing(state)
        self.check_work_ends(moves)
        return len(moves)

    def check_state(self, state, moves):
        gate, update = self.gate(state), len(state.dealt)
        fresh = [version for version in state.tickets if version >= update - self.lag]
        assert not self.waits or (len(fresh), state.given_up) == (len(state.tickets), ())
        places = update * self.size + len(state.ready) + len(fresh)
        assert gate.is_open == (places < (state.published + self.lag + 1) * self.size)
        assert moves or update == self.updates, f"deadlock in {state}"
        if len(state.ready) >= self.size and not gate.has_stale:
            harmless = self.fits([*state.ready[self.size :], *fresh], update + 1)
            assert gate.can_deal(True) == (harmless or not self.waits), f"a needless or a missing wait in {state}"
            assert gate.can_deal(False) == (harmless or (not self.waits and state.published >= update))

    def check_hung_workers_stop_nothing(self, state):
        """All who have a ticket hang for ever, and so does the next who gets one. Others still make the next update."""
        gate = self.gate(state)
        gate.publish(gate.update)
        gate.drop([each for each in state.ready if each < gate.update - self.lag])
        for key in range(100, 200):
            if gate.can_deal(True):
                return
            if gate.is_open:
                gate.give(key, 1.0, None, None)
                if len(gate.tickets) > len(state.tickets + state.given_up) + 1:
                    gate.store(key, gate.published)
            else:
                placed = [each for each, ticket in gate.tickets.items() if gate.has_place(ticket)]
                assert gate.is_held_up and placed, f"hung workers stop the run in {state}"
                gate.give_up(placed[0])
        raise AssertionError(f"hung workers stop the run in {state}")

    def check_work_ends(self, moves):
        """With no deadlock either, all work leads to the last update: none can go on for ever without dealing it."""
        sources = Counter(after for each in moves.values() for after in each)
        free, ordered = [state for state in moves if not sources[state]], 0
        while free:
            ordered += 1
            for after in moves[free.pop()]:
                sources[after] -= 1
                free += [] if sources[after] else [after]
        assert ordered == len(moves), "work can go round in a circle"


@pytest.mark.parametrize("too_stale", ["wait", "drop"])
@pytest.mark.parametrize(("size", "lag", "updates"), [(3, 0, 3), (1, 1, 4), (1, 2, 3), (2, 1, 3)])
def test_no_group_is_too_stale_no_wait_is_needless_and_none_is_endless(size, lag, too_stale, updates):
    assert Model(size, lag, too_stale, updates if too_stale == "wait" else 3).check() > 100


class WaitsOnlyAtTheLastMoment(Gate):
    def straggling_version(self):
        return next((each.version for each in self.tickets.values() if each.version == self.oldest_fresh), None)


class GivesOneTicketTooFew(Gate):
    @property
    def is_open(self):
        return self.version_needed(ahead=1) <= self.published


class GivesNobodyUp(Gate):
    is_held_up = False


class Unjudging(Model):
    def check_state(self, state, moves):
        assert moves or len(state.dealt) == self.updates, f"deadlock in {state}"


@pytest.mark.parametrize(
    ("gate", "lag", "too_stale", "harm"),
    [
        (WaitsOnlyAtTheLastMoment, 2, "wait", "too stale|deadlock"),
        (GivesOneTicketTooFew, 0, "wait", "deadlock"),
        (GivesNobodyUp, 0, "drop", "hung workers"),
    ],
)
def test_the_model_finds_the_harm_that_a_wrong_gate_does(gate, lag, too_stale, harm):
    with pytest.raises(AssertionError, match=harm):
        Unjudging(1, lag, too_stale, 3, gate).check()
