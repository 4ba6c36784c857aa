import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny_tokenizers
from flax import nnx
from oracle import close

import meshwright as mw
from meshwright.models.presets import chat_loss

LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
LOOP += "{%% if add_generation_prompt %%}assistant:{%% endif %%}"
PLAIN = LOOP % "{{ m.role }}:{{ m.content | trim }}{{ eos_token }}."
THOUGHT = "{% if loop.last and m.role == 'assistant' %}(){% endif %}"
MARKED = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
TURNS = [("user", "the cat"), ("assistant", "a hat"), ("user", "a hat"), ("assistant", "the rat ")]


def record(turns=TURNS):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))

    def first(records, template=PLAIN, length=96, rows=1, **options):
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        if isinstance(records, list):
            lines = (x if isinstance(x, str) else json.dumps(x) for x in records)
            (records := tmp_path / "chats.jsonl").write_text("\n".join(lines))
        sizes = {"rows": rows, "length": length, "tokenizer": tmp_path}
        return next(iter(mw.data.chat_batches(records, **sizes, **options)))

    first.encode = tiny_tokenizers.write(tmp_path)
    return first


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        (PLAIN, "a hat<end>the rat<end>"),
        (PLAIN.replace(":{{ m", f":{THOUGHT}{{{{ m"), "a hat<end>()the rat<end>"),
        (
            LOOP % f"{MARKED}{{% else %}}{{{{ m.content }}}}{{% endif %}}<end>",
            "a hat<end>the rat <end>",
        ),
    ],
)
def test_the_mask_is_the_assistant_s_turns_and_their_ends(batch, template, learnt):
    found = batch([record()], template)
    assert found["targets"][found["mask"]].tolist() == batch.encode(learnt)


def test_a_tool_call_s_own_end_token_is_learnt(batch, tmp_path):
    tokenizer = json.loads((file := tmp_path / "tokenizer.json").read_text())
    (end,), number = tokenizer["added_tokens"], max(tokenizer["model"]["vocab"].values()) + 1
    tokenizer["added_tokens"].append(end | {"id": number, "content": "<send>"})
    file.write_text(json.dumps(tokenizer))
    template = LOOP % "{{ m.content }}{{ 'cat<send>' if m.tool_calls else '<end>' }}."
    chat = record([TURNS[0], ("assistant", "")])
    chat["messages"][1]["tool_calls"] = ["cat"]
    found = batch([chat], template)
    assert found["targets"][found["mask"]][-1] == number


def test_the_tokens_are_the_template_s(batch):
    found = batch([{"prompt": "the cat", "completion": "a hat"}])
    ids, real = batch.encode("user:the cat<end>.assistant:a hat<end>."), found["segments"] == 1
    assert (found["inputs"][real].tolist(), found["targets"][real].tolist()) == (ids[:-1], ids[1:])


def test_every_format_gives_the_same_batch(batch, tmp_path):
    records = [record(), record(TURNS[2:])]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), "utf-16", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [["id", "messages"], *([1, json.dumps(x["messages"])] for x in records)]
        )
    for name in ("a.json", "a.parquet", "a.csv"):
        np.testing.assert_equal(batch(tmp_path / name), batch(records))
    (tmp_path / "b.tsv").write_text("completion\tprompt\nthe rat \ta hat\n\n")
    np.testing.assert_equal(batch(tmp_path / "b.tsv"), batch(records[1:]))


SIZES = {"vocabulary": 300, "context": 128, "width": 16, "heads": 2, "layers": 1}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (mw.models.GPT2, mw.models.GPT2Config(**SIZES)),
        (mw.models.Llama, mw.models.LlamaConfig(**SIZES, mlp_width=8, window=9)),
    ],
)
def test_a_packed_row_has_the_loss_of_its_conversations_alone(batch, kind, config):
    model = nnx.jit(lambda: kind(config, rngs=nnx.Rngs(0)))()
    nnx.update(model, nnx.map_state(lambda _, x: x[...] * 20, nnx.state(model, nnx.Param)))
    records = [record(TURNS[:2]), record(), record(TURNS[2:])]
    together, alone = batch(records, length=128), [batch([x], length=128) for x in records]
    assert set(together["segments"].flat) == {0, 1, 2, 3}
    losses = [nnx.jit(chat_loss)(model, x)[0] for x in (together, *alone)]
    close(losses[0], np.average(losses[1:], weights=[x["mask"].sum() for x in alone]))


def test_those_that_are_cut_are_counted(batch):
    records = [record(), record(TURNS[:2]), record([("user", "cat" * 40), TURNS[1]])]
    with pytest.warns(UserWarning, match="2 of 3 conversations were cut at 32 tokens, and 1 of"):
        assert batch(records, length=32, rows=4)["mask"].any(1).all()


@pytest.mark.parametrize(
    ("bad", "template", "message"),
    [
        (
            record([("human", "a"), TURNS[1]]),
            PLAIN,
            "line 3: message 1 has the unknown role 'human'",
        ),
        (record(TURNS[:1]), PLAIN, "line 3: there is no assistant turn"),
        ({"text": "a"}, PLAIN, "line 3: there is no 'messages'"),
        ({"messages": [{"role": "assistant"}]}, PLAIN, "line 3: message 1 has no text"),
        (record(), None, "line 1: .* has no chat template"),
        (record(), "{{ raise_exception('No.') }}", "line 1: .* refuses it: No"),
        (record(), "{{ messages.__class__.__name__ }}", "line 1: .* unsafe"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(batch, bad, template, message):
    with pytest.raises(mw.Error, match=rf"chats\.jsonl', {message}"):
        batch([record(), "", bad], template)
