"""Where a model is cut."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_matches, plan_for
from toys import points

import meshwright as mw
from meshwright.ir.remat import rematerialize
from meshwright.planner.balance import balance
from meshwright.task import traced


@pytest.mark.parametrize("seed", range(30))
def test_the_dearest_part_is_as_cheap_as_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 10)
    costs, tolls = rng.integers(0, 10, count), rng.integers(0, 4, count)
    parts = rng.integers(1, count + 1)

    def dearest(starts):
        spans = itertools.pairwise([0, *starts, count])
        return max(costs[start:stop].sum() + tolls[start] for start, stop in spans)

    options = list(itertools.combinations(range(1, count), parts - 1))
    found = tuple(balance(costs, tolls, parts))
    assert found in options
    assert dearest(found) == min(map(dearest, options))


@pytest.mark.parametrize("dear", [1, 3000])
def test_a_long_chain_is_divided_at_its_dear_links(dear):
    costs = np.ones(20_000)
    costs[[9_000, 9_001]] = dear
    sums = np.add.reduceat(costs, [0, *balance(costs, np.zeros(len(costs)), 8)])
    # At best, four parts take the 12,000 up to the second dear link, and four the other 13,998.
    assert sums.max() <= {1: 2500, 3000: 3500 * 1.02}[dear]


def cuts(widths, pieces, rows=256):
    def init():
        shapes = itertools.pairwise(widths)
        return {"layers": [{"w": jnp.ones(shape), "b": jnp.ones(shape[1])} for shape in shapes]}

    def loss(p, x):
        for layer in p["layers"]:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return x.mean()

    task = mw.Task(init, loss, optax.sgd(1), mw.Spec((rows, widths[0])))
    plan = mw.plan(task, mw.Cluster("h100", pieces), stages=pieces, chunks=1)
    return [int(cut.removeprefix("layers/")) for cut in plan.cuts]


@pytest.mark.parametrize(("layers", "stages", "largest"), [(16, 4, 4), (5, 4, 2), (42, 16, 3)])
def test_equal_layers_are_spread_evenly(layers, stages, largest):
    sizes = np.diff([0, *cuts([64] * (layers + 1), stages), layers])
    assert (len(sizes), sizes.max()) == (stages, largest)
    assert sizes.min() >= largest - 1


def test_a_dear_last_layer_gets_a_stage_of_its_own():
    assert cuts([1024, 1024, 1024, 1024, 3072], 2) == [3]


def test_a_cut_avoids_a_wide_activation():
    assert cuts([16, 4096, 16, 4096, 16, 4096, 16], 2, rows=2**16) in ([2], [4])


def test_a_scan_is_cut_along_its_stack_and_the_head_counts():
    def loss(p, x):
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["blocks"])
        return (x @ p["head"]).mean()

    def init():
        return {"blocks": jnp.ones((6, 256, 256)), "head": jnp.ones((256, 512))}

    task = mw.Task(init, loss, optax.sgd(1), mw.Spec((256, 256)))
    plan = plan_for(task, stages=2)
    assert plan.cuts == ("blocks[4]",)
    assert "blocks[4:6]" in str(plan)


def test_state_that_two_layers_update_is_never_cut_apart():
    class Twice(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(4)])
            self.norm = nnx.BatchNorm(4, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))

    def loss(model, x):
        for i, layer in enumerate(model.layers):
            x = model.norm(layer(x)) if i < 3 else layer(x)
        return x.mean()

    task = mw.Task(Twice, loss, optax.sgd(1), mw.Spec((8, 4)))
    assert plan_for(task, stages=2).cuts == ("layers/3",)
    with pytest.raises(mw.Error, match=r"'norm/.*read by another"):
        plan_for(task, stages=2, cuts=["layers/2"])


def test_a_stack_that_is_scanned_twice_is_cut_evenly():
    def encode(stack, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    def loss(p, x):
        return (encode(p["blocks"], x) * encode(p["blocks"], -x)).mean()

    task = mw.Task(lambda: {"blocks": jnp.ones((8, 4, 4))}, loss, optax.sgd(1), mw.Spec((8, 4)))
    assert plan_for(task, stages=4, chunks=1).cuts == ("blocks[2]", "blocks[4]", "blocks[6]")


def test_layers_of_two_lists_that_are_used_in_turn():
    class Net(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(8)])
            self.norms = nnx.List([nnx.BatchNorm(4, rngs=rngs) for _ in range(8)])

    def loss(model, batch):
        x = batch["x"]
        for layer, norm in zip(model.layers, model.norms, strict=True):
            x = x + 0.1 * jnp.tanh(norm(layer(x)))
        return jnp.square(x).mean()

    task = mw.Task(Net, loss, optax.sgd(0.1), points(8))
    trainer = assert_matches(task, [points(8)], stages=4)
    assert trainer.plan.cuts == ("layers/2", "layers/4", "layers/6")


def scan(x, *stacks, reverse=False):
    def layer(x, ws):
        return jnp.tanh(x @ sum(ws)), None

    return jax.lax.scan(layer, x, stacks, reverse=reverse)[0]


# Ways to use the matrices `w` and `v`, and the stacks `s` and `t`.
USES = [
    lambda x, w, v, s, t: jnp.tanh(x @ w),
    lambda x, w, v, s, t: jnp.tanh(x @ w),
    lambda x, w, v, s, t: x @ (w + v),
    lambda x, w, v, s, t: (x @ w) * (x @ v),
    lambda x, w, v, s, t: x @ s[1],
    lambda x, w, v, s, t: x * jnp.square(w).mean() + jnp.square(s).mean(),
    lambda x, w, v, s, t: scan(x, s),
    lambda x, w, v, s, t: scan(x, s, reverse=True),
    lambda x, w, v, s, t: scan(x, s, t),
    lambda x, w, v, s, t: scan(x, s) + scan(-x, t),
    lambda x, w, v, s, t: scan(x, s * w),
]
MATRICES = ["a/0/w", "a/1/w", "a/1/v", "b/0/w", "b/1/w", "b", "c[1]", "d/", "stacks/w"]
STACKS = ["stacks/s", "stacks/t", "a/s"]


@pytest.mark.parametrize("seed", range(25))
def test_the_planner_takes_its_own_cuts_for_any_model(seed):
    rng = np.random.default_rng(seed)
    steps = [
        (USES[rng.integers(len(USES))], [*rng.choice(MATRICES, 2), *rng.choice(STACKS, 2)])
        for _ in range(5)
    ]

    def init():
        return {
            path: jnp.ones((3, 4, 4) if path in STACKS else (4, 4)) for path in MATRICES + STACKS
        }

    def loss(p, x):
        for use, paths in steps:
            x = use(x, *(p[path] for path in paths))
        return x.mean()

    task = mw.Task(init, loss, optax.sgd(1), mw.Spec((8, 4)))
    pins = {"data": 1, "tensor": 1, "chunks": 1, "microbatches": 1, "remat": "none"}
    with pytest.raises(mw.Error, match=r"can be cut into at most [1-9]"):  # noqa: PT012
        for stages in itertools.count(1):
            plan = mw.plan(task, mw.Cluster("h100", stages), stages=stages, **pins)
            assert len(set(plan.cuts)) == stages - 1


def test_a_stack_whose_statistics_two_scans_update_in_turn_is_never_cut_apart():
    def init():
        norms = nnx.vmap(lambda _: nnx.BatchNorm(4, rngs=nnx.Rngs(0)))(jnp.arange(8))
        return nnx.List([norms, nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))])

    def loss(model, x):
        encode = nnx.scan(lambda x, norm: norm(x), out_axes=nnx.Carry)
        return model[1](encode(encode(x, model[0]), model[0])).mean()

    task = mw.Task(init, loss, optax.sgd(1), mw.Spec((1024, 4)))
    assert plan_for(task, stages=2).cuts == ("1",)
    with pytest.raises(mw.Error, match="at most 2 pieces"):
        plan_for(task, stages=3)


def flat_task(name, layers=4):
    """Residual layers of three matrices in a flat dictionary, with keys from `name.format`."""

    def init():
        rng = np.random.default_rng(0)
        paths = [name.format(i=i, w=w) for i in range(layers) for w in "qko"]
        return {path: np.float32(rng.normal(size=(4, 4)) / 2) for path in paths}

    def loss(p, batch):
        x = batch["x"]
        for i in range(layers):
            q, k, o = (p[name.format(i=i, w=w)] for w in "qko")
            x = x + (jnp.tanh(x @ q) * (x @ k)) @ o
        return jnp.square(x).mean()

    return mw.Task(init, loss, optax.sgd(0.01), points(8))


def layer_starts(task):
    backbone = traced(task).loss_graph(traced(task).example, True).backbone()
    return [boundary.name for boundary in backbone.boundaries if not boundary.inside]


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("layers.{i}.{w}", "layers.{i}"),
        ("layer_{i}_{w}", "layer_{i}"),
        ("l{i}_{w}1", "l{i}"),
        ("layer_{i}_{w}/kernel", "layer_{i}"),
        ("h.{i}.attn.c_{w}.weight", "h.{i}"),
        ("params/model.layers.{i}.self_attn.{w}_proj.weight", "params/model.layers.{i}"),
        ("blocks/{i}/attn.{w}", "blocks/{i}"),
        ("net.blocks/{i}.{w}/w", "net.blocks/{i}"),
        ("layers[{i}]['{w}']", "layers[{i}]"),
        ("{w}_{i}", "q_{i}"),
        ("{w}/{i}", "q/{i}"),
    ],
)
def test_flat_names_are_cut_and_recomputed_between_layers(name, cut):
    task = flat_task(name, layers=3)
    cuts = tuple(cut.format(i=i) for i in (1, 2))
    assert plan_for(task, stages=3, chunks=1).cuts == cuts
    graph = rematerialize(traced(task).loss_graph(traced(task).example, True).backbone(), "full")
    matmuls = collections.Counter(op.scopes for op in graph.ops if op.name == "dot_general")
    assert list(matmuls.values()) == [3, 3, 3]


@pytest.mark.parametrize(("cut", "first"), [("layers.2", 6), ("layers.2.k", 7)])
def test_a_cut_in_flat_names_is_pinned_and_saved(cut, first, tmp_path):
    task = flat_task("layers.{i}.{w}")
    assert_matches(task, [points(8)], stages=2, cuts=[cut]).plan.save(tmp_path / "plan.json")
    trainer = mw.Trainer(task, mw.Plan.load(tmp_path / "plan.json"))
    assert trainer.plan.cuts == (cut,)
    assert sum(jax.devices()[0] in x.devices() for x in trainer.variables.values()) == first


def chain_task(paths, width=lambda path: 4):
    def loss(p, x):
        for path in paths:
            x = jnp.tanh(x @ p[path] @ p[path].T)
        return x.mean()

    weights = {path: np.ones((4, width(path)), np.float32) for path in paths}
    return mw.Task(lambda: weights, loss, optax.sgd(1), mw.Spec((8, 4)))


def test_a_parameters_own_path_does_not_stand_for_its_namesakes():
    task = chain_task(["fc1_gate", "fc1", "fc2"])
    trainer = mw.Trainer(task, plan_for(task, stages=2, cuts=["fc1"]))
    assert trainer.variables["fc1_gate"].devices() != trainer.variables["fc1"].devices()


def test_a_numbered_group_that_only_holds_layers_is_no_layer():
    stages = [f"layer{s}.{b}.conv{c}.weight" for s in (1, 2) for b in (0, 1) for c in (1, 2)]
    assert layer_starts(chain_task(stages)) == ["layer2"]
    widening = chain_task(stages, lambda path: 4 * int(path[5]))
    assert layer_starts(widening) == ["layer1.1", "layer2", "layer2.1"]
    named = chain_task(["gpt2.h.0.w", "gpt2.h.1.w", "head"])
    assert layer_starts(named) == ["gpt2.h.1", "head"]


def test_a_stack_in_a_flat_dictionary_is_named_by_its_group():
    weights = dict.fromkeys(["layers.q", "layers.k"], np.ones((4, 4, 4), np.float32))
    task = mw.Task(
        lambda: weights, lambda p, x: scan(x, *p.values()).mean(), optax.sgd(1), mw.Spec((8, 4))
    )
    assert plan_for(task, stages=2, chunks=1).cuts == ("layers[2]",)
