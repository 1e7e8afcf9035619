"""BANKING77 is other people's data, and no part of the project. Its tests skip without it."""

import os
from pathlib import Path

import pytest

_FOLDER = Path(os.environ.get("PUBLIC_DATA", Path(__file__).parents[3] / "shared/conformance/public"))
BANKING77_TRAIN, BANKING77_TEST = (_FOLDER / f"banking77_{split}.csv" for split in ("train", "test"))


def needs_banking77(test):
    absent = pytest.mark.skipif(not BANKING77_TRAIN.exists(), reason="set PUBLIC_DATA to a folder with banking77_*.csv")
    return pytest.mark.public_data(absent(test))
