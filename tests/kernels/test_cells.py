from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchfeed.kernels.cells import follow_links, read_cells, write_cells
from tests.support.kernels import EXTREMES, ints, run_both, spoiled


@st.composite
def chains(draw):
    """Links, locations, counts, and the cells that they stand for. Neighbours may do without links."""
    counts = draw(st.lists(st.integers(1, 5), max_size=8))
    cells, links = ints(draw(st.permutations(range(sum(counts))))), np.full(sum(counts), -1)
    locations = []
    for start, stop in pairwise([0, *np.cumsum(counts)]):
        if is_linked := draw(st.booleans()):
            links[cells[start + 1 : stop]] = cells[start : stop - 1]
        else:
            cells[start:stop] = 100 + np.arange(start, stop)
        locations.append(2 * cells[stop - 1] + is_linked)
    return links, ints(locations), ints(counts), cells


@given(chains())
def test_links_lead_to_the_cells_of_each_chain(chain):
    *arguments, expected = chain
    cells = np.zeros_like(expected)
    assert run_both(follow_links, *arguments, cells) is None
    assert cells.tolist() == expected.tolist()


@given(chains(), st.integers(0, 3), st.data())
def test_wrong_chains_are_refused_or_stay_inside(chain, which, data):
    arguments = list(chain)
    arguments[which] = spoiled(data, arguments[which].tolist())
    result = run_both(follow_links, *arguments)
    assert result is not None or arguments[2].sum() == len(arguments[3])


@st.composite
def rows(draw):
    """An arena, its width, cells, sizes and parts, and each row's bytes."""
    width, count = draw(st.sampled_from([1, 3, 8, 128])), draw(st.integers(0, 6))
    values = st.binary(max_size=min(3 * width, 20)) | st.sampled_from([b"a" * width, b"b" * (2 * width + 1)])
    columns = draw(st.lists(st.lists(values, min_size=count, max_size=count), min_size=1, max_size=3))
    whole = [b"".join(row) for row in zip(*columns, strict=True)]
    needed = sum(max(1, -(-len(row) // width)) for row in whole)
    cells = ints(draw(st.permutations(range(needed + 1)))[:needed])
    parts = [np.frombuffer(b"".join(column), np.uint8).copy() for column in columns]
    sizes = [ints(list(map(len, column))) for column in columns]
    return np.full((needed + 1) * width, 7, np.uint8), width, cells, sizes, parts, whole


@given(rows())
def test_rows_lie_in_their_cells_and_come_back(case):
    arena, width, cells, sizes, parts, whole = case
    assert run_both(write_cells, arena, width, cells, sizes, parts) is None
    table = arena.reshape(-1, width)
    assert table[cells].tobytes() == b"".join(row.ljust(max(1, -(-len(row) // width)) * width, b"\0") for row in whole)
    assert (np.delete(table, cells, axis=0) == 7).all()
    read = list(map(np.zeros_like, parts))
    assert run_both(read_cells, arena, width, cells, sizes, read) is None
    assert list(map(bytes, read)) == list(map(bytes, parts))


@given(rows(), st.sampled_from([write_cells, read_cells]), st.integers(0, 5), st.data())
def test_rows_that_do_not_match_are_refused_or_stay_inside(case, kernel, fault, data):
    arena, width, cells, sizes, parts, _ = case
    if fault == 0:
        arena = arena[: data.draw(st.integers(0, len(arena)))].copy()
    elif fault == 1:
        width = data.draw(st.sampled_from([0, width + 1]) | EXTREMES)
    elif fault == 2:
        cells = spoiled(data, cells.tolist())
    elif fault == 3:
        sizes[-1] = spoiled(data, sizes[-1].tolist())
    elif fault == 4:
        parts[0] = np.zeros(abs(len(parts[0]) + data.draw(st.sampled_from([-1, 1]))), np.uint8)
    else:
        parts.pop()
    result = run_both(kernel, arena, width, cells, sizes, parts)
    assert fault < 4 or isinstance(result, ValueError)
