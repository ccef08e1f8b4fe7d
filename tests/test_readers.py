"""Files as people save them."""

import csv
import datetime
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decoding_lab import LabError
from decoding_lab.bulk.questions import Questions
from decoding_lab.bulk.source import Source, survey

ROWS = [{"prompt": "Why, then?", "note": "é"}, {"prompt": 'Say "a;b"\nnow', "note": "x"}]
BODY = '"Why, then?"|é\n"Say ""a;b""\nnow"|x\n'


def read(path, **options):
    """Each row's request and other fields, or its problem."""
    source = Source(data_file=path, **options)
    survey(source)
    questions, found = Questions(source, {"seed": 0}), []
    for row in source.rows():
        request = {name: value for name, value in questions.request(row).items() if name != "seed"}
        found.append(
            f"{row.place}: {row.problem}"
            if row.problem
            else request | questions.other_fields(row.fields)
        )
    return found


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("above", ["", "\ufeff", "Prompts, for May\n\n", "sep=;\n", "Text|\n|\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tables(save, delimiter, above, newline):
    text = f"{above} PROMPT |note\n\n{BODY}|\n".replace("|", delimiter).replace("\n", newline)
    assert read(save("a.CSV", text)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\r\n\r\n".join("\ufeff" + json.dumps(row) for row in ROWS)),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"version": 2, "data": ROWS})),
    ],
)
def test_json(save, name, content):
    assert read(save(name, content)) == ROWS


def test_text_and_single_columns(save):
    expected = [{"prompt": "One, two"}, {"prompt": "a\u2028b"}]
    assert read(save("a.txt", "\ufeffOne, two\r\n \r\na\u2028b")) == expected
    assert read(save("a.csv", "Question\nOne, two\na\u2028b\n")) == expected


def test_decimal_commas_and_spaces_after_delimiters(save):
    text = 'prompt; top_p; note\na; 0,5; "1,5; 2"\n'
    assert read(save("a.csv", text)) == [{"prompt": "a", "top_p": "0.5", "note": "1,5; 2"}]


def test_parquet_values_become_json(tmp_path):
    columns = {
        "text": ["a"],
        "day": [datetime.date(2020, 1, 2)],
        "x": [float("nan")],
        "top_k": [None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"prompt": "a", "day": "2020-01-02", "x": None}]


def test_a_data_set_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"question": split}))
    assert [r.fields for r in Source(dataset=str(folder), dataset_split="test").rows()] == [
        {"question": "test"}
    ]
    with pytest.raises(LabError, match="splits train, test"):
        Source(dataset=str(folder)).rows()


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"instruction": "Add", "input": "1, 2", "output": 3},
            {},
            {"prompt": "Add\n1, 2", "output": 3},
        ),
        ({"Instruction": "Add", "input": ""}, {}, {"prompt": "Add"}),
        ({"text": "t", "question": "q"}, {}, {"prompt": "q", "text": "t"}),
        ({"turns": ["a", "b"]}, {}, {"prompt": "a", "turns": ["a", "b"]}),
        (
            {"prompt": None, "messages": [{"role": "user"}]},
            {},
            {"messages": [{"role": "user"}], "prompt": None},
        ),
        (
            {"text": "t", "Query": "q", "Top-K": 2},
            {"column": "query"},
            {"prompt": "q", "text": "t", "top_k": 2},
        ),
    ],
)
def test_the_obvious_field_is_the_prompt(save, row, options, expected):
    assert read(save("a.jsonl", json.dumps(row)), **options) == [expected]


def test_a_bad_row_names_its_line_and_the_rest_go_on(save):
    text = 'prompt,temperature\n"a\nb",\nc,d,1\n"e" f,1\ng,0.5\n'
    first, many, quoted, last = read(save("a.csv", text))
    assert (first, last) == ({"prompt": "a\nb"}, {"prompt": "g", "temperature": "0.5"})
    assert many.startswith("line 4: The row has 3 cells") and quoted.startswith("line 5: A quote")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nq;a\n1;2\n", "Name one with --column, of: 'q', 'a'"),
        ("a.csv", 'prompt,n\n"a,1\nb,2\n', "line 2: A quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), "not UTF-8"),
        ("a.json", '{"prompt": "a"}\n{"prompt": "b"}', "name it .jsonl"),
        ("a.jsonl", "hello", "no readable row"),
        ("a.parquet", "hello", "not a sound Parquet"),
        ("a.txt", "\n", "no rows"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole(save, name, content, message):
    with pytest.raises(LabError, match=message):
        read(save(name, content))


cells = st.text(st.sampled_from("ab ,;\t|\"'\n=é"), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(cells, cells), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=delimiter).writerows([("note", "prompt"), *rows])
    path.write_bytes(text.getvalue().encode())
    assert [(row["note"], row["prompt"]) for row in read(path)] == rows
