"""The compose stack, with its services as local processes."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import batchfeed as bf
from tests.support.http import Http
from tests.support.staging import NUMBER, until, xs
from tests.support.valkey import ValkeyProcess, free_port

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")


def test_ports_are_published_on_loopback_and_mounted_files_exist():
    ports, volumes = ([each for own in SERVICES.values() for each in own.get(key, ())] for key in ("ports", "volumes"))
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}
    assert {(ROOT / volume.partition(":")[0]).exists() for volume in volumes if volume.startswith(".")} == {True}
    assert [name for name, service in SERVICES.items() if "profiles" not in service] == [
        "server",
        "producer",
        "trainer",
    ]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.skipif(HAPROXY is None, reason="needs haproxy")
def test_the_cluster_profile_goes_on_without_one_of_its_servers(tmp_path, own_server):
    with ExitStack() as stack:
        store = stack.enter_context(ValkeyProcess(tmp_path, "--include", ROOT / "docker/cluster/valkey.conf"))
        servers, port = [own_server("--store", store.url, data_dir=None) for _ in range(2)], free_port()
        ports = [port, *(server.port for server in servers)]
        places = {
            name: f"127.0.0.1:{own}" for name, own in zip(SERVICES["balancer"]["environment"], ports, strict=True)
        }
        balancer = stack.enter_context(
            subprocess.Popen([HAPROXY, "-f", ROOT / "docker/cluster/haproxy.cfg"], env=places)
        )
        stack.callback(balancer.kill)
        until(lambda: is_listening(port) or balancer.poll() is not None)
        client = stack.enter_context(bf.Client(f"http://127.0.0.1:{port}"))
        queue = client.create_queue("q", components=NUMBER, durable=True)

        def waiters():
            return sum(len(Http(server.port, "default")("GET", "q").json["waiters"]) for server in servers)

        departing = Http(port, "default").begin("POST", "q/dequeue?timeout=300")
        until(waiters)
        departing.close()
        until(lambda: not waiters())

        queue.enqueue_many({"x": range(10)})
        with queue.batches(5, prefetch=0) as stream:
            seen = xs(next(stream))
            servers[0].stop(signal.SIGKILL)
            queue.enqueue_many({"x": range(10, 20)})
            queue.close()
            assert seen + [x for batch in stream for x in xs(batch)] == list(range(20))
