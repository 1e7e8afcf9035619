"""A queue as naive as can be: plain lists, and Philox one sample at a time. It uses nothing of the product."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain, count, pairwise
from typing import NamedTuple

EPOCH_STRIDE = 0x9E3779B97F4A7C15  # Each epoch adds this to the second seed.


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


@dataclass(eq=False)
class Step:
    epoch: int
    batches: list  # One for each rank.


def records_in(steps):
    return [record for step in steps for batch in step.batches for record in batch]


@dataclass
class Consumer:
    spec: dict
    generation: int
    acked: list
    steps: list = field(default_factory=list)  # All since step 0.
    gathered: list = field(default_factory=list)
    gathered_in: int = 0  # Their epoch.
    ended: bool = False
    skipped: int = 0
    oldest: int = 0  # The earliest step that it can go back to.
    commits: list = field(default_factory=lambda: [0])
    earlier: dict = field(default_factory=dict)  # The steps of each earlier generation.

    @property
    def first(self):
        return min(self.acked)

    @property
    def kept(self):
        return records_in(self.steps[self.oldest : self.first])

    @property
    def held(self):
        return records_in(self.steps[self.first :]) + self.gathered

    def fits(self, generation, step):
        """A state fits if all that was trained on before it is still this consumer's history."""
        then = (self.earlier | {self.generation: self.steps}).get(generation)
        return then is not None and self.oldest <= step <= len(self.steps) and then[:step] == self.steps[:step]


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
    """Each call, here or at a subscription, does what the manual says, and gives what its answer must say."""

    def __init__(self, kind, capacity, min_after_dequeue, seed, producers, subscriptions, keep):
        self.capacity, self.floor, self.closes_after = capacity, min_after_dequeue, producers
        self.kind, self.seed, self.keep = kind.removeprefix("padding_"), seed, keep
        self.stored, self.enqueued, self.producers = [], 0, {}
        self.enqueues = []  # The line of waiting enqueues. Each subscription has a line of draws.
        self.closed, self.error = False, None
        self.subscriptions = {
            name: Subscription(self, name) for name in ([""] if subscriptions is None else subscriptions)
        }

    @property
    def sealed(self):
        return self.closed and not self.enqueues

    @property
    def most_ready(self):
        return max((len(each.ready) for each in self.subscriptions.values()), default=len(self.stored))

    @property
    def draws(self):
        return [call for each in self.subscriptions.values() for call in each.draws]

    def info(self, subscription):
        waiting_for_a_reader = {} if self.subscriptions else {"size": len(self.stored)}
        return (subscription.info() | waiting_for_a_reader) | {
            "bytes": weight(self.stored),
            "closed": self.closed,
            "error": self.error,
            "producers": {
                name: (each.offset, each.finished)
                for name, each in self.producers.items()
                if not name.startswith("auto.")
            },
            "subscriptions": {
                name: each.summary() for name, each in self.subscriptions.items() if any(self.subscriptions)
            },
        }

    # Waiting

    def advance(self):
        """Each line goes as far as it can before another moves."""
        while self.advance_enqueues() + sum(each.advance_draws() for each in self.subscriptions.values()):
            pass
        if self.subscriptions:  # With none, records wait for the first.
            self.free()

    def free(self):
        if not self.keep:
            needed = {record.id for each in self.subscriptions.values() for record in each.all_ready + each.held}
            self.stored = [record for record in self.stored if record.id in needed]

    def advance_enqueues(self):
        before = self.enqueued, len(self.enqueues)
        while self.enqueues and self.try_enqueue(self.enqueues[0]):
            self.enqueues.pop(0)
        return before != (self.enqueued, len(self.enqueues))

    def give_up(self, *calls):
        self.enqueues = [call for call in self.enqueues if call not in calls]
        for each in self.subscriptions.values():
            each.draws = [call for call in each.draws if call not in calls]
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
            elif self.most_ready >= self.capacity:
                return False
            else:
                self.stored.append(Record(self.enqueued, *call.rows[index]))
                for each in self.subscriptions.values():
                    each.add(self.stored[-1:])
                self.enqueued += 1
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

    # Subscriptions

    def subscribe(self, name, start=None, **spec):
        new = Subscription(self, name, **spec)
        if name in self.subscriptions:
            return done() if self.subscriptions[name].terms == new.terms else refused("spec_mismatch")
        if (new.epochs != 1 and not self.keep) or (start is None and len(self.stored) < self.enqueued):
            return refused("invalid_argument")
        new.add([] if start == "new" else self.stored)
        self.subscriptions[name] = new
        self.advance()
        return done()

    def unsubscribe(self, name):
        if name in self.subscriptions:
            for call in self.subscriptions.pop(name).draws:
                call.outcome = refused("not_found")
            self.free()
        self.advance()
        return done()


class Subscription:
    def __init__(self, queue, name, kind=None, min_after_dequeue=None, seed=0, epochs=1):
        self.queue, self.name, self.kind, self.seed, self.epochs = (
            queue,
            name,
            kind or queue.kind,
            seed or queue.seed,
            epochs,
        )
        self.floor = queue.floor * (self.kind == queue.kind) if min_after_dequeue is None else min_after_dequeue
        self.terms = self.kind, self.floor, self.seed, epochs
        self.records, self.consumers, self.draws = [], {}, []
        self.ready_in, self.samples_in = {}, {}  # For each epoch that is not over.
        self.repeats_in = Counter()  # For each epoch, how many of the first ready records come without a draw.
        self.put_in(0, [])
        self.has_dealt = False  # Since the latest epoch began.
        self.counters = Counter(acknowledged=0, returned=0, skipped=0)

    @property
    def epoch(self):
        return min(self.ready_in)

    @property
    def ready(self):
        return self.ready_in[self.epoch]

    @property
    def all_ready(self):
        return [*chain.from_iterable(self.ready_in.values())]

    @property
    def held(self):
        return [record for consumer in self.consumers.values() for record in consumer.kept + consumer.held]

    @property
    def sealed(self):
        return self.queue.sealed

    @property
    def above_floor(self):
        return max(0, len(self.ready) - (0 if self.sealed else self.floor))

    def totals(self):
        counters = {"enqueued": self.queue.enqueued, **self.counters}
        return {"size": len(self.all_ready), "held": len(self.held), "counters": counters}

    def summary(self):
        return self.totals() | {"epoch": self.epoch, "records": len(self.records)}

    def info(self):
        return self.totals() | {
            "waiters": [("enqueue", call.producer) for call in self.queue.enqueues]
            + [("fetch", call.consumer) if isinstance(call, Fetch) else ("dequeue", None) for call in self.draws],
            "consumers": {
                name: {
                    "generation": each.generation,
                    "oldest_step": each.oldest,
                    "step": each.first,
                    "next_step": len(each.steps),
                    "acked": each.acked,
                    "ended": each.ended,
                    "kept": len(each.kept),
                    "held": len(each.held),
                    "held_bytes": weight(each.held),
                    "gathered": len(each.gathered),
                    "skipped": each.skipped,
                    "drained": self.queue.closed and not (self.all_ready or self.held or self.has_next_epoch),
                }
                for name, each in self.consumers.items()
            },
        }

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

    # Epochs

    def add(self, records):
        self.records += records
        self.put_in(0, records)

    def put_in(self, epoch, records):
        if epoch not in self.ready_in:
            self.ready_in[epoch], self.samples_in[epoch] = [], philox(self.seed, epoch * EPOCH_STRIDE)
        self.ready_in[epoch] += records

    @property
    def has_next_epoch(self):
        may_begin_one = self.has_dealt and not self.queue.error and self.epoch + 1 != self.epochs
        return len(self.ready_in) > 1 or may_begin_one

    def next_epoch(self):
        if len(self.ready_in) == 1:
            self.put_in(self.epoch + 1, self.records)
            self.has_dealt = False
        del self.repeats_in[self.epoch]
        left_over = len(self.ready_in.pop(self.epoch))
        self.counters.update(skipped=left_over, acknowledged=left_over)

    def unpool(self, consumer):
        if consumer.gathered:
            self.put_in(consumer.gathered_in, consumer.gathered)
        consumer.gathered = []

    # Draws

    def can_never_fill(self, n):
        return n + self.floor > self.queue.capacity and not self.sealed

    def take(self, n):
        if self.kind == "random_shuffle":
            first = [self.ready.pop(0) for _ in range(min(n, self.repeats_in[self.epoch]))]
            self.repeats_in[self.epoch] -= len(first)
            return first + draw(self.ready, self.samples_in[self.epoch], n - len(first))
        self.ready.sort(key=lambda record: (record.priority if self.kind == "priority" else 0, record.id))
        taken, self.ready[:n] = self.ready[:n], []
        return taken

    def others_leased(self, asker):
        return [each for name, each in self.consumers.items() if each.spec["lease"] and name != asker]

    def may_yet_return(self, asker):
        return any(each.held for each in self.others_leased(asker))

    def reclaim_gathered(self, asker):
        """Once no record can come, a leased trainer's unplanned records go to whoever asks."""
        for each in self.others_leased(asker) if self.sealed else ():
            self.unpool(each)

    def available(self, n, or_fewer, asker=None):
        """How many of `n` may be drawn: None to wait, and 0 at the end."""
        self.reclaim_gathered(asker)
        if self.above_floor >= n or (self.sealed and or_fewer and self.ready):
            return min(n, self.above_floor)
        if self.sealed and self.has_next_epoch:
            self.next_epoch()
            return self.available(n, or_fewer, asker)
        return 0 if self.sealed and not self.may_yet_return(asker) else None

    def the_end(self, **details):
        error = self.queue.error
        return refused("producer_failed", error=error) if error else refused("out_of_range", **details)

    def dequeue(self, call):
        if call.n == 0:
            call.outcome = done(batches=[[]])
        elif self.can_never_fill(call.n):
            call.outcome = refused("invalid_argument")
        else:
            self.draws.append(call)
        self.queue.advance()

    def try_dequeue(self, call):
        if (n := self.available(call.n, call.up_to)) is not None:
            call.outcome = (
                done(batches=[self.take(n)], epochs=[self.epoch]) if n else self.the_end(remaining=len(self.ready))
            )
            self.has_dealt |= n > 0
            self.counters["acknowledged"] += n
        return n is not None

    # Consumers. A generation is any number that is new for the name, so the caller passes on the server's.

    def cannot_serve(self, spec):
        cannot_fill = not has_window(spec) and self.can_never_fill(step_size(spec))
        return cannot_fill or (spec["keep_checkpoints"] is None and not self.queue.keep)

    def open(self, name, spec, rank, generation):
        consumer = self.consumers.get(name)
        if self.cannot_serve(spec):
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
        self.queue.advance()
        return done()

    def acknowledge(self, consumer, ranks, before):
        first, checkpoints = consumer.first, consumer.spec["keep_checkpoints"]
        for rank in ranks:
            consumer.acked[rank] = max(consumer.acked[rank], before)
        if consumer.first > first and checkpoints:
            consumer.commits.append(consumer.first)
            oldest = max(consumer.oldest, [*[0] * checkpoints, *consumer.commits][-checkpoints])
            self.counters["acknowledged"] += len(records_in(consumer.steps[consumer.oldest : oldest]))
            consumer.oldest = oldest

    def fetch(self, call):
        if self.begin_fetch(call):
            self.draws.append(call)
        self.queue.advance()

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
            batches, epochs = [step.batches[call.rank] for step in steps], [step.epoch for step in steps]
            return done(batches=batches, epochs=epochs, step=call.step)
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
            consumer.steps.append(Step(self.epoch, [[next(records) for _ in range(share)] for share in shares]))
            self.has_dealt = True
        return True

    def resume(self, name, state, spec, rank, generation):
        consumer, (_, step) = self.consumers.get(name), state
        if consumer is None:
            return refused("not_found")
        if self.cannot_serve(spec) or not consumer.fits(*state):
            return refused("invalid_argument")
        self.acknowledge(consumer, range(len(consumer.acked)), step)
        if goes_back := step < consumer.first:
            consumer.commits = [*(each for each in consumer.commits if each < step), step]
        if goes_back or spec != consumer.spec:
            self.give_back(consumer, step, self.name and self.queue.closed and not has_window(consumer.spec))
            consumer = self.consumers[name] = replace(
                consumer,
                spec=spec,
                generation=generation,
                acked=[step] * spec["world_size"],
                steps=consumer.steps[:step],
                ended=False,
                earlier=consumer.earlier | {consumer.generation: consumer.steps},
            )
        elif rank is not None:
            consumer.acked[rank] = step
        outcome = done(generation=consumer.generation, step=step)
        self.queue.advance()
        return outcome

    def leave(self, name):
        if name in self.consumers:
            self.give_back(consumer := self.consumers.pop(name), consumer.first)
            self.counters["acknowledged"] += len(consumer.kept)
        self.queue.advance()
        return done()

    def give_back(self, consumer, first, repeat=False):
        for step in consumer.steps[first:][:: -1 if repeat else 1]:
            records = records_in([step])
            self.put_in(step.epoch, [] if repeat else records)
            if repeat:
                self.ready_in[step.epoch][:0] = records
                self.repeats_in[step.epoch] += len(records)
            self.counters["returned"] += len(records)
        self.unpool(consumer)

    # Windows. The planner is free to choose, so the model is told what it did, and checks that.

    def owes_an_answer(self, name):
        """Whether a fetch of a window's next step must get a step, or the end, with no further call by anyone."""
        consumer = self.consumers[name]
        self.reclaim_gathered(name)
        if consumer.gathered_in != self.epoch:
            self.unpool(consumer)
        if self.sealed and not self.may_yet_return(name):
            return True
        # Which records lie above the floor is up to the order, so count on the least useful ones.
        least_useful = sorted(self.ready, key=lambda each: (not is_too_long(each, consumer.spec), len(each.tokens)))
        return surely_fill_a_step(consumer.gathered + least_useful[: self.above_floor], consumer.spec)

    def follow_plan(self, name, info, epoch, steps):
        """`info` is the consumer's after a fetch, `epoch` the subscription's, and `steps` are the new ones, as ids."""
        consumer = self.consumers[name]
        spec, skipped = consumer.spec, info["skipped"] - consumer.skipped
        while self.epoch < epoch:
            self.unpool(consumer)
            assert self.sealed and self.has_next_epoch, "an epoch began out of turn"
            check_left_over(self.ready, spec)
            self.next_epoch()
        consumer.gathered_in = self.epoch
        for _ in range(len(self.ready) if info["ended"] else info["held"] + skipped - len(consumer.held)):
            assert self.above_floor, "the window drew from below the floor"
            consumer.gathered += self.take(1)
            self.queue.advance_enqueues()
        left = {record.id: record for record in consumer.gathered}
        for record in [record for record in consumer.gathered if is_too_long(record, spec)][:skipped]:
            del left[record.id]
            consumer.skipped += 1
            self.counters.update(["skipped", "acknowledged"])
        dealt = [*chain.from_iterable(chain.from_iterable(steps))]
        assert len({*dealt}) == len(dealt) and {*dealt} <= {*left}, "the plan repeats records, or has others"
        steps = [[[left.pop(each) for each in batch] for batch in step] for step in steps]
        consumer.steps += [Step(self.epoch, batches) for batches in steps]
        self.has_dealt |= bool(steps)
        consumer.gathered = [*left.values()]
        check_plan(steps, spec, self.epoch, is_last=self.sealed and not self.ready and spec["last"] != "leave")
        if info["ended"]:
            assert self.sealed and not self.may_yet_return(name) and not self.has_next_epoch, "the end came too soon"
            check_left_over(consumer.gathered, spec)
            self.unpool(consumer)
            consumer.ended = True


def check_left_over(records, spec):
    assert not records or spec["last"] == "leave", "an epoch's end left records out"
    assert not surely_fill_a_step(records, spec), "an epoch's end left a whole step out"


def check_plan(steps, spec, epoch, is_last):
    """How packed rows are filled shows only in an answer, and is checked there."""
    assert all(any(step) for step in steps), "a step is empty"
    batches = [batch for step in steps for batch in step]
    assert is_last or all(batches), "a rank got nothing before the end"
    assert not any(is_too_long(record, spec) for batch in batches for record in batch), "a record is too long"
    lengths = sorted(sorted(len(record.tokens) for record in batch) for batch in batches if batch)
    if not spec["pack_to"]:
        assert all(len(batch) <= spec["batch_size"] for batch in lengths), "a batch has too many rows"
        spans = sorted((batch[0], batch[-1]) for batch in lengths)
        # Later epochs are cut only roughly by length, so that their batches differ from the first one's.
        assert epoch or all(one[1] <= later[0] for one, later in pairwise(spans)), "the window was not cut by length"
    if spec["max_tokens"]:
        assert all(len(batch) * batch[-1] <= spec["max_tokens"] for batch in lengths), "a batch is over its budget"
    elif not spec["pack_to"]:
        short = [step for step in steps if sum(map(len, step)) < step_size(spec)]
        assert short in ([], steps[-1:] if is_last else []), "a step is short before the end"
        assert sum(map(len, batches)) <= max(spec["window"], 2 * step_size(spec)), "the plan exceeds the window"
