import functools
import os
import random
import subprocess
import sys
import warnings

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from keras import layers
from oracle import close, plan_for

import meshwright as mw

RATE = 0.1


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, count, 4)).astype(np.float32)
    return {"x": x, "y": y}


def loss(model, batch, training):
    error = keras.losses.MeanSquaredError()(batch["y"], model(batch["x"], training=training))
    return error + sum(model.losses)


def task_of(init, loss=loss, **options):
    return mw.Task(init, loss, optax.sgd(RATE), rows(8), **options)


def sequential():
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, kernel_regularizer="l2", activity_regularizer="l1"),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.Dense(8, trainable=False),
            layers.Dense(4),
        ]
    )


def functional():
    """A shared layer, two nested models with the same paths, and arrays outside variables."""
    x = keras.Input((4,))
    shared = layers.Dense(4, activation="tanh")
    y = shared(shared(layers.Normalization(mean=0.5, variance=2.0)(x)))
    for name in "ab":
        inner = keras.Input((4,))
        y = keras.Model(inner, layers.Dense(4, name="same")(inner), name=name)(y)
    return keras.Model(x, y + keras.ops.arange(4.0))


class Subclassed(keras.Model):
    """Unbuilt, and without a config that Keras could copy it from."""

    def __init__(self, activation=jnp.tanh):
        super().__init__()
        self.blocks = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.25)]
        self.head = layers.Dense(4, bias_regularizer="l2")
        self.scale = keras.ops.linspace(1.0, 2.0, 4)
        self.activation = activation

    def call(self, x, training=False):
        for block in self.blocks:
            x = block(x)
        self.features = x
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return self.head(self.activation(x)) * self.scale


def recurrent():
    return keras.Sequential([layers.Reshape((2, 2)), layers.GRU(4, dropout=0.25)])


def as_in_a_fresh_process(init, seed=0):
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    return init()


def assert_trains_as_keras(task, reference, batches=(8, 8), **pins):
    trainer = mw.Trainer(task, plan_for(task, **pins))
    reference.compile(keras.optimizers.SGD(RATE), "mse")
    for seed, count in enumerate(batches):
        batch = rows(count, seed)
        close(trainer.step(batch).loss, reference.train_on_batch(batch["x"], batch["y"]))
    for found, expected in zip(trainer.model().variables, reference.variables, strict=True):
        close(found.numpy(), expected.numpy(), expected.path)
    return trainer


@pytest.mark.parametrize(
    ("init", "pins"),
    [
        (sequential, {"data": 2, "tensor": 2, "layouts": {".*/kernel": P(None, "tensor")}}),
        (functional, {"data": 2, "stages": 2, "shard": "optimizer", "microbatches": 2}),
        (Subclassed, {"data": 4, "shard": "weights", "remat": "full"}),
        (recurrent, {"data": 2}),
    ],
)
def test_training_equals_train_on_batch(init, pins):
    task, reference = task_of(init, seed=3), as_in_a_fresh_process(init, seed=3)
    trainer = assert_trains_as_keras(task, reference, **pins)
    assert {variable.path for variable in reference.variables} <= set(trainer.variables)
    assert "subclassed/features" not in trainer.variables

    batch = rows(8, seed=9)
    expected = loss(reference, batch, training=False)
    close(trainer.evaluate(batch).loss, expected)
    close(loss(trainer.model(), batch, training=False), expected)


def test_paths_and_weights_repeat_and_global_state_is_put_back():
    first_name, state = layers.Dense(1).name, random.getstate()
    mesh = mw.mesh(1)
    one, two = (mw.variables.create(sequential, mesh) for _ in range(2))
    assert random.getstate() == state
    assert int(layers.Dense(1).name.split("_")[1]) == int([*first_name.split("_"), 0][1]) + 1
    assert one.weights[0].path == "sequential/dense/kernel"
    for a, b in zip(one.variables, two.variables, strict=True):
        assert a.path == b.path
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("init", [sequential, recurrent])
def test_a_model_made_outside_init_is_not_changed(init):
    model = init()
    built, before = model.built, [variable.numpy() for variable in model.variables]
    task = task_of(lambda: model)
    trainer = mw.Trainer(task, plan_for(task, data=2))
    trainer.step(rows(8))
    assert model.built == built
    assert np.any(trainer.model().trainable_variables[-1].numpy())  # A bias, at first zero.
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable, value)


def test_a_new_head_on_a_frozen_base_whose_names_it_would_repeat():
    x = as_in_a_fresh_process(lambda: keras.Input((4,)))
    base = keras.Model(x, layers.Dense(8)(x))
    base.trainable = False
    task = task_of(lambda: keras.Model(base.input, layers.Dense(4)(base.output)))
    trainer = mw.Trainer(task, plan_for(task, data=2))
    trainer.step(rows(8))
    np.testing.assert_array_equal(trainer.variables["dense/kernel"], base.weights[0])
    assert np.any(trainer.variables["dense_1/bias"])


def test_the_copy_of_a_model_compiled_in_init_predicts_saves_and_is_independent(tmp_path):
    def init():
        model = functional()
        model.compile("adam", "mse")
        return model

    def compiled_loss(model, batch):
        return model.compute_loss(y=batch["y"], y_pred=model(batch["x"]))

    task, batch = task_of(init, compiled_loss, frozen="dense/bias"), rows(8)
    trainer = mw.Trainer(task, plan_for(task, data=2))
    trainer.step(batch)
    assert not np.any(trainer.variables["dense/bias"])
    model = trainer.model()
    close(model.evaluate(batch["x"], batch["y"], verbose=0), trainer.evaluate(batch).loss)
    model.save(tmp_path / "model.keras")
    expected = keras.saving.load_model(tmp_path / "model.keras")(batch["x"])
    model.set_weights([0 * weight for weight in model.get_weights()])
    close(trainer.model()(batch["x"]), expected)


def test_compute_dtype_is_the_mixed_policy():
    def watched(model, batch, training):
        y = model(batch["x"], training=training)
        return jnp.mean((y.astype("float32") - batch["y"]) ** 2), y

    task = task_of(sequential, watched, compute_dtype="bfloat16")
    trainer = mw.Trainer(task, plan_for(task, data=2))
    result = trainer.step(rows(8))
    assert result.aux.dtype == jnp.bfloat16
    assert {str(array.dtype) for array in trainer.variables.values()} == {"float32", "uint32"}
    assert trainer.model().layers[0].compute_dtype == "float32"
    reference = as_in_a_fresh_process(sequential)
    np.testing.assert_allclose(result.loss, watched(reference, rows(8), True)[0], rtol=0.05)


def test_two_models_in_a_dictionary_and_the_optimizers_tree():
    def init():
        return {name: keras.Sequential([layers.Dense(4)], name=name) for name in ("f", "g")}

    def chained(models, batch):
        return jnp.mean((models["g"](models["f"](batch["x"])) - batch["y"]) ** 2)

    labels = {"f/dense/kernel": "on", "f/dense/bias": "on"}
    labels |= {"g/dense_1/kernel": "off", "g/dense_1/bias": "off"}
    optimizer = optax.multi_transform({"on": optax.sgd(RATE), "off": optax.set_to_zero()}, labels)
    task = mw.Task(init, chained, optimizer, rows(8))
    trainer = mw.Trainer(task, plan_for(task))
    trainer.step(rows(8))
    assert np.any(trainer.model()["f"].weights[1].numpy())
    assert not np.any(trainer.model()["g"].weights[1].numpy())


@pytest.mark.parametrize("layer", [layers.BatchNormalization, lambda: layers.Dropout(0.5)])
def test_a_loss_that_never_trains_the_layers_is_warned_about(layer):
    def init():
        return keras.Sequential([layers.Dense(4), layer()])

    with pytest.warns(UserWarning, match=r"training=training"):
        mw.Trainer(task_of(init, lambda model, batch: model(batch["x"]).mean())).step(rows(8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mw.Trainer(task_of(init)).step(rows(8))


def constrained():
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(
                8, kernel_constraint="non_neg", bias_constraint=lambda w: w - keras.ops.mean(w)
            ),
            layers.Dense(8, kernel_constraint=keras.constraints.MaxNorm(0.5)),
            layers.Dense(8, kernel_constraint="unit_norm", trainable=False),
            layers.Dense(4, kernel_constraint=keras.constraints.UnitNorm(axis=1)),
        ]
    )


@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "tensor": 2, "shard": "weights", "layouts": {".*/kernel": P(None, "tensor")}},
        {"data": 2, "stages": 2, "shard": "optimizer", "microbatches": 2},
    ],
)
def test_constraints_are_applied_as_by_train_on_batch(pins):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        reference = as_in_a_fresh_process(constrained)
        trainer = assert_trains_as_keras(task_of(constrained), reference, **pins)
    assert trainer.variables["sequential/dense/kernel"].min() == 0


def float8(bias=True):
    model = keras.Sequential([keras.Input((4,)), *(layers.Dense(n, use_bias=bias) for n in (8, 4))])
    model.quantize("float8")
    return model


@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "tensor": 2, "shard": "weights", "layouts": {".*/kernel": P(None, "tensor")}},
        {"data": 2, "microbatches": 3},
        {"data": 2, "stages": 2, "microbatches": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:.*rows interact")
def test_float8_scales_are_overwritten_as_by_train_on_batch(pins):
    # Keras rounds the gradient of such a layer's bias to bfloat16, so once in each micro-batch.
    init = functools.partial(float8, bias="microbatches" not in pins)
    reference = as_in_a_fresh_process(init)
    trainer = assert_trains_as_keras(task_of(init), reference, (8, 8, 8), **pins)
    assert trainer.variables["sequential/dense/inputs_scale"] < 0.01


def test_float8_scales_stay_out_of_clipping_and_decay():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(RATE))
    task = mw.Task(float8, loss, optax.chain(optimizer, optax.add_decayed_weights(-0.01)), rows(8))
    trainer, reference = mw.Trainer(task, plan_for(task)), as_in_a_fresh_process(float8)
    reference.compile(keras.optimizers.SGD(RATE, global_clipnorm=0.1, weight_decay=0.1), "mse")
    for batch in (rows(8, 0), rows(8, 1)):
        trainer.step(batch)
        reference.train_on_batch(batch["x"], batch["y"])
    for variable in reference.variables:
        close(trainer.variables[variable.path], variable.numpy(), variable.path)


def test_the_loss_scale_of_float16_leaves_float8_scales_alone():
    task = task_of(float8, compute_dtype="float16")
    trainer = mw.Trainer(task, plan_for(task))
    trainer.step(rows(8))
    largest = trainer.variables["sequential/dense/inputs_amax_history"].max()
    np.testing.assert_allclose(largest, np.abs(rows(8)["x"]).max(), rtol=1e-3)


def test_a_loss_that_clips_a_weight_in_place_is_warned_about():
    def clipping(model, batch, training):
        kernel = model.layers[-1].kernel
        kernel.assign(jnp.clip(kernel.value, -0.1, 0.1))
        return loss(model, batch, training)

    def init():
        normalized = layers.SpectralNormalization(layers.Dense(8))
        return keras.Sequential([keras.Input((4,)), normalized, layers.Dense(4)])

    with pytest.warns(UserWarning, match=r"the parameter 'sequential/dense_1/kernel'\."):
        plan_for(task_of(init, clipping))


def test_analyze_counts_an_unbuilt_model_with_symbolic_rows():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cost = mw.analyze(Subclassed, mw.Spec(("b", 4)))
    assert cost.at(b=3).matmul_flops == 2 * 3 * (4 * 8 + 8 * 4)


@pytest.mark.slow
def test_the_wrong_back_end_says_how_to_set_it():
    script = """
import keras, meshwright as mw
try:
    mw.variables.create(lambda: keras.Sequential([keras.layers.Dense(1)]), mw.mesh())
except mw.Error as error:
    print(error)
"""
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert "'numpy' back end" in done.stdout, done.stderr
    assert "KERAS_BACKEND=jax" in done.stdout
