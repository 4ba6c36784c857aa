# ruff: noqa: RUF001
import codecs
import gzip
import itertools
import json
import tracemalloc

import numpy as np
import pytest
import tiny_tokenizers

import meshwright as mw
from meshwright.data import cache, files, tokenizing
from meshwright.data.text import text_split

TEXT = "Un café, s'il vous plaît.\n\n  Indented,\twith a tab: 水 🙂\nThe end.\n"
WINDOWS = TEXT.replace("\n", "\r\n")

SAVED = {
    "clean": TEXT.encode(),
    "mark": TEXT.encode("utf-8-sig"),
    "crlf": WINDOWS.encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "outer blank lines": f" \n\n{TEXT}\n \t\n".encode(),
    "utf-16": codecs.BOM_UTF16_LE + WINDOWS.encode("utf-16-le"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a mark": WINDOWS.encode("utf-16-le"),
    "utf-16 big-endian without a mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(WINDOWS.encode("utf-16")),
}


def take(count, paths, **settings):
    return list(itertools.islice(mw.data.text_batches(paths, **settings), count))


def tokens_of(paths, **settings):
    """All the tokens in order."""
    read = text_split(
        paths,
        1,
        tokenizing.load_tokenizer(settings.get("tokenizer")),
        settings.get("field", "text"),
        0,
    ).training
    inputs, targets = (c.read(np.arange(read.count)).ravel() for c in read.columns.values())
    return [int(inputs[0]), *targets.tolist()]


def rows_of(batches):
    for batch in batches:
        np.testing.assert_array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    joined = [np.column_stack([batch["inputs"], batch["targets"][:, -1]]) for batch in batches]
    return [bytes(row.tolist()) for row in np.concatenate(joined)]


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(save, form):
    length = len(TEXT.encode()) - 1
    assert rows_of(take(1, save(SAVED[form]), rows=1, length=length)) == [TEXT.encode()]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("“It’s 5 € – a café”\n", "cp1252"),
        ("a naïve résumé\n", "cp1252"),
        ("Grüße aus München, schöne Straße\n", "latin-1"),
        ("Grüße aus München, schöne Straße\n", "mac-roman"),
        ("Dzień dobry, to jest mój pierwszy list. Dziękuję, proszę pana.\n", "cp1250"),
        ("Привет, как дела? Это обычный текст.\n", "cp1251"),
        ("今日は良い天気ですね。散歩に行きましょう。\n", "cp932"),
        ("今天天气很好，我们去公园散步吧。\n", "gbk"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_a_code_page_gives_the_tokens_of_utf_8(save, text, encoding):
    assert bytes(tokens_of(save(text.encode(encoding)))).decode() == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [2**18 - 1, 600_000])
def test_the_first_accent_may_come_late(save, encoding, before):
    text = ("Plain words, and more of the same.\n" * 20_000)[:before] + "é, said the café.\n"
    assert bytes(tokens_of(save(text.encode(encoding)))).decode() == text


@pytest.mark.parametrize(
    "text",
    [
        "São João não é\n",
        "20°C ± 2\n",
        '<meta charset="windows-1251">é\n',
        '<meta charset="utf-16">café!\n',
        '<?xml version="1.0" encoding="UTF-16"?>é!\n',
        "# coding: latin-1\né\n",
        "%PDF- starts a résumé\n",
        "\x1b[31mé\x1b[0m ~{<:Ky~} +AGE-\n",
    ],
)
def test_valid_utf_8_is_read_as_such_whatever_it_says(save, text):
    assert bytes(tokens_of(save(text))).decode() == text


def test_each_pass_covers_all_the_files_once(save):
    paths = [save(b"abcdefg", "a.txt"), save("hijk\r\n".encode("utf-16"), "b.txt")]
    rows = rows_of(take(4, paths, rows=2, length=3))
    assert sorted(rows[:4]) == sorted(rows[4:]) == [b"abcd", b"defg", b"g\nhi", b"ijk\n"]


def test_the_last_tokens_are_not_dropped(save):
    assert set(rows_of(take(1, save(b"abcde\n"), rows=2, length=3))) == {b"abcd", b"cde\n"}


def test_the_seed_alone_sets_the_order():
    first, again, other = (rows_of(take(2, None, rows=3, length=9, seed=s)) for s in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n\r\n", "is empty"),
        (b"short\n", "has 6 tokens, and one row needs 9"),
        ("thé\r\nété\r\n".encode() + b"caf\xe9 noir", "line 3: byte 0xe9 is not valid UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        (b"one\ntwo\x00\x00\x00\x00 and more", "line 2: .* binary"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(save, content, message):
    with pytest.raises(mw.Error, match=rf"notes\.txt.*{message}"):
        mw.data.text_batches(save(content), rows=1, length=8)


def test_a_missing_file_is_shown_beside_the_nearest_names(save):
    with pytest.raises(mw.Error, match=r"note\.txt' does not exist.*'notes\.txt'"):
        tokens_of(save(b"text").with_name("note.txt"))


def test_a_folder_without_text_and_an_empty_list_are_refused(save):
    with pytest.raises(mw.Error, match="holds no text in a file that ends in"):
        tokens_of(save(b"", "images/a.png").parent)
    with pytest.raises(mw.Error, match="list of data files is empty"):
        tokens_of([])


def test_a_folder_gives_its_text_files_in_order_without_its_litter(save):
    names = ["b.TXT", "a/z.md", "a/.hidden.txt", "__MACOSX/b.txt", "c.png", "a.txt"]
    folder = [save(name.encode(), name) for name in names][-1].parent
    save(b"", "empty.txt")
    (folder / "a" / "loop").symlink_to(folder)
    assert bytes(tokens_of(folder)) == b"a/z.md\na.txt\nb.TXT\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r\r\n", "\r"])
def test_blocks_may_end_anywhere(save, monkeypatch, encoding, end):
    monkeypatch.setattr(files, "_BLOCK", 7)
    monkeypatch.setattr(files, "_AFTER", 500)
    text = TEXT * 100
    saved = f"\n\n{text}{' ' * 20}\n\n".replace("\n", end).encode(encoding)
    assert bytes(tokens_of(save(saved))) == text.encode()
    with pytest.raises(mw.Error, match="line 405: byte"):
        tokens_of(save(saved + b"\xdc\xdc\xdc\xdc"))


def test_a_line_past_the_limit_is_refused_before_it_is_read(save, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 300_000)
    assert len(tokens_of(save(b"one\n" + b"x" * 300_000))) == 300_005
    with pytest.raises(mw.Error, match="line 2: it has over 300,000 characters"):
        tokens_of(save(b"one\n" + b"x" * 10**6 + b"\xff"))


def test_json_lines_give_their_field(save):
    lines = ["", '{"body": "one\\r\\ntwo\u2028", "text": 1}', " ", '{"body": ""}', '{"body": "é"}']
    path = save("\r\n".join(lines).encode("utf-16"), "a.jsonl")
    assert bytes(tokens_of(path, field="body")).decode() == "one\ntwo\u2028\né\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not JSON"),
        ("[" * 10**5, "not JSON"),
        ('["a"]', "no JSON object"),
        ('{"Text": "a"}', "no field 'text', only 'Text'"),
        ('{"text": null}', "holds null"),
        ('{"text": "\\ud83d"}', "half of a character"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_line_of_json_is_named(save, line, message):
    with pytest.raises(mw.Error, match=rf"a\.jsonl', line 3: .*{message}"):
        tokens_of(save(f'{{"text": "fine"}}\n\n{line}\n'.encode(), "a.jsonl"))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_pieces_give_the_tokens_of_the_whole_text(save, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "_PIECE", 16)
    monkeypatch.setattr(tokenizing, "_BATCH", 500)
    encode = tiny_tokenizers.write(tmp_path, kind)
    text = "a hat, the  cat's\n\n  there a the<end>hat.\n" * 40
    paths = [save(text.encode()), save(json.dumps({"text": "the hat"}).encode(), "a.jsonl")]
    end = tiny_tokenizers.END
    assert tokens_of(paths, tokenizer=tmp_path) == [*encode(text), end, *encode("the hat"), end]


@pytest.mark.parametrize("form", ["{}", "<start>{}", "{}<end>", " <start>{}<end> \n"])
def test_a_document_has_one_start_and_one_end(save, tmp_path, form):
    encode, end = tiny_tokenizers.write(tmp_path, "sentencepiece"), tiny_tokenizers.END
    settings = json.loads((tmp_path / "tokenizer.json").read_text())
    start = settings["added_tokens"][0] | {"id": tiny_tokenizers.START, "content": "<start>"}
    settings["added_tokens"].append(start)
    save(json.dumps(settings), "tokenizer.json")
    paths = [save(json.dumps({"text": form.format("a hat")}), "a.jsonl"), save(form.format("a\n"))]
    assert tokens_of(paths, tokenizer=tmp_path) == [*encode("a hat"), end, *encode("a\n"), end]


@pytest.mark.parametrize(
    ("own", "special", "end"),
    [
        ({}, "<end>", 0),
        ({"eos_token": None}, {"content": "<end>"}, 0),
        ({"eos_token": "<start>"}, "<end>", 0),
        ({"eos_token": "<start>", "added_tokens_decoder": {}}, "<end>", 1),
        ({}, None, 5),
    ],
)
def test_the_end_token_is_the_one_that_transformers_takes(save, tmp_path, own, special, end):
    encode = tiny_tokenizers.write(tmp_path)
    save(json.dumps(own), "tokenizer_config.json")
    save(json.dumps({"eos_token": special}), "special_tokens_map.json")
    save('{"eos_token_id": 5}', "config.json")
    assert tokens_of(save("a hat\n"), tokenizer=tmp_path) == [*encode("a hat\n"), end]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"rows": 10**9}, "rows is 1,000,000,000, past the limit of 1,048,576"),
        ({"length": 10**9}, "length is 1,000,000,000, past the limit of 16,777,216"),
        ({"rows": 2**20, "length": 2**15}, "values, past the limit of 17,179,869,184"),
    ],
)
def test_a_batch_past_the_limit_is_refused(size, message):
    with pytest.raises(mw.Error, match=message):
        mw.data.text_batches(**{"rows": 1, "length": 1} | size)


@pytest.mark.parametrize("name", ["tokenizer", "tokenizer_config", "special_tokens_map"])
def test_a_deeply_nested_file_of_a_tokenizer_is_refused(save, tmp_path, name):
    tiny_tokenizers.write(tmp_path)
    save('{"a":' * 10**5, f"{name}.json")
    with pytest.raises(mw.Error, match=f"{name}.json.*nested too deeply"):
        tokens_of(save("a hat"), tokenizer=tmp_path)


def test_tokens_are_made_once_and_again_after_an_edit_or_damage(save, monkeypatch, cache_folder):
    made, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *args: made.append(write(*args)))
    path = save(b"first")
    assert (tokens_of(path), tokens_of(path), len(made)) == ([*b"first\n"], [*b"first\n"], 1)
    assert bytes(tokens_of(save(b"other"))) == b"other\n"
    (kept,) = (file for file in cache_folder.glob("tokens/*/*") if file.name != "lock")
    kept.write_bytes(kept.read_bytes()[:-3])
    assert (bytes(tokens_of(path)), len(made)) == (b"other\n", 3)


def test_memory_does_not_hold_the_file(save):
    path = save(TEXT.encode() * 300_000)
    take(1, None, rows=1, length=1)  # Grain's import is not to be counted.
    tracemalloc.start()
    take(2, path, rows=8, length=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def test_no_held_out_target_is_trained_on_or_counted_twice(save):
    path, settings = save(b"abcdefghijklmnopq"), {"length": 3, "held_out": 0.55}
    held = take(9, path, rows=2, evaluation=True, **settings)
    assert rows_of(held) == [b"ijkl", b"lmno", b"opq\n"]
    assert set(rows_of(take(3, path, rows=2, **settings))) == {b"abcd", b"defg", b"fghi"}
    with pytest.raises(mw.Error, match="Set held_out"):
        take(1, path, rows=1, length=3, evaluation=True)
