"""The mode in which a step runs a loaded model, against loops that set the mode by hand."""

import jax
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from small_models import IMAGES, TOKENS, arrays, build, call

import meshwright as mw
from meshwright.models import load, save
from meshwright.models.presets import next_token_loss
from meshwright.task import traced

PICTURES = {"inputs": IMAGES, "targets": np.array([1, 3])}
TEXT = {"inputs": TOKENS, "targets": TOKENS[::-1]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(build("ResNet", widths=(4,), depths=(1,), bottleneck=False), root / "resnet")
    save(build("GPT2", layers=1, dropout=0.5), root / "gpt2")
    return root


def task_of(init, batch, **options):
    return mw.Task(init, next_token_loss, optax.sgd(0.1), batch, **options)


@pytest.mark.parametrize("inside", [True, False], ids=["loaded in init", "loaded before"])
@pytest.mark.parametrize(("name", "batch"), [("resnet", PICTURES), ("gpt2", TEXT)])
def test_a_step_trains_a_loaded_model_and_a_call_infers(root, name, batch, inside):
    def by_hand():
        model = load(root / name)
        model.train()
        return model

    model = load(root / name)
    task = task_of(lambda: load(root / name) if inside else model, batch)
    trainer = mw.Trainer(task, mw.Plan())
    ((loss, _, _),), expected = oracle.plain_loop(task_of(by_hand, batch), [batch])
    oracle.close(trainer.step(batch).loss, loss)
    assert abs(loss - nnx.jit(next_token_loss)(model, batch)) > 0.01
    trained, inferring = trainer.model(), trainer.model()
    for path, array in arrays(trained).items():
        oracle.close(array, expected[path], path)
    inferring.eval()
    np.testing.assert_array_equal(call(trained, batch["inputs"]), call(inferring, batch["inputs"]))
    oracle.close(trainer.evaluate(batch).loss, nnx.jit(next_token_loss)(inferring, batch))


def test_verify_runs_its_loop_in_the_same_mode(root):
    assert mw.verify(task_of(lambda: load(root / "resnet"), PICTURES), mw.Plan())


class Pair(nnx.Module):
    def __init__(self, folder):
        self.student, self.teacher = load(folder), load(folder)
        self.scale = nnx.Param(np.float32(1))

    def __call__(self, images):
        return self.scale * self.student(images) + self.teacher(images)


def take_apart(pair):
    pair.teacher = nnx.Sequential(pair.teacher.stem, lambda x: x.mean((1, 2, 3))[:, None])


def nest(pair):
    pair.student.tutor = pair.teacher


ALL = {"student/stem", "student/stages", "teacher/stem", "teacher/stages"}
STUDENT = {"student/stem", "student/stages"}


@pytest.mark.parametrize(
    ("change", "frozen", "moving"),
    [
        (lambda pair: None, (), ALL),
        (lambda pair: None, "teacher/.*", STUDENT),
        (lambda pair: None, ("teacher/.*", "student/.*"), set()),
        (lambda pair: None, ("teacher/.*", "student/st.*"), STUDENT),
        (lambda pair: pair.eval(), (), set()),
        (lambda pair: pair.teacher.eval(), (), STUDENT),
        (lambda pair: pair.teacher.stem.eval(), (), ALL - {"teacher/stem"}),
        (lambda pair: pair.train(), "teacher/.*", ALL),
        (take_apart, "teacher/.*", STUDENT),
        (take_apart, (), STUDENT | {"teacher/layers"}),
        (nest, "student/tutor/.*", STUDENT),
    ],
)
def test_whose_statistics_move(root, change, frozen, moving):
    def init():
        change(pair := Pair(root / "resnet"))
        return pair

    task = traced(task_of(init, PICTURES, frozen=frozen))
    changed = task.loss_graph(task.example, True).changed
    assert {"/".join(path.split("/")[:2]) for path in changed} == moving


def test_any_module_can_leave_its_mode_to_the_task():
    def init():
        return {"norm": mw.nn.auto_mode(nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)))}

    x = np.array([[3], [5]], np.float32)
    np.testing.assert_allclose(init()["norm"](x), x, rtol=1e-4)
    task = mw.Task(init, lambda model, x: model["norm"](x).sum(), optax.sgd(0.1), x)
    trainer = mw.Trainer(task, mw.Plan())
    trainer.step(x)
    assert jax.device_get(trainer.variables["norm/mean"]) == [2]
