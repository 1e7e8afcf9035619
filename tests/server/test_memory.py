import asyncio

import numpy as np
import pytest

import batchfeed as bf
from batchfeed.batching.batch_format import dequeue_batch_format
from batchfeed.engine.registry import Service
from batchfeed.errors import DeadlineExceeded, PartlyAccepted, Stalled, TooLarge
from batchfeed.protocol import Wait
from batchfeed.records.convert import from_any
from batchfeed.schema.limits import Limits
from batchfeed.server.allowance import BodyAllowance
from batchfeed.server.run import Server, Settings
from batchfeed.stores.budget import MemoryBudget, available_memory
from batchfeed.stores.memory import MemoryStores
from tests.support.http import SAFETENSORS, Http
from tests.support.staging import NUMBER, parked, until

BLOB = [bf.Component("x", "uint8", [-1])]
MIB = np.zeros(2**20, np.uint8)


async def test_max_memory_is_shared_by_all_queues(own_server):
    async with bf.AsyncClient(own_server("--max-memory", "3.5MiB").url) as client:
        first, second = [await client.create_queue(components=BLOB) for _ in range(2)]
        with pytest.raises(TooLarge, match="--max-memory"):
            await first.enqueue([np.zeros(4 * 2**20, np.uint8)])
        with pytest.raises(PartlyAccepted, match="3 of 4"):
            await first.enqueue_many({"x": [MIB] * 4}, timeout=0)
        with pytest.raises(Stalled, match="--max-memory"):
            await first.dequeue_many(4)
        producer = await parked(second, second.enqueue([MIB]))
        trainer = await parked(second, second.dequeue())
        await first.dequeue()
        await producer, await trainer
        await first.delete()
        assert await second.enqueue_many({"x": [MIB] * 3}, timeout=0) == 3


def test_bodies_that_fill_their_allowance_hold_up_producers_but_not_trainers(own_server):
    server = own_server("--max-memory", "16MiB")
    http = Http(server.port, "default")
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", components=BLOB)
        queue.enqueue([[1]])
        upload = http.begin(
            "POST", "q/enqueue", Content_Type=SAFETENSORS, Content_Length=str(100 * 2**20), Expect="100-continue"
        )
        assert b"100 Continue" in upload.sock.recv(100)
        with pytest.raises(DeadlineExceeded, match="bodies take"):
            queue.enqueue([[2]], timeout=0)
        with queue.batches(1) as stream:
            assert next(stream)["x"].tolist() == [[1]]
            stream.commit()
            until(lambda: queue.info().bytes == 0)
        upload.close()
        queue.enqueue([[2]])


async def test_a_small_body_does_not_overtake_a_large_one():
    allowance, order = BodyAllowance(40), []

    async def upload(nbytes):
        async with allowance.reserve("q", nbytes, 30):
            order.append(nbytes)

    async with allowance.reserve("q", 6, 0):
        uploads = [asyncio.create_task(upload(nbytes)) for nbytes in (99, 1)]
        await asyncio.sleep(0)
    await asyncio.gather(*uploads)
    assert (order, allowance.used) == ([99, 1], 0)


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/a/b", "a/memory.max"), ("4:cpu:/\n3:memory:/a", "memory/memory.limit_in_bytes")]
)
def test_a_cgroup_limit_lowers_the_default(tmp_path, membership, file):
    assert available_memory(tmp_path) > 12345
    for path, text in {
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{file}": "12345\n",
        "sys/fs/cgroup/memory.max": "max",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert available_memory(tmp_path) == 12345


async def test_another_queue_delays_a_stall_only_while_it_could_make_room():
    now = 0.0
    service = Service(MemoryStores(MemoryBudget(10 * 32), clock=lambda: now))
    small, large = [await service.create_queue("c", name, bf.QueueSpec(components=NUMBER)) for name in "ab"]
    for queue, count in ((small, 3), (large, 7)):
        await queue.enqueue(from_any(queue.components, {"x": range(count)}), None, Wait(0))
    for now, queue, n, error in [  # noqa: B007
        (0, large, 10, DeadlineExceeded), (0, large, 11, Stalled),
        (999, large, 8, Stalled), (999, small, 4, DeadlineExceeded),
    ]:  # fmt: skip
        with pytest.raises(error, match="--max-memory"):
            await queue.dequeue(dequeue_batch_format(queue.components, n, False, {}), Wait(0))


async def test_an_upload_that_falls_silent_gives_its_allowance_back(tmp_path):
    server = Server(Settings("127.0.0.1", 0, tmp_path, limits=Limits(silence_seconds=0.05)))
    serving = asyncio.create_task(server._serve())
    while not server.started:
        await asyncio.sleep(0.001)
    await server.service.create_queue("default", "q", bf.QueueSpec(components=NUMBER))
    http = Http(int(server.url.rpartition(":")[2]), "default")
    answer = await asyncio.to_thread(http, "POST", "q/enqueue", b"{", Content_Length="100")
    server.should_exit = True
    await serving
    assert (answer.problem, server.allowance.used) == ((408, "deadline_exceeded"), 0)


def test_a_full_queues_producers_neither_hold_up_other_queues_nor_lose_their_turn_at_a_close(own_server):
    server = own_server("--max-memory", "256MiB")
    http = Http(server.port, "default")
    with bf.Client(server.url) as client:
        full, other = client.create_queue("full", components=NUMBER, capacity=1), client.create_queue(components=NUMBER)
        full.enqueue([0])
        # A body of unknown length reserves a whole share, so all but the first wait unread.
        uploads = [http.begin("POST", "full/enqueue", iter([b'{"records": [[1]]}'])) for _ in range(6)]
        # Connections are accepted in order, so an answer on a new one shows that the uploads have arrived.
        until(lambda: http("GET", "full").json["waiters"])
        other.enqueue([1], timeout=0)
        full.close()
        assert sum(batch.count for batch in full.batches(1)) == 7
    assert [http.finish(upload).json for upload in uploads] == [{"accepted": 1}] * 6
