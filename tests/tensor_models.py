"""Small models for tensor parallelism, and the traffic of a compiled program."""

import collections
import math
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import meshwright as mw
from meshwright import models
from meshwright.parallel.state import state_sharding
from meshwright.parallel.tensor.layouts import tensor_layouts, tensor_split
from meshwright.sharding.axes import TENSOR
from meshwright.sharding.layouts import LayoutMap
from meshwright.task import traced

ROWS, LENGTH, WIDTH = 4, 8, 16


def derive(task, degree=2, pinned=None, sequence_parallel=False):
    """The layouts that the planner chooses, with the split that follows from all layouts."""
    chosen = tensor_layouts(traced(task), degree, LayoutMap(pinned))
    plan = mw.Plan(tensor=degree, layouts={**(pinned or {}), **chosen.layouts})
    dims = state_sharding(traced(task), plan).kinds.tensor_dims
    found = vars(tensor_split(traced(task), dims, degree, sequence_parallel))
    notes = chosen.notes + found["notes"]
    return types.SimpleNamespace(**found | {"layouts": chosen.layouts, "notes": notes})


def split_dims(task, degree=2, pinned=None):
    return {path: TENSOR.dim(spec) for path, spec in derive(task, degree, pinned).layouts.items()}


def text(rows=ROWS, length=LENGTH, vocabulary=7, seed=0):
    ids = np.random.default_rng(seed).integers(vocabulary, size=(2, rows, length), dtype=np.int32)
    return {"inputs": ids[0], "targets": ids[1]}


def cross_entropy(model, batch):
    logits = model(batch["inputs"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def language(name, batch=None, compute_dtype=None, **changes):
    """A task for the built-in GPT2 or Llama."""
    sizes = {"vocabulary": 32, "context": 64, "width": WIDTH, "mlp_width": 24, "heads": 4}
    config = getattr(models, f"{name}Config")(**{**sizes, "layers": 1, **changes})
    return mw.Task(
        lambda: getattr(models, name)(config, rngs=nnx.Rngs(0)),
        cross_entropy,
        optax.sgd(0.5),
        batch or text(vocabulary=config.vocabulary),
        compute_dtype=compute_dtype,
    )


def signals(rows=ROWS, shape=(LENGTH, WIDTH)):
    return {"x": np.random.default_rng(0).normal(size=(rows, *shape)).astype(np.float32)}


def function_task(fn, batch=None, **shapes):
    """A task for `fn(weights, x)`, with random weights of these shapes."""
    rng = np.random.default_rng(1)
    weights = {name: np.float32(rng.normal(size=shape) / 4) for name, shape in shapes.items()}
    return mw.Task(
        lambda: weights,
        lambda w, batch: jnp.square(fn(w, batch["x"])).mean(),
        optax.sgd(0.1),
        batch or signals(),
    )


def attend(query, key, value, size):
    """JAX's own attention on flat projections. It groups the query heads by key head."""
    heads = (array.reshape(*array.shape[:2], -1, size) for array in (query, key, value))
    return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(query.shape)


def attention_task(heads, key_heads, size=2):
    def fn(w, x):
        return attend(x @ w["q"], x @ w["k"], x @ w["v"], size) @ w["o"]

    queries, keys = heads * size, key_heads * size
    shapes = {"q": (WIDTH, queries), "k": (WIDTH, keys), "v": (WIDTH, keys), "o": (queries, WIDTH)}
    return function_task(fn, **shapes)


def _indexed(y):
    parts = y.reshape(*y.shape[:2], 3, 4, -1)
    return [parts[:, :, i] for i in range(3)]


# The ways in which people take a fused projection apart.
CUTS = {
    "split": lambda y: jnp.split(y, 3, axis=-1),
    "slices": lambda y: [y[..., i * WIDTH : (i + 1) * WIDTH] for i in range(3)],
    "indexed": _indexed,
    "interleaved": lambda y: jnp.split(y.reshape(*y.shape[:2], 4, -1), 3, axis=-1),
}


def fused_task(cut, batch=None):
    def fn(w, x):
        parts = (part.reshape(x.shape) for part in CUTS[cut](x @ w["qkv"] + w["bias"]))
        return x + attend(*parts, WIDTH // 4) @ w["o"]

    return function_task(fn, batch, qkv=(WIDTH, 3 * WIDTH), bias=(3 * WIDTH,), o=(WIDTH, WIDTH))


_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def traffic(program, devices):
    """The bytes that a device sends on a ring, by kind of collective, for compiled HLO text."""
    others = devices - 1
    factors = {
        "all-reduce": 2 * others / devices,
        "reduce-scatter": others,
        "collective-permute": 1,
    }
    sent = collections.Counter()
    for results, kind in _COLLECTIVE.findall(program):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results):
            size = math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
            sent[kind] += size * factors.get(kind, others / devices)
    return sent
