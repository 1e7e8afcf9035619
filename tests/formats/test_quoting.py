"""Tables with quotation marks, whether their writer quoted or not."""

import csv
import io

import pytest

from tests.support.files import in_small_reads, loader

SENTENCES = {
    "opened here and closed below": ['"Bring the ladder,', "It is full.", 'and mind the roses."'],
    "never closed": ["It is full.", '"Bring the ladder', "Nobody came."],
    "last and never closed": ["It is full.", "Nobody came.", '"Bring the ladder'],
    "around a sentence": ["It is full.", '"Shut the gate."', "Nobody came."],
    "around, and inside": ['A "long" field.', '"Shut the gate, Ann."', "Nobody came."],
    "around a part": ['"We are sold out," she said.', '"Yes" and "no"', "Nobody came."],
    "as tokens": ['" we are out , " she said .', '"', 'a 5 " disk'],
    "doubled in one": ['"He said ""go"""', 'A "long" field.', '"Yes," he said.'],
}


@pytest.fixture
def read(tmp_path):
    return loader(tmp_path, "t.tsv")


@pytest.mark.parametrize("how", SENTENCES)
@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("before", [0, 40], ids=["at once", "beyond the first lines"])
def test_a_table_written_with_no_quoting_keeps_its_rows_and_marks(read, monkeypatch, how, delimiter, before):
    in_small_reads(monkeypatch, 50 if before else 2**20)
    monkeypatch.setattr("batchfeed.formats.csv.tables._HEAD_BYTES", 200)
    sentences = ["Plain words."] * before + SENTENCES[how]
    rows = [("path", "sentence", "votes"), *((f"{n}.mp3", each, "2") for n, each in enumerate(sentences))]
    assert read("".join(delimiter.join(row) + "\n" for row in rows)).column("sentence") == sentences


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("delimiter", "\t|,")
@pytest.mark.parametrize("header", [True, False])
def test_a_table_written_with_quoting_loses_its_marks(read, quoting, delimiter, header):
    for sentences in [*SENTENCES.values(), ["two\nlines", "a", "b"], [f"a{delimiter}b", "c", "d"], ["a", "b", "c"]]:
        csv.writer(written := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
            [("c0", "c1")] * header + list(enumerate(sentences))
        )
        assert read(written.getvalue(), header_line=int(header), delimiter=delimiter).column("c1") == sentences


def test_a_spreadsheet_quotes_its_commas_between_tabs_too(read):
    assert read('n\tx\n1\t"Doe, J"\n2\tCy\n').column("x") == ["Doe, J", "Cy"]


def test_two_readings_are_pointed_out_and_each_flag_gives_its_own(read):
    content = 'n\tx\n1\t"a\n2\tb"\n3\tc\n'
    [note] = set(read(content).notes)
    assert "from line 2 on" in note and "read as with --no-quotes, and --quotes gives the other" in note
    assert read(content, quotes=False).column("x") == read(content).column("x") == ['"a', 'b"', "c"]
    assert (read(content, quotes=True).column("x"), read(content, quotes=True).notes) == (["a\n2\tb", "c"], [])
    assert read('n\tx\n1\t"a" b\n').notes == read('n,x\n1,"a,b"\n').notes == []


@pytest.mark.parametrize(
    "content", ['n,x\n1,a\n2,"cut', '"n"\t"x"\n1\t"a"\n2\t"cut', 'n\tx\n1\t"a""b"\n2\t"c""d"\n3\t"cut']
)
def test_a_quoted_file_that_is_cut_does_not_pass_for_an_unquoted_one(read, content):
    assert "ends in a quoted cell" in str(read(content).error)


@pytest.mark.parametrize(
    "rows",
    [
        [
            ("LJ001-0001", "Paper, as it was made then, took ink well", "Paper, as it was made then, took ink well"),
            ("LJ001-0002", '"it was dear in 1820.', '"it was dear in eighteen twenty.'),
            ("LJ001-0003", 'and few could buy any of it"', 'and few could buy any of it"'),
            ("LJ001-0004", "So it went.", "So it went."),
        ],
        [("gj04", "1", "", "The dog ran."), ("gj04", "0", "*", '"Ran" dog the.'), ("cj99", "1", "", "It rains.")] * 2,
    ],
    ids=["LJSpeech", "CoLA"],
)
def test_a_table_with_no_header_loads_with_no_flag(read, rows):
    loaded = read("".join("|\t"[len(row) == 4].join(row) + "\n" for row in rows), "metadata.csv")
    assert [tuple(map(str, record.values())) for record in loaded.records] == rows
    assert "--header-line 1" in loaded.notes[0]
