import csv
import gzip
import io
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchfeed as bf
from batchfeed.errors import DataLoss, InvalidArgument
from tests.support.files import in_small_reads, load, loader
from tests.support.public_data import BANKING77_TRAIN, needs_banking77

CLEAN = 'id,full_name,score,ok\n1,Zoë,1234.5,true\n2,"Doe, J",-0.25,false\n3,Cy,3.75,true\n'
RECORDS = [
    {"id": 1, "full_name": "Zoë", "score": 1234.5, "ok": True},
    {"id": 2, "full_name": "Doe, J", "score": -0.25, "ok": False},
    {"id": 3, "full_name": "Cy", "score": 3.75, "ok": True},
]
COMPONENTS = [bf.Component("id", "int8"), bf.Component("full_name", "text")]
COMPONENTS += [bf.Component("score", "float32"), bf.Component("ok", "bool")]
GERMAN = "id;full_name;score;ok\n1;Zoë;1.234,5;true\n2;Doe, J;-0,25;false\n3;Cy;3,75;true\n"

SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons and decimal commas": GERMAN,
    "no-break spaces": GERMAN.replace("1.234", "1\u00a0234"),
    "sep line": "sep=;\n" + GERMAN,
    "tabs": CLEAN.replace(",", "\t").replace("\t J", ", J"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,,\n2") + ",,,\n\n",
    "title": "Scores, all years\n\n" + CLEAN,
    "padded title": "Scores,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2024-01-02\nBy,me\nRows,3\nKind,all\n" + CLEAN,
    "header case and spaces": CLEAN.replace("id,full_name,score", " ID,Full Name ,SCORE"),
    "space after the delimiter": CLEAN.replace(",", ", ").replace(",  J", ", J"),
    "delimiter at each end": CLEAN.replace("\n", ",\n"),
    "delimiter after the rows alone": CLEAN.replace("e\n", "e,\n"),
    "delimiter after the header alone": CLEAN.replace("ok\n", "ok,\n"),
    "files joined": CLEAN.replace("\n3", "\nid,full_name,score,ok\n3"),
    "capital booleans": CLEAN.replace("true", "TRUE").replace("false", "False"),
}


@pytest.fixture
def read(tmp_path):
    return loader(tmp_path, "t.csv")


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("components", [None, COMPONENTS], ids=["inferred", "declared"])
def test_a_file_as_people_save_it_loads_as_the_clean_one(read, how, components):
    loaded = read(SAVED[how], components=components)
    assert (loaded.error, loaded.records) == (None, RECORDS)


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["007", "12"], "text", ["007", "12"]),
        (["+4915112345678", "12"], "text", ["+4915112345678", "12"]),
        (["+1", "-1"], "int64", [1, -1]),
        (["9007199254740993", "-9223372036854775808"], "int64", [2**53 + 1, -(2**63)]),
        (["18446744073709551615", "0"], "uint64", [2**64 - 1, 0]),
        (["18446744073709551616", "0"], "text", ["18446744073709551616", "0"]),
        (["1", "0.1", "-inf", "1e-7"], "float64", [1, 0.1, -math.inf, 1e-7]),
        (["0x1F", "0x20"], "text", ["0x1F", "0x20"]),
        ([" as typed ", "", "NA", "nan"], "text", [" as typed ", "", "NA", "nan"]),
        (["2024-01-02", "01/02/2024"], "text", ["2024-01-02", "01/02/2024"]),
        (["192.168.0.1", "10.100.100.100"], "text", ["192.168.0.1", "10.100.100.100"]),
        (['5" disk', "[deleted]"], "text", ['5" disk', "[deleted]"]),
        (["", ""], "text", ["", ""]),
    ],
)
def test_a_type_is_chosen_that_keeps_every_value(read, cells, dtype, values):
    loaded = read("n,x\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert (loaded.components["x"], loaded.column("x")) == ((dtype,), values)


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        ('n,x\na,"1,234"\n', "line 2.*'1,234'.*--decimal", {"decimal": "."}, [1234]),
        ("n\tx\na\t2,5\n", "line 2.*--decimal", {"decimal": ","}, [2.5]),
        ("n;x\na;1.234\n", "line 2.*--decimal", {"decimal": ","}, [1234]),
        ("n,x\n,kg\na,1\nb,2\n", "line 2.*'kg' is no number.*--on-error skip", {"on_error": "skip"}, [1, 2]),
        ("n,x\na,1\nb,2\nc,ca. 3\n", "line 4.*--dtype x=text", {"dtypes": {"x": "text"}}, ["1", "2", "ca. 3"]),
        ("n,x\na,0.5\nb,9007199254740993\n", "line 3.*rounded", {"dtypes": {"x": "float64"}}, [0.5, 2**53]),
        ("n,x\na,12e4567\n", "line 2.*too large.*--dtype", {"dtypes": {"x": "text"}}, ["12e4567"]),
        ("a,1\nb,2\nc,3\n", "line 1.*--header-line 0", {"header_line": 0, "columns": {"x": "c1"}}, [1, 2, 3]),
        (
            "a,up\nb,no\nc,up\n",
            "line 1.*--header-line 0",
            {"header_line": 0, "columns": {"x": "c1"}},
            ["up", "no", "up"],
        ),
        ("n,x\n1,café\n".encode("cp1252"), "line 2.*--encoding", {"encoding": "cp1252"}, ["café"]),
        ("n,x\n1,café\n".encode("utf-16-be"), "--encoding", {"encoding": "utf-16-be"}, ["café"]),
        ("n,x\n1,привет\n".encode("cp1251"), "line 2.*--encoding", {"encoding": "cp1251"}, ["привет"]),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(read, content, message, options, values):
    with pytest.raises((InvalidArgument, DataLoss), match=message):
        raise read(content).error
    assert read(content, **options).column("x") == values


@pytest.mark.parametrize(("late", "cause"), [("2.5", "2.5 does not fit int64"), ("007", "would lose"), ("x", "'x'")])
def test_a_type_that_changes_beyond_the_sample_stops_at_that_row(read, monkeypatch, late, cause):
    monkeypatch.setattr("batchfeed.formats.data_file.SURVEY_BYTES", 1)
    in_small_reads(monkeypatch, 2**16)
    loaded = read("x\n" + "1234567\n" * 10_000 + f"{late}\n5\n")
    assert len(loaded.records) == 10_000
    assert cause in str(loaded.error)
    assert (loaded.error.details["line"], loaded.error.details["offset"]) == (10_002, 80_002)


def test_lists_in_cells_become_variable_components(read):
    assert read('x,n\n"[1, 2]",0\n[],1\n[3 4 5],2\n').column("x") == [[1, 2], [], [3, 4, 5]]
    assert read("x,n\n5 6 7,0\n8,1\n", components=[bf.Component("x", "int32", [-1])]).column("x") == [[5, 6, 7], [8]]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[ 1  2 30]", [1, 2, 30]),
        ("[1.e-05 2.e+00\n -inf]", [1e-5, 2, -math.inf]),
        ("[[1. 2.]\n [3. 4.]]", [[1, 2], [3, 4]]),
        ("[True, False]", [True, False]),
        (r"""['a b', "it's", '[,]', '\x07\\', '1.']""", ["a b", "it's", "[,]", "\x07\\", "1."]),
        ("['a' 'b']", ["a", "b"]),
        *(
            (text, text)
            for text in ["[...]", "[so ... on]", "[1,5 2,5]", "[1,,2]", "[1] [2]", "['a]", r"['\d']", "[1 .5.]"]
        ),
    ],
)
def test_a_list_may_be_printed_by_python_or_numpy(read, cell, value):
    csv.writer(written := io.StringIO()).writerows([("x", "n"), (cell, 1)])
    assert read(written.getvalue()).column("x") == [value]


@pytest.mark.parametrize("size", [3, 2**20])
def test_a_last_row_of_totals_is_left_out_only_if_it_adds_up(read, monkeypatch, size):
    in_small_reads(monkeypatch, size)
    monkeypatch.setattr("batchfeed.formats.csv.tables._HEAD_BYTES", size)
    rows = "name;x;y\na;1,5;1\ntotal;2,5;1\nb;0,5;1\n"
    loaded = read(f"{rows}Total;4,5;\n;;\n")
    assert loaded.column("x") == [1.5, 2.5, 0.5]
    assert "holds the sums" in str(loaded.notes)
    assert read(f"{rows}Total;4,5;3\nc;1;1\n").column("x") == [1.5, 2.5, 0.5, 4.5, 1]
    loaded = read(f"{rows}sum;7;7\n")
    assert loaded.column("x") == [1.5, 2.5, 0.5, 7]
    assert "'sum;7;7', is loaded as a record" in loaded.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        "Go.\tVa\nHi.\tSalut\nRun!\tCours\n",
        "a/cat.jpg,cat\na/dog.jpg,dog\nb/owl.jpg,owl\n",
        "How was it?,Why so?\nGood.,It was warm.\nBad.,It was cold.\n",
        "id7,cat\nid8,dog\nid10,owl\n",
        "i loved all of this film,good\nit was far too long for me,bad\nnot one that i would see,poor\n",
        "".join(f"{'x' * row},{chr(97 + row % 25)}\n" for row in range(1, 201)),
    ],
    ids=["sentences", "files", "questions", "numbered", "many words", "rare label"],
)
def test_a_first_row_of_text_that_is_like_the_others_is_not_lost_to_the_header(read, content):
    assert "--header-line 0" in str(read(content).error)
    assert len(read(content, header_line=0).records) == content.count("\n")


def test_a_header_that_nothing_confirms_is_pointed_out(read):
    assert "pass --header-line 0 if it is a record" in read("cat,Katze\ndog,Hund\nowl,Eule\n").notes[0]
    assert read("How was it?,n\nGood.,1\nBad.,2\n").notes == []


def test_a_row_of_missing_values_is_not_left_out_silently(read):
    for content in ('x\n1.5\n""\n2.5\n', "x,y\n1.5,1\n,\n2.5,2\n"):
        loaded = read(content)
        assert (loaded.column("x"), "every cell is empty" in str(loaded.notes)) == ([1.5, 2.5], True)


@pytest.mark.parametrize(
    "above", ["Data\n", "Data,\n,\n", "Data, 2024\n\n", "Exported,2024-01-02\n\n", "Exported by,me\nKind,all\n\n", ""]
)
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_table_of_text_alone_is_told_from_what_is_above_it(read, above, gap):
    rows = [f"{text},{label}\n" for text in "abcd" for label in ("up", "down")]
    assert read(f"{above}text,label\n{rows[0]}{gap}{''.join(rows[1:])}").column("label") == ["up", "down"] * 4


def test_one_column_with_commas_in_it_is_not_taken_for_a_title_and_a_table(read):
    for content in ("x\nhello, there\nwell, no\nyes\nok, then\n", "x\n1,5\n2,25\n3,5\n"):
        assert "pass another --delimiter" in str(read(content).error)
    assert read(content, delimiter=";").column("x") == [1.5, 2.25, 3.5]


def test_no_encoding_is_guessed_and_a_mark_outranks_the_option(read):
    for encoding, word in [("shift_jis", "日本語です"), ("cp1250", "Łódź"), ("cp1254", "ağaç"), ("cp1252", "café")]:
        content = f"a,b\n1,x\n2,{word}".encode(encoding)
        assert "line 3" in str(read(content).error) and "--encoding" in str(read(content).error)
        assert read(content, encoding=encoding).column("b") == ["x", word]
    assert read("a,b\n1,é\n".encode("utf-16"), encoding="cp1252").column("b") == ["é"]


def test_components_without_names_take_the_columns_in_order(read):
    components = [bf.Component("c0", "string", None), bf.Component("c1", "int64", None)]
    assert read("text,label\nhi,1\n", components=components).records == [{"c0": b"hi", "c1": 1}]


def test_odd_headers_get_names(read):
    assert list(read(",a,a,x:y\n0,1,2,3\n1,4,5,6\n").components) == ["c0", "a", "a_2", "x_y"]
    assert list(read("x,X\n1,2\n").components) == ["x", "X"]
    assert list(read("# x,y\n1,2\n").components) == ["x", "y"]
    assert read("SepalLength,y\n1,2\n", columns=["SepalLength"]).records == [{"SepalLength": 1}]


def test_one_column_of_text_keeps_its_header(read):
    assert read('text\nhi\n"one, two"\n"3, 4"\n').column("text") == ["hi", "one, two", "3, 4"]


def test_columns_are_matched_to_a_queue_by_name(read):
    loaded = read(CLEAN, components=[bf.Component("Score", "float64"), bf.Component("label", "int64")])
    assert "no column 'label'" in str(loaded.error)
    assert "--column label=COLUMN" in str(loaded.error)
    loaded = read(CLEAN, components=[bf.Component("label", "int64")], columns={"label": "ID"})
    assert loaded.column("label") == [1, 2, 3]
    assert "'full_name', 'score', 'ok'" in read(CLEAN, components=COMPONENTS[:1]).notes[0]
    assert "--dtype 'scor' names no component" in str(read(CLEAN, dtypes={"scor": "float32"}).error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("row", ["3", "3,c,extra", '3,"c"d', '3,"open'])
def test_a_damaged_row_is_reported_after_the_good_ones_or_skipped(read, row, encoding):
    before = 'n,x\r\n1,"é\r\nb"\r\n\r\n2,b\r\n'
    content = f"{before}{row}\r\n4,d\r\n5,e\r\n".encode(encoding)
    loaded = read(content, encoding=encoding)
    assert isinstance(loaded.error, DataLoss)
    assert [record["n"] for record in loaded.records] == [1, 2]
    assert (loaded.error.details["line"], loaded.error.details["offset"]) == (6, len(before.encode(encoding)))
    loaded = read(content, encoding=encoding, on_error="skip")
    assert (loaded.column("n"), loaded.progress.skipped) == ([1, 2, 4, 5], 1)


def test_a_stray_byte_in_utf8_is_damage_and_not_another_encoding(read):
    loaded = read("n,x\n1,éé\n2,é".encode() + b"\xff\n3,\xc3\xa9\n", on_error="skip")
    assert (loaded.column("x"), loaded.progress.skipped) == (["éé", "é"], 1)


def test_skipping_counts_each_bad_row_once(read):
    components = [bf.Component("a", "int64"), bf.Component("b", "int64")]
    loaded = read("a,b\n1,1\n,\n,2\nx,x\n4,\n5\n6,6\n7,7\n", components=components, on_error="skip")
    assert (loaded.column("a"), loaded.column("b"), loaded.progress.skipped) == ([1, 6, 7], [1, 6, 7], 4)


@settings(max_examples=25)
@given(
    rows=st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.text()), min_size=1, max_size=6
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.sampled_from([7, 64, 2**20]),
)
def test_what_python_writes_is_read_back(tmp_path, rows, delimiter, encoding, quoting, size):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([("i", "f", "t"), *rows])
    components = [bf.Component("i", "int64"), bf.Component("f", "float64"), bf.Component("t", "text")]
    with pytest.MonkeyPatch.context() as monkeypatch:
        in_small_reads(monkeypatch, size)
        monkeypatch.setattr("batchfeed.formats.csv.tables._HEAD_BYTES", size)
        loaded = loader(tmp_path, "t.csv")(written.getvalue().encode(encoding), components=components, decimal=".")
    assert (loaded.error, [tuple(record.values()) for record in loaded.records]) == (None, rows)


@needs_banking77
def test_banking77_is_read_as_python_reads_it():
    with BANKING77_TRAIN.open(newline="", encoding="utf-8") as file:
        assert load(BANKING77_TRAIN).records == list(csv.DictReader(file))


def test_a_first_row_with_an_id_like_those_below_is_a_record(read):
    texts = ["plain one, two", '"Whole."', "in being modern.", "more of it"]
    assert read("".join(f"LJ001-{n:04}|{text}|{text}\n" for n, text in enumerate(texts))).column("c1") == texts


@pytest.mark.parametrize("units", ["-,-", ",-"])
def test_a_row_of_dashes_below_the_header_is_no_record(read, units):
    loaded = read(f"a,b\n{units}\n1,2\n3,4\n")
    assert loaded.records == [{"a": 1, "b": 2}, {"a": 3, "b": 4}] and "line 2 has only dashes" in loaded.notes[0]


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["[['a'], []]", "[['b']]"], ['[["a"], []]', '[["b"]]']),
        (["[[1 2] [3]]", "[[1,2]]", "[[oops"], ["[[1, 2], [3]]", "[[1,2]]", "[[oops"]),
        (["[(0, 4, 'LOC')]", "[]"], ['[[0, 4, "LOC"]]', "[]"]),
    ],
)
def test_lists_that_are_no_tensor_become_json_where_they_parse(read, cells, kept):
    content = "n,x\n" + "".join(f'1,"{cell}"\n' for cell in cells)
    assert read(content).column("x") == read(content, components=[bf.Component("x", "text")]).column("x") == kept
    assert read(content, dtypes={"x": "text"}).column("x") == cells
