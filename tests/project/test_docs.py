"""Runs the examples of every page against one server, as a reader would, so no two pages may share a queue."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchfeed import errors
from batchfeed.server.app import ROUTES
from tests.support.server import ServerProcess, clean_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?<!<!-- not run -->\n)^```(sh|python)\n(.*?)^```\n(?:```(?:text|json)\n(.*?)^```\n)?", re.S | re.M
)
SEPARATOR = "=== next block ==="


def text_of(page):
    return page.read_text(encoding="utf-8")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def script(language, blocks, address):
    if language == "python":
        if any("import torch" in code for code, _ in blocks):
            pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")
        return [sys.executable, "-c", "".join(f"{code}print({SEPARATOR!r})\n" for code, _ in blocks)]
    if not all(map(shutil.which, ("bash", "curl", "jq"))):
        pytest.skip("needs bash, curl and jq")
    lines = [
        "set -euo pipefail",
        f'python() {{ "{sys.executable}" "$@"; }}',
        'batchfeed() { python -m batchfeed "$@"; }',
    ]
    for code, expected in blocks:
        # A block that shows no output must not hide an error; one that shows it may be about an error.
        lines += [
            f'curl() {{ command curl --noproxy "*" {"" if expected else "--fail"} "$@"; }}',
            code,
            f"echo '{SEPARATOR}'",
        ]
    return ["bash", "-c", "\n".join(lines).replace("localhost:8750", address)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("data"), "--data-root", str(ROOT)) as server:
        yield server


@each([page for page in PAGES if BLOCK.search(text_of(page))])
def test_the_examples_run_and_print_what_the_page_shows(page, server, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language in ("sh", "python"):
        if blocks := [(code, shown) for kind, code, shown in BLOCK.findall(text_of(page)) if kind == language]:
            command = script(language, blocks, server.url.removeprefix("http://"))
            environment = clean_environment(BATCHFEED_URL=server.url)
            run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
            assert (run.returncode, run.stderr) == (0, "")
            for (_, shown), printed in zip(blocks, run.stdout.split(SEPARATOR + "\n")[:-1], strict=True):
                assert not shown or printed == shown


@each(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [heading.lower().replace(" ", "-").rstrip("?") for heading in headings], (file, anchor)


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
