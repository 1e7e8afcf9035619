"""Runs the examples of every page against one server, as a reader would, so no two pages may share a queue."""

import re
from pathlib import Path

import pytest

import batchfeed as bf
from batchfeed import errors
from batchfeed.server.app import ROUTES
from tests.support.manual import BLOCK, check_examples
from tests.support.server import ServerProcess

ROOT = Path(__file__).parents[2]
FIRST_PAGES = [ROOT / "README.md", ROOT / "examples/README.md"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("data"), "--data-root", str(ROOT)) as server:
        yield server


@each([page for page in PAGES if BLOCK.search(text_of(page)) and page not in FIRST_PAGES])
def test_the_examples_run_and_print_what_the_page_shows(page, server, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    check_examples(text_of(page), server, tmp_path)


@each(FIRST_PAGES)
def test_a_first_page_prints_what_it_shows_and_again_after_a_restart(page, own_server, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    server = own_server()
    for _ in range(2):
        check_examples(text_of(page), server, tmp_path)
        server.kill_and_restart()
        with bf.Client(server.url) as client:
            assert client.list_queues() == []


@each(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, (file, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", text_of(ROOT / "README.md"), re.M)
    assert sorted(ROOT / file for file in listed) == sorted(PAGES[1:])


def test_the_http_page_has_every_route_and_error():
    page = text_of(ROOT / "docs/http.md")
    for route in ROUTES:
        assert (
            f"`{route.method} {route.path.removeprefix('/v1/queues/{name}')}" in page
            or f"`{route.method} {route.path}`" in page
        )
    for kind in errors.BatchfeedError.__subclasses__():
        assert re.search(rf"^\| [\d, ]*{kind.status}.*`{kind.code}`", page, re.M), kind


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.lua|/[\w/]+/))`", text_of(ROOT / "docs/architecture.md"))
    missing = [name for name in named if not any((base / name).exists() for base in (ROOT, ROOT / "app/batchfeed"))]
    assert (len(named) > 30, missing) == (True, [])
