import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import meshwright as mw
from meshwright.data import files, tables
from meshwright.data.text import text_split
from meshwright.data.tokenizing import BYTES

TEXTS = [
    'Un café, "noir"; s\'il vous plaît',
    "two\n\n \nparagraphs\twith a tab",
    "007",
    "NA",
    "été",
]
CLEAN = "".join(text + "\n" for text in TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table(rows=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows or [("id", "text"), *enumerate(TEXTS)])
    return out.getvalue()


def parquet(column, name="text"):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({name: column}), out, row_group_size=2)
    return out.getvalue()


def split_of(paths, field="text"):
    return text_split(paths, 1, BYTES, field, 0)


def text_of(paths, field="text"):
    rows = split_of(paths, field).training
    inputs, targets = (c.read(np.arange(rows.count)).ravel() for c in rows.columns.values())
    return bytes([inputs[0], *targets]).decode()


SAVED = {
    "lines.jl": LINES,
    "lines.json": LINES,
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "list.json": json.dumps(RECORDS),
    "indented.JSON": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "list.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "plain.parquet": parquet([*TEXTS, None]),
    "categories.parquet": parquet(pyarrow.array(TEXTS).dictionary_encode()),
    "bytes.parquet": parquet([text.replace("\n", "\r\n").encode() for text in TEXTS]),
    "clean.csv": table(lineterminator="\n"),
    "mark.csv": table().encode("utf-8-sig"),
    "semicolons.csv": table(delimiter=";").encode("cp1252"),
    "hint.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": "My notes,\r\n,\r\n" + table() + ",\r\n \r\n\r\n",
    "quoted.csv": table(quoting=csv.QUOTE_ALL).rstrip(),
    "capitals.csv": table([(" Text ", "", ""), *((text, "", "") for text in TEXTS)]),
    "spaces.csv": table([("id", " text"), *((" ", f" {text}") for text in TEXTS)]),
    "column.csv": table([[text] for text in ["text", *TEXTS]]),
    "column with semicolons.csv": table([[text] for text in ["text", *TEXTS]], delimiter=";"),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_field_s_text(save, name):
    assert text_of(save(SAVED[name], name)) == CLEAN
    assert text_of(save(SAVED[name], f"folder/{name}").parent) == CLEAN


def test_quotes_are_text_where_tabs_part_unquoted_cells(save):
    texts = ['"Hello," she said', '"and never closed', "the end"]
    saved = "text\tid\n" + "".join(f"{text}\t1\n" for text in texts)
    assert text_of(save(saved, "a.tsv")).splitlines() == texts


@pytest.mark.parametrize("name", ["list.json", "indented.JSON", "objects.json", "title.csv"])
def test_a_record_may_span_blocks(save, monkeypatch, name):
    monkeypatch.setattr(files, "_BLOCK", 6)
    monkeypatch.setattr(files, "_AFTER", 64)
    monkeypatch.setattr(tables, "_BLOCK", 8)
    assert text_of(save(SAVED[name], name)) == CLEAN


def test_only_a_record_is_limited_and_not_the_line_that_lists_them(save, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 300_000)
    assert len(text_of(save(json.dumps([{"text": "x" * 999}] * 900), "a.json"))) == 900_000
    with pytest.raises(mw.Error, match="no record ends within 300,000 characters"):
        text_of(save(json.dumps([{"text": "x" * 900_000}]), "a.json"))


def test_a_cell_may_be_a_book(save, monkeypatch):
    book = "A line, and another.\n" * 150_000
    path = save(table([("id", "text"), (0, book), (1, "end")]), "a.csv")
    assert text_of(path) == book + "end\n"
    monkeypatch.setattr(tables, "LONGEST_ROW", 2**20)
    with pytest.raises(mw.Error, match="a row has over 1,048,576 bytes"):
        text_of(path.rename(path.with_name("b.csv")))


BAD = {
    "field.csv": ("id;body\n1;text\n2;more\n", "no field 'text', only 'id', 'body'"),
    "field.json": ('[\n{"body": "a"}]', "line 2: there is no field 'text', only 'body'"),
    "field.parquet": (parquet(["a"], "body"), "no field 'text', only 'body'"),
    "twice.csv": ("text,text\na,b\n", "two columns are named 'text'"),
    "ragged.csv": ("id,text\n1,a\n2,b, c\n", "row 3: '2,b, c' has 3 cells, and the header 2"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "quote before .* is never closed"),
    "open first.csv": ('text,id\n"a,1\nb,2\n', "close each quote"),
    "header.csv": ("id,text\n", "is empty"),
    "numbers.parquet": (parquet([1, 2]), "holds int64, not text"),
    "cut.parquet": (parquet(TEXTS)[:-9], "cannot be read as Parquet"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: the list lacks a comma or its end"),
    "syntax.json": ('[{"text": "a"},\n{\n"text" "b"}]', "line 3: it is not JSON"),
    "deep.json": ("[" * 10**5, "nested too deeply, past the limit"),
    "deep.jsonl": ('{"text":' * 10**5, "nested too deeply, past the limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_fault(save, name):
    content, message = BAD[name]
    with pytest.raises(mw.Error, match=f"{name}.*{message}"):
        text_of(save(content, name))


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_memory_does_not_hold_the_records(save, name):
    texts = [f"{number} " * 400 for number in range(8000)]
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path := save(b"", name))
    else:
        records = [{"text": text} for text in texts]
        path = save(json.dumps(records) if name == "a.json" else "\n".join(["text", *texts]), name)
    text_of(save(SAVED["clean.csv"], "imports.csv"))
    tracemalloc.start()
    count = split_of(path).training.count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == sum(map(len, texts)) + len(texts) - 1
    assert peak < count / 3


def test_a_data_set_gives_its_records_and_says_what_was_skipped(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(json.dumps(RECORDS), "d/train.json")
    save(table().encode("cp1252"), "d/train.csv")
    save(parquet(TEXTS), "d/train.parquet")
    for name in ("README.md", "LICENSE.txt", "load.py"):
        save("Not the data.", f"d/{name}")
    save('{"description": "Not the data."}', "d/dataset_info.json")
    assert text_of("d") == CLEAN * 3
    assert split_of("d").notes == [
        "Read as cp1252: 'd/train.csv'",
        "Read: 'd/train.json', 'd/train.parquet'",
        "Skipped (another format): 'd/load.py'",
        "Skipped (about the data): 'd/LICENSE.txt', 'd/README.md'",
        "Skipped (no field 'text'): 'd/dataset_info.json'",
    ]


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ({"README.md": "one", "usage.md": "two"}, "one\ntwo\n"),
        ({"README.md": "card", "train.txt": "one"}, "one\n"),
        ({"a.txt": CLEAN, "index.csv": "file,year\na.txt,2020\n", "b.json": '["a"]'}, CLEAN),
    ],
)
def test_notes_keep_their_readme_and_need_no_field_in_an_index(save, tmp_path, folder, expected):
    for name, content in folder.items():
        save(content, name)
    assert text_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ({"README.md": CLEAN, "train.csv": "body\na\n"}, "train.csv': there is no field"),
        ({"notes.txt": "a", "train.csv": "body\na\n"}, "train.csv': there is no field"),
        ({"a.csv": table(), "b.csv": "body\na\n"}, "b.csv': there is no field"),
        ({"README.md": CLEAN, "train.json": '{"data": []}'}, "no field 'text', only 'data'"),
        ({"README.md": CLEAN, "train.arrow": "a"}, "holds no text .* but 'train.arrow'"),
    ],
)
def test_a_folder_whose_data_would_be_left_out_is_refused(save, tmp_path, folder, message):
    for name, content in folder.items():
        save(content, name)
    with pytest.raises(mw.Error, match=message):
        text_of(tmp_path)
