import datetime
import decimal
import gzip
import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import batchfeed as bf
from batchfeed.errors import DataLoss
from tests.support.files import arrow, in_small_reads, load, loader, npy, npz, parquet, tfrecord
from tests.support.public_data import BANKING77_TRAIN, needs_banking77


@pytest.fixture
def read(tmp_path):
    return loader(tmp_path, "t")


def test_parquet_types_become_components(read):
    table = {
        "n": pa.array([1, 2], pa.uint8()),
        "label": pa.array(["a", "b"]).dictionary_encode(),
        "ids": pa.array([[1, 2], []], pa.list_(pa.int32())),
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "grid": [[[1, 2], [3, 4], [5, 6]], []],
        "image": [{"bytes": b"\xff", "path": "a"}, {"bytes": b"", "path": "b"}],
        "turns": [[{"by": "x"}, {"by": "y"}], []],
        "day": [datetime.date(2024, 1, 2)] * 2,
        "price": [decimal.Decimal("0.10")] * 2,
        "__index_level_0__": [5, 9],
    }
    loaded = read(gzip.compress(parquet(table)))
    assert loaded.components == {
        "n": ("uint8",), "label": ("text",), "ids": ("int32", -1), "pair": ("float32", 2), "grid": ("int64", -1, -1),
        "image.bytes": ("string",), "image.path": ("text",), "turns.by": ("text", -1), "day": ("text",),
        "price": ("text",),
    }  # fmt: skip
    assert list(loaded.records[0].values()) == [
        1, "a", [1, 2], [1, 2], [[1, 2], [3, 4], [5, 6]], b"\xff", "a", ["x", "y"], "2024-01-02", "0.10"
    ]  # fmt: skip
    assert (loaded.records[1]["grid"], loaded.records[1]["turns.by"]) == ([], [])


@pytest.mark.parametrize(
    ("values", "cause"),
    [([1, None, 3], "--fill x="), ([[1], [None], [3]], "holds a null"), ([[[1]], [[1], []], []], "differ")],
)
def test_a_parquet_row_that_does_not_fit_is_named_or_skipped(read, values, cause):
    content, components = parquet({"x": values}), [bf.Component("x", "int64", [-1] * np.ndim(values[0]))]
    loaded = read(content, components=components)
    assert (len(loaded.records), loaded.error.details["row"], cause in str(loaded.error)) == (1, 2, True)
    assert read(content, components=components, on_error="skip").column("x") == [values[0], values[2]]


def test_an_arrow_tensor_keeps_its_shape(read):
    tensors = np.arange(12).reshape(2, 3, 2)
    assert read(parquet({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})).column("x") == tensors.tolist()


def test_a_column_of_no_usable_type_can_be_left_out(read):
    content = arrow({"x": [1], "m": pa.array([(1, 2, 3)], pa.month_day_nano_interval())})
    assert "--column NAME" in str(read(content).error)
    assert read(content, columns=["x"]).records == [{"x": 1}]


def test_a_damaged_row_group_comes_after_the_good_ones(read):
    content = bytearray(parquet({"x": range(300)}, row_group_size=100, write_page_checksum=True, use_dictionary=False))
    offset = pq.ParquetFile(io.BytesIO(content)).metadata.row_group(2).column(0).data_page_offset
    content[offset + 200] ^= 1
    loaded = read(bytes(content))
    assert [record["x"] for record in loaded.records] == list(range(200))
    assert (type(loaded.error), loaded.error.details["offset"]) == (DataLoss, offset)
    assert "cut off" in str(read(bytes(content[:-1])).error)


@settings(max_examples=25)
@given(
    records=st.lists(
        st.fixed_dictionaries(
            {"i": st.lists(st.integers(-(2**63), 2**63 - 1)), "b": st.binary(), "t": st.lists(st.text())}
        ),
        min_size=1,
    ),
    group=st.integers(1, 5),
)
def test_what_arrow_writes_is_read_back(tmp_path, records, group):
    schema = pa.schema({"i": pa.list_(pa.int64()), "b": pa.binary(), "t": pa.large_list(pa.string())})
    assert (
        loader(tmp_path, "t")(parquet(pa.Table.from_pylist(records, schema), row_group_size=group)).records == records
    )


@settings(max_examples=25)
@given(
    array=arrays.arrays(
        st.sampled_from(["?", "i1", ">i4", "u8", "f2", ">f8", "U3", "S2"]).map(np.dtype),
        arrays.array_shapes(max_dims=3),
        elements={"allow_nan": False, "alphabet": "aé😀"},
    ),
    order=st.sampled_from("CF"),
    save=st.sampled_from([npy, lambda array: gzip.compress(npy(array)), lambda array: npz(value=array)]),
    size=st.sampled_from([1, 2**20]),
)
def test_what_numpy_writes_is_read_back(tmp_path, array, order, save, size):
    with pytest.MonkeyPatch.context() as monkeypatch:
        in_small_reads(monkeypatch, size)
        loaded = loader(tmp_path, "t")(save(np.asarray(array, order=order)))
    assert loaded.column("value") == array.tolist()
    assert loaded.components["value"][1:] == array.shape[1:]


def test_fields_and_members_are_columns(read):
    assert read(npy(np.array([(1, [2, 3])], [("a", "i2"), ("b", "f4", 2)]))).records == [{"a": 1, "b": [2, 3]}]
    content = npz(x_train=np.eye(2), y_train=np.arange(2), y_test=np.arange(3))
    assert "'y_test' has 3; pass --column" in str(read(content).error)
    loaded = read(content, columns={"x": "x_train", "y": "y_train"})
    assert loaded.records == [{"x": [1, 0], "y": 0}, {"x": [0, 1], "y": 1}]


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize("save", [npy, lambda array: npz(x=array)])
def test_nothing_is_unpickled(read, tmp_path, save):
    assert "pickled" in str(read(save(np.array([Planted(tmp_path / "ran")]))).error)
    assert not (tmp_path / "ran").exists()


def test_a_cut_array_gives_its_whole_rows_first(read):
    content = npy(np.arange(12, dtype=np.int32).reshape(4, 3))
    loaded = read(content[:-13])
    assert [record["value"] for record in loaded.records] == [[0, 1, 2], [3, 4, 5]]
    assert (type(loaded.error), loaded.error.details["offset"]) == (DataLoss, len(content) - 24)
    assert "followed by more" in str(read(content + content).error)


def test_a_workbook_is_recognised(read):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    assert "export a workbook as CSV" in str(read(saved.getvalue(), "t.csv").error)


EXAMPLES = [bf.make_example({"ids": list(range(size + 1)), "y": size}) for size in range(4)]


def test_examples_are_inferred_or_follow_the_features_or_the_queue(read):
    content = tfrecord(EXAMPLES)
    assert read(gzip.compress(content)).components == {"ids": ("int64", -1), "y": ("int64",)}
    assert read(content, dtypes={"ids": "int32"}, columns=["ids"]).components == {"ids": ("int32", -1)}
    assert read(content, features={"z": bf.FixedLenFeature([], "int64", 9)}).column("z") == [9] * 4
    assert read(content, components=[bf.Component("y", "uint8")]).column("y") == [0, 1, 2, 3]
    assert read(content, reader="tfrecord").column("value") == EXAMPLES
    assert "--reader tfrecord" in str(read(tfrecord([b"\xff"])).error)


def test_bad_examples_are_placed_and_counted(read):
    content = bytearray(tfrecord([EXAMPLES[0], b"\xff", *EXAMPLES[1:]]))
    loaded = read(bytes(content))
    assert (len(loaded.records), loaded.error.details["offset"]) == (1, len(EXAMPLES[0]) + 16)
    content[len(tfrecord([EXAMPLES[0], b"\xff"])) + 13] ^= 1
    loaded = read(bytes(content[:-1]), on_error="skip")
    assert (loaded.column("y"), loaded.progress.skipped, loaded.progress.skipped_files) == ([0, 2], 2, 1)


@needs_banking77
def test_other_projects_tfrecord_files_load_with_and_without_features():
    folder = BANKING77_TRAIN.parent
    for case in json.loads((folder / "expected.json").read_text())["tfrecords"]:
        expected = case["expect"]["features"]
        for options in ({}, {key: case.get(key) for key in ("features", "sequence_features")}):
            loaded = load(folder / case["file"], **options)
            assert len(loaded.records) == case["record_count"]
            assert set(loaded.components) == {*expected, *case.get("sequence_features", ())}
            for name, feature in expected.items():
                assert sum(map(np.size, loaded.column(name))) == feature["value_count"]


def test_a_parquet_column_of_nulls_alone_is_left_out(read):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    loaded = read(parquet({"image": pa.array([{"bytes": b"\x89PNG", "path": None}], kind)}))
    assert (loaded.error, loaded.records) == (None, [{"image.bytes": b"\x89PNG"}])
    assert "'image.path' shows no value" in loaded.notes[0]


@pytest.mark.parametrize("count", [2, 20], ids=["one by one", "in a run"])
@pytest.mark.parametrize("in_all", [False, True])
@pytest.mark.parametrize("lists", [{}, {"steps": [1]}], ids=["Example", "SequenceExample"])
def test_late_features_are_found_by_the_survey_and_are_an_error_beyond_it(tmp_path, monkeypatch, count, in_all, lists):
    monkeypatch.setattr("batchfeed.formats.examples.inference._FIRST_EXAMPLES", 1)
    monkeypatch.setattr("batchfeed.ingest.scans.MIN_FILES", 1)
    usual = bf.make_sequence_example({"y": 1}, lists)
    odd = bf.make_sequence_example({"y": 1, "late": 2}, lists | {"later": [3]})
    paths = [tmp_path / f"{number}.tfrecord" for number in range(3)]
    for path in paths:
        path.write_bytes(tfrecord([usual] if path == paths[0] else [odd if in_all else usual] * count + [odd]))
    loaded = load(*paths)
    assert (loaded.column("y"), loaded.column("late")[-1], loaded.notes) == ([1] * (2 * count + 3), [2], [])
    assert "no component for 'late', 'later', of" in str(load(*paths, survey_bytes=1).error)
    assert load(paths[0]).notes == load(*paths, columns=["y"]).notes == []
    features = {"y": bf.FixedLenFeature([], "int64"), "late": bf.VarLenFeature("int64")}
    declared = load(*paths, features=features)
    assert (declared.column("late")[-1], declared.notes) == ([2], [])


def test_a_feature_is_noted_beside_a_record_that_is_skipped(read):
    content = tfrecord([b"\xff", bf.make_example({"y": 1, "late": 2}) + b"\x12\x01\xff"])
    loaded = read(content, components=[bf.Component("y", "int64")], on_error="skip")
    assert loaded.column("y") == [1]
    assert "'late'" in loaded.notes[0]


def test_features_are_chosen_as_columns_are(read):
    content = tfrecord([bf.make_example({"a:b": 1, "Label": 2, "y": 3})])
    assert read(content, columns=["a:b", "label"]).records == [{"a_b": 1, "Label": 2}]
    assert str(read(content, columns=["typo"]).error).endswith("the files' features: 'Label', 'a:b', 'y'")
    assert "cannot be renamed" in str(read(content, columns={"x": "y"}).error)


def test_columns_choose_among_given_features(read):
    content = tfrecord([bf.make_sequence_example({"a:b": 1, "y": 3}, {"steps": [4, 5]})])
    number = bf.FixedLenFeature([], "int64")
    given = {
        "features": {"a:b": number, "rare": bf.FixedLenFeature([], "int64", default_value=7), "absent": number},
        "sequence_features": {"steps": bf.FixedLenSequenceFeature([], "int64")},
    }
    assert read(content, **given, columns=["A_B"]).records == [{"a_b": 1}]
    assert read(content, **given, columns=["steps"]).records == [{"steps": [4, 5]}]
    assert "--column 'y' is not among --features: 'a:b', " in str(read(content, **given, columns=["y"]).error)
    assert "cannot be renamed" in str(read(content, **given, columns={"x": "rare"}).error)
    existing = [bf.Component("a_b", "int64"), bf.Component("rare", "int64")]
    assert read(content, **given, columns=["a:b"], components=existing).records == [{"a_b": 1, "rare": 7}]


@pytest.mark.parametrize("options", [{}, {"reader": "tfrecord"}], ids=["Examples", "raw"])
@pytest.mark.parametrize("good", [0, 2])
def test_a_record_that_fails_its_checksum_is_counted_from_one(read, options, good):
    example = bf.make_example({"y": 1})
    content = bytearray(tfrecord([example] * (good + 1)))
    content[-1] ^= 1
    offset = good * len(tfrecord([example]))
    error = read(bytes(content), **options).error
    assert (type(error), error.details["offset"]) == (DataLoss, offset)
    assert str(error).endswith(f", record {good + 1}, offset {offset}: it fails its checksum")


def test_a_feature_of_two_types_is_named(read):
    content = tfrecord([bf.make_example({"y": y}) for y in [1, 0.5] * 30])
    assert "feature 'y': it holds float32, but held int64 before" in str(read(content).error)
    assert read(content, features={"y": bf.FixedLenFeature([], "float32")}, on_error="skip").column("y") == [0.5] * 30
