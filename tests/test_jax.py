"""A batch under JAX."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import batchfeed as bf
from tests.support import jax_job

pytestmark = pytest.mark.skipif(find_spec("jax") is None, reason="needs JAX, which `make torch` installs")


@pytest.fixture(scope="module")
def seen(folder_server):
    command = [sys.executable, "-m", jax_job.__name__, folder_server.url, "jax"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    with bf.Client(folder_server.url) as client:
        client.delete_container("jax")
    return json.loads(printed)


@pytest.mark.parametrize(("stream", "compilations"), [("budget", 4), ("left", 4), ("packed", 1), ("split", 1)])
def test_a_step_compiles_once_for_each_listed_shape(seen, stream, compilations):
    assert seen[stream]["sums"] == [2 * jax_job.LENGTHS.sum(), jax_job.LENGTHS.sum()]
    assert len(seen[stream]["traced"]) == compilations and seen[stream]["traced"] == seen[stream]["listed"]


def test_a_rebuilt_batch_has_its_arrays_and_nothing_that_could_be_stale(seen):
    assert seen["moved"] == {
        "arrays": {"tokens": True, "label": True},
        "mask": [[True] * 3, [False] * 3],
        "has_step": False,
        "structures": 1,
        "shapes": "Batch({'tokens': (2, 3), 'label': (2,)})",
    }


def test_batchfeed_does_not_import_jax(seen):
    assert seen["imported"] is False


def test_jax_may_be_imported_first():
    program = "import jax, batchfeed; assert jax.tree_util.is_tree_node(batchfeed.Batch)"
    subprocess.run([sys.executable, "-c", program], check=True)
