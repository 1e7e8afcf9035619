import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchfeed as bf
from batchfeed.errors import InvalidArgument, NotFound, OutOfRange, PermissionDenied, ResourceExhausted, TooLarge
from tests.support.staging import until

WORK = [bf.Component("name", "text")]


def test_a_reader_over_plain_http(http, create, container):
    def call(method, route="", body=None, query=""):
        return http(method, f"/v1/readers/r{route}?container={container}&{query}", body)

    create([bf.Component("name", "string")]).enqueue_many({"name": ["one", b"\xff"]})
    assert call("PUT", body={"kind": "identity", "hop_bytes": 1}).problem == (400, "invalid_argument")
    assert call("PUT", body={"kind": "text_line"}).problem == (403, "permission_denied")
    assert [call("PUT", body={"kind": "identity"}).status for _ in range(2)] == [201, 200]
    assert call("POST", "/read", query="queue=q").json == {"keys": ["one"], "values": ["one"]}
    state = call("GET", "/state").json
    assert call("POST", "/read", query="queue=q&n=5").json["values"] == [{"b64": "/w=="}]
    assert call("POST", "/read", query="queue=q&timeout=0").problem == (408, "deadline_exceeded")
    assert call("POST", "/read", query="queue=absent").problem == (404, "not_found")
    assert call("POST", "/reset").json["num_records_produced"] == 0
    assert call("POST", "/restore", {"spec": [1]}).problem == (400, "invalid_argument")
    assert call("POST", "/restore", state).json["num_records_produced"] == 1
    assert [reader["name"] for reader in http("GET", f"/v1/readers?container={container}").json["readers"]] == ["r"]
    assert [call("DELETE").status for _ in range(2)] == [204, 404]


def test_a_read_whose_caller_left_takes_nothing(http, create, client, container):
    queue, reader = create(WORK), client.create_reader("r", "identity", container=container)
    connection = http.begin("POST", f"/v1/readers/r/read?container={container}&queue=q")
    until(lambda: queue.info().waiters)
    connection.close()
    until(lambda: not queue.info().waiters)
    queue.enqueue(["kept"])
    assert reader.read(queue) == (b"kept", b"kept")


def test_a_reader_is_not_mistaken_for_an_earlier_one_or_given_a_foreign_queue(create, client, container):
    old = client.create_reader("r", "identity", container=container)
    client.delete_container(container)
    assert client.list_readers(container=container) == []
    client.create_reader("r", "identity", container=container)
    with pytest.raises(NotFound, match="created since"):
        old.read(create(WORK))
    foreign = client.create_queue(components=WORK)
    with pytest.raises(InvalidArgument, match="own server and container"):
        client.reader("r", container=container).read(foreign)
    foreign.delete()


def test_workers_share_a_durable_reader_across_a_crash_and_stay_below_the_root(own_server, tmp_path):
    root, lines = tmp_path / "root", [b"%d" % n for n in range(600)]
    root.mkdir()
    (tmp_path / "secret").write_text("secret")
    (root / "link").symlink_to(tmp_path / "secret")
    (root / "long").write_text("x" * 2000)
    for part in range(2):
        (root / str(part)).write_bytes(b"\n".join(lines[part::2]))
    server = own_server("--data-root", str(root), "--limit", "readers=1,record_bytes=1000")
    with bf.Client(server.url) as client:
        queue = client.create_queue("work", components=WORK, durable=True)
        queue.enqueue_many({"name": ["../secret", "link", "long", "0", "1"]})
        queue.close()
        reader = client.create_reader("r", "text_line", durable=True)
        with pytest.raises(ResourceExhausted):
            client.create_reader("another", "identity")
        for refusal in (PermissionDenied, PermissionDenied, TooLarge):
            with pytest.raises(refusal):
                reader.read(queue)
        reader.reset()
        values = reader.read_up_to(queue, 100).values
        server.kill_and_restart()
        assert pickle.loads(pickle.dumps(reader)).name == reader.info().name

        def worker(n):
            with pytest.raises(OutOfRange):
                while True:
                    values.extend(reader.read_up_to(queue, n).values)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(worker, (7, 11, 13, 50)))
        assert sorted(values, key=int) == lines
        assert (reader.num_records_produced(), reader.num_work_units_completed()) == (600, 2)


def test_two_servers_over_valkey_share_a_reader(own_server, valkey, container, tmp_path):
    lines = [b"%d" % n for n in range(900)]
    for part in range(6):
        (tmp_path / str(part)).write_bytes(b"\n".join(lines[part::6]))
    servers = [own_server("--store", valkey.url, "--data-root", str(tmp_path), data_dir=None) for _ in range(2)]

    def worker(server, n):
        values = []
        with bf.Client(server.url) as client, pytest.raises(OutOfRange):
            queue = client.queue("work", container=container)
            reader = client.create_reader("r", "text_line", container=container)
            while True:
                values += reader.read_up_to(queue, n).values
        return values

    with bf.Client(servers[0].url) as client:
        queue = client.create_queue("work", container=container, components=WORK)
        queue.enqueue_many({"name": list("012345")})
        queue.close()
        with ThreadPoolExecutor(4) as pool:
            shares = list(pool.map(worker, servers * 2, (7, 11, 13, 17)))
        assert sorted((value for share in shares for value in share), key=int) == lines
        [info] = client.list_readers(container=container)
        assert (info.num_records_produced, info.num_work_units_completed) == (900, 6)
