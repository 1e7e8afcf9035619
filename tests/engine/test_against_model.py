"""Random histories, on a real server and on a naive model, must give the same answers and leave the same state.

Many histories share a server, each on a queue of its own, so that one restart or one lease's wait serves them all.
A history follows from its number, and a failure lists its calls. To try more of them, set MODEL_SEEDS=FIRST:END.
"""

import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.model import Dequeue, Enqueue, Fetch, Model, has_window, refused, step_size
from tests.support.model_driver import COMPONENTS, PATIENCE_SECONDS, Driver
from tests.support.server import ServerProcess
from tests.support.valkey import ValkeyProcess

SEEDS = {"memory": range(24), "folder": range(100, 116), "valkey": range(200, 216)}
MOVES_IN_A_ROUND = 35
SHORT_LEASE, LONG_LEASE = 0.5, 3600.0
PRODUCERS, CONSUMERS = ["p", "q", "r"], ["job", "other-job", "anonymous", "other-anonymous"]
# Moves and their weights, while the queue is open and once it is closed.
MOVES = {
    "enqueue": (26, 3),
    "claim": (1.5, 0.5),
    "finish": (0.6, 1),
    "close": (0.3, 1),
    "dequeue": (5, 3),
    "peek": (1, 1),
    "disconnect": (4, 3),
    "open": (6, 7),
    "fetch": (42, 36),
    "ack": (5, 6),
    "resume": (7, 9),
    "leave": (2, 5),
}
# What each run must have met, so that a change to the moves cannot empty the test unnoticed.
EVENTS = {
    *("Enqueue: None", "Enqueue: offset_gap", "Enqueue: queue_closed", "Enqueue: partly_accepted", "resent"),
    *("Dequeue: None", "Dequeue: deadline_exceeded", "Dequeue: out_of_range", "Dequeue: invalid_argument"),
    *("Fetch: None", "Fetch: consumer_expired", "Fetch: out_of_range", "Fetch: producer_failed"),
    *("Enqueue waited", "Dequeue waited", "Fetch waited", "closed by producers", "lease returned records"),
    *("resumed as it was", "resumed with another spec", "resumed from an earlier generation", "state refused"),
    *("planned by group_by", "planned by max_tokens", "planned by pack_to", "skipped"),
    "closed while an enqueue waited",
}


def check(answer, expected):
    assert {name: answer.get(name) for name in expected} == expected, answer.get("detail")


class History:
    def __init__(self, seed, port, store, events):
        self.seed, self.store, self.events = seed, store, events
        self.random = pick = random.Random(seed)
        floor = pick.choice([0, 0, 1, 3])
        spec = {
            "kind": ["fifo", "random_shuffle", "priority", "random_shuffle", "padding_fifo"][seed % 5],
            "capacity": floor + pick.choice([4, 6, 12, 40]),
            "min_after_dequeue": floor,
            "seed": pick.randint(1, 2**40),
            "producers": pick.choice([None, 1, 2]),
        }
        self.model, self.server = Model(**spec), Driver(port, f"history-{seed}")
        durable = {} if store == "valkey" else {"durable": store == "folder"}
        self.incarnation = self.server("PUT", body=spec | durable | {"components": COMPONENTS})["incarnation"]
        self.waiting = {}  # The request of each call that the model says is waiting.
        self.states = defaultdict(list)  # For each consumer's name, the (generation, step) that it has passed.

    @contextmanager
    def explained(self):
        try:
            yield self
        except BaseException as error:
            error.add_note("\n".join([f"History {self.seed}:", *self.server.log]))
            raise

    def chance(self, probability):
        return self.random.random() < probability

    def play(self, moves):
        for _ in range(moves):
            (move,) = self.random.choices([*MOVES], [weights[self.model.closed] for weights in MOVES.values()])
            self.make(getattr(self, move))
            if self.model.closed and not self.model.ready and self.chance(0.15):
                break  # Little is left to happen.

    def make(self, move, *arguments):
        had_waiters = bool(self.waiting)
        move(*arguments)
        self.compare(at_once=not had_waiters and not self.waiting)

    def compare(self, at_once=False):
        """Waiting calls move after the answer that frees them, so with any about, the server gets time to agree."""
        for call in [call for call in self.waiting if call.outcome]:
            self.events[f"{type(call).__name__} waited"] += 1
            self.conclude(call, self.waiting.pop(call).answer())
        expected, began = self.model.info(), time.monotonic()
        while (info := self.server.info()) != expected and not at_once:
            if (waited := time.monotonic() - began) > PATIENCE_SECONDS:
                break
            time.sleep(waited / 8)
        assert info == expected

    def conclude(self, call, answer):
        check(answer, call.outcome)
        self.events[f"{type(call).__name__}: {answer['code']}"] += 1
        self.events["resent"] += isinstance(call, Enqueue) and bool(call.skipped and call.accepted)

    def start(self, call, timeout):
        consumer = self.model.consumers.get(call.consumer) if isinstance(call, Fetch) else None
        return self.server.start(call, timeout, self.chance(0.3), consumer and consumer.spec)

    def send(self, call, may_time_out=True):
        """The model has had the call. If it is to wait, it either does so or times out."""
        if call.outcome is not None:
            self.conclude(call, self.start(call, PATIENCE_SECONDS).answer())
        elif may_time_out and (len(self.waiting) > 2 or self.chance(0.6)):
            self.model.time_out(call)
            self.conclude(call, self.start(call, 0).answer())
        else:
            self.waiting[call] = self.start(call, 300)

    # Producers

    def row(self, key):
        """A named producer's record number k is the same in every run."""
        pick = random.Random(f"{self.seed} {key}")
        tokens = [pick.randrange(100) for _ in range(pick.randrange(7))]
        word = f"é{key}" * pick.choice([0, 1, 1, 1, 1, 1, 8, 100])
        return [pick.choice([-(2**63), -1, 0, 0, 1, 2**53 + 1, 2**53]), tokens, word]

    def enqueue(self):
        if len(self.model.enqueues) > 1:
            return self.fetch()
        name, size = self.random.choice([None, "auto.1", *PRODUCERS]), self.random.randrange(12)
        if name is None:
            call = Enqueue([self.row(self.random.randrange(10**6)) for _ in range(size)])
        else:
            producer = self.model.producer(name)
            offset = max(0, producer.offset + self.random.choice([0, 0, 0, 0, 0, 0, -1, -3, -12, 1]))
            writer = "replaced" if self.chance(0.04) else producer.writer
            call = Enqueue([self.row(f"{name}{offset + index}") for index in range(size)], name, offset, writer)
        # With no time to wait, it is open whether an enqueue gets the room that waiting trainers make for it.
        may_time_out = not self.model.draws
        self.model.enqueue(call)
        return self.send(call, may_time_out)

    def claim(self):
        name, writer = self.random.choice(PRODUCERS), f"w{self.random.randrange(3)}"
        check(self.server("POST", f"/producers/{name}/claim", writer=writer), self.model.claim(name, writer))

    def finish(self, name=None):
        name, was_closed = name or self.random.choice(PRODUCERS), self.model.closed
        check(self.server("POST", f"/producers/{name}/finish"), self.model.finish(name))
        self.events["closed by producers"] += self.model.closed != was_closed

    def close(self):
        cancel, error = self.chance(0.3), self.random.choice([None] * 6 + ["broken", "broken again"])
        answer = self.server("POST", "/close", error and {"error": error}, cancel_pending_enqueues=cancel)
        check(answer, self.model.close(cancel, error))

    # Plain draws

    def dequeue(self):
        self.model.dequeue(call := Dequeue(self.random.choice([0, 1, 1, 2, 3, 5, 7]), self.chance(0.5)))
        self.send(call)

    def peek(self):
        n = self.random.randrange(9)
        (shown,) = self.server("GET", "/peek", n=n)["batches"]
        assert len({record.id for record in shown}) == len(shown) == min(n, len(self.model.ready))
        assert all(record in self.model.ready for record in shown)

    def disconnect(self):
        if self.waiting:
            call = self.random.choice([*self.waiting])
            self.server.log.append(f"disconnect waiting call {[*self.waiting].index(call)}")
            self.waiting.pop(call).disconnect()
            self.model.give_up(call)

    # Consumers

    def consumer_spec(self, lease, window=True):
        pick = self.random.choice
        spec = {
            "batch_size": pick([1, 2, 2, 3]),
            "world_size": 1 if lease else pick([1, 2, 2, 3]),
            "last": pick(["partial", "pad", "leave"]),
            "lease": lease,
            "window": pick([2, 8, 20]),
            "too_long": "skip",
        } | dict.fromkeys(["group_by", "max_tokens", "pack_to", "max_length"])
        if window and self.chance(0.45):
            spec |= pick([{"group_by": "tokens"}, {"max_tokens": 8, "batch_size": 4}, {"pack_to": 7}])
            spec["max_length"] = pick([None, None, 5])
        return spec

    def remember(self, name, before):
        """Notes the consumer's state. A consumer that is new, or dealt anew, must have a new generation."""
        consumer = self.model.consumers[name]
        if consumer is not before:
            assert consumer.generation not in [generation for generation, _ in self.states[name]]
        self.states[name].append((consumer.generation, consumer.first))

    def open(self, name=None, spec=None):
        name = name or self.random.choice(CONSUMERS)
        before = self.model.consumers.get(name)
        if spec is None:
            spec = (
                before.spec
                if before and self.chance(0.8)
                else self.consumer_spec(LONG_LEASE * ("job" not in name) or None)
            )
        rank = self.random.choice([None, *range(spec["world_size"])])
        answer = self.server("PUT", f"/consumers/{name}", spec, rank=rank)
        check(answer, self.model.open(name, spec, rank, answer.get("generation")))
        if not answer["code"]:
            self.remember(name, before)

    def any_consumer(self):
        """Mostly one that exists."""
        live = [*self.model.consumers]
        return self.random.choice([*self.states] if self.chance(0.04) or not live else live)

    def any_rank(self):
        """A consumer's name, generation and rank, and where that rank stands. Now and then they are out of date."""
        name = self.any_consumer()
        consumer = self.model.consumers.get(name)
        if consumer is None or self.chance(0.04):
            generation, step = self.random.choice(self.states[name])
            return name, generation, self.random.randrange(3), step, step
        rank = self.random.randrange(consumer.spec["world_size"])
        return name, consumer.generation, rank, consumer.acked[rank], len(consumer.steps)

    def fetch(self):
        if not self.model.consumers:
            return self.open()
        name, generation, rank, acked, next_step = self.any_rank()
        others = [self.random.randint(acked, next_step), max(0, acked - 1), next_step + 1]
        (step,) = self.random.choices([next_step, *others], [14, 5, 0.6, 0.4])
        ack_before = self.random.choice([None, None, step, max(0, step - 1), max(0, step - 3)])
        # How many steps are dealt at once among rivals is up to the server.
        spec = self.model.consumers[name].spec if name in self.model.consumers else None
        alone = spec and not self.waiting and self.model.above_floor >= step_size(spec)
        call = Fetch(name, generation, rank, step, self.random.choice([1, 1, 3]) if alone else 1, ack_before)
        if spec and has_window(spec) and self.model.read(call) is None:
            return self.fetch_from_window(call)
        self.model.fetch(call)
        return self.send(call)

    def fetch_from_window(self, call):
        # What a window draws while others move depends on timing, unless records come out as they came in.
        model, name = self.model, call.consumer
        if model.draws or (model.enqueues and (model.closed or "fifo" not in model.kind)):
            return self.disconnect()
        model.begin_fetch(call)
        owed, consumer = model.owes_an_answer(name), model.consumers[name]
        answer = self.start(call, 0).answer()
        if answer["code"] == "deadline_exceeded" and owed:
            answer = self.start(call, PATIENCE_SECONDS).answer()
            assert answer["code"] != "deadline_exceeded", answer["detail"]
        info = self.server("GET", f"/consumers/{name}")
        steps = [
            [self.ids_of(Fetch(name, call.generation, rank, step)) for rank in range(consumer.spec["world_size"])]
            for step in range(call.step, info["next_step"])
        ]
        model.follow_plan(name, info, steps)
        call.outcome = model.read(call) or refused("deadline_exceeded")
        self.conclude(call, answer)
        self.events.update(
            f"planned by {how}" for how in ("group_by", "max_tokens", "pack_to") if steps and consumer.spec[how]
        )
        self.events["skipped"] += bool(consumer.skipped)
        return model.advance()

    def ids_of(self, fetch):
        (batch,) = self.server.start(fetch, 0, binary=True).answer()["batches"]
        return [record.id for record in batch]

    def ack(self):
        if self.states:
            name, generation, rank, acked, next_step = self.any_rank()
            before = self.random.choice([next_step, self.random.randint(max(0, acked - 1), next_step + 1)])
            answer = self.server("POST", f"/consumers/{name}/ack", generation=generation, rank=rank, before=before)
            check(answer, self.model.ack(name, generation, rank, before))

    def resume(self):
        if not self.states:
            return
        name = self.any_consumer()
        before = self.model.consumers.get(name)
        if before is None or self.chance(0.45):
            state = self.random.choice(self.states[name][-4:])
        else:
            state = before.generation, self.random.randint(before.first, len(before.steps) + self.chance(0.1))
            # A later state is saved too, as by a job that went on and was then started from the earlier one.
            self.states[name] += [(before.generation, len(before.steps)), state]
        spec = before.spec if before and self.chance(0.5) else self.consumer_spec(before and before.spec["lease"])
        if before and spec == before.spec and ("fetch", name) in self.model.info()["waiters"]:
            return  # It is open whether the waiting fetch would keep its place in line.
        rank = self.random.choice([None, *range(spec["world_size"])])
        saved = {"incarnation": self.incarnation, "consumer": name, "generation": state[0], "step": state[1]}
        answer = self.server("POST", f"/consumers/{name}/resume", {"state": saved} | spec, rank=rank)
        check(answer, self.model.resume(name, state, spec, rank, answer.get("generation")))
        if answer["code"]:
            self.events["state refused"] += 1
            return
        self.events["resumed as it was" if spec == before.spec else "resumed with another spec"] += 1
        self.events["resumed from an earlier generation"] += state[0] != before.generation
        self.remember(name, before)

    def leave(self, name=None):
        name = name or self.random.choice(CONSUMERS)
        check(self.server("DELETE", f"/consumers/{name}"), self.model.leave(name))

    # What happens to all histories at once

    def disconnect_all(self):
        while self.waiting:
            self.make(self.disconnect)

    def fall_silent(self, with_waiter):
        """A trainer with a short lease takes some steps, and dies. The lease may end at any moment, so nothing is
        compared until it has; but it must not end early."""
        self.disconnect_all()
        began, spec = time.monotonic(), self.consumer_spec(SHORT_LEASE, window=False)
        self.open("silent", spec)
        consumer = self.model.consumers.get("silent")
        for step in range(3):
            if consumer is None or self.model.above_floor < step_size(spec):
                break
            call = Fetch("silent", consumer.generation, 0, step, ack_before=self.random.choice([None, step]))
            answer = self.start(call, PATIENCE_SECONDS).answer()
            if answer["code"] == "consumer_expired" and time.monotonic() - began > SHORT_LEASE:
                break
            self.model.fetch(call)
            self.conclude(call, answer)
        n = self.model.above_floor + 1
        gathering = any(each.gathered for each in self.model.others_leased(None))
        if with_waiter and consumer and consumer.held and not gathering and not self.model.can_never_fill(n):
            self.model.dequeue(call := Dequeue(n, up_to=False))
            self.send(call, may_time_out=False)

    def see_the_lease_end(self):
        self.server.log.append("the lease of 'silent' ends")
        self.events["lease returned records"] += any(
            each.held for name, each in self.model.consumers.items() if name == "silent"
        )
        self.model.leave("silent")
        self.compare()

    def prepare_for_restart(self, how):
        """A shared store gives a dead server's waiting enqueues and unfinished plans some seconds of grace."""
        if self.store == "valkey":
            if how == signal.SIGKILL:
                self.disconnect_all()
            while gathering := [
                name for name, each in self.model.consumers.items() if each.spec["lease"] and each.gathered
            ]:
                self.make(self.leave, gathering[0])
        # A server that stops sends its waiting calls away one by one, and that may let another go on.
        while how == signal.SIGTERM and len(self.waiting) > 1:
            self.make(self.disconnect)

    def see_the_restart(self):
        self.server.log.append("the server restarts")
        self.server.disconnect()
        self.model.give_up(*self.waiting)
        self.waiting.clear()
        self.server.info()  # On a shared store, a queue's leases may stand still until a server is asked about it.

    def close_while_full(self):
        """Random moves seldom close a queue while an enqueue waits, or leave much for the time after."""
        for _ in range(8):
            if not self.model.closed and not self.model.enqueues:
                self.make(self.enqueue)
        self.events["closed while an enqueue waited"] += bool(self.model.enqueues)
        self.make(self.close)

    def drain(self):
        """Whatever has happened, every record that is not yet acknowledged is still to be had."""
        self.disconnect_all()
        for name in [*self.model.consumers]:
            self.make(self.leave, name)
        self.make(self.open, "last-job", self.consumer_spec(None, window=False) | {"world_size": 3})
        job = self.model.consumers["last-job"]
        while not job.ended:
            step = len(job.steps)
            for rank in range(3):
                self.model.fetch(call := Fetch("last-job", job.generation, rank, step, ack_before=step))
                self.send(call)
        self.compare(at_once=True)
        self.make(self.leave, "last-job")
        self.model.dequeue(call := Dequeue(1000, up_to=True))
        self.make(self.send, call)
        assert self.model.counters["acknowledged"] == self.model.counters["enqueued"]


class Run:
    def __init__(self, server, histories):
        self.server, self.histories = server, histories

    def each(self, action):
        for history in self.histories:
            with history.explained():
                action(history)

    def play(self):
        self.each(lambda history: history.play(MOVES_IN_A_ROUND))

    def restart(self, how, with_leases=False):
        self.each(lambda history: history.prepare_for_restart(how))
        if with_leases:
            self.each(lambda history: history.fall_silent(with_waiter=False))
        self.server.stop(how)
        self.server.start()
        self.each(History.see_the_restart)
        self.each(History.see_the_lease_end if with_leases else History.compare)

    def lose_trainers(self):
        self.each(lambda history: history.fall_silent(with_waiter=True))
        self.each(History.see_the_lease_end)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("store", SEEDS)
def test_random_histories_agree_with_the_model(store, tmp_path):
    seeds = range(*map(int, given.split(":"))) if (given := os.environ.get("MODEL_SEEDS")) else SEEDS[store]
    events = Counter()
    with ExitStack() as stack:
        flags = (None, "--store", stack.enter_context(ValkeyProcess(tmp_path)).url) if store == "valkey" else [tmp_path]
        server = stack.enter_context(ServerProcess(*flags))
        run = Run(server, [History(seed, server.port, store, events) for seed in seeds])
        stack.callback(run.each, lambda history: history.server.disconnect())
        restart = run.restart if store != "memory" else lambda how, with_leases=False: None

        run.play()
        restart(signal.SIGKILL)
        run.play()
        run.lose_trainers()
        run.play()
        restart(signal.SIGTERM)
        run.play()
        restart(signal.SIGKILL, with_leases=True)
        run.play()
        run.each(History.close_while_full)
        run.play()
        run.lose_trainers()
        run.each(History.drain)
    assert given or not EVENTS - {*+events}
