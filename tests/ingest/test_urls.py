"""Files at URLs, from a server of our own on loopback."""

import gzip
import json
import ssl
import subprocess
import sys
from contextlib import closing

import pytest
import trustme

import batchfeed as bf
from batchfeed.errors import BatchfeedError, DataLoss, InvalidArgument, NotFound, PermissionDenied, Unavailable
from batchfeed.ingest.data_root import DataRoot
from batchfeed.ingest.local_files import LocalFiles
from batchfeed.ingest.reading import RecordStream
from batchfeed.schema.queue import QueueSpec
from batchfeed.schema.source import FileOptions
from tests.support.files import arrow, parquet, plain
from tests.support.object_store import ObjectStore
from tests.support.server import clean_environment
from tests.support.staging import until

NUMBERS = list(range(1000, 1100))
LINES = "".join(f'{{"x": {x}}}\n' for x in NUMBERS).encode()
QUEUE = QueueSpec(components=[bf.Component("x", "int64")])


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("batchfeed.ingest.urls.remote_file.BLOCK_BYTES", 400)
    monkeypatch.setattr("batchfeed.ingest.urls.remote_file.PAUSES", (0, 0))
    store = ObjectStore()
    store.files = {"a.jsonl": LINES, "a.parquet": parquet({"x": NUMBERS}, row_group_size=50)}
    yield store
    store.stop()


def read(*patterns, **options):
    with (
        closing(LocalFiles()) as local,
        closing(RecordStream(local.find(patterns), FileOptions(**options), QUEUE)) as runs,
    ):
        return [record["x"] for run in runs for record in plain(run)]


def test_every_scheme_is_read(store, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = ObjectStore(tls)
    secure.files = store.files
    urls = [
        f"{root}/a.{kind}"
        for root in ("s3://bucket", "gs://bucket", "hf://datasets/org/name")
        for kind in ("parquet", "json*")
    ]
    command = [
        sys.executable,
        "-m",
        "batchfeed",
        "inspect",
        "--json",
        "-n",
        "999",
        *urls,
        f"{secure.url}/web/a.{{jsonl,parquet}}",
    ]
    try:
        environment = clean_environment(**store.environment(), SSL_CERT_FILE=str(tmp_path / "ca.pem"))
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    finally:
        secure.stop()
    assert (done.returncode, done.stderr) == (0, "")
    assert [record["x"] for record in json.loads(done.stdout)["records"]] == NUMBERS * 8


@pytest.mark.parametrize("lacks", ["nothing", "has_ranges", "has_lengths"])
def test_a_web_server_may_lack_ranges_or_lengths(store, lacks):
    setattr(store, lacks, False)
    store.has_ranges &= store.has_lengths
    store.files["b.jsonl.gz"] = gzip.compress(LINES)
    assert read(f"{store.url}/web/{{a.jsonl,a.parquet,b.jsonl.gz}}", num_epochs=2) == NUMBERS * 6


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_lost_connection_loses_no_record_and_is_never_skipped(store, has_ranges):
    store.has_ranges, faults = has_ranges, iter([None, None, "cut", 503, None, "cut"])
    store.before_content = lambda start: next(faults, None)
    assert read(f"{store.url}/web/a.jsonl") == NUMBERS
    store.before_content = lambda start: 503 if start >= 400 else None if has_ranges else "cut"
    for name in ("a.jsonl", "a.parquet"):
        with pytest.raises(Unavailable):
            read(f"{store.url}/web/{name}", on_error="skip")


def test_a_file_that_changes_while_it_is_read_is_noticed(store):
    store.before_content = lambda start: store.files.update(
        {"a.jsonl": LINES.replace(b"10", b"20")} if start > 1 else {}
    )
    with pytest.raises(DataLoss, match="has changed"):
        read(f"{store.url}/web/a.jsonl", on_error="skip")


@pytest.mark.parametrize(
    ("name", "status", "kind"), [("b", 0, NotFound), ("a", 403, PermissionDenied), ("a", 500, Unavailable)]
)
def test_an_error_has_its_kind_and_no_secret(store, name, status, kind):
    store.before_content = lambda start: status
    with pytest.raises(kind, match=f"web/{name}.jsonl") as caught:
        read(f"{store.url.replace('://', '://me:hush@')}/web/{name}.jsonl?signature=hush")
    assert "hush" not in str(caught.value) + str(caught.value.details)
    assert "signature=hush" in store.requests[0]


def test_a_saved_dataset_is_its_listed_shards_wherever_it_lies(store, tmp_path):
    shards = {f"d/train/data-{n}.arrow": arrow({"x": [n]}) for n in range(3)}
    state = {"_data_files": [{"filename": "data-1.arrow"}, {"filename": "data-0.arrow"}]}
    store.files = shards | {"d/train/state.json": json.dumps(state).encode()}
    store.files["d/dataset_dict.json"] = b'{"splits": ["train", "test"]}'
    (tmp_path / "d/train").mkdir(parents=True)
    for name, content in store.files.items():
        (tmp_path / name).write_bytes(content)
    assert read(f"{store.url}/web/d/train/") == read(f"{tmp_path}/d/train") == [1, 0]
    assert DataRoot(tmp_path).expand(["d/train"]) == ["d/train/data-1.arrow", "d/train/data-0.arrow"]
    assert DataRoot(tmp_path).expand(["d/train/data-{1..2}.*"]) == ["d/train/data-1.arrow", "d/train/data-2.arrow"]
    with pytest.raises(InvalidArgument, match="has the splits .*name one"):
        read(f"{tmp_path}/d")
    with pytest.raises(NotFound, match="data-3"):
        read(f"{tmp_path}/d/train/data-{{0..3}}.arrow")
    with pytest.raises(BatchfeedError, match="the braces stand for"):
        read("{0..999999999}")


def test_a_server_reaches_no_url_but_those_below_a_root(store, tmp_path):
    root, port = DataRoot(tmp_path, [f"{store.url}/web/in"]), store.server_port
    store.files = {"in/a b": b"in", "secret": b"out"}
    outside = ["/web/secret", "/web/inner/a", "/web/in/../secret", "/web/in/%2e%2E/secret", "/web/in/%252e%252e/secret"]
    outside += [
        "/web/in/..%2fsecret",
        "/web/in/..;/secret",
        "/web/in/..\\secret",
        "/web/in/.\t./secret",
        "/web/in/a?b=1",
    ]
    outside += [
        "/web/in/{a,..}/secret",
        f"/web/in/a::{store.url}/web/secret",
        "0/web/in/a",
        f"@127.0.0.1:{port}/web/in/a",
    ]
    names = [store.url + each for each in outside] + [f"file://{tmp_path}/a", f"simplecache::{store.url}/web/in/a"]
    for name in names:
        with pytest.raises(PermissionDenied):
            root.expand([name])
        with pytest.raises(PermissionDenied):
            root.open(name.replace("{a,..}", ".."))
    with pytest.raises(PermissionDenied):
        DataRoot(tmp_path).open(f"{store.url}/web/in/a%20b")
    assert store.requests == []
    store.redirects = {
        "/web/in/near": "/web/in/a%20b?signature=1",
        "/web/in/far": "/web/secret",
        "/web/in/up": "%2e%2e/secret",
    }
    with root.open(f"{store.url}/web/in/near") as file:
        assert file.read() == b"in"
    for name in ("far", "up"):
        with pytest.raises(PermissionDenied):
            root.open(f"{store.url}/web/in/{name}")
    assert "secret" not in str(store.requests)


@pytest.mark.parametrize(
    "root", ["s3://", "file:///", "zip::s3://b", "http://me:hush@127.0.0.1", "http://127.0.0.1/?hush"]
)
def test_a_root_names_a_place_and_no_secret(root):
    with pytest.raises(InvalidArgument, match="--data-root") as caught:
        DataRoot(None, [root])
    assert "hush" not in str(caught.value)


async def test_a_reader_in_this_process_reads_a_url(store):
    work = bf.FIFOQueue(["string"])
    await work.enqueue(f"{store.url}/web/a.jsonl")
    assert (await bf.TextLineReader(99).read(work))[1] == b'{"x": 1099}'


def test_a_source_and_a_reader_read_urls_and_go_on_after_a_restart(store, own_server, tmp_path):
    (folder := tmp_path / "my data").mkdir()
    roots = {"BATCHFEED_DATA_ROOT": f"{folder}\n{store.url}/web\ns3://bucket"}
    server = own_server(env=store.environment() | roots, fork=False)
    (folder / "a.jsonl").write_bytes(LINES)
    with bf.Client(server.url) as client:
        files = ["a.jsonl", f"{store.url}/web/a.parquet", "s3://bucket/*.jsonl"]
        source = client.create_source("s", files=files, queue="q", queue_spec={"capacity": 20})
        queue = client.queue("q")
        taken = [queue.dequeue_many(10)["x"].tolist() for _ in range(15)]
        server.stop()
        store.before_content, failed = lambda start: failed.append(start) or (503 if len(failed) < 3 else None), []
        server.start()
        until(lambda: len(failed) > 2)
        taken += [queue.dequeue_many(10)["x"].tolist() for _ in range(15)]
        assert [x for batch in taken for x in batch] == NUMBERS * 3
        assert source.wait().state == "finished"
        with pytest.raises(PermissionDenied):
            client.create_source("t", files="s3://bucket-other/a.jsonl", queue="r")
        work = client.create_queue("work", components=[bf.Component("name", "text")])
        work.enqueue({"name": f"{store.url}/web/a.jsonl"})
        assert client.create_reader("lines", kind="text_line").read(work)[1] == b'{"x": 1000}'
