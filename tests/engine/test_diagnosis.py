"""Each way for GPUs to sit idle, staged on a service whose clock the test moves."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from batchfeed.batching.batch_format import BatchFormat
from batchfeed.engine import waiting
from batchfeed.engine.monitoring import evidence, status
from batchfeed.engine.registry import Service
from batchfeed.errors import DeadlineExceeded
from batchfeed.protocol import ConsumerRank, Fetch, ProducerOffset, Wait
from batchfeed.records.convert import from_any
from batchfeed.schema.batch import BatchSpec, ConsumerSpec
from batchfeed.schema.loop import LoopReport
from batchfeed.schema.queue import QueueSpec
from batchfeed.storage.budget import Budget
from batchfeed.storage.folder.storage import FolderStorage
from batchfeed.storage.memory import MemoryStorage
from tests.support.staging import TOKENS, parked

RECOVERED = "Trainers get their batches now, after an earlier wait."


class Scene:
    def __init__(self):
        self.now = time.monotonic()
        self.service = Service(MemoryStorage(), wall_clock=lambda: self.now)
        self.tasks = []

    async def create(self, **spec):
        self.queue = await self.service.create_queue("default", "q", QueueSpec(components=TOKENS, **spec))
        (await self.queue.loader.owner()).slowest.meters.clock = lambda: self.now
        self.now += 60

    async def reload(self, folder):
        """Start again on a folder, with what it has."""
        await self.service.aclose()
        self.service = Service(FolderStorage(folder, Budget()), wall_clock=lambda: self.now)
        await self.service.start()
        if await self.service.places():
            self.queue = await self.service.queue("default", "q")
            meters = (await self.queue.loader.owner()).slowest.meters
            meters.clock, meters.began = lambda: self.now, self.now

    def put(self, count, position=None, length=lambda index: 1):
        records = from_any(self.queue.components, [[[0] * length(index), index] for index in range(count)])
        return self.queue.enqueue(records, position, Wait())

    def take(self, count, timeout=None):
        return self.queue.dequeue(BatchFormat(BatchSpec(batch_size=count), self.queue.components), Wait(timeout))

    async def join(self, name="run", **spec):
        info = await self.queue.open_consumer(name, ConsumerSpec(**{"batch_size": 1} | spec), None)
        return [ConsumerRank(name, info.generation, rank) for rank in range(info.spec.world_size)]

    def fetch(self, consumer_rank, step, ack_before=None):
        return self.queue.fetch(consumer_rank, Fetch(step, ack_before=ack_before), Wait())

    async def report(self, consumer_rank, **fields):
        loop = LoopReport(**{"seconds": 10, "steps": 10, "next_in": 3, "data_share": 0} | fields)
        await self.queue.ack(consumer_rank, None, loop)

    async def train(self, *loops):
        """A job with a rank for each report."""
        await self.put(100)
        ranks = await self.join(world_size=len(loops))
        for consumer_rank, loop in zip(ranks, loops, strict=True):
            await self.fetch(consumer_rank, 0)
            await self.report(consumer_rank, **loop)
        return ranks

    async def park(self, call):
        self.tasks.append(await parked(self.queue, call))

    async def verdict(self):
        summary = await self.queue.summary()
        return summary.cause, summary.verdict

    async def headline(self):
        summary = await self.queue.summary()
        return summary.cause, summary.headline, summary.tone


@pytest.fixture
async def scene(monkeypatch):
    scene = Scene()
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: scene.now))
    yield scene
    await scene.service.aclose()
    await asyncio.gather(*scene.tasks, return_exceptions=True)


async def test_silent_producers_are_named_with_their_error(scene):
    await scene.create()
    assert await scene.verdict() == ("none", "Idle: no trainer is asking for records.")
    await scene.park(scene.take(2))
    assert await scene.verdict() == ("producers", "Trainers wait for the producers: nothing has come in yet.")
    await scene.put(1)
    await scene.queue.report_error("p3", "OSError")
    scene.now += 94
    assert await scene.verdict() == (
        "producer_error",
        "Producer 'p3' failed with 'OSError'. Trainers wait for the producers: nothing has come in for 94 s.",
    )
    measured = (await scene.queue.summary()).this_server
    assert (measured.starved_seconds, measured.starved_share) == (pytest.approx(94), 1)


async def test_the_floor_is_the_cause_until_it_is_reached_and_again_when_records_stop(scene):
    await scene.create(min_after_dequeue=100)
    await scene.put(50)
    await scene.park(scene.take(10))
    cause, sentence = await scene.verdict()
    assert cause == "floor"
    assert sentence.startswith("The floor of 100 holds back the 50 ready records")
    scene.now += 3
    await scene.put(60)
    await scene.tasks[0]
    await scene.park(scene.take(10))
    scene.now += 3
    cause, sentence = await scene.verdict()
    assert cause == "producers"
    assert sentence.startswith("The producers are too slow")
    scene.now += 30
    assert (await scene.verdict())[0] == "floor"


async def test_a_full_queue_is_well_only_while_a_trainer_takes_records(scene):
    await scene.create(capacity=2)
    await scene.park(scene.put(3))
    scene.now += 5
    assert (await scene.verdict())[0] == "no_trainer"
    await scene.take(1)
    await scene.tasks[0]
    await scene.park(scene.put(1))
    assert await scene.headline() == ("trainers", "Producers ahead", "good")
    scene.now += 15
    assert (await scene.verdict())[0] == "trainers", "it may be in its first step"
    scene.now += 15
    assert await scene.headline() == ("no_trainer", "No trainer", "warn")
    assert (await scene.verdict())[1].endswith("the last batch was taken 30 s ago.")
    await scene.take(2)
    await scene.tasks[1]
    scene.now += 60
    summary = await scene.queue.summary()
    assert (summary.cause, summary.this_server.blocked_seconds) == ("none", pytest.approx(35))


async def test_a_byte_limit_names_who_holds_the_bytes(scene):
    await scene.create(max_bytes=24)
    await scene.put(2)
    [hoarder] = await scene.join("hoarder", batch_size=2)
    await scene.fetch(hoarder, 0)
    await scene.park(scene.put(1))
    await scene.park(scene.take(1))
    assert await scene.verdict() == (
        "memory",
        "Trainers wait because max_bytes=24 is reached, and 'hoarder' holds 2 records.",
    )


@pytest.mark.parametrize("acks", [True, False], ids=["auto ack", "between checkpoints"])
async def test_a_rank_that_falls_behind_is_named(scene, acks):
    await scene.create()
    await scene.put(100)
    ranks = await scene.join(world_size=3)
    for step in range(8):
        scene.now += 1
        for consumer_rank in ranks:
            if step < 3 or consumer_rank.rank != 1:
                await scene.fetch(consumer_rank, step, step if acks else None)
        assert (await scene.verdict())[0] == ("slow_rank" if step >= 5 else "step")
    assert (await scene.verdict())[1] == "Rank 1 of 'run' is 5 steps and 4 s behind."
    assert [rank.lag for rank in (await scene.queue.details()).consumers[0].ranks] == [0, 5, 0]


async def test_a_rank_that_hangs_while_the_others_wait_for_it_is_one_step_behind(scene):
    await scene.create()
    await scene.put(10)
    ranks = await scene.join(world_size=2)
    for consumer_rank in ranks:
        await scene.fetch(consumer_rank, 0)
    await scene.queue.ack(ranks[0], 1)
    scene.now += 600
    assert await scene.verdict() == ("slow_rank", "Rank 1 of 'run' is 1 step and 10 min behind.")
    await scene.take(1)
    assert (await scene.verdict())[0] == "none", "the job is taken for stopped once another goes on"


async def test_ranks_that_pause_together_are_not_slow_and_one_that_never_came_is(scene):
    await scene.create()
    await scene.put(10)
    ranks = await scene.join(world_size=2)
    await scene.fetch(ranks[0], 0)
    await scene.fetch(ranks[0], 1)
    scene.now += 30
    assert await scene.verdict() == (
        "slow_rank",
        "Rank 1 of 'run' has not fetched in the last 30 s, while the others have.",
    )
    await scene.fetch(ranks[1], 0)
    assert (await scene.verdict())[0] == "step"


async def test_the_ways_to_end(scene):
    await scene.create()
    await scene.put(1)
    [leased] = await scene.join(lease=1000.0)
    await scene.fetch(leased, 0)
    await scene.queue.close(False, None)
    assert await scene.verdict() == ("none", "Closed, with 1 record left.")
    [other] = await scene.join("other")
    await scene.park(scene.fetch(other, 0))
    scene.now += 20
    assert (await scene.verdict())[0] == "ending"
    await scene.queue.ack(leased, 1)
    assert await scene.verdict() == ("finished", "Closed and drained, after 1 record.")
    await scene.queue.close(False, "disk full")
    assert await scene.verdict() == ("failed", "The queue was closed with the error 'disk full'.")


async def test_steps_that_are_sent_again_are_counted(scene):
    await scene.create()
    await scene.put(6)
    [consumer_rank] = await scene.join(batch_size=2)
    await scene.fetch(consumer_rank, 0)
    await scene.queue.fetch(consumer_rank, Fetch(0, max_steps=3), Wait())
    assert (await scene.queue.summary()).this_server.resent == 2


async def test_a_packed_row_is_as_long_as_it_was_asked_to_be(scene):
    await scene.create()
    await scene.put(3, length=lambda index: 4)
    await scene.queue.close(False, None)
    [consumer_rank] = await scene.join(batch_size=2, pack_to=8)
    await scene.fetch(consumer_rank, 0)
    assert (await scene.queue.summary()).this_server.padding_efficiency == 12 / 16


async def test_one_giant_does_not_flatten_the_histogram_and_resent_records_are_not_in_it(scene):
    await scene.create()
    for _ in range(2):
        await scene.put(200, ProducerOffset("p", 0), length=lambda index: 1 + index % 4 if index else 100_000)
    [lengths] = (await scene.queue.details()).lengths
    assert (lengths.start, lengths.width, lengths.counts, lengths.max) == (1, 1, [49, 50, 50, 51], 100_000)


async def test_the_details_of_a_crowd_are_short_and_show_who_needs_a_look(scene):
    await scene.create()
    for producer in range(100):
        await scene.put(1, ProducerOffset(f"p{producer}", 0))
    await scene.queue.report_error("p99", "broke")
    ranks = await scene.join("zoo", world_size=100)
    for consumer_rank in ranks[:-1]:
        await scene.fetch(consumer_rank, 0)
    for consumer in range(50):
        await scene.park(scene.fetch(*await scene.join(f"c{consumer}"), 0))
    details = await scene.queue.details()
    assert (details.producer_count, details.consumer_count, details.this_server.waiting_trainers) == (100, 51, 50)
    assert [len(details.producers), len(details.consumers)] == [status.CALLERS_SHOWN] * 2
    assert len(details.waiters) == status.WAITERS_SHOWN
    assert (details.producers[0].id, details.producers[0].error) == ("p99", "broke")
    ranks = details.consumers[0].ranks
    assert (len(ranks), ranks[-1].rank, ranks[-1].lag) == (status.RANKS_SHOWN, 99, 1)


async def test_loads_that_have_ended_do_not_crowd_out_other_producers(scene):
    await scene.create()
    await scene.put(1, ProducerOffset("worker", 0))
    await scene.queue.finish_producer("worker")
    for number in range(status.CALLERS_SHOWN):
        await scene.put(1, ProducerOffset(f"load.{number}", 0))
    await scene.put(1, ProducerOffset("silent", 0))
    await scene.put(1, ProducerOffset("auto.1", 0))
    assert [each.id for each in (await scene.queue.details()).producers[:3]] == ["silent", "auto.1", "load.0"]
    scene.now += 600
    await scene.put(1, ProducerOffset("load.running", 0))
    details = await scene.queue.details()
    assert [each.id for each in details.producers[:4]] == ["silent", "load.running", "worker", "load.0"]
    assert details.producer_count == status.CALLERS_SHOWN + 3


async def test_a_producers_error_outranks_idleness_the_floor_and_other_producers(scene):
    reason = f"OSError: cannot read {'/long' * 20}/shard-0042.tar, {'because ' * 10}"
    await scene.create(kind="random_shuffle", min_after_dequeue=1000)
    await scene.put(50, ProducerOffset("first", 0))
    await scene.queue.report_error("first", reason)
    assert await scene.headline() == ("producer_error", "Producer failed", "bad")
    await scene.park(scene.take(10))
    assert (await scene.verdict())[1].startswith(f"Producer 'first' failed with {reason!r}. The floor of 1,000 holds")
    await scene.put(2000, ProducerOffset("second", 0))
    await scene.tasks[0]
    assert (await scene.verdict())[0] == "producer_error"
    await scene.put(1, ProducerOffset("first", 50))
    assert await scene.headline() == ("none", "Flowing", "good")
    await scene.queue.close(False, reason)
    assert reason in (await scene.verdict())[1]


async def test_the_error_of_an_unnamed_producer_stands_until_others_have_long_taken_its_place(scene):
    await scene.create()
    await scene.queue.report_error("auto.1", "broke")
    scene.now += evidence.REPLACED_SECONDS
    assert (await scene.verdict())[0] == "producer_error"
    await scene.put(1)
    assert (await scene.verdict())[0] == "none"


@pytest.mark.parametrize(
    ("spec", "rate", "expected"),
    [
        ({}, 0, "Filling"),
        ({}, 1, "Waiting for producers"),
        ({"min_after_dequeue": 5}, 1, "Waiting for producers"),
        ({"min_after_dequeue": 5}, 20, "Waiting for producers"),
    ],
)
async def test_a_producer_that_sends_every_25_seconds_keeps_one_headline(scene, spec, rate, expected):
    await scene.create(**spec)
    headlines, waiting = set(), None
    for second in range(100):
        if second % 25 == 0:
            await scene.put(20)
        for _ in range(rate):
            if waiting is None or waiting.done():
                scene.tasks.append(waiting := asyncio.ensure_future(scene.take(1)))
            await scene.queue.info(), await asyncio.sleep(0)
        scene.now += 1
        if second >= 25:
            headlines.add((await scene.headline())[1])
    assert headlines == {expected}


async def test_a_trainer_that_polls_is_starved_between_its_calls(scene):
    await scene.create(min_after_dequeue=100)
    for _ in range(20):
        with pytest.raises(DeadlineExceeded):
            await scene.take(10, timeout=0)
        scene.now += 0.5
    assert (await scene.queue.summary()).this_server.starved_share > 0.9
    assert await scene.verdict() == (
        "producers",
        "Trainers wait for the producers: nothing has come in yet; the floor of 100 is not reached.",
    )
    await scene.put(3)
    assert (await scene.verdict())[1].startswith("The floor of 100 holds back the 3 ready records")
    scene.now += 20
    assert await scene.verdict() == ("none", "Idle: no trainer is asking for records; the floor of 100 is not reached.")


async def test_a_closed_queue_names_the_trainer_that_has_not_committed(scene):
    await scene.create()
    await scene.put(2)
    await scene.queue.close(False, None)
    [consumer_rank] = await scene.join(batch_size=2)
    await scene.fetch(consumer_rank, 0)
    assert await scene.headline() == ("uncommitted", "Not committed", "plain")
    scene.now += 20
    assert await scene.headline() == ("uncommitted", "Not committed", "warn")
    assert "'run' has sent nothing for 20 s, and holds 2 that it has not committed" in (await scene.verdict())[1]


WORKS, WAITS = {"place": "train.py:9", "place_share": 0.9}, {"peer_share": 0.9, "place": "barrier", "place_share": 0.9}
SYNCS = {"place": "train.py:12", "place_share": 0.9, "cpu_share": 1}  # It spins until the GPU has a result.


@pytest.mark.parametrize(
    ("loops", "slow"),
    [
        ([WAITS, WORKS], 1),
        ([WORKS, WAITS | {"cpu_share": 1}], 0),
        ([SYNCS, SYNCS, WORKS, SYNCS], 2),
        ([WORKS, WORKS, WAITS], 0),
        ([SYNCS, WORKS], None),
        ([WAITS, WAITS], None),
        ([WORKS, WORKS, WORKS, WORKS, WAITS], None),
        ([WORKS, {"peer_share": 0.1}], None),
        ([WAITS | {"seconds": 1}, WORKS | {"seconds": 1}], None),
    ],
)
async def test_a_rank_is_named_only_if_the_others_are_seen_to_wait_for_it(scene, loops, slow):
    await scene.create()
    await scene.train(*loops)
    details = await scene.queue.details()
    assert [rank.rank for rank in details.consumers[0].ranks if rank.is_slow] == ([] if slow is None else [slow])
    assert (details.cause, details.tone) == (("step", "plain") if slow is None else ("slow_rank", "warn"))
    assert details.verdict.startswith("The time goes to the training step" if slow is None else f"Rank {slow} of")


async def test_a_frozen_rank_is_told_by_its_silence(scene):
    await scene.create()
    ranks = await scene.train({}, {})
    scene.now += 8
    await scene.report(ranks[0], steps=0, stuck_seconds=8)
    cause, verdict = await scene.verdict()
    assert (cause, verdict.startswith("Rank 1 of 'run' has sent nothing for 8 s")) == ("slow_rank", True)
    scene.now += 60
    for consumer_rank in ranks:
        await scene.report(consumer_rank, steps=0, stuck_seconds=68)
    assert await scene.headline() == ("step", "Training step", "warn")


async def test_only_the_loops_own_wait_is_starvation(scene):
    await scene.create()
    [consumer_rank] = await scene.train({})
    await scene.queue.fetch(consumer_rank, Fetch(1, max_steps=99), Wait())
    await scene.park(scene.queue.fetch(consumer_rank, Fetch(100, prefetch=True), Wait()))
    scene.now += 8
    for share, cause in [(0.01, "none"), (0.6, "producers")]:
        await scene.report(consumer_rank, data_share=share)
        summary = await scene.queue.summary()
        assert (summary.cause, summary.this_server.starved_share) == (cause, share)


@pytest.mark.parametrize(("waits", "cause"), [(0, "none"), (10, "producers")])
async def test_with_a_supply_in_bursts_the_loops_waits_count_over_the_whole_period(scene, waits, cause):
    await scene.create()
    [consumer_rank] = await scene.join()
    for step in range(4):
        await scene.put(1)
        await scene.fetch(consumer_rank, step)
        await scene.park(scene.queue.fetch(consumer_rank, Fetch(step + 1, prefetch=True), Wait()))
        for second in range(25):
            scene.now += 1
            await scene.report(consumer_rank, seconds=1, data_share=float(second >= 25 - waits))
            assert step < 2 or (await scene.verdict())[0] == cause


async def test_a_loop_that_waits_while_batches_are_ready_is_held_up_by_their_delivery(scene):
    await scene.create()
    [consumer_rank] = await scene.train({"data_share": 0.6})
    assert await scene.verdict() == ("none", RECOVERED), "that report has the wait for the first batch"
    scene.now += 11
    await scene.report(consumer_rank, data_share=0.6)
    assert (await scene.verdict())[0] == "delivery"


async def test_a_loop_whose_wait_has_timed_out_is_not_waiting_for_a_delivery(scene):
    await scene.create()
    [consumer_rank] = await scene.join()
    with pytest.raises(DeadlineExceeded):
        await scene.queue.fetch(consumer_rank, Fetch(0), Wait(0))
    scene.now += 30
    await scene.report(consumer_rank, steps=0, stuck_seconds=30, data_share=1)
    assert await scene.verdict() == ("none", "Idle: no trainer is asking for records.")


async def test_the_rate_is_what_the_ranks_take(scene):
    await scene.create()
    await scene.put(1600)
    scene.now = int(scene.now) + 0.999
    ranks = await scene.join(batch_size=8, world_size=2)
    for second in range(10):
        scene.now += 1
        for consumer_rank, steps in zip(ranks, (10, 2), strict=True):
            await scene.queue.fetch(consumer_rank, Fetch(second * steps, max_steps=steps), Wait())
    assert (await scene.queue.summary()).delivery_rate == pytest.approx(96, abs=0.1)


async def test_the_least_and_greatest_length_are_exact_and_the_sample_has_no_stride(scene):
    await scene.create()
    await scene.put(1024, length=lambda index: {301: 9000, 303: 0}.get(index, 100 if index % 2 else 5))
    [lengths] = (await scene.queue.details()).lengths
    assert (lengths.min, lengths.max, lengths.records) == (0, 9000, 1024)
    assert sorted(lengths.counts)[-2] > 100


async def test_a_queue_with_no_subscription_shows_what_it_stores(scene):
    await scene.create(subscriptions=[])
    await scene.put(3)
    assert ((await scene.queue.info()).size, len(await scene.queue.sample(2))) == (3, 2)
    assert await scene.verdict() == ("none", "Filling: the queue has no subscription.")
    await scene.queue.close(False, None)
    assert await scene.verdict() == ("none", "Closed, with 3 records left, and no subscription.")


@pytest.mark.parametrize("ready", [0, 50])
@pytest.mark.parametrize(("committed", "cause"), [(2, "none"), (1, "uncommitted")])
async def test_what_a_loop_that_left_had_only_read_ahead_is_not_uncommitted(scene, ready, committed, cause):
    await scene.create()
    await scene.put(4 + ready)
    await scene.queue.close(False, None)
    [consumer_rank] = await scene.join()
    await scene.queue.fetch(consumer_rank, Fetch(0, max_steps=4), Wait())
    await scene.report(consumer_rank)
    assert await scene.headline() == ("none", "Flowing", "good")
    await scene.report(consumer_rank, left_at=2)
    await scene.report(consumer_rank)  # The heartbeat's last, which is late.
    await scene.queue.ack(consumer_rank, committed)
    scene.now += 40
    found, verdict = await scene.verdict()
    assert (found, "'run' left its loop 40 s ago" in verdict) == (cause, True)
    assert ("has not committed 1 step that it took" in verdict) == (cause == "uncommitted")
    await scene.fetch(consumer_rank, 2)
    assert not (await scene.queue.details()).consumers[0].ranks[0].has_left


@pytest.mark.parametrize(("ack", "left_at"), [("manual", 3), ("auto", 2)])
def test_a_stream_says_that_it_has_left_and_what_it_has_to_commit(create, http, ack, left_at):
    queue = create()
    queue.enqueue_many({"x": range(40)})
    queue.close()
    with queue.batches(2, consumer="run", ack=ack) as stream:
        next(stream), next(stream), next(stream)
    document = http("GET", "q/status").json
    [rank] = document["consumers"][0]["ranks"]
    assert (rank["has_left"], document["cause"]) == (True, "uncommitted" if ack == "manual" else "none")
    stream.commit(stream.state_dict(left_at - 1))
    assert http("GET", "q/status").json["cause"] == "none"


@pytest.mark.parametrize(("closed", "ranks"), [(True, 1), (False, 1), (False, 2)])
async def test_a_trainer_that_was_killed_is_named_with_its_silence(scene, closed, ranks):
    await scene.create(capacity=100)
    await scene.train(*[{}] * ranks)
    if closed:
        await scene.queue.close(False, None)
    scene.now += 12
    details = await scene.queue.details()
    assert (details.cause, details.tone, details.consumers[0].ranks[0].idle_seconds) == ("no_trainer", "warn", 12)
    assert details.verdict.startswith("Trainer 'run' has sent nothing for 12 s, with 100 records left")
    await scene.take(1)
    assert (await scene.verdict())[0] == "none", "another has taken its place"


async def test_a_dead_rank_is_not_called_slow_by_its_last_report(scene):
    await scene.create()
    ranks = await scene.train({}, WORKS)
    scene.now += 3
    await scene.report(ranks[0], **WAITS, seconds=3, steps=0, stuck_seconds=3)
    assert (await scene.verdict())[1].startswith("Rank 1 of 'run' has sent nothing for 3 s; the others wait")


async def test_a_restart_is_named_and_is_blamed_on_nobody(scene, tmp_path):
    await scene.reload(tmp_path)
    await scene.create(capacity=98)
    await scene.put(98)
    ranks = await scene.join(world_size=2)
    await scene.fetch(ranks[0], 0)
    await scene.reload(tmp_path)
    await scene.park(scene.put(10))
    scene.now += 12
    assert (await scene.verdict())[0] == "trainers", "a trainer may be in a long step"
    for consumer_rank in ranks:
        await scene.fetch(consumer_rank, 0)
        await scene.report(consumer_rank, data_share=0.92)
    cause, verdict = await scene.verdict()
    assert (cause, "92%" in verdict) == ("trainers", False)
    assert verdict.endswith("The queue was loaded 12 s ago, after a restart or a change of owner.")


@pytest.mark.parametrize("count", [5, 12])
async def test_a_producer_that_was_killed_is_the_cause_and_one_that_finished_is_not(scene, count):
    await scene.create(min_after_dequeue=10)
    await scene.put(count, ProducerOffset("p1", 0))
    await scene.park(scene.take(4))
    scene.now += 40
    cause, verdict = await scene.verdict()
    assert (cause, "producer 'p1' has been silent for 40 s" in verdict) == ("producers", True)
    await scene.queue.finish_producer("p1")
    assert (await scene.verdict())[0] == "floor"


async def test_a_wait_that_is_over_is_neither_the_cause_nor_quoted(scene):
    await scene.create()
    [consumer_rank] = await scene.join()
    await scene.park(scene.fetch(consumer_rank, 0))
    scene.now += 20
    await scene.put(900)
    await scene.tasks[0]
    for second in range(1, 10):
        scene.now += 1
        await scene.fetch(consumer_rank, second)
        await scene.report(consumer_rank, data_share=1 - second / 11)
        assert await scene.verdict() == ("none", RECOVERED)


@pytest.mark.parametrize(("period", "phases"), [(25, [0]), (4, [0]), (20, [0, 5])])
async def test_bursts_have_one_true_rate_wherever_it_is_shown(scene, period, phases):
    await scene.create()
    await scene.park(scene.take(10_000))
    for second in range(5 * period):
        if second % period in phases:
            await scene.put(8 * period // len(phases))
        scene.now += 1
        if second >= 3 * period:
            summary = await scene.queue.summary()
            assert (summary.enqueue_rate, "8 records a second come in" in summary.verdict) == (8, True)


async def test_a_rank_that_died_before_a_restart_is_named_after_it(scene, tmp_path):
    await scene.reload(tmp_path)
    await scene.create()
    ranks = await scene.train({}, {})
    await scene.reload(tmp_path)
    scene.now += 8
    assert "'run' has sent nothing for at least 8 s" in (await scene.verdict())[1]
    await scene.report(ranks[0], **WAITS, steps=0, stuck_seconds=50)
    assert (await scene.verdict())[1].startswith("Rank 1 of 'run' has sent nothing for at least 8 s")


async def test_one_of_a_thing_is_in_the_singular(scene):
    await scene.create(min_after_dequeue=5)
    await scene.put(1)
    for _ in range(2):
        await scene.park(scene.take(1))
    details = await scene.queue.details()
    assert "holds back the 1 ready record;" in details.verdict
    assert "1 earlier call is waiting" in details.waiters[1].reason


async def test_the_lengths_of_stored_records_outlast_a_restart(scene, tmp_path):
    await scene.reload(tmp_path)
    await scene.create()
    await scene.put(100, length=lambda index: index)
    await scene.take(2)
    await scene.reload(tmp_path)
    [lengths] = (await scene.queue.details()).lengths
    assert (lengths.min, lengths.median, lengths.max, lengths.records) == (2, 51, 99, 98)
