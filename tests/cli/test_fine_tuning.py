import json
import math

import jax
import numpy as np
import optax
import pytest
import tiny_tokenizers
from flax import nnx
from PIL import Image

import meshwright as mw
from meshwright.cli import image_settings

TEXT = "the cat, the hat. there's a rat\n" * 12
LINE = "train base --data notes.txt --batch 8 --sequence 6 --learning-rate 0.01 --warmup 2"
PINS = "--data-parallel 8 --microbatches 1 --shard none"


@pytest.fixture
def encode(tmp_path):
    """Puts a published model in `base` and a text in `notes.txt`; the model's tokenizer."""
    size = tiny_tokenizers.VOCABULARY
    config = mw.models.GPT2Config(vocabulary=size, context=8, width=4, heads=1, layers=1)
    model = nnx.jit(lambda: mw.models.GPT2(config, rngs=nnx.Rngs(0)))()
    mw.models.save(model, tmp_path / "base", "bfloat16")
    (tmp_path / "notes.txt").write_text(TEXT)
    return tiny_tokenizers.write(tmp_path / "base", "sentencepiece")


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@nnx.jit
def loss_of(model, inputs, targets):
    return optax.softmax_cross_entropy_with_integer_labels(model(inputs), targets).mean()


def test_a_folder_is_tuned_resumed_measured_and_exported(command, encode, tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    line = f"{LINE} {PINS} --held-out 0.01 --checkpoints run --metrics log.jsonl --json"
    status, first, err = command(f"{line} --steps 2")
    assert status == 0, err
    status, second, err = command(f"{line} --steps 3 --export out --tensorboard board")
    assert status == 0, err
    steps = records(first + second)
    assert [record["step"] for record in steps] == [1, 2, 3]
    assert [record["learning_rate"] for record in steps] == pytest.approx([0.005, 0.0075, 0.01])
    assert records((tmp_path / "log.jsonl").read_text()) == steps

    batch = next(iter(mw.data.text_batches("notes.txt", rows=8, length=6, tokenizer="base")))
    before = loss_of(mw.models.load("base", "float32"), batch["inputs"], batch["targets"])
    assert steps[0]["loss"] == pytest.approx(float(before), rel=1e-5)
    tail = np.array([[*encode(TEXT), tiny_tokenizers.END][-7:]])
    after = float(loss_of(mw.models.load("out"), tail[:, :-1], tail[:, 1:]))
    assert steps[2]["perplexity"] == pytest.approx(math.exp(after), rel=1e-5)
    assert steps[2]["perplexity"] < steps[1]["perplexity"]
    tokenizers = [(tmp_path / name / "tokenizer.json").read_text() for name in ("base", "out")]
    assert tokenizers[0] == tokenizers[1]

    events = EventFileLoader(str(next((tmp_path / "board").iterdir()))).Load()
    assert {(3, "loss"), (3, "perplexity")} <= {
        (event.step, value.tag) for event in events for value in event.summary.value
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train base", "--data notes.txt"),
        ("train base --data notes.txt --sequence 9", "Use 8 or less"),
        ("train base --data notes.txt --tokenizer bytes", "has 256 ids, and 'base' only 32"),
        ("train base --data notes.txt --tokenizer .", "has no tokenizer.json"),
        ("train base --data notes.txt --export notes.txt/out", "Cannot export"),
        ("train base --data notes.txt --compute-dtype int8", "no floating-point type"),
        ("train base --data notes.txt --batch 1000000000", "past the limit of 1,048,576"),
        ("plan gpt-tiny --sequence 1000000000", "past the limit of 16,777,216"),
        ("plan base --image-size 1000000", "past the limit of 8,192"),
        ("train ./absent --data notes.txt", "No folder 'absent'"),
    ],
)
def test_bad_input_is_refused_before_training(command, encode, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err


def test_analysis_reads_only_the_configuration(command, encode, tmp_path):
    (tmp_path / "base" / "model.safetensors").unlink()
    status, out, err = command("analyze base --at b=1,s=2 --json")
    assert status == 0, err
    assert json.loads(out)["parameters"] == (32 + 8) * 4 + 12 * 4**2 + 13 * 4 + 2 * 4


def save_classifier_and_images(tmp_path, classes=1000):
    config = mw.models.ResNetConfig(
        stem_width=4, widths=(4,), depths=(1,), bottleneck=False, classes=classes
    )
    shapes = nnx.eval_shape(lambda: mw.models.ResNet(config, rngs=nnx.Rngs(0)))
    noise = np.random.default_rng(0).random
    mw.models.save(jax.tree.map(lambda x: noise(x.shape, np.float32), shapes), "base")
    colours = ["blue", "green", "red"]
    for colour in colours:
        (tmp_path / "images" / colour).mkdir(parents=True)
        Image.new("RGB", (12, 9), colour).save(tmp_path / "images" / colour / "a.png")


def test_a_head_that_numbers_the_same_classes_otherwise_is_kept(command, tmp_path):
    save_classifier_and_images(tmp_path, classes=3)
    config = json.loads((path := tmp_path / "base" / "config.json").read_text())
    path.write_text(json.dumps(config | {"id2label": {0: "red", 1: "blue", 2: "green"}}))
    line = "train base --data images --image-size 8 --batch 8 --learning-rate 0 --export out"
    status, out, err = command(f"{line} {PINS}")
    assert status == 0, err
    assert "Read: 3 classes, 'blue', 'green', 'red'" in out
    base, tuned = mw.models.load("base"), mw.models.load("out")
    np.testing.assert_array_equal(tuned.head.kernel[...], base.head.kernel[...][:, [1, 2, 0]])
    np.testing.assert_array_equal(tuned.head.bias[...], base.head.bias[...][np.array([1, 2, 0])])

    status, _, err = command(f"{line.replace('size 8', 'size 6')} {PINS}")
    assert status == 0, err
    assert image_settings.read(tmp_path / "out", None).shape == (6, 6)
    assert image_settings.labels(tmp_path / "out") == ["blue", "green", "red"]


def test_a_model_that_is_tuned_on_bytes_leaves_its_tokenizer_behind(command, tmp_path):
    config = mw.models.GPT2Config(vocabulary=256, context=8, width=4, heads=1, layers=1)
    mw.models.save(nnx.jit(lambda: mw.models.GPT2(config, rngs=nnx.Rngs(0)))(), "base")
    tiny_tokenizers.write(tmp_path / "base")
    (tmp_path / "notes.txt").write_text(TEXT)
    status, _, err = command(f"{LINE} {PINS} --tokenizer bytes --steps 1 --export out")
    assert status == 0, err
    assert {path.name for path in (tmp_path / "out").glob("*.json")} == {"config.json"}


def test_a_classifier_gets_a_head_and_labels_for_the_folder_s_classes(command, tmp_path):
    save_classifier_and_images(tmp_path)
    line = "train base --data images --image-size 8 --batch 8 --steps 2 --export out --json"
    status, out, err = command(f"{line} {PINS}")
    assert status == 0, err
    assert records(out)[0]["loss"] == pytest.approx(math.log(3))
    labels = json.loads((tmp_path / "out" / "config.json").read_text())["id2label"]
    assert labels == {"0": "blue", "1": "green", "2": "red"}
    base, tuned = mw.models.load("base"), mw.models.load("out")
    assert np.abs(tuned.head.kernel[...]).min() > 0
    assert not np.allclose(tuned.stem.norm.mean[...], base.stem.norm.mean[...])
    np.testing.assert_allclose(tuned.stem.conv.kernel[...], base.stem.conv.kernel[...], atol=1e-3)
