import pytest

from batchfeed.errors import InvalidArgument
from batchfeed.extras import need


def test_the_advice_for_a_missing_library_keeps_the_install_editable():
    with pytest.raises(InvalidArgument, match=r"resizing needs absent_library.*pip install -e '\.\[images\]'$"):
        need("absent_library", "images", "resizing")
