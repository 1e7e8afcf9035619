import gc
import os
import sys
import uuid
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

import batchfeed as bf
from tests.support.fork_server import ForkServer
from tests.support.http import Http
from tests.support.server import ServerProcess, clean_environment
from tests.support.staging import NUMBER
from tests.support.valkey import ValkeyProcess

# Without bytecode, each of the several hundred processes that the tests start would compile the product again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The idle threads of NumPy and PyTorch spin, on cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# These have the long files. They start first, so that no worker is left alone with one at the end. `frameworks` must
# precede `project`: a worker has one fork server of `multiprocessing`, and only the former preloads the frameworks.
FIRST_FOLDERS = ["frameworks", "project", "promises", "engine", "storage", "cli", "ingest", "server", "client"]

LOCAL_KINDS = {
    "fifo": bf.FIFOQueue,
    "padding_fifo": bf.PaddingFIFOQueue,
    "random_shuffle": bf.RandomShuffleQueue,
    "priority": bf.PriorityQueue,
}


def fail_if_skipped(report):
    """Where CI has installed all that the tests need, a skip is a failure. Others' data may be absent anywhere."""
    if report.skipped and os.environ.get("FAIL_ON_SKIP") and "public_data" not in getattr(report, "keywords", ()):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """Tests wait for leases and disks a third of the time, so it takes one more worker to keep the cores busy."""
    return (yield) + ("PYTEST_XDIST_AUTO_NUM_WORKERS" not in os.environ)


def pytest_collection_modifyitems(items):
    places = {f"tests/{folder}": place for place, folder in enumerate(FIRST_FOLDERS)}
    items.sort(key=lambda item: places.get("/".join(item.nodeid.split("/")[:2]), len(places)))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk PyTorch and all else that the tests import.


def pytest_make_parametrize_id(val, argname):
    """An archive's bytes hold the time, and parallel workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None


def pytest_generate_tests(metafunc):
    """Tests marked `every_store` run on Valkey too; with EVERY_STORE set, all that use the shared server do."""
    on_valkey = metafunc.definition.get_closest_marker("every_store") or os.environ.get("EVERY_STORE")
    if "make" in metafunc.fixturenames:
        metafunc.parametrize("where", ["in_process", "http", *(["valkey"] if on_valkey else [])])
    elif "where" in metafunc.fixturenames and on_valkey:
        metafunc.parametrize("where", ["http", "valkey"])


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """A server with no --data-dir must not keep its queues in the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def fork_servers(state_folder):
    with closing(ForkServer(clean_environment())) as first, closing(ForkServer(clean_environment())) as second:
        ServerProcess.fork_servers = first, second
        yield


@pytest.fixture
def where():
    return "http"


@pytest.fixture(scope="session")
def folder_server(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("data"), fork=False)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    with ValkeyProcess(tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


@pytest.fixture(scope="session")
def valkey_server(valkey):
    server = ServerProcess(None, "--store", valkey.url, fork=False)
    yield server
    server.stop()


@pytest.fixture
def server(request, where):
    return request.getfixturevalue("valkey_server" if where == "valkey" else "folder_server")


@pytest.fixture
def own_server(tmp_path):
    """Starts servers for a test to stop, kill or configure."""
    started = []

    def start(*flags, data_dir=tmp_path / "data", **options):
        started.append(ServerProcess(data_dir, *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def container():
    return uuid.uuid4().hex


@pytest.fixture
def client(server, container):
    with bf.Client(server.url) as client:
        yield client
        client.delete_container(container)


@pytest.fixture
def http(server, client, container):
    return Http(server.port, container)


@pytest.fixture
def create(client, container):
    """Creates a blocking queue on the server. Its name is `q`."""
    return lambda components=NUMBER, **spec: client.create_queue(
        "q", container=container, components=components, **spec
    )


@pytest.fixture
async def make(request, where, container):
    """Creates an awaited queue, once in this process and once on the server."""
    if where == "in_process":

        async def make(components=NUMBER, kind="fifo", **spec):
            return LOCAL_KINDS[kind](spec.pop("component_types", components), **spec)

        yield make
        return
    async with bf.AsyncClient(request.getfixturevalue("server").url) as client:

        async def make(components=NUMBER, **spec):
            spec |= {} if "component_types" in spec else {"components": components}
            return await client.create_queue(container=container, **spec)

        yield make
        await client.delete_container(container)
