"""`compute_dtype`: matmuls and activations are narrow, and labels, masks and tables are not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from oracle import assert_matches_when_rounded, plan_for
from toys import language_task, token_losses

import meshwright as mw
from meshwright.cost.activations import loss_residuals
from meshwright.task import traced

ROWS, LENGTH, WIDTH = 4, 3, 8
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


BATCH = {
    "x": normal(ROWS, LENGTH, WIDTH),
    "far": 1001 + normal(ROWS, LENGTH, WIDTH),
    "time": np.float32(RANDOM.integers(5000, 9000, (ROWS, LENGTH))),
    "mask": np.float32([[1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]]),
    "label": np.full((ROWS, LENGTH), 301, np.float32),
}
TABLE, FREQUENCIES = normal(LENGTH, WIDTH), np.float32(0.7 ** np.arange(WIDTH))
CLASS_WEIGHTS = np.float32(np.arange(304) == 301)
WEIGHTS = {name: normal(WIDTH, WIDTH) / 3 for name in "abc"} | {"bias": normal(WIDTH)}


def graph_of(task):
    return traced(task).loss_graph(traced(task).example, True).graph


def matmul_types(text):
    """The element types in the matmuls and convolutions of a lowered step, in both passes."""
    lines = [x for x in text.splitlines() if "hlo.dot_general" in x or "hlo.convolution" in x]
    return {t for t in ("bf16", "f16", "f32") for line in lines if f"x{t}>" in line}


def layer(x, w):
    return jnp.tanh(x @ w)


def net(p, x):
    return layer(layer(x, p["a"]) + p["bias"], p["b"]) @ p["c"]


def energy(y):
    return jnp.square(y.astype(jnp.float32)).mean()


def attention(p, b, bias):
    x = layer(b["x"], p["a"])
    scores = jnp.einsum("bqd,bkd->bqk", x, x) / np.sqrt(WIDTH) + bias[:, None]
    return energy(net(p, x + jax.nn.softmax(scores) @ x))


def scanned(p, b, wrap=lambda fn: fn):
    def step(x, w):
        return layer(x * b["mask"][..., None] + TABLE, w), None

    return energy(lax.scan(wrap(step), b["x"], jnp.stack([p["a"], p["b"]]))[0] @ p["c"])


def target_in_a_scan(p, b):
    def step(total, pair):
        return total + jnp.square(net(p, pair[0]) + 1000 - pair[1]).mean(), None

    return lax.scan(jax.checkpoint(step), 0.0, (b["x"], b["far"]))[0]


@jax.custom_vjp
def own_matmul(x, w):
    return x @ w


own_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (
        (g @ saved[1].T).astype(saved[0].dtype),
        jnp.einsum("bsi,bsj->ij", saved[0], g).astype(saved[1].dtype),
    ),
)


def convolved(p, b):
    def conv(x, w):
        return lax.conv_general_dilated(
            x, w[None], [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )

    return energy(conv(jax.nn.softplus(conv(b["far"] - 1001, p["a"])), p["b"]))


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


LOSSES = {
    "target": lambda p, b: energy(net(p, b["x"]) - b["far"] + 1001),
    "target cast like the prediction": lambda p, b: energy(
        (y := net(p, b["x"])) - b["far"].astype(y.dtype) + 1000
    ),
    "autoencoder": lambda p, b: energy(net(p, b["far"] / 1024) - b["far"] + 1001),
    "normalised input": lambda p, b: energy(net(p, (b["far"] - 1001.3) / 2)),
    "input normalised by itself": lambda p, b: energy(net(p, normalised(b["far"]))),
    "timestamps": lambda p, b: energy(net(p, jnp.sin(b["time"][..., None] * FREQUENCIES))),
    "class weights": lambda p, b: energy(
        net(p, b["x"]).sum(-1) * jnp.asarray(CLASS_WEIGHTS)[b["label"].astype(int)]
    ),
    "label compared": lambda p, b: energy(net(p, b["x"]).sum(-1) * (b["label"] == 301)),
    "mask on activations": lambda p, b: energy(
        net(p, layer(b["x"], p["a"]) * b["mask"][..., None])
    ),
    "mask on scores": lambda p, b: attention(p, b, (1 - b["mask"]) * np.finfo(np.float32).min),
    "table": lambda p, b: energy(net(p, normalised(layer(b["x"], p["a"]) + TABLE))),
    "table in a matmul": lambda p, b: energy(net(p, layer(b["x"], p["a"]) @ TABLE.T @ TABLE / 8)),
    "scan": scanned,
    "checkpointed scan": lambda p, b: scanned(p, b, jax.checkpoint),
    "target in a scan": target_in_a_scan,
    "branch": lambda p, b: energy(
        net(p, lax.cond(p["bias"][0] < 9, lambda: layer(b["x"] + TABLE, p["a"]), lambda: b["x"]))
    ),
    "custom derivative": lambda p, b: energy(net(p, own_matmul(b["x"] + TABLE, p["a"]))),
    "convolution": convolved,
}


def task_of(loss, dtype="bfloat16", init=lambda: WEIGHTS, batch=BATCH, **options):
    return mw.Task(init, loss, optax.sgd(0.1), batch, compute_dtype=dtype, **options)


@pytest.mark.parametrize("name", LOSSES)
def test_matmuls_are_narrow_and_data_is_not_rounded_early(name, compiled_step):
    task = task_of(LOSSES[name])
    trainer = assert_matches_when_rounded(task, BATCH, data=2, microbatches=2)
    assert matmul_types(compiled_step(task, trainer.plan, False)) == {"bf16"}


@pytest.mark.parametrize("name", ["target", "mask on scores", "checkpointed scan", "branch"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_verify_follows_the_same_contract(name, dtype):
    task = task_of(LOSSES[name], dtype)
    report = mw.verify(task, plan_for(task, stages=2, microbatches=2))
    assert str(report).startswith("The plan agrees with one device (relative tolerance 5e-02)")


@pytest.mark.parametrize(
    "name", ["mask on activations", "scan", "custom derivative", "convolution"]
)
def test_activations_are_stored_in_the_compute_type(name):
    results = [
        op.outputs[0]
        for op in graph_of(task_of(LOSSES[name])).walk()
        if op.name in ("tanh", "custom")
    ]
    assert {str(value.dtype) for value in results} == {"bfloat16"}


def test_a_table_costs_no_memory():
    def kept(table):
        task = task_of(lambda p, b: net(p, layer(b["x"], p["a"]) + table).sum())
        loss = traced(task).loss_graph(traced(task).example, True)
        return sum(item.nbytes for item in loss_residuals(loss))

    assert kept(TABLE) <= kept(TABLE.astype(jnp.bfloat16)) + ROWS * LENGTH * WIDTH * 2


def test_a_model_that_keeps_its_own_types_stays_as_written():
    def loss(model, batch):
        return token_losses(lambda ids: model(ids).astype(jnp.float32), batch)[0].mean()

    def work(graph):
        ops = (op for op in graph.walk() if op.name != "convert_element_type")
        return [(op.name, op.outputs[0].dtype) for op in ops]

    plain = language_task(loss, layers=1)
    task = task_of(loss, init=plain.init, batch=plain.batch)
    narrow = task_of(loss, None, lambda: jax.tree.map(jnp.bfloat16, plain.init()), plain.batch)
    assert work(graph_of(task)) == work(graph_of(narrow))


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_a_mask_is_counted_exactly(dtype):
    def loss(p, b):
        losses = jnp.square(b["x"] @ p["a"]).mean(-1)
        mask = b["mask"].astype(losses.dtype)
        return (losses * mask).sum() / mask.sum(), mask.sum()

    batch = {"x": normal(301, WIDTH), "mask": np.ones(301, dtype)}
    task = task_of(loss, batch=batch)
    assert assert_matches_when_rounded(task, batch, microbatches=2).step(batch).aux == 301


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, b: energy(net(p, jnp.sin(jnp.einsum("bs,d->bsd", b["time"], FREQUENCIES)))),
        lambda p, b: jnp.vdot(net(p, b["x"])[..., 0] * 0 + 1, b["label"]) - 3611 + energy(p["a"]),
        lambda p, b: energy(net(p, jnp.matmul(b["far"], np.eye(8), precision="highest") - 1001)),
    ],
    ids=["outer product", "weighted sum", "precision asked for"],
)
def test_what_only_looks_like_a_matmul_or_asks_for_precision_is_exact(loss):
    assert_matches_when_rounded(task_of(loss), BATCH)


def test_a_loss_that_needs_its_input_in_the_compute_type_still_gets_exact_labels():
    def loss(p, b):
        x = lax.cond(p["bias"][0] < 9, lambda: jnp.bfloat16(b["x"] @ p["a"]), lambda: b["x"])
        return energy(net(p, x)), b["label"].astype(int)

    task = task_of(loss)
    assert (mw.Trainer(task, plan := plan_for(task)).step(BATCH).aux == 301).all()
    assert mw.verify(task, plan)


def test_a_frozen_vector_is_a_table():
    def loss(p, b):
        return energy(net(p, waves := jnp.sin(b["time"][..., None] * p["rates"]))), waves

    task = task_of(loss, init=lambda: {**WEIGHTS, "rates": FREQUENCIES}, frozen="rates")
    waves = mw.Trainer(task, plan_for(task)).step(BATCH).aux
    np.testing.assert_allclose(waves, np.sin(BATCH["time"][..., None] * FREQUENCIES), atol=1e-3)


def in_linen():
    module = linen.Sequential([linen.Conv(8, 3), linen.LayerNorm(), jnp.tanh, linen.Dense(304)])
    return lambda key: module.init(key, BATCH["x"]), module.apply


def in_nnx():
    def init(key):
        rngs = nnx.Rngs(key)
        first = nnx.Conv(8, 8, 3, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(*first, jnp.tanh, nnx.Linear(8, 304, rngs=rngs))

    return init, lambda model, x: model(x)


def in_equinox():
    def call(model, x):
        return jax.vmap(model[1])(jnp.tanh(model[0](x.T).T))

    return (
        lambda key: (eqx.nn.Conv1d(8, 8, 3, padding=1, key=key), eqx.nn.Linear(8, 304, key=key)),
        lambda model, x: jax.vmap(call, (None, 0))(model, x),
    )


def in_keras():
    def init():
        first = (
            keras.Input((LENGTH, WIDTH)),
            keras.layers.Conv1D(8, 3, padding="same", activation="tanh"),
        )
        return keras.Sequential([*first, keras.layers.Dense(304)])

    return init, lambda model, x: model(x)


@pytest.mark.parametrize("front_end", [in_linen, in_nnx, in_equinox, in_keras])
def test_a_label_of_301_in_float32_is_learned_as_301(front_end, compiled_step):
    init, call = front_end()

    def loss(model, b):
        logits = call(model, b["x"] + TABLE)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, b["label"].astype(int))
        return losses.mean(), logits.argmax(-1)

    task = mw.Task(init, loss, optax.sgd(2.0), BATCH, compute_dtype="bfloat16")
    trainer = mw.Trainer(task, plan := plan_for(task, data=2))
    assert ([trainer.step(BATCH) for _ in range(5)][-1].aux == 301).all()
    assert matmul_types(compiled_step(task, plan, False)) == {"bf16"}
    assert mw.verify(task, plan)


def test_a_loss_that_fails_in_any_type_shows_its_first_error():
    def loss(p, b):
        raise ValueError(f"The weights are {p['a'].dtype}.")

    with pytest.raises(ValueError, match="are bfloat16"):
        plan_for(task_of(loss))
