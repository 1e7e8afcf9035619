"""Data sets, Arrow tables and data frames as what is enqueued."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import batchfeed as bf
from batchfeed.client.producing import tables
from batchfeed.errors import InvalidArgument, PartlyAccepted

datasets, pandas, polars = map(pytest.importorskip, ["datasets", "pandas", "polars"])

COMPONENTS = [bf.Component("ids", "int32", [-1]), bf.Component("score", "float64"), bf.Component("text", "text")]
ROWS = [{"text": f"é{row}", "ids": list(range(row % 5)), "score": row / 3} for row in range(100)]
ORDER = np.random.default_rng(0).permutation(100)[:90].tolist()


def dataset(rows):
    return datasets.Dataset.from_list(rows)


def chunked(rows):
    return pa.concat_tables([pa.Table.from_pylist(rows[:7]), pa.Table.from_pylist(rows).slice(7)])


SIZED = {
    "table": chunked,
    "record batch": pa.RecordBatch.from_pylist,
    "pandas": lambda rows: pandas.DataFrame(rows, index=range(len(rows), 0, -1)),
    "pandas on arrow": lambda rows: chunked(rows).to_pandas(types_mapper=pandas.ArrowDtype),
    "polars": lambda rows: polars.from_arrow(chunked(rows)),
    "dataset": dataset,
    "numpy format": lambda rows: dataset(rows).with_format("numpy"),
    "chosen columns": lambda rows: dataset(rows).add_column("x", [0] * len(rows)).with_format("pandas", list(rows[0])),
}
UNSIZED = {
    "reader": lambda rows: chunked(rows).to_reader(),
    "iterable": lambda rows: dataset(rows).to_iterable_dataset(),
    "mapped iterable": lambda rows: dataset(rows).to_iterable_dataset().map(dict),
    "iterable as arrow": lambda rows: dataset(rows).to_iterable_dataset().with_format("arrow"),
}


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(tables, "RUN_RECORDS", 40)


def drained(queue):
    queue.close()
    rows = (zip(*map(batch.rows, batch), strict=True) for batch in queue.batches(64))
    names = [component.name for component in queue.components]
    return [{name: value.tolist() for name, value in zip(names, row, strict=True)} for some in rows for row in some]


@pytest.mark.parametrize("kind", SIZED | UNSIZED)
def test_every_row_goes_in_exactly_and_in_order(create, short_runs, kind):
    queue, make = create(COMPONENTS), (SIZED | UNSIZED)[kind]
    assert queue.enqueue_many(make(ROWS)) == 100
    with queue.writer() as writer:
        assert writer.put_many(make(ROWS)) == 100
    assert drained(queue) == ROWS * 2


async def test_a_selection_and_a_transform_are_followed(make, short_runs):
    queue, chosen = await make(COMPONENTS), dataset(ROWS).select(ORDER)
    await queue.enqueue_many(chosen, epoch=2)
    await queue.enqueue_many(chosen.with_transform(lambda rows: rows | {"text": [text * 2 for text in rows["text"]]}))
    assert await queue.enqueue_many(chosen.select([])) == 0
    first, second = await queue.dequeue_many(90), await queue.dequeue_many(90)
    assert (first.epoch, first["text"].tolist()) == (2, [f"é{row}" for row in ORDER])
    assert second["text"].tolist() == [f"é{row}é{row}" for row in ORDER]


def test_tensors_and_images(create):
    pixels = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
    features = datasets.Features({"x": datasets.Array3D((None, 3, 3), "uint8")})
    given = [
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)}),
        datasets.Dataset.from_dict({"x": pixels}, features),
        datasets.Dataset.from_dict({"x": list(map(Image.fromarray, pixels))}),
        pa.table({"x": [pixels[0].tolist(), pixels[1, :1, :2].tolist()]}),
    ]
    queue = create([bf.Component("x", "uint8", [-1, -1, 3])])
    assert list(map(queue.enqueue_many, given)) == [2] * 4
    assert [row["x"] for row in drained(queue)] == [
        *pixels.tolist() * 3,
        pixels[0].tolist(),
        pixels[1, :1, :2].tolist(),
    ]


@pytest.mark.parametrize("kind", ["table", "pandas", "dataset", "reader", "iterable"])
@pytest.mark.parametrize("bad", [None, [1, None], [2**40]])
def test_a_bad_row_is_named_and_refuses_all_that_has_a_length(create, short_runs, kind, bad):
    queue, rows = create(COMPONENTS), [*ROWS[:97], ROWS[97] | {"ids": bad}, *ROWS[98:]]
    with pytest.raises(InvalidArgument, match="record 97, component 'ids'") as refusal:
        queue.enqueue_many((SIZED | UNSIZED)[kind](rows))
    assert refusal.value.accepted == queue.size() and (queue.size() == 0) == (kind in SIZED)


def test_a_column_that_the_queue_lacks_is_refused(create):
    with pytest.raises(InvalidArgument, match="'score' is unknown"):
        create(COMPONENTS[::2]).enqueue_many(dataset(ROWS))


@pytest.mark.parametrize("form", [None, "numpy"])
def test_the_columns_of_a_data_set_go_in(create, form):
    queue, rows = create(COMPONENTS[::2]), dataset(ROWS).select(ORDER).with_format(form)
    queue.enqueue_many({"ids": rows["ids"], "text": rows["text"]})
    batch = queue.peek(100)
    assert [row.tolist() for row in batch.rows("ids")] == [ROWS[row]["ids"] for row in ORDER]
    assert batch["text"].tolist() == [ROWS[row]["text"] for row in ORDER]


def test_a_data_set_with_splits_is_refused_for_one_of_them(create):
    queue, rows = create(COMPONENTS), dataset(ROWS)
    for splits in datasets.DatasetDict(train=rows), datasets.IterableDatasetDict(train=rows.to_iterable_dataset()):
        with pytest.raises(InvalidArgument, match=r"give one, as in dataset\['train'\]"):
            queue.enqueue_many(splits)


def test_a_timeout_counts_the_rows_of_all_runs(create, short_runs):
    with pytest.raises(PartlyAccepted) as timeout:
        create(COMPONENTS, capacity=95).enqueue_many(chunked(ROWS), timeout=0.3)
    assert timeout.value.accepted == 95


@pytest.mark.parametrize("kind", ["table", "pandas", "dataset", "iterable"])
def test_memory_does_not_grow_with_the_table(create, monkeypatch, kind):
    monkeypatch.setattr(tables, "RUN_BYTES", 2**18)
    queue, rows = create([bf.Component("x", "int64", [-1])], durable=False), np.ones((1000, 1000), np.int8)
    table = pa.table({"x": list(rows)})
    given = {"table": table, "pandas": table.to_pandas(), "dataset": datasets.Dataset(table)}
    given["iterable"] = given["dataset"].to_iterable_dataset()
    tracemalloc.start()
    try:
        queue.enqueue_many(given[kind])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert queue.info().bytes == 8_000_000 > 3 * peak
