"""A queue as naive as can be: plain lists, and Philox one sample at a time. It uses nothing of the product."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, count, pairwise
from typing import NamedTuple


def philox(seed, seed2):
    low = 2**32 - 1
    seed, seed2 = seed % 2**64, seed2 % 2**64
    for block in count():
        key, counter = [seed & low, seed >> 32], [block & low, block >> 32, seed2 & low, seed2 >> 32]
        for _ in range(10):
            p, q = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
            counter = [q >> 32 ^ counter[1] ^ key[0], q & low, p >> 32 ^ counter[3] ^ key[1], p & low]
            key = [(key[0] + 0x9E3779B9) & low, (key[1] + 0xBB67AE85) & low]
        yield from counter


def draw(items, samples, n):
    drawn = []
    for _ in range(n):
        index = next(samples) % len(items)
        drawn.append(items[index])
        items[index] = items[-1]
        items.pop()
    return drawn


class Record(NamedTuple):
    id: int
    priority: int
    tokens: list
    word: str


@dataclass(eq=False)
class Enqueue:
    """A call that may wait, as are the next two. When it ends, its `outcome` has what the answer must say."""

    rows: list
    producer: str | None = None
    offset: int = 0
    writer: str | None = None
    accepted: int = 0
    skipped: int = 0
    outcome: dict | None = None


@dataclass(eq=False)
class Dequeue:
    n: int
    up_to: bool
    outcome: dict | None = None


@dataclass(eq=False)
class Fetch:
    consumer: str
    generation: int
    rank: int
    step: int
    max_steps: int = 1
    ack_before: int | None = None
    outcome: dict | None = None


@dataclass
class Producer:
    offset: int = 0
    finished: bool = False
    writer: str | None = None


@dataclass
class Consumer:
    spec: dict
    generation: int
    acked: list
    steps: list = field(default_factory=list)  # All since step 0, each with a batch for every rank.
    gathered: list = field(default_factory=list)
    ended: bool = False
    skipped: int = 0
    # The states of earlier generations that led here, as (generation, step).
    ancestors: set = field(default_factory=set)

    @property
    def first(self):
        return min(self.acked)

    @property
    def in_steps(self):
        return [record for step in self.steps[self.first :] for batch in step for record in batch]

    @property
    def held(self):
        return self.in_steps + self.gathered


def has_window(spec):
    return bool(spec["group_by"] or spec["max_tokens"] or spec["pack_to"])


def step_size(spec):
    return spec["batch_size"] * spec["world_size"]


def is_too_long(record, spec):
    return spec["max_length"] is not None and len(record.tokens) > spec["max_length"]


def surely_fill_a_step(records, spec):
    lengths = [len(record.tokens) for record in records if not is_too_long(record, spec)]
    return sum(lengths) >= spec["pack_to"] * step_size(spec) if spec["pack_to"] else len(lengths) >= step_size(spec)


def weight(records):
    """A string counts 8 bytes for its size."""
    return sum(8 + 2 * len(record.tokens) + 8 + len(record.word.encode()) for record in records)


def refused(code, **details):
    return {"code": code, **details}


def done(**fields):
    return {"code": None, **fields}


class Model:
    """Each call does what the manual says, and gives what its answer must say."""

    def __init__(self, kind, capacity, min_after_dequeue, seed, producers):
        self.kind, self.capacity, self.floor, self.closes_after = kind, capacity, min_after_dequeue, producers
        self.samples = philox(seed, 0)
        self.ready, self.producers, self.consumers = [], {}, {}
        self.enqueues, self.draws = [], []  # The two lines of waiting calls.
        self.closed, self.error = False, None
        self.counters = Counter(enqueued=0, acknowledged=0, returned=0, skipped=0)

    @property
    def sealed(self):
        return self.closed and not self.enqueues

    @property
    def above_floor(self):
        return max(0, len(self.ready) - (0 if self.sealed else self.floor))

    def info(self):
        held = [record for consumer in self.consumers.values() for record in consumer.held]
        return {
            "size": len(self.ready),
            "held": len(held),
            "bytes": weight(self.ready + held),
            "closed": self.closed,
            "error": self.error,
            "counters": dict(self.counters),
            "waiters": [("enqueue", call.producer) for call in self.enqueues]
            + [("fetch", call.consumer) if isinstance(call, Fetch) else ("dequeue", None) for call in self.draws],
            "producers": {
                name: (each.offset, each.finished)
                for name, each in self.producers.items()
                if not name.startswith("auto.")
            },
            "consumers": {
                name: {
                    "generation": each.generation,
                    "step": each.first,
                    "next_step": len(each.steps),
                    "acked": each.acked,
                    "ended": each.ended,
                    "held": len(each.held),
                    "held_bytes": weight(each.held),
                    "gathered": len(each.gathered),
                    "skipped": each.skipped,
                    "drained": self.closed and not self.ready and not held,
                }
                for name, each in self.consumers.items()
            },
        }

    # Waiting

    def advance(self):
        """Each line goes as far as it can before the other moves."""
        while self.advance_enqueues() | self.advance_draws():
            pass

    def advance_enqueues(self):
        before = self.counters["enqueued"], len(self.enqueues)
        while self.enqueues and self.try_enqueue(self.enqueues[0]):
            self.enqueues.pop(0)
        return before != (self.counters["enqueued"], len(self.enqueues))

    def advance_draws(self):
        before = len(self.draws)
        while True:
            self.draws = [call for call in self.draws if not self.is_answered(call)]
            if not self.draws:
                break
            head = self.draws[0]
            if not (self.try_deal(head) if isinstance(head, Fetch) else self.try_dequeue(head)):
                break
        return before != len(self.draws)

    def is_answered(self, call):
        if isinstance(call, Fetch):
            call.outcome = self.read(call)
        return call.outcome is not None

    def give_up(self, *calls):
        self.enqueues = [call for call in self.enqueues if call not in calls]
        self.draws = [call for call in self.draws if call not in calls]
        self.advance()

    def time_out(self, call):
        if isinstance(call, Enqueue):
            call.outcome = refused("partly_accepted" if call.accepted else "deadline_exceeded", accepted=call.accepted)
        else:
            call.outcome = refused("deadline_exceeded")
        self.give_up(call)

    # Producers

    def producer(self, name):
        return self.producers.get(name, Producer())

    def enqueue(self, call):
        stored = self.producer(call.producer).offset
        if self.closed or call.offset + len(call.rows) <= stored:
            self.try_enqueue(call, too_late=self.closed)
        else:
            self.enqueues.append(call)
        self.advance()

    def try_enqueue(self, call, too_late=False):
        producer = self.producer(call.producer)
        while call.outcome is None:
            index = call.accepted + call.skipped
            offset = call.offset + index if call.producer else 0
            if call.writer not in (None, producer.writer) or offset > producer.offset:
                call.outcome = refused("offset_gap", accepted=call.accepted)
            elif index == len(call.rows):
                offsets = {"skipped": call.skipped, "next_offset": producer.offset} if call.producer else {}
                call.outcome = done(accepted=call.accepted, **offsets)
            elif offset < producer.offset:
                call.skipped += 1
            elif producer.finished or too_late:
                call.outcome = refused("queue_closed", accepted=call.accepted)
            elif len(self.ready) >= self.capacity:
                return False
            else:
                self.ready.append(Record(self.counters["enqueued"], *call.rows[index]))
                self.counters["enqueued"] += 1
                call.accepted += 1
                if call.producer:
                    self.producers[call.producer] = producer
                    producer.offset += 1
        return True

    def claim(self, name, writer):
        producer = self.producers.setdefault(name, Producer())
        producer.writer = writer
        outcome = done(next_offset=producer.offset, finished=producer.finished)
        self.advance()
        return outcome

    def finish(self, name):
        producer = self.producers.setdefault(name, Producer())
        producer.finished = True
        self.closed |= sum(each.finished for each in self.producers.values()) == self.closes_after
        self.cancel([call for call in self.enqueues if call.producer == name])
        return done(next_offset=producer.offset, finished=True)

    def close(self, cancel, error):
        self.closed, self.error = True, self.error or error
        self.cancel(self.enqueues if cancel else [])
        return done()

    def cancel(self, enqueues):
        for call in enqueues:
            call.outcome = refused("queue_closed", accepted=call.accepted)
        self.give_up(*enqueues)

    # Draws

    def can_never_fill(self, n):
        return n + self.floor > self.capacity and not self.sealed

    def take(self, n):
        if self.kind == "random_shuffle":
            return draw(self.ready, self.samples, n)
        self.ready.sort(key=lambda record: (record.priority if self.kind == "priority" else 0, record.id))
        taken, self.ready = self.ready[:n], self.ready[n:]
        return taken

    def others_leased(self, asker):
        return [each for name, each in self.consumers.items() if each.spec["lease"] and name != asker]

    def may_yet_return(self, asker):
        return any(each.held for each in self.others_leased(asker))

    def reclaim_gathered(self, asker):
        """Once no record can come, a leased trainer's unplanned records go to whoever asks."""
        for each in self.others_leased(asker) if self.sealed else ():
            self.ready, each.gathered = self.ready + each.gathered, []

    def available(self, n, or_fewer, asker=None):
        """How many of `n` may be drawn: None to wait, and 0 at the end."""
        self.reclaim_gathered(asker)
        if self.above_floor >= n or (self.sealed and or_fewer and self.ready):
            return min(n, self.above_floor)
        return 0 if self.sealed and not self.may_yet_return(asker) else None

    def the_end(self, **details):
        return refused("producer_failed", error=self.error) if self.error else refused("out_of_range", **details)

    def dequeue(self, call):
        if call.n == 0:
            call.outcome = done(batches=[[]])
        elif self.can_never_fill(call.n):
            call.outcome = refused("invalid_argument")
        else:
            self.draws.append(call)
        self.advance()

    def try_dequeue(self, call):
        if (n := self.available(call.n, call.up_to)) is not None:
            call.outcome = done(batches=[self.take(n)]) if n else self.the_end(remaining=len(self.ready))
            self.counters["acknowledged"] += n
        return n is not None

    # Consumers. A generation is any number that is new for the name, so the caller passes on the server's.

    def open(self, name, spec, rank, generation):
        consumer = self.consumers.get(name)
        if not has_window(spec) and self.can_never_fill(step_size(spec)):
            return refused("invalid_argument")
        if consumer is None:
            consumer = self.consumers[name] = Consumer(spec, generation, [0] * spec["world_size"])
        elif consumer.spec != spec:
            return refused("spec_mismatch")
        elif rank is not None:
            consumer.acked[rank] = consumer.first  # The rank starts again, and has seen nothing since then.
        return done(generation=consumer.generation, step=consumer.first)

    def refusal(self, name, generation, rank):
        consumer = self.consumers.get(name)
        if consumer is None or consumer.generation != generation:
            return refused("consumer_expired")
        return refused("invalid_argument") if rank >= consumer.spec["world_size"] else None

    def ack(self, name, generation, rank, before):
        if refusal := self.refusal(name, generation, rank):
            return refusal
        consumer = self.consumers[name]
        if before > len(consumer.steps):
            return refused("invalid_argument")
        self.acknowledge(consumer, [rank], before)
        self.advance()
        return done()

    def acknowledge(self, consumer, ranks, before):
        held = len(consumer.held)
        for rank in ranks:
            consumer.acked[rank] = max(consumer.acked[rank], before)
        self.counters["acknowledged"] += held - len(consumer.held)

    def fetch(self, call):
        if self.begin_fetch(call):
            self.draws.append(call)
        self.advance()

    def begin_fetch(self, call):
        """Whether the step has yet to be dealt."""
        call.outcome = self.read(call)
        if call.outcome is None or call.outcome["code"] not in ("consumer_expired", "invalid_argument"):
            self.acknowledge(self.consumers[call.consumer], [call.rank], call.ack_before or 0)
        return call.outcome is None

    def read(self, call):
        if refusal := self.refusal(call.consumer, call.generation, call.rank):
            return refusal
        consumer = self.consumers[call.consumer]
        if call.step > len(consumer.steps):
            return refused("invalid_argument")
        if call.step < consumer.first:
            return refused("consumer_expired")
        if steps := consumer.steps[call.step : call.step + call.max_steps]:
            return done(batches=[step[call.rank] for step in steps], step=call.step)
        return self.the_end() if consumer.ended else None

    def try_deal(self, call):
        consumer = self.consumers[call.consumer]
        size, world_size = step_size(consumer.spec), consumer.spec["world_size"]
        if (n := self.available(size, consumer.spec["last"] != "leave", call.consumer)) is None:
            return False
        consumer.ended = n == 0
        for _ in range(n and min(call.max_steps, self.above_floor // n)):
            records = iter(self.take(n))
            shares = [len(range(rank, n, world_size)) for rank in range(world_size)]
            consumer.steps.append([[next(records) for _ in range(share)] for share in shares])
        return True

    def resume(self, name, state, spec, rank, generation):
        consumer, (_, step) = self.consumers.get(name), state
        if consumer is None:
            return refused("not_found")
        in_history = state[0] == consumer.generation or state in consumer.ancestors
        cannot_fill = not has_window(spec) and self.can_never_fill(step_size(spec))
        if cannot_fill or not in_history or not consumer.first <= step <= len(consumer.steps):
            return refused("invalid_argument")
        self.acknowledge(consumer, range(len(consumer.acked)), step)
        if spec != consumer.spec:
            self.give_back(consumer)
            consumer = self.consumers[name] = Consumer(
                spec,
                generation,
                acked=[step] * spec["world_size"],
                steps=consumer.steps[:step],
                skipped=consumer.skipped,
                ancestors={*consumer.ancestors, (consumer.generation, step)},
            )
        elif rank is not None:
            consumer.acked[rank] = step
        outcome = done(generation=consumer.generation, step=step)
        self.advance()
        return outcome

    def leave(self, name):
        if name in self.consumers:
            self.give_back(self.consumers.pop(name))
        self.advance()
        return done()

    def give_back(self, consumer):
        self.ready += consumer.held
        self.counters["returned"] += len(consumer.in_steps)

    # Windows. The planner is free to choose, so the model is told what it did, and checks that.

    def owes_an_answer(self, name):
        """Whether a fetch of a window's next step must get a step, or the end, with no further call by anyone."""
        consumer = self.consumers[name]
        self.reclaim_gathered(name)
        if self.sealed and not self.may_yet_return(name):
            return True
        # Which records lie above the floor is up to the order, so count on the least useful ones.
        least_useful = sorted(self.ready, key=lambda each: (not is_too_long(each, consumer.spec), len(each.tokens)))
        return surely_fill_a_step(consumer.gathered + least_useful[: self.above_floor], consumer.spec)

    def follow_plan(self, name, info, steps):
        """`info` is the consumer's after a fetch, and `steps` are its new ones, as ids."""
        consumer = self.consumers[name]
        spec, skipped = consumer.spec, info["skipped"] - consumer.skipped
        for _ in range(len(self.ready) if info["ended"] else info["held"] + skipped - len(consumer.held)):
            assert self.above_floor, "the window drew from below the floor"
            consumer.gathered += self.take(1)
            self.advance_enqueues()
        left = {record.id: record for record in consumer.gathered}
        for record in [record for record in consumer.gathered if is_too_long(record, spec)][:skipped]:
            del left[record.id]
            consumer.skipped += 1
            self.counters.update(["skipped", "acknowledged"])
        dealt = [*chain.from_iterable(chain.from_iterable(steps))]
        assert len({*dealt}) == len(dealt) and {*dealt} <= {*left}, "the plan repeats records, or has others"
        steps = [[[left.pop(each) for each in batch] for batch in step] for step in steps]
        consumer.steps += steps
        consumer.gathered = [*left.values()]
        check_plan(steps, spec, is_last=self.sealed and not self.ready and spec["last"] != "leave")
        if info["ended"]:
            assert self.sealed and not self.may_yet_return(name), "the end came too soon"
            assert not left or spec["last"] == "leave", "the end left records out"
            assert not surely_fill_a_step(consumer.gathered, spec), "the end left a whole step out"
            self.ready, consumer.gathered, consumer.ended = self.ready + consumer.gathered, [], True


def check_plan(steps, spec, is_last):
    """How packed rows are filled shows only in an answer, and is checked there."""
    assert all(any(step) for step in steps), "a step is empty"
    batches = [batch for step in steps for batch in step]
    assert is_last or all(batches), "a rank got nothing before the end"
    assert not any(is_too_long(record, spec) for batch in batches for record in batch), "a record is too long"
    lengths = sorted(sorted(len(record.tokens) for record in batch) for batch in batches if batch)
    if not spec["pack_to"]:
        assert all(len(batch) <= spec["batch_size"] for batch in lengths), "a batch has too many rows"
        spans = sorted((batch[0], batch[-1]) for batch in lengths)
        assert all(one[1] <= next_one[0] for one, next_one in pairwise(spans)), "the window was not cut by length"
    if spec["max_tokens"]:
        assert all(len(batch) * batch[-1] <= spec["max_tokens"] for batch in lengths), "a batch is over its budget"
    elif not spec["pack_to"]:
        short = [step for step in steps if sum(map(len, step)) < step_size(spec)]
        assert short in ([], steps[-1:] if is_last else []), "a step is short before the end"
        assert sum(map(len, batches)) <= max(spec["window"], 2 * step_size(spec)), "the plan exceeds the window"
