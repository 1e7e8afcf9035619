"""The status page and the API's page, in a real browser."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
import trustme

import batchfeed as bf
from batchfeed.server.app import ROUTES
from tests.support.http import Http
from tests.support.server import ServerProcess, clean_environment
from tests.support.staging import NUMBER, TOKENS
from tests.support.valkey import ValkeyProcess

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=15_000)

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"
HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")
PROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen feed
    bind fd@{listener} ssl crt {certificate}
    http-request deny unless {{ path_beg /team/feed/ }}
    http-request replace-path /team/feed(.*) \\1
    balance roundrobin
    server a 127.0.0.1:{ports[0]}
    server b 127.0.0.1:{ports[1]}
"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a page, which may then raise no error, break no policy and ask no other server."""
    context, faults = (
        browser.new_context(ignore_https_errors=True, permissions=["clipboard-read", "clipboard-write"]),
        [],
    )

    def visit(server, path):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        assert "default-src 'none'" in page.goto(server.url + path).headers["content-security-policy"]
        return page

    yield visit
    context.close()
    assert not faults


@pytest.mark.every_store
def test_the_page_follows_a_queue_live(visit, server, http, create, container):
    queue = create(TOKENS, capacity=50, min_after_dequeue=10)
    with queue.writer("shard-3") as writer:
        for length in (1, 3, 2, 2):
            writer.put([[7] * length, 0])
    http("PUT", "q/consumers/run", {"n": 2, "world_size": 2})
    waiting = http.begin("POST", "q/consumers/run/fetch?generation=1&step=0&timeout=100")
    page = visit(server, f"/#{container}/q")
    expect(page.locator(".verdict")).to_contain_text("The floor of 10 holds back the 4 ready records")
    expect(page.locator(".tile.fill")).to_contain_text("floor 10 · capacity 50")
    expect(page.locator(".waiters")).to_contain_text("wanted 4 above a floor of 10; 4 ready")
    expect(page.locator(".producers")).to_contain_text("shard-3")
    expect(page.locator(".lengths rect")).to_have_text(["1: 1 sampled", "2: 2 sampled", "3: 1 sampled"])
    expect(page.locator("#records")).to_contain_text("[7, 7, 7]")
    queue.close()
    http.finish(waiting)
    http("POST", "q/consumers/run/ack?generation=1&before=1")
    expect(page.locator(".tile.padding strong")).to_have_text("67%")
    expect(page.locator(".consumers tbody tr").last).to_contain_text("1 step")
    expect(page.locator("#records")).to_contain_text("No record is ready")
    queue.delete()
    expect(page.locator("#details")).to_contain_text("There is no queue")


def test_text_stays_text_pictures_show_and_nothing_widens_a_phone(visit, server, http, create, container):
    queue = create([bf.Component(MARKUP, "text"), bf.Component("image", "uint8", [20, 30, 3])])
    queue.enqueue([MARKUP + "\u202e" + "w" * 10**6, np.zeros((20, 30, 3), np.uint8)])
    http("POST", f"q/producers/{'p' * 128}/report", {"error": MARKUP * 40})
    queue.close(error=MARKUP)
    page = visit(server, f"/#{container}/q")
    for place in (".chips", ".verdict", ".producers", ".lengths", "#records thead"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#records tbody")).to_contain_text(MARKUP + r"\u202e")
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator("#injected")).to_have_count(0)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_asks_for_a_token_shows_what_it_may_see_and_outlasts_the_server(visit, own_server, tmp_path):
    admin, watcher, producer = "a" * 20, "w" * 20, "p" * 20
    grants = [(admin, "admin", "*"), (watcher, "observe", "ours"), (producer, "produce", "ours")]
    entry = '[[tokens]]\ntoken = "{}"\nroles = ["{}"]\ncontainers = ["{}"]\n'
    (tmp_path / "tokens").write_text("".join(entry.format(*grant) for grant in grants))
    server = own_server("--token-file", tmp_path / "tokens")
    with bf.Client(server.url, token=admin) as client:
        for container, name in [("ours", "one"), ("ours", "two"), ("theirs", "secret")]:
            client.create_queue(name, container=container, components=NUMBER)
    for path in ("/v1/status", "/metrics"):
        answer = Http(server.port, "")("GET", path, Authorization=f"Bearer {watcher}")
        assert (b'"ours"' in answer.body, b"theirs" in answer.body) == (True, False)
    page = visit(server, "/")
    for token, complaint in [("wrong", "needs a token"), (producer, "does not know"), (watcher, "role observe")]:
        expect(page.locator("dialog")).to_contain_text(complaint)
        page.fill("#token", token)
        page.keyboard.press("Enter")
    expect(page.locator(".entry b")).to_have_text(["one", "two"])
    page.click("text=Get started")
    expect(page.locator(".empty pre")).to_contain_text(["--container ours", "--container ours", 'container="ours"'])
    page.click(".entry >> text=two")
    expect(page.locator("h1")).to_have_text("two")
    expect(page.locator(".verdict > *")).to_have_text(["Idle", "No trainer is asking for records."])
    page.fill("#match", "ON")
    expect(page.locator(".entry b")).to_have_text(["one"])
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#problem")).to_contain_text("These figures are old")
    finally:
        server.process.send_signal(signal.SIGCONT)
    server.stop()
    expect(page.locator("#problem")).to_contain_text("does not answer. Trying again")
    server.start()
    expect(page.locator("#problem")).to_be_hidden()
    page.evaluate("location.hash = 'theirs/secret'")
    expect(page.locator("#details")).to_contain_text("Your token may not see the container theirs")
    page.click("text=Use another token")
    page.fill("#token", admin)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("secret")
    page.click("text=Sign out")
    expect(page.locator("dialog")).to_contain_text("needs a token")
    assert (page.evaluate("sessionStorage.length"), "secret" in page.inner_text("body")) == (0, False)


def test_the_page_shows_sources_and_a_wait_for_statistics(visit, own_server, tmp_path):
    (tmp_path / "good.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    (tmp_path / "bad.jsonl").write_text("<b>\n")
    server = own_server("--data-root", tmp_path)
    http = Http(server.port, "default")
    centred = {"name": "x", "dtype": "float32", "data_preprocessing": [{"method": "featurewise_zero_center"}]}
    assert http("PUT", "q", {"components": [centred], "fit_records": 5}).status == 201
    for name in ("good", "bad"):
        assert (
            http("PUT", f"/v1/sources/{name}", {"files": f"{name}.jsonl", "queue": "q", "close": False}).status == 201
        )
    with closing(http.begin("POST", "q/dequeue?n=1&training=true&timeout=100")):
        page = visit(server, "/")
        expect(page.locator(".sources tbody tr")).to_contain_text(["badfailed", "goodfinished100%"])
        expect(page.locator(".verdict")).to_contain_text("wait for 5 records to fit statistics on; 2 are ready")


def test_the_api_page_has_every_route_and_its_first_examples_run_with_a_token(visit, own_server):
    token = "t" * 20
    server = own_server(env={"BATCHFEED_TOKEN": token})
    page = visit(server, "/docs/")  # It leads to /docs.
    page.fill("#token", token)
    page.keyboard.press("Enter")
    expect(page.locator(".opblock")).to_have_count(sum(route.include_in_schema for route in ROUTES))
    expect(page.locator(".info table")).to_contain_text("out_of_range")
    for name, status in [("queues-put_queue", "201"), ("records-enqueue", "200"), ("records-dequeue", "200")]:
        route = page.locator(f"#operations-{name}")
        route.locator(".opblock-summary-control").click()
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()
        expect(route.locator(".live-responses-table tbody .response-col_status")).to_have_text(status)
    with bf.Client(server.url, token=token) as client:
        assert client.queue("sentences").size() == 2


def test_only_the_pages_own_files_are_served(http):
    for path in ("/static/absent.js", "/static/..%2Fapp.py", "/static/.."):
        assert http("GET", path).status in (400, 404)


def test_the_page_lists_subscriptions_and_shows_the_one_that_is_chosen(visit, server, create, container):
    queue = create(subscriptions=["fast", "s" * 128], keep=True)
    queue.enqueue_many({"x": [41, 42, 43]})
    queue.close()
    queue.subscription("fast").dequeue_many(3)
    twice = queue.subscribe("twice", epochs=2)
    twice.dequeue_many(3), twice.dequeue_many(2)
    page = visit(server, f"/#{container}/q")
    rows = page.locator(".subscriptions tbody tr")
    expect(rows).to_contain_text(["fast001 of 1", "sss301 of 1", "twice102 of 2"])
    expect(rows.first).to_contain_text("Finished")
    expect(page.locator(".verdict")).to_contain_text("For subscription 'twice': closed, with 1 record left")
    expect(page.locator("#records tbody tr")).to_contain_text(["43"])
    page.click(".subscriptions >> text=fast")
    expect(page.locator(".verdict")).to_contain_text("Closed and drained")
    expect(page.locator("#records")).to_contain_text("No record is ready")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    queue.subscription("fast").delete()
    expect(page.locator("#details")).to_contain_text("There is no subscription")


@pytest.fixture
def certificate(tmp_path):
    """A file with a key and its certificate. Its authority is in `ca.pem` beside it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    return tmp_path / "both.pem"


@pytest.mark.skipif(HAPROXY is None, reason="needs haproxy")
def test_the_empty_pages_commands_work_through_a_proxy_with_tls_a_prefix_and_two_servers(visit, certificate, tmp_path):
    with ValkeyProcess(tmp_path) as valkey, socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        ports = [stack.enter_context(ServerProcess(None, "--store", valkey.url)).port for _ in range(2)]
        (tmp_path / "proxy").write_text(PROXY.format(listener=listener.fileno(), certificate=certificate, ports=ports))
        proxy = stack.enter_context(subprocess.Popen([HAPROXY, "-f", tmp_path / "proxy"], pass_fds=[listener.fileno()]))
        stack.callback(proxy.terminate)
        page = visit(SimpleNamespace(url=f"https://127.0.0.1:{listener.getsockname()[1]}/team/feed"), "/")
        expect(page.locator(".empty")).to_contain_text("No queues yet")
        programs = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = clean_environment(BATCHFEED_CA_FILE=str(tmp_path / "ca.pem"), PATH=programs)
        for step in range(3):
            page.get_by_role("button", name="Copy").nth(step).click()
            command = page.evaluate("navigator.clipboard.readText()")
            printed = subprocess.check_output(["sh", "-c", command], env=environment, text=True)
        assert printed == "[[5 6 7]\n [8 0 0]]\n"
        page.click(".entry")
        for _ in range(2):  # The servers take turns, and both have the owner's figures.
            expect(page.locator(".lengths")).to_contain_text("min 1 · median 3 · max 3")
            expect(page.locator(".tile.padding strong")).to_have_text("67%")
            page.reload()
        page.click("nav >> text=API")
        expect(page.locator(".servers")).to_contain_text("/team/feed")


def test_under_tls_troubled_queues_come_first_and_the_address_and_the_focus_stay(visit, own_server, certificate):
    server = own_server("--tls-cert", certificate, "--tls-key", certificate)
    with bf.Client(server.url, ca_file=certificate.with_name("ca.pem")) as client:
        queues = [client.create_queue(f"q{number:03}", components=NUMBER, durable=False) for number in range(105)]
        long = client.create_queue("z" * 60, components=NUMBER)
        page = visit(server, "/")
        expect(page).to_have_url(f"{server.url}/#default/q000")
        page.evaluate("location.hash = 'default/q104'")
        expect(page.locator(".entry[aria-current]")).to_be_in_viewport()
        queues[104].close(error="broke")
        expect(page.locator(".entry b").first).to_have_text("q104")
        expect(page.locator(".entry[aria-current]")).to_be_in_viewport()
        queues[104].delete()
        focused = page.locator(".entry", has_text="q050")
        focused.focus()
        client.create_queue("above", components=NUMBER)
        long.close(error="broke")
        expect(page.locator(".entry b").first).to_have_text(long.name)
        expect(focused).to_be_focused()
        queues[50].close(error="x" * 1000 + " in shard-7")
        expect(page.locator("#troubled-count")).to_have_text("2")
        expect(focused).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(".error")).to_contain_text("x" * 1000 + " in shard-7")
        page.check("#troubled")
        expect(page.locator(".entry b")).to_have_text(["q050", long.name])
        assert page.locator(".entry").last.evaluate("entry => entry.scrollWidth <= entry.clientWidth")


def test_a_peek_keeps_spaces_and_says_what_it_leaves_out(visit, server, create, container):
    numbers = [bf.Component(f"n{number}", "int8") for number in range(16)]
    queue = create(
        [
            bf.Component("text", "text"),
            bf.Component("photo", "string"),
            bf.Component("wide", "int8", [1000, 4, 2]),
            *numbers,
        ]
    )
    queue.enqueue(["a   b", b"GIF89a" + bytes(5 * 2**20), np.zeros((1000, 4, 2), np.int8), *range(16)])
    page = visit(server, f"/#{container}/q")
    expect(page.locator("#records")).to_contain_text("no room for a thumbnail")
    expect(page.locator("#records")).to_contain_text("and 3 more components")
    assert page.locator("#records bdi").first.inner_text() == "a   b"
    assert page.locator(".value > *").evaluate_all("parts => parts.every(part => part.scrollWidth <= part.clientWidth)")
    expect(page.locator(".tile.fill svg")).to_have_count(0)  # It has no bound, and so is never full.


def test_the_page_shows_a_mix_and_the_rank_that_others_wait_for(visit, server, http, client, container):
    for name, count in [("web", 90), ("code", 10)]:
        client.create_queue(name, container=container, components=NUMBER).enqueue_many({"x": range(count)})
    http(
        "PUT",
        f"/v1/mixes/q?container={container}",
        {"inputs": [{"queue": "web", "weight": 3}, {"queue": "code", "weight": 1}]},
    )
    page = visit(server, f"/#{container}/q")
    expect(page.locator(".mixes tbody tr")).to_contain_text(["qweb75%", "code25%"])
    expect(page.locator(".mixes tbody tr").last).to_contain_text("Waited for")
    http("PUT", "q/consumers/run", {"n": 2, "world_size": 2})
    for rank, waits in enumerate([0.9, 0]):
        loop = {"seconds": 10, "steps": 10, "next_in": 600, "data_share": 0, "peer_share": waits, "place": MARKUP}
        assert (
            http("POST", f"q/consumers/run/ack?generation=1&rank={rank}&report={quote(json.dumps(loop))}").status == 204
        )
    expect(page.locator(".verdict.warn")).to_contain_text("Rank 1 of 'run' is slow, at 1.0 s a step")
    expect(page.locator(".loops tbody tr").first).to_contain_text(f"90%0%{MARKUP}")
    expect(page.locator(".consumers tbody tr").last).to_contain_text("Slow")
    assert http("POST", "q/consumers/run/ack?generation=1&report=%7B").json["code"] == "invalid_argument"


def test_the_page_shows_a_paced_queues_version_lags_and_straggler(visit, server, create, container):
    queue = create(pacing=bf.Pacing(groups_per_version=1, max_lag=0))
    with queue.reserve() as ticket:
        ticket.put({"x": [1]})
    with queue.batches(groups=1) as stream:
        next(stream)
        queue.publish(1)
        with queue.reserve() as ticket:
            page = visit(server, f"/#{container}/q")
            expect(page.locator(".pacing td")).to_have_text(["1", "1", "0", "1", "0"])
            expect(page.locator(".pacing rect")).to_have_text(["0: 1 dealt"])
            expect(page.locator(".tickets tbody tr")).to_contain_text(ticket.key)
            expect(page.locator(".waiters")).to_contain_text(ticket.key)
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            ticket.put({"x": [2]})


def test_the_page_says_that_it_loads_and_shows_truncations_and_a_trainer_that_left(visit, server, create, container):
    queue = create(TOKENS)
    queue.enqueue_many({"tokens": [[1] * length for length in [300] + [5] * 199], "label": [0] * 200})
    queue.close()
    list(queue.batches(100, consumer="run", max_length=8, too_long="truncate"))
    page = visit(server, f"/#{container}/q")
    expect(page.locator(".rates")).to_contain_text("Too long: 1 truncated · 0 skipped")
    expect(page.locator(".lengths .axis span")).to_have_text(["5", "≥5"])
    expect(page.locator(".consumers tbody")).to_contain_text("left")
    page.route("**/v1/status*", lambda route: route.abort())
    page.reload()
    expect(page.locator("#details")).to_have_text("Loading…")
