"""Files as people save them, read into rows."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.service.commands.train.reading import json_rows, rows
from pissa_serve.service.commands.train.reading.sources import Source

ROW = {"prompt": "a", "answer": "b"}
GOOD, TABLE = b'{"prompt": "a", "answer": "b"}\n', b"prompt,answer\na,b\n"
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff") | st.sampled_from('",;\t\n'))
tables = st.lists(st.fixed_dictionaries({"prompt": texts.filter(str.strip), "answer": texts}), min_size=1, max_size=5)
saved = {
    "ending": st.sampled_from(["\n", "\r\n", "\r"]),
    "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="data.jsonl"):
        (folder / name).write_bytes(content)
        return [(row.place, row.values) for row in Source(str(folder / name)).rows({"prompt", "answer", "text"})]

    return read


@given(table=tables, blanks=st.integers(0, 2), escaped=st.booleans(), **saved)
def test_jsonl_reads_the_same_however_it_is_saved(read, table, blanks, escaped, ending, encoding):
    lines = [line for row in table for line in [" \t"] * blanks + [json.dumps(row, ensure_ascii=escaped)]]
    expected = [(f"line {number * (blanks + 1)}", row) for number, row in enumerate(table, 1)]
    assert read(ending.join(lines).encode(encoding)) == expected


@given(table=tables, indent=st.sampled_from([None, 2]), **saved)
def test_an_array_reads_as_json_does(read, table, indent, ending, encoding):
    found = read(json.dumps(table, indent=indent).replace("\n", ending).encode(encoding), "data.json")
    lines = [2 + 4 * index if indent else 1 for index in range(len(table))]
    assert found == [(f"row {index + 1} (line {lines[index]})", row) for index, row in enumerate(table)]


@given(table=tables, separator=st.sampled_from(",;\t|"), name=st.sampled_from(["a.csv", "a.TSV", "a.txt"]), **saved)
def test_a_table_reads_as_it_was_written(read, table, separator, name, ending, encoding):
    writer = csv.DictWriter(text := io.StringIO(), ["prompt", "answer"], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(table)
    assert [values for _, values in read(text.getvalue().replace("\n", ending).encode(encoding), name)] == table


@given(
    st.binary() | st.text('[]{}",:;a1\n ').map(str.encode), st.sampled_from(["a.json", "a.csv", "a.txt", "a.parquet"])
)
def test_anything_is_read_or_refused_by_its_name(read, content, name):
    try:
        found = read(content, name)
    except InvalidRequestError as error:
        assert name in str(error)
    else:
        assert found and all(isinstance(values, dict) for _, values in found)


def zipped(*contents):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._0.csv", "fork")
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return data.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd, "zip": zipped}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_refused(read, suffix):
    packed = PACKERS[suffix](b"prompt,answer\n" + b"".join(b"%d,b\n" % number for number in range(99)))
    assert [values["prompt"] for _, values in read(packed, f"a.csv.{suffix}")] == list(map(str, range(99)))
    assert read(GOOD, f"unpacked.jsonl.{suffix}") == [("line 1", ROW)]
    with pytest.raises(InvalidRequestError, match="Cannot read"):
        read(packed[:-9], f"a.csv.{suffix}")


def test_parquet_has_no_keys_that_its_rows_did_not(read):
    table = [{"prompt": "007", "tools": [{"a": 1}]}, {"prompt": "NA", "tools": [{"b": "2020-01-01"}]}]
    parquet.write_table(pyarrow.Table.from_pylist(table), data := io.BytesIO())
    assert (
        read(data.getvalue(), "a.parquet") == read(data.getvalue(), "a") == [("row 1", table[0]), ("row 2", table[1])]
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", (b"\xef\xbb\xbf" + GOOD) * 2, [("line 1", ROW), ("line 2", ROW)]),
        ("a.txt", GOOD.replace(b", ", b",\n") + GOOD.replace(b"}", b"},"), [("line 1", ROW), ("line 3", ROW)]),
        ("a.csv", (b"\xef\xbb\xbf" + TABLE + b",\n\n") * 2, [("line 2", ROW), ("line 6", ROW)]),
        ("a.csv", b"sep=;\nRivers, 2020\n\nprompt;answer\na;b", [("line 5", ROW)]),
        ("a.csv", b'prompt, answer\n"a", "b"\na, b', [("line 2", ROW), ("line 3", ROW)]),
        ("a.tsv", b"text\na, b", [("line 2", {"text": "a, b"})]),
        ("a.csv", b",prompt, answer \n0,a,b,\n", [("line 2", {"column 1": "0"} | ROW)]),
        ("a.csv", b'q;a\n"1\n2";NA\n007', [("line 2", {"q": "1\n2", "a": "NA"}), ("line 4", {"q": "007"})]),
        ("a.txt", b"One,\ntwo.\n \n\nThree.\n", [("line 1", {"text": "One,\ntwo."}), ("line 5", {"text": "Three."})]),
        ("a.txt", b"[Chapter 1]", [("line 1", {"text": "[Chapter 1]"})]),
        ("a.md", b"|Prompt|Answer|\n|-|-|", [("line 1", {"text": "|Prompt|Answer|\n|-|-|"})]),
    ],
)
def test_the_habits_of_editors_and_spreadsheets(read, name, content, expected):
    assert read(content, name) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", GOOD + b'\r\n{"prompt": "a",\n' + GOOD, "line 3: not JSON"),
        ("a.jsonl", GOOD + b'{"prompt": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.jsonl", GOOD + b'{"answer": "b", "answer": "c"}', "line 2: it has 'answer' twice"),
        ("a.jsonl", GOOD + b'{"id": ' + b"[" * 100 + b"]" * 100 + b"}", "line 2: it is nested more than 100"),
        ("a.jsonl", b"[" * 100_000, "nested more than 100"),
        ("a.jsonl", b'{"id": ' + b"1" * 5000 + b"}", "line 1: a number has thousands of digits"),
        ("a.jsonl", GOOD.decode().encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b"\xef\xbb\xbf\r\n", "holds no examples"),
        ("a.json", b"[" + GOOD + b', "b"]', r"row 2 \(line 2\): this is not an object"),
        ("a.json", b"[" + GOOD, "never closed"),
        ("a.csv", TABLE + b"a,b,c", "line 3: it has 3 cells, and the header on line 1 has 2"),
        ("a.csv", TABLE + b'a,"b\nc,d', "line 3: not a row of a table"),
        ("a.csv", TABLE + b"caf\xe9,b", "line 3: this is not UTF-8"),
        ("a.csv", b"prompt,answer,answer\na,b,c", "line 1: the header has 'answer' twice"),
        ("a.csv", b"prompt,answer\n", "holds no examples"),
        ("a.zip", zipped(TABLE, TABLE), "holds 2 files"),
        ("a.xlsx", b"PK", "Save it as CSV"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_fault_is_named_with_its_place(read, name, content, cause):
    with pytest.raises(InvalidRequestError, match=f"{name}.*{cause}"):
        read(content, name)


def test_rows_are_whole_across_the_pieces_that_are_read(read, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 50)
    table = [{"prompt": "a" * (number % 30)} for number in range(4000)]
    assert [values for _, values in read(json.dumps(table).encode())] == table


def test_limits(read, monkeypatch):
    longest = b'{"prompt": "' + b"a" * (rows.MAX_ROW_CHARACTERS - 14) + b'"}'
    assert len(read(longest + b"\n" + GOOD)) == 2
    for name, content in (("a.jsonl", GOOD + longest.replace(b'"a', b'"aa')), ("a.txt", b"a\n " + longest)):
        with pytest.raises(TooLargeError, match="line 2: it has over 8,388,608 characters"):
            read(content, name)
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    with pytest.raises(TooLargeError, match="over 2 rows"):
        read(GOOD * 3)
    monkeypatch.setattr(rows, "MAX_FILE_CHARACTERS", 17)
    for name, content in (("a.jsonl.gz", gzip.compress(GOOD)), ("a.csv", TABLE)):
        with pytest.raises(TooLargeError, match="over 17 characters"):
            read(content, name)
