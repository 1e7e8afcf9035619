"""Groups, keys and the gate at the engine: loaded again from a log or a snapshot, and with payloads lost."""

import shutil
from pathlib import Path

import pytest

import batchfeed as bf
from batchfeed.client.context import Cleanups, QueueContext
from batchfeed.client.retry import Retries
from batchfeed.client.runtime import Tasks
from batchfeed.core import groups
from batchfeed.engine import ticket_timers
from batchfeed.errors import DataLoss, DeadlineExceeded, InvalidArgument, QueueClosed, TicketExpired
from batchfeed.protocol import ConsumerRank, Fetch, Wait
from batchfeed.schema.batch import ConsumerSpec
from tests.support.folder import serving
from tests.support.inputs import drain
from tests.support.rollouts import ROLLOUT, group, prompts, roll_out

BY_PROMPT = ROLLOUT[::-1]  # A priority queue goes by its first component.


def client_of(backend):
    queue = bf.AsyncQueue(QueueContext(backend, Tasks(), Retries(Tasks(), 0), Cleanups()))
    queue.backend = backend
    return queue


@pytest.fixture
async def create(tmp_path):
    async with serving(tmp_path) as service:

        async def create(name="q", components=ROLLOUT, **spec):
            return client_of(await service.create_queue("c", name, bf.QueueSpec(components=components, **spec)))

        yield create


@pytest.fixture(params=["log", "snapshot"])
def reload(request):
    async def reload(queue):
        if request.param == "snapshot":
            await queue.backend.loader.loaded.store.checkpoint()
        await queue.backend.loader.unload()

    return reload


async def test_the_gate_tickets_keys_and_dealt_updates_are_loaded_again(create, reload):
    queue, raw = await create(pacing=bf.Pacing(2, 2), kind="random_shuffle"), await create("raw")
    used, discarded, passed, kept = [await queue.reserve(worker="w", deadline=50) for _ in range(4)]
    await used.put(group(0, 1, 2))
    await discarded.discard()
    await passed.put(group(1), via=raw)
    await roll_out(queue, 2)
    options = {"batch_size": 1, "groups": 2, "consumer": "job", "ack": "manual", "prefetch": 0}
    async with queue.batches(**options) as stream:
        dealt = [await anext(stream) for _ in range(3)]
    await queue.publish(1)
    await roll_out(queue, 3)

    async def state():
        return (await queue.info()).pacing.model_dump(exclude={"oldest_tickets": {"__all__": {"seconds"}}})

    before = await state()
    await reload(queue)
    assert await state() == before
    assert not await queue.enqueue_group(group(0, 1, 2), key=used.key)
    with pytest.raises(InvalidArgument, match="has been used"):
        await queue.enqueue_group(group(0), key=used.key)
    with pytest.raises(TicketExpired):
        await queue.enqueue_group(group(0), key=discarded.key)
    await kept.put(group(4, 1))
    await queue.enqueue_group(group(1, 1), key=passed.key)
    await queue.close()
    await reload(queue)
    again = await drain(queue.batches(**options))

    def said(batch):
        return prompts(batch), batch.keys, batch.groups.tolist(), batch.update, batch.ends_update, batch.update_lengths

    assert list(map(said, again[:3])) == list(map(said, dealt))
    assert sorted((each.update, *prompts(each), *each.versions) for each in again[3:]) == [
        (1, 1, 0),
        (1, 4, 0),
        (2, 3, 1),
    ]


@pytest.mark.parametrize("kind", ["priority", "random_shuffle"])
async def test_a_closed_queue_deals_the_same_updates_after_a_return_and_a_reload(create, reload, kind):
    queues = [await create(name, kind=kind, seed=3, components=BY_PROMPT) for name in ("steady", "troubled")]
    for queue in queues:
        for prompt in range(12):
            await queue.enqueue_group(group(prompt * 5 % 12, *[1] * (1 + prompt % 3)))
        await queue.close()
    got = []
    for _ in range(3):
        async with queues[1].batches(groups=2) as stream:
            got += [prompts(await anext(stream)) for _ in range(2)][:1]
        await reload(queues[1])
    got += map(prompts, await drain(queues[1].batches(groups=2)))
    assert got == list(map(prompts, await drain(queues[0].batches(groups=2))))


async def test_a_paced_priority_queue_goes_by_version_first(create):
    queue = await create(pacing=bf.Pacing(1, 2), kind="priority", components=BY_PROMPT)
    await roll_out(queue, 7, 5, 6)
    async with queue.batches(groups=1, prefetch=0) as stream:
        assert prompts(await anext(stream)) == [5]
        await queue.publish(1)
        await roll_out(queue, 0)
        assert [prompts(await anext(stream)) for _ in range(3)] == [[6], [7], [0]]


async def test_a_key_is_known_while_its_group_is_stored_and_for_a_while_after(create, reload, monkeypatch):
    monkeypatch.setattr(groups, "MAX_PAST_KEYS", 2)
    queue = await create()
    for key in "abcdefg":
        await queue.enqueue_group(group(0), key=key)
    async with queue.batches(groups=1) as stream:
        for _ in range(4):
            await anext(stream)
    await reload(queue)
    assert [key for key in "gfedcba" if await queue.enqueue_group(group(0), key=key)] == ["a"]


async def test_past_keys_count_towards_the_memory_limit_and_take_a_small_part_of_it(create):
    queue = await create()
    memory = (await queue.backend.loader.owner()).store._memory
    memory.limit = 32 * 384 * 5
    await queue.backend.loader.unload()
    for number in range(9):
        await queue.enqueue_group(group(0), key=f"k{number}")
    await queue.close()
    await drain(queue.batches(groups=3))
    assert memory.used == 384 * 5
    assert not await queue.enqueue_group(group(0), key="k4")
    with pytest.raises(QueueClosed):  # It is taken for a new one.
        await queue.enqueue_group(group(0), key="k3")


async def test_a_paced_queue_refuses_a_key_that_it_has_forgotten(create, monkeypatch):
    monkeypatch.setattr(groups, "MAX_PAST_KEYS", 1)
    queue = await create(pacing=bf.Pacing(2, 0))
    for ticket in (both := [await queue.reserve() for _ in range(2)]):
        await ticket.discard()
    with pytest.raises(InvalidArgument, match="ended over 1 keys ago"):
        await queue.enqueue_group(group(0), key=both[0].key)


async def test_a_queue_from_format_1_that_has_had_records_refuses_groups(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "promises/samples/format-1", tmp_path / "data")
    async with serving(folder) as service:
        for name in ("fifo", "random_shuffle", "priority"):
            queue = client_of(await service.queue("stored", name))
            before, record = await queue.info(), await queue.peek(1)
            with pytest.raises(InvalidArgument, match="has had records that are in no group, so it takes no groups"):
                await queue.enqueue_group(dict(record))
            with pytest.raises(InvalidArgument, match="has had records that are in none"):
                await drain(queue.batches(groups=1))
            assert (await queue.info()).counters == before.counters


@pytest.mark.parametrize("lag", [0, 1])
async def test_with_drop_hung_workers_stop_neither_the_run_nor_its_end(create, reload, lag, monkeypatch):
    monkeypatch.setattr(ticket_timers, "_STRAGGLER_SECONDS", 0)
    monkeypatch.setattr(ticket_timers, "_STRAGGLER_CHECK_SECONDS", 0)
    monkeypatch.setattr(ticket_timers, "_LEAST_SECONDS", 0.002)
    queue, hung = await create(pacing=bf.Pacing(2, lag, "drop")), []
    async with queue.batches(groups=2, consumer="job", timeout=10) as stream:
        for update in range(3):
            for prompt in range(2):
                async with queue.reserve(timeout=10) as ticket:
                    await ticket.put(group(update, 1))
                if not prompt:
                    hung += [await queue.reserve(timeout=10) for _ in range(2)]
            assert prompts(await anext(stream)) == [update] * 2
            await queue.publish(update + 1)
    before = [(each.key, each.has_place) for each in await queue.tickets()]
    await reload(queue)
    assert [(each.key, each.has_place) for each in await queue.tickets()] == before
    await hung.pop().put(group(3, 1), version=3)
    await queue.close()
    assert list(map(prompts, await drain(queue.batches(groups=2, consumer="job", timeout=10)))) == [[3]]
    with pytest.raises(TicketExpired, match="its end waits for no straggler"):
        await hung[0].put(group(4))


async def test_a_ticket_of_no_unusual_age_keeps_its_place_from_an_idle_trainer(create, monkeypatch):
    monkeypatch.setattr(ticket_timers, "_STRAGGLER_SECONDS", 60)
    queue = await create(pacing=bf.Pacing(2, 0, "drop"))
    slow = await queue.reserve()
    await roll_out(queue, 0)
    (await queue.backend.loader.owner()).desk.timers._check()
    with pytest.raises(DeadlineExceeded):
        await queue.reserve(timeout=0)
    assert [(each.key, each.has_place) for each in await queue.tickets()] == [(slow.key, True)]


async def test_a_lost_record_takes_its_group_with_it_and_the_place_is_refunded(create):
    queue = await create(pacing=bf.Pacing(2, 0))
    for prompt in range(2):
        await (await queue.reserve()).put(group(prompt))
    store = queue.backend.loader.loaded.store
    with pytest.raises(DataLoss, match=r"records \[0, 1, 2\]"):
        store.drop_lost(store.index.get(store.index.in_order(0)[1:2]), "a test", "")
    await roll_out(queue, 2)
    async with queue.batches(groups=2) as stream:
        assert prompts(await anext(stream)) == [1, 1, 1, 2]


async def test_a_prefetch_does_not_give_a_straggler_up(create):
    queue = await create(pacing=bf.Pacing(1, 2, "drop"))
    straggler, backend = await queue.reserve(), queue.backend
    rank = ConsumerRank("job", (await backend.open_consumer("job", ConsumerSpec(groups=1), 0)).generation)
    await roll_out(queue, 0, 1)
    await backend.fetch(rank, Fetch(0, 5), Wait(0))
    await queue.publish(1)
    await roll_out(queue, 2)
    with pytest.raises(DeadlineExceeded, match=straggler.key):
        await backend.fetch(rank, Fetch(2, prefetch=True), Wait(0))
    assert (await backend.fetch(rank, Fetch(2), Wait(0))).updates[0].update == 2


@pytest.mark.parametrize(
    "setting", [{"capacity": 100}, {"keep": True}, {"subscriptions": ["a"]}, {"min_after_dequeue": 1}], ids=str
)
def test_settings_that_do_not_go_with_pacing_are_refused(setting):
    with pytest.raises(InvalidArgument, match=f"with pacing, {next(iter(setting))}"):
        bf.QueueSpec(components=ROLLOUT, pacing={"groups_per_version": 2, "max_lag": 1}, **setting)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"groups_per_version": 0, "max_lag": 1}, "groups_per_version"),
        ({"groups_per_version": 2}, "max_lag: Field required"),
        ({"groups_per_version": 2, "max_lag": 1, "lag": 1}, "lag: is not a known field"),
        ({"groups_per_version": 2**16, "max_lag": 2}, "196608 tickets, over the limit"),
    ],
)
def test_a_wrong_pacing_is_refused(fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        bf.QueueSpec(components=ROLLOUT, pacing=fields)
