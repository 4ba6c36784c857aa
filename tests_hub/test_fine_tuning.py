import itertools
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import meshwright as mw
from meshwright.cli import image_settings
from meshwright.data.text import text_split
from meshwright.data.tokenizing import load_tokenizer
from meshwright.models.hub.download import with_config

pytestmark = pytest.mark.timeout(1000)

TEXT = "\n".join(topics.values()).strip() + "\n"


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_long_file_has_the_tokens_that_transformers_gives(name, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT, "utf-16", newline="\r\n")
    # This class follows tokenizer.json. AutoTokenizer drops SmolLM2's splitting of digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    expected = [*theirs(TEXT).input_ids, transformers.AutoConfig.from_pretrained(name).eos_token_id]
    rows = text_split(tmp_path / "notes.txt", len(expected) - 1, load_tokenizer(name), "", 0)
    (batch,) = rows.training.batches(1, seed=None)
    assert batch["targets"][0].tolist() == expected[1:]


def test_two_stages_on_two_processes_export_a_model_that_transformers_scores_alike(train, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT[:3000], "utf-8")
    line = "distilbert/distilgpt2 --data notes.txt --processes 2 --stages 2 --export out"
    steps = train(f"{line} --batch 4 --sequence 32 --steps 3 --held-out 0.1")
    settings = {"tokenizer": tmp_path / "out", "held_out": 0.1, "evaluation": True}
    (held,) = mw.data.text_batches(tmp_path / "notes.txt", rows=99, length=32, **settings)

    def loss(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        logits = model(torch.tensor(held["inputs"])).logits.transpose(1, 2)
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor(held["targets"]).long()
        ).item()

    assert steps[-1]["eval_loss"] == pytest.approx(loss(tmp_path / "out"), abs=1e-3)
    assert steps[-1]["eval_loss"] < loss("distilbert/distilgpt2") - 0.01
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a").input_ids == [64]


def test_a_classifier_is_tuned_on_images_prepared_as_in_transformers(train, tmp_path):
    random = np.random.default_rng(0)
    for name, number in itertools.product(["left", "right"], range(2)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(256, size=(30, 41, 3), dtype=np.uint8))
        image.resize((410, 300)).save(path := tmp_path / "images" / name / f"{number}.png")
    line = "microsoft/resnet-50 --data images --image-size 64 --batch 4 --steps 3 --export out"
    steps = train(line)
    assert steps[-1]["loss"] < steps[0]["loss"]
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert model.config.id2label == {0: "left", 1: "right"}
    for folder in (with_config("microsoft/resnet-50"), tmp_path / "out"):
        processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
        theirs = np.asarray(processor(Image.open(path)).pixel_values[0]).transpose(1, 2, 0)
        # Resizing only the central square can round a pixel the other way.
        ours = image_settings.read(folder, None).read(path)
        np.testing.assert_allclose(ours, theirs, atol=1.01 / 255 / 0.224)
