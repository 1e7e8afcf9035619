"""Random calls, waiting ones and cancellations included, must do what the naive model does."""

import asyncio

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import batchfeed as bf
from batchfeed.client.context import Cleanups, QueueContext
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import Tasks
from batchfeed.engine.registry import Service
from batchfeed.errors import BatchfeedError
from batchfeed.protocol import ConsumerRank, Fetch, Wait, fresh_id
from batchfeed.schema.batch import ConsumerSpec
from batchfeed.stores.memory import MemoryStores
from batchfeed.stores.valkey.stores import ValkeyStores
from tests.conftest import LOCAL_KINDS
from tests.support.model import Model

COMPONENTS = [bf.Component("rank", "int64"), bf.Component("tokens", "int16", [-1], pad_value=-1)]
RECORDS = st.lists(st.tuples(st.integers(-2, 2), st.lists(st.integers(0, 99), max_size=3)), max_size=9)


def unpadded(batch):
    width = max(batch.lengths["tokens"], default=0)
    rows = [row.tolist() for row in batch.rows("tokens")]
    assert batch["tokens"].tolist() == [row + [-1] * (width - len(row)) for row in rows]
    return list(zip(batch.ids.tolist(), zip(batch["rank"].tolist(), rows, strict=True), strict=True))


async def outcome(call):
    try:
        result = await call
    except BatchfeedError as error:
        return error.code, error.accepted
    return result if isinstance(result, int) else unpadded(result)


class QueueMachine(RuleBasedStateMachine):
    def __init__(self, stores):
        super().__init__()
        self.stores, self.service = stores, None
        self.runner = asyncio.Runner()
        self.calls = []
        self.consumer_rank = None

    @initialize(
        kind=st.sampled_from(list(LOCAL_KINDS)), floor=st.integers(0, 2), room=st.integers(2, 6), seed=st.integers(1, 9)
    )
    def create(self, kind, floor, room, seed):
        self.model = Model(kind, floor + room, floor, seed)
        self.service = Service(self.stores)
        self.runner.run(self.service.start())
        spec = bf.QueueSpec(kind=kind, components=COMPONENTS, capacity=floor + room, min_after_dequeue=floor, seed=seed)
        self.backend = self.runner.run(self.service.create_queue("model", fresh_id(), spec))
        self.queue = bf.AsyncQueue(QueueContext(self.backend, Tasks(), Retries(Tasks(), 0), Cleanups()))

    def begin(self, call, expected):
        self.calls.append((self.runner.get_loop().create_task(outcome(call)), expected))

    @rule(records=RECORDS)
    def enqueue(self, records):
        self.begin(self.queue.enqueue_many(records), self.model.enqueue(records))

    @rule(n=st.integers(0, 4), up_to=st.booleans())
    def dequeue(self, n, up_to):
        self.begin((self.queue.dequeue_up_to if up_to else self.queue.dequeue_many)(n), self.model.dequeue(n, up_to))

    @precondition(lambda self: self.calls)
    @rule(choice=st.integers(0, 9))
    def cancel(self, choice):
        task, expected = self.calls.pop(choice % len(self.calls))
        task.cancel()
        self.runner.run(asyncio.wait([task]))
        self.model.cancel(expected)

    @rule(cancel=st.booleans(), really=st.integers(0, 5))
    def close(self, cancel, really):
        if really == 5:
            self.runner.run(self.queue.close(cancel))
            self.model.close(cancel)

    @rule(n=st.integers(0, 9))
    def peek(self, n):
        shown = unpadded(self.runner.run(self.queue.peek(n)))
        assert len(shown) == min(n, len(self.model.ready))
        assert all(item in self.model.ready for item in shown)

    @precondition(lambda self: not self.model.consumers and self.model.available(2, True))
    @rule()
    def fetch(self):
        if self.consumer_rank is None:
            info = self.runner.run(self.backend.open_consumer("c", ConsumerSpec(batch_size=2), None))
            self.consumer_rank, self.step = ConsumerRank("c", info.generation), 0
        steps = self.runner.run(self.backend.fetch(self.consumer_rank, Fetch(self.step), Wait()))
        self.step += 1
        self.model.steps.append(self.model.take(self.model.available(2, True)))
        self.model.advance()
        assert steps.records.ids.tolist() == [record_id for record_id, _ in self.model.steps[-1]]

    @precondition(lambda self: self.model.steps)
    @rule()
    def ack_oldest(self):
        self.model.steps.pop(0)
        self.runner.run(self.backend.ack(self.consumer_rank, self.step - len(self.model.steps)))

    @precondition(lambda self: self.consumer_rank)
    @rule()
    def leave(self):
        self.runner.run(self.queue.delete_consumer("c"))
        self.model.ready += [item for step in self.model.steps for item in step]
        self.model.steps, self.consumer_rank = [], None
        self.model.advance()

    async def until_all_are_parked(self):
        lines = self.backend._offers, self.backend._demands
        while self.backend._room._turn or sum(len(line.places) for line in lines) < sum(
            not task.done() for task, _ in self.calls
        ):
            await asyncio.sleep(0)

    @invariant()
    def agrees(self):
        self.runner.run(self.until_all_are_parked())
        info, model = self.runner.run(self.queue.info()), self.model
        held = [item for step in model.steps for item in step]
        assert (info.size, info.held, info.closed) == (len(model.ready), len(held), model.closed)
        assert info.bytes == sum(8 + 2 * len(tokens) for _, (_, tokens) in model.ready + held)
        assert len(info.waiters) == len(model.producers) + len(model.consumers)
        for task, expected in self.calls:
            assert (task.result() if task.done() else None) == expected.get("outcome")
        self.calls = [call for call in self.calls if not call[0].done()]

    def teardown(self):
        if self.service:
            self.runner.run(self.service.delete_container("model"))
            self.runner.run(self.until_all_are_parked())
            self.runner.run(self.service.aclose())
        self.runner.close()


def test_in_memory():
    options = settings(max_examples=300, stateful_step_count=40)
    run_state_machine_as_test(lambda: QueueMachine(MemoryStores()), settings=options)


def test_on_valkey(valkey):
    options = settings(max_examples=80, stateful_step_count=40)
    run_state_machine_as_test(lambda: QueueMachine(ValkeyStores(valkey.url)), settings=options)
