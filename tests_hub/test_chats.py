"""Conversations and LoRA, against transformers and PEFT."""

import json

import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from flax import nnx

import meshwright as mw

pytestmark = pytest.mark.timeout(1000)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 1e-3


def conversation(*turns):
    roles = ["user", "assistant"] * len(turns)
    said = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return [{"role": "system", "content": "Be brief."}, *said]


CHATS = [
    conversation("Name my cat.", "Zorblax the Green."),
    conversation("Hi", "Ahoy!", "Where is Plover?", "Under the stairs."),
    conversation("Café?", "Non."),
]


@pytest.fixture
def chats(tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(
        "\n".join(json.dumps({"messages": chat}) for chat in CHATS)
    )
    return path


def ids(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"]


def alone(tokenizer, chat):
    """The ids, and the labels: each reply with its end token, but not the newline after that."""
    whole = ids(tokenizer, chat)
    labels = np.full(len(whole), -100)
    for at in range(2, len(chat), 2):
        start = len(ids(tokenizer, chat[:at], add_generation_prompt=True))
        end = len(ids(tokenizer, chat[: at + 1])) - 1
        labels[start:end] = whole[start:end]
    return torch.tensor([whole]), torch.tensor(labels[None])


def test_the_tokens_are_those_of_the_chat_template(chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    row = next(iter(mw.data.chat_batches(chats, tokenizer=NAME, rows=1, length=128)))
    labels = np.where(row["mask"], row["targets"], -100)
    found = [[x[row["segments"] == n].tolist() for x in (row["inputs"], labels)] for n in (1, 2, 3)]
    expected = [alone(tokenizer, chat) for chat in CHATS]
    assert sorted(found) == sorted([x[0, :-1].tolist(), y[0, 1:].tolist()] for x, y in expected)


def test_two_processes_teach_an_answer_as_peft_does_and_both_exports_give_it(
    train, chats, tmp_path
):
    line = f"{NAME} --data chats.jsonl --lora 16 --batch 2 --sequence 64 --warmup 0"
    line += f" --learning-rate {RATE} --steps 10 --processes 2 --data-parallel 2"
    steps = train(f"{line} --checkpoints run --export out --export-adapter peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.PeftModel.from_pretrained(
        load(NAME, dtype="float32"), tmp_path / "peft", is_trainable=True
    )
    prompt = torch.tensor([ids(tokenizer, CHATS[0][:2], add_generation_prompt=True)])
    for model in (load(tmp_path / "out"), adapted):
        reply = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
        assert tokenizer.decode(reply) == "Zorblax the Green.<|im_end|>"
    (newest,) = (tmp_path / "run").glob("*-step-10")
    # The factors and Adam's two moments of each, and none of the 538 MB that are frozen.
    assert sum(x.stat().st_size for x in newest.rglob("*")) < 65e6

    # The same seed gives the same first factors.
    tokens = np.zeros((1, 4), "int32")
    whole = mw.Task(lambda: mw.models.load(NAME), lambda m, x: m(x).mean(), optax.sgd(0), tokens)
    mw.models.save_adapter(mw.Trainer(mw.lora(whole, 16), mw.Plan()), tmp_path / "first")
    peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(tmp_path / "first"))
    trained = [x for x in adapted.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, (0.9, 0.95), weight_decay=1e-4)
    examples = [alone(tokenizer, chat) for chat in CHATS]
    count = sum((labels >= 0).sum() for _, labels in examples)
    for step in steps[:3]:
        loss = sum(adapted(x, labels=y).loss * (y >= 0).sum() for x, y in examples) / count
        loss.backward()
        expected = [loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
        assert [step["loss"], step["grad_norm"]] == pytest.approx(expected, rel=1e-4)


def test_peft_loads_adapters_for_matrices_that_its_model_joins(tmp_path):
    config = mw.models.GPT2Config(vocabulary=32, context=8, width=16, heads=2, layers=1)
    mw.models.save(mw.models.GPT2(config, rngs=nnx.Rngs(0)), base := tmp_path / "base")
    tokens = np.arange(8, dtype="int32")[None]
    task = mw.Task(lambda: mw.models.load(base), lambda m, x: m(x).var(), optax.adam(0.1), tokens)
    trainer = mw.Trainer(mw.lora(task, 2, alpha=3), mw.Plan())
    trainer.fit([tokens] * 2)
    mw.models.save_adapter(trainer, tmp_path / "peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")
    expected = trainer.model()(tokens)
    assert np.abs(expected - mw.models.load(base)(tokens)).max() > 1e-2
    np.testing.assert_allclose(theirs(torch.tensor(tokens)).logits.detach(), expected, atol=1e-5)
