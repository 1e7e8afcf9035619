"""The examples and names of the released manual, against today's product."""

import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.manual import BLOCK, check_examples
from tests.support.server import ServerProcess

MANUAL = Path(__file__).with_name("manual")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("data"), "--data-root", str(MANUAL)) as server:
        yield server


@pytest.mark.parametrize("page", sorted(MANUAL.rglob("*.md")), ids=lambda page: str(page.relative_to(MANUAL)))
def test_the_released_examples_print_what_their_page_showed(page, server, tmp_path):
    text = page.read_text(encoding="utf-8")
    assert not BLOCK.sub("", text).strip(), "the runner leaves out a block"
    (tmp_path / "examples").symlink_to(MANUAL / "examples")
    check_examples(text, server, tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "```python\nprint(1)\n```\n```text\n2\n```\n",
        "```python\nraise SystemExit(1)\n```\n",
        "```python\nimport warnings\nwarnings.warn('old')\n```\n",
        "```sh\necho 1\n```\n```json\n2\n```\n",
        "```sh\ncurl -s localhost:8750/v1/queues/absent\n```\n",
    ],
    ids=["python output", "exit status", "warning", "shell output", "http error"],
)
def test_the_runner_notices_a_broken_example(page, server, tmp_path):
    """The runner is shared, and so is not pinned."""
    with pytest.raises(AssertionError):
        check_examples(page, server, tmp_path)


@pytest.mark.parametrize("module", ["batchfeed", "batchfeed.errors", "batchfeed.torch"])
def test_the_released_names_are_still_public(module):
    if module == "batchfeed.torch":
        pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")
    names = [line for line in (MANUAL / "public_names.txt").read_text().split() if line.startswith(f"{module}:")]
    assert names
    for name in names:
        assert name.partition(":")[2].partition(".")[0] in import_module(module).__all__
        pkgutil.resolve_name(name)
