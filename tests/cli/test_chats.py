"""Conversations with LoRA in one command, and the exports of its run."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_tokenizers
from flax import nnx
from oracle import by_path

import meshwright as mw
from meshwright.models.hub import tensors

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
LINE = "train base --data chats.jsonl --lora 2 --batch 2 --data-parallel 8 --learning-rate 0.05"


@pytest.fixture(autouse=True)
def files(tmp_path):
    sizes = {"vocabulary": 300, "context": 32, "width": 8, "mlp_width": 8, "layers": 1, "heads": 2}
    model = mw.models.Llama(mw.models.LlamaConfig(**sizes), rngs=nnx.Rngs(0))
    mw.models.save(model, base := tmp_path / "base")
    tiny_tokenizers.write(base)
    (base / "chat_template.jinja").write_text(TEMPLATE)
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates" / "rag.jinja").write_text("documents")
    records = ({"prompt": "the cat" * (1 + n % 2), "completion": "a hat"} for n in range(9))
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))


def test_one_command_tunes_and_exports_and_its_run_exports_the_same(command):
    flags = "--decay linear --warmup 1 --epochs 1.5 --held-out 0.1 --checkpoints run --json"
    status, out, err = command(f"{LINE} {flags} --export out --export-adapter peft")
    assert status == 0, err
    steps = [json.loads(line) for line in out.splitlines()]
    assert [x["learning_rate"] for x in steps] == pytest.approx(
        [0.05, 0.05, 0.04, 0.03, 0.02, 0.01]
    )
    assert {"accuracy", "eval_accuracy", "perplexity"} <= steps[-1].keys()
    assert "none was cut" in err
    assert Path("out/additional_chat_templates/rag.jinja").read_text() == "documents"

    base, merged = (by_path(mw.models.load(name)) for name in ("base", "out"))
    factors = tensors.read(Path("peft/adapter_model.safetensors"))
    a, b = (factors[f"base_model.model.model.layers.0.mlp.up_proj.lora_{x}.weight"] for x in "AB")
    path = "blocks/0/mlp/up/kernel"
    assert np.abs(b).min() > 0
    np.testing.assert_allclose(merged[path], base[path] + (b @ a).T, atol=1e-7)

    for line in ("export run out", "export run again", "export run peft --adapter"):
        assert command(line)[0] == 0
    np.testing.assert_equal(by_path(mw.models.load("again")), merged)
    np.testing.assert_equal(tensors.read(Path("peft/adapter_model.safetensors")), factors)
    assert "no earlier export" in command("export run out --adapter")[2]

    named = [json.loads(Path("peft/adapter_config.json").read_text())]
    assert [command(x)[0] for x in ("export run base", "export run peft --adapter")] == [0, 0]
    named.append(json.loads(Path("peft/adapter_config.json").read_text()))
    assert [x["base_model_name_or_path"] for x in named] == [str(Path("base").resolve()), None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LINE} --decay slow", "cosine or linear"),
        (f"{LINE} --steps 1 --epochs 1", "Leave out --epochs"),
        (f"{LINE} --export out --export-adapter out", "Use two folders"),
        (f"{LINE} --export base --export-adapter peft", "the model that the adapters need"),
        ("train base --data chats.jsonl --export-adapter peft", "no adapters"),
        ("train gpt-tiny --data chats.jsonl", "bytes have no chat template"),
        ("export nowhere out", "no checkpoint"),
    ],
)
def test_a_mistake_is_found_before_training(command, line, message):
    status, _, err = command(line)
    assert (status, message in err) == (2, True), err


def test_a_python_file_gives_its_own_held_out_data(command):
    Path("job.py").write_text(
        "import numpy as np, optax, meshwright as mw\n"
        "data = [np.ones((8, 1), 'float32')] * 2\n"
        "sgd = optax.sgd(0.25)\n"
        "eval_data = lambda: (3 * x for x in data)\n"
        "task = mw.Task(lambda: np.ones(1), lambda w, x: (w * x).mean(), sgd, data[0])\n"
    )
    out = command("train job.py --eval-every 1 --json")[1]
    assert [json.loads(line)["eval_loss"] for line in out.splitlines()] == [2.25, 1.5]
