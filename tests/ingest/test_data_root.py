import os
from pathlib import Path

import pytest

from batchfeed.errors import InvalidArgument, NotFound, PermissionDenied
from batchfeed.ingest.data_root import DataRoot


@pytest.fixture
def root(tmp_path):
    for name in ["data/a.csv", "data/b[1].csv", "data/.hidden.csv", "data/deep/er/c.csv", "outside/secret.csv"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/inner").symlink_to("deep/er")
    (tmp_path / "data/out").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/back").symlink_to(tmp_path / "data")
    return DataRoot(tmp_path / "data")


def test_relative_absolute_and_linked_names_open(root):
    for name in ["deep/er/c.csv", f"{root.folder}/deep/er/c.csv", "inner/c.csv", "deep/../inner/c.csv"]:
        with root.open(name) as file:
            assert file.read() == b"data/deep/er/c.csv"


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["*.csv"], ["a.csv", "b[1].csv"]),
        (["b[1].csv", "?.csv", "a.csv"], ["b[1].csv", "a.csv"]),
        (["**/*.csv"], ["a.csv", "b[1].csv", "deep/er/c.csv"]),
        (["deep/**"], ["deep/er/c.csv"]),
        (["inner/*"], ["inner/c.csv"]),
    ],
)
def test_patterns_give_sorted_names(root, patterns, names):
    assert root.expand(patterns) == names


@pytest.mark.parametrize(
    "way", ["../outside/{}", "out/{}", "{root}/../outside/{}", "../outside/{}/a.csv", "out/{}/a.csv"]
)
def test_a_refusal_is_the_same_whatever_lies_outside(root, way):
    for call in [root.open, lambda name: root.expand([name])]:
        messages = set()
        for target in ["secret.csv", "absent.csv", "back", "s*"]:
            with pytest.raises(PermissionDenied) as caught:
                call(name := way.format(target, root=root.folder))
            messages.add(str(caught.value).replace(name, ""))
        assert len(messages) == 1


def test_a_pattern_that_meets_a_link_to_outside_names_only_the_link(root):
    with pytest.raises(PermissionDenied, match="^'out' is not below"):
        root.expand(["*/*.csv"])


def test_a_link_put_in_the_way_after_the_check_is_not_followed(root, monkeypatch):
    resolve = os.path.realpath

    def resolve_and_swap(*args):
        path = Path(resolve(*args))
        path.unlink()
        path.symlink_to("../outside/secret.csv")
        return path

    with pytest.raises(InvalidArgument, match="cannot be opened"), monkeypatch.context() as patched:
        patched.setattr(os.path, "realpath", resolve_and_swap)
        root.open("a.csv")


def test_what_is_no_file_is_refused_without_waiting(root):
    os.mkfifo(root.folder / "pipe")
    for name in ["pipe", "deep", "", "a\0b", "\ud800", "x" * 5000]:
        with pytest.raises(InvalidArgument):
            root.open(name)
    with pytest.raises(NotFound):
        root.open("absent.csv")
    with pytest.raises(NotFound):
        root.expand(["*.parquet"])


def test_with_no_folder_nothing_is_read(root):
    with pytest.raises(PermissionDenied, match="--data-root FOLDER"):
        DataRoot().open(str(root.folder / "a.csv"))
    with pytest.raises(PermissionDenied, match="--data-root FOLDER"):
        DataRoot().expand(["*"])
