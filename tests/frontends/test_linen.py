import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.core import FrozenDict, freeze
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, by_path, close, part, plan_for

import meshwright as mw

SGD = optax.sgd(0.1)
ONE_ROW = np.zeros((1, 4), np.float32)
STATE = ["batch_stats", "counters"]


def rows(seed=0, count=8):
    x, y = np.random.default_rng(seed).normal(size=(2, count, 4)).astype(np.float32)
    return {"x": x + 5, "y": y}


BATCHES = [rows(0), rows(1)]


def error(y, batch):
    return jnp.mean((y - batch["y"]) ** 2)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        calls = self.variable("counters", "calls", jnp.zeros, (), jnp.int32)
        if training:
            calls.value += 1
        x = nn.BatchNorm(not training, momentum=0.5)(nn.Dense(8)(x))
        x = nn.Dropout(0.25, deterministic=not training)(nn.tanh(x))
        x = nn.SpectralNorm(nn.Dense(8))(x, update_stats=training)
        return nn.Dense(4)(nn.tanh(x))


class Block(nn.Module):
    training: bool

    @nn.compact
    def __call__(self, x, _):
        up, down = (
            nn.with_partitioning(nn.initializers.lecun_normal(), names)
            for names in [(None, "tensor"), ("tensor", None)]
        )
        y = nn.Dense(8, kernel_init=up)(nn.BatchNorm(not self.training, momentum=0.5)(x))
        return x + nn.Dense(4, kernel_init=down)(nn.tanh(y)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        blocks = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True},
            length=4,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return nn.Dense(4)(nn.tanh(blocks(training, name="blocks")(x, None)[0]))


def loss_of(net):
    def loss(variables, batch, key, training):
        if not training:
            return error(net.apply(variables, batch["x"]), batch)
        y, updates = net.apply(variables, batch["x"], True, mutable=STATE, rngs={"dropout": key})
        return error(y, batch), {"deep": [{"batch_stats": updates}], "mean": y.mean()}

    return loss


def task_of(net, loss=None, **options):
    return mw.Task(lambda key: net.init(key, ONE_ROW), loss or loss_of(net), SGD, rows(), **options)


def linens_loop(net, batches, microbatches=1):
    """The loop of Linen's guide to batch normalisation. Returns the losses and the variables."""

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradient(params, state, batch, key):
        variables = {"params": params, **state}
        y, state = net.apply(variables, batch["x"], True, mutable=STATE, rngs={"dropout": key})
        return error(y, batch) / microbatches, state

    state = dict(net.init(jax.random.key(0), ONE_ROW))
    train, losses = TrainState.create(apply_fn=None, params=state.pop("params"), tx=SGD), []
    for step, batch in enumerate(batches):
        shares = []
        for i in range(microbatches):
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), step), i)
            (value, state), grads = gradient(train.params, state, part(batch, i, microbatches), key)
            shares.append((value, grads))
        value, grads = jax.tree.map(lambda *each: sum(each), *shares)
        train = train.apply_gradients(grads=grads)
        losses.append(value)
    return losses, {"params": train.params, **state}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(by_path(found).items(), by_path(expected).values(), strict=True):
        close(a, b, path)


def trained(task, batches=BATCHES, **pins):
    trainer = mw.Trainer(task, plan_for(task, **pins))
    return trainer, [trainer.step(batch) for batch in batches]


@pytest.mark.filterwarnings("ignore:.*rows interact")
@pytest.mark.parametrize("net", [Net(), Scanned()], ids=["flat", "scanned"])
@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "tensor": 2, "shard": "weights", "remat": "full"},
        {"data": 2, "microbatches": 2, "shard": "optimizer"},
        {"data": 2, "stages": 2},
        {"stages": 2, "tensor": 2, "microbatches": 2},
    ],
    ids=str,
)
def test_training_equals_linens_own_loop(net, pins):
    trainer, results = trained(task_of(net), **pins)
    losses, variables = linens_loop(net, BATCHES, pins.get("microbatches", 1))
    close([result.loss for result in results], losses)
    assert_same(trainer.model(), variables)
    assert jax.tree.leaves(results[0].aux) == [results[0].aux["mean"]]

    close(trainer.evaluate(rows(9)).loss, error(net.apply(variables, rows(9)["x"]), rows(9)))
    assert_same(trainer.model(), variables)


def test_a_frozen_dict_under_a_jit_that_was_traced_before():
    net = Net()
    loss = jax.jit(loss_of(net), static_argnames="training")
    for _ in range(2):
        task = mw.Task(lambda key: freeze(net.init(key, ONE_ROW)), loss, SGD, rows())
        trainer, _ = trained(task)
        assert isinstance(trainer.model(), FrozenDict)
        assert_same(trainer.model().unfreeze(), linens_loop(net, BATCHES)[1])


def test_verify_analyze_and_the_optimizer_see_only_parameters():
    task = mw.Task(task_of(Net()).init, loss_of(Net()), optax.sgd(0.1, momentum=0.9), rows())
    plan = plan_for(task, data=2)
    parameters = by_path({"params": Net().init(jax.random.key(0), ONE_ROW)["params"]})
    report = mw.verify(task, plan)
    assert report
    assert report.gradients.keys() == parameters.keys()
    assert set(mw.Trainer(task, plan).slots) == {f"0/trace/{path}" for path in parameters}
    cost = mw.analyze(task.init, mw.Spec(("b", 4)), call=Net().apply)
    assert cost.parameters == sum(array.size for array in parameters.values())
    assert cost.at(b=1).matmul_flops > 2 * (4 * 8 + 8 * 8 + 8 * 4)


def test_compute_dtype_leaves_state_in_its_own_type():
    seen = set()

    def loss(variables, batch, key, training):
        seen.update(str(x.dtype) for x in jax.tree.leaves(variables["batch_stats"]))
        return loss_of(Net())(variables, batch, key, training)

    trainer, _ = trained(task_of(Net(), loss, compute_dtype="bfloat16"))
    assert seen == {"float32"}
    path = "batch_stats/BatchNorm_0/mean"
    expected = by_path(linens_loop(Net(), BATCHES)[1])[path]
    np.testing.assert_allclose(trainer.variables[path], expected, atol=0.1)


def test_a_loss_that_works_only_in_its_compute_dtype():
    def loss(variables, batch, key):
        value, updates = returning(dict)(variables, batch, key)
        bias = variables["params"]["Dense_0"]["bias"]
        return value + jax.lax.mul(bias, bias.astype("bfloat16")).sum(), updates

    trainer, _ = trained(task_of(Net(), loss, compute_dtype="bfloat16"))
    assert trainer.variables["counters/calls"] == len(BATCHES)


def returning(pick):
    def loss(variables, batch, key):
        y, updates = Net().apply(variables, batch["x"], True, mutable=STATE, rngs=key)
        return error(y, batch), pick(updates)

    return loss


def inferring(variables, batch):
    return error(Net().apply(variables, batch["x"]), batch)


@pytest.mark.parametrize(
    ("loss", "path"),
    [
        (inferring, "batch_stats/BatchNorm_0/mean"),
        (returning(lambda updates: None), "batch_stats/BatchNorm_0/mean"),
        (returning(lambda updates: list(updates.values())), "batch_stats/BatchNorm_0/mean"),
        (returning(lambda updates: {"batch_stats": updates["batch_stats"]}), "counters/calls"),
    ],
)
def test_state_that_is_neither_returned_nor_frozen_is_refused(loss, path):
    with pytest.raises(mw.Error, match=f"no new value of '{path}'(.|\n)*frozen"):
        plan_for(task_of(Net(), loss))


def test_frozen_statistics_stay():
    trainer, _ = trained(task_of(Net(), inferring, frozen="batch_stats/.*"))
    assert not np.any(trainer.variables["batch_stats/BatchNorm_0/mean"])
    assert np.any(trainer.variables["params/BatchNorm_0/bias"])


def test_statistics_under_another_name_are_refused():
    def init(key):
        variables = Net().init(key, ONE_ROW)
        return variables["params"], variables["batch_stats"]

    def loss(pair, batch):
        counters = {"calls": 0}
        return inferring({"params": pair[0], "batch_stats": pair[1], "counters": counters}, batch)

    with pytest.raises(mw.Error, match=r"'1/BatchNorm_0/mean' to Linen.*'batch_stats'"):
        plan_for(mw.Task(init, loss, SGD, rows()))


class Sowing(nn.Module):
    collection: str

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x - 5)
        self.sow("intermediates", "hidden", x)
        self.sow(self.collection, "size", jnp.mean(x**2) + 1)
        return nn.Dense(4)(nn.tanh(x))


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("collection", ["losses", "penalties"])
def test_what_is_sown_is_neither_trained_nor_fed_back(collection, returned):
    net = Sowing(collection)
    first = net.init(jax.random.key(0), ONE_ROW, mutable=True)

    def loss(variables, batch):
        y, sown = net.apply(variables, batch["x"], mutable=["intermediates", collection])
        return error(y, batch) + sum(sown[collection]["size"]), sown if returned else None

    with no_warnings():
        trainer, results = trained(
            mw.Task(lambda: first, loss, SGD, rows()), data=2, microbatches=2
        )
    params = first["params"]
    for batch in BATCHES:
        grads, aux = jax.grad(loss, has_aux=True)({**first, "params": params}, batch)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, grads["params"])
    assert_same(trainer.model(), {**first, "params": params})
    if returned:
        close(results[-1].aux["intermediates"]["hidden"][-1], aux["intermediates"]["hidden"][-1])
        close(results[-1].aux[collection]["size"][-1], aux[collection]["size"][-1])


class Small(nn.Module):
    @nn.compact
    def __call__(self, x, training=True):
        return nn.BatchNorm(not training, momentum=0.5)(nn.Dense(4)(x))


def two(key):
    return {
        name: Small().init(k, ONE_ROW) for name, k in zip("ab", jax.random.split(key), strict=True)
    }


def run(variables, x):
    return Small().apply(variables, x, mutable="batch_stats")


@pytest.mark.parametrize(
    ("run", "pack"),
    [(run, lambda a, b: (b, a)), (jax.jit(run), lambda a, b: {"a": a, "b": b})],
    ids=["by origin", "by key"],
)
def test_two_networks_of_one_architecture_each_get_their_own_statistics(run, pack):
    def both(models, batch):
        fake, a = run(models["a"], batch["x"])
        _, b = run(models["b"], batch["x"])
        y, b = run({**models["b"], **b}, fake)
        return error(y, batch), (a, b)

    def loss(models, batch):
        value, updates = both(models, batch)
        return value, pack(*updates)

    trainer, _ = trained(mw.Task(two, loss, SGD, rows()), BATCHES[:1], data=2)
    expected = both(two(jax.random.key(0)), BATCHES[0])[1]
    for name, updates in zip("ab", expected, strict=True):
        assert_same(trainer.model()[name]["batch_stats"], updates["batch_stats"])


@pytest.mark.parametrize("run", [run, jax.jit(run)])
def test_a_frozen_teacher_keeps_its_statistics(run):
    def loss(models, batch):
        y, updates = run(models["b"], batch["x"])
        return jnp.mean((y - Small().apply(models["a"], batch["x"], False)) ** 2), updates

    trainer, _ = trained(mw.Task(two, loss, SGD, rows(), frozen="a/.*"), BATCHES[:1])
    first = two(jax.random.key(0))
    assert_same(trainer.model()["a"], first["a"])
    assert_same(trainer.model()["b"]["batch_stats"], loss(first, BATCHES[0])[1]["batch_stats"])


@pytest.mark.parametrize(
    ("run", "second", "message"),
    [(jax.jit(run), "b", "fit 'a/batch_stats', 'b/batch_stats'"), (run, "a", "two new values")],
)
def test_statistics_whose_place_is_unclear_are_refused(run, second, message):
    def loss(models, batch):
        x, first = run(models["a"], batch["x"])
        y, last = run(models[second], x)
        return error(y, batch), [first, last]

    with pytest.raises(mw.Error, match=message):
        plan_for(mw.Task(two, loss, SGD, rows()))


def test_a_plain_pytree_with_a_key_params_trains_every_leaf():
    def init():
        return {"params": {"w": jnp.eye(4)}, "losses": {"weight": 0.5}, "head": {"b": jnp.ones(4)}}

    def loss(model, batch):
        weight = jnp.exp(model["losses"]["weight"])
        y = (batch["x"] - 5) @ model["params"]["w"] + model["head"]["b"]
        return weight * error(y, batch), {"losses": {"weight": weight}, "head": model["head"]}

    with no_warnings():
        assert_matches(mw.Task(init, loss, SGD, rows()), BATCHES, data=2)


class Shifted(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x - self.variable("extra", "shift", jnp.full, 4, 5.0).value)


def test_a_collection_that_is_never_mutable_is_trained_unless_frozen():
    def task(**options):
        return task_of(
            Shifted(), lambda v, batch: error(Shifted().apply(v, batch["x"]), batch), **options
        )

    with pytest.warns(UserWarning, match="'extra/shift' will be trained"):
        plan_for(task())
    with no_warnings():
        assert np.all(trained(task(frozen="extra/.*"))[0].variables["extra/shift"] == 5)
        assert np.all(trained(task(frozen="params/.*"))[0].variables["extra/shift"] != 5)


def boxed(box, names, **options):
    net = nn.Dense(4, kernel_init=box(nn.initializers.lecun_normal(), names, **options))
    return task_of(net, lambda variables, batch: error(net.apply(variables, batch["x"]), batch))


def test_boxes_are_layouts():
    def layout(task):
        return trained(task, (), tensor=2)[0].variables["params/kernel/value"].sharding.spec

    rules = [("mlp", None), ("embed", "tensor")]
    assert layout(boxed(nn.with_partitioning, (None, "tensor"))) == P(None, "tensor")
    logical = functools.partial(boxed, nn.with_logical_partitioning, ("embed", "mlp"))
    assert layout(logical(rules=rules)) == P("tensor", None)
    with nn.logical_axis_rules(rules):
        assert layout(logical()) == P("tensor", None)
    with pytest.warns(UserWarning, match="annotations of 'params/kernel/value' are not used"):
        layout(logical())
    created = mw.variables.create(
        boxed(nn.with_partitioning, ("model", None)).init, mw.mesh(4, model=4)
    )
    assert created["params"]["kernel"].value.sharding.spec == P("model", None)


class Float8(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.Dense, dot_general_cls=nn.Fp8DirectDotGeneralOp)
        return dense(4)(nn.tanh(dense(8)(x - 5)))


@pytest.mark.filterwarnings("ignore:.*rows interact")
@pytest.mark.parametrize("pins", [{"data": 2, "microbatches": 2}, {"stages": 2}], ids=str)
def test_float8_scales_are_overwritten_as_by_train_state(pins):
    def loss(variables, batch):
        return error(Float8().apply(variables, batch["x"]), batch)

    with no_warnings():
        plan_for(task := task_of(Float8(), loss))
    trainer, results = trained(task, **pins)
    state = TrainState.create(apply_fn=None, params=task.init(jax.random.key(0)), tx=SGD)
    for batch in BATCHES:
        grads = jax.jit(jax.grad(loss))(state.params, batch)
        state = state.apply_gradients(grads=grads)
    assert_same(trainer.model(), state.params)
    close(results[-1].grad_norm, optax.tree.norm(grads["params"]))
    assert mw.verify(task, trainer.plan)


def test_a_python_number_in_aux():
    def loss(variables, batch):
        y, updates = run(variables, batch["x"])
        return error(y, batch), (1, updates)

    assert trained(task_of(Small(), loss), BATCHES[:1])[1][0].aux[0] == 1
