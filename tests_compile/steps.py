"""A small transformer whose sizes the tests can reckon with, and a plan of each kind for it."""

import functools

import jax
import jax.numpy as jnp
import optax

import meshwright as mw

ROWS, LENGTH, WIDTH, HEADS, LAYERS = 32, 256, 1024, 8, 2
SHAPES = dict.fromkeys("qkvo", (WIDTH, WIDTH))
SHAPES |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
PARAMETERS = LAYERS * 12 * WIDTH**2
#: The bytes of the residual stream for the whole batch, in bfloat16.
STREAM = 2 * ROWS * LENGTH * WIDTH

PLANS = {
    "one device": {},
    "recomputed": {"remat": "full"},
    "accumulated": {"microbatches": 4},
    "data": {"data": 4, "microbatches": 2},
    "ZeRO-1": {"data": 4, "shard": "optimizer"},
    "sharded weights": {"data": 4, "shard": "weights", "regather": False, "microbatches": 2},
    "FSDP": {"data": 4, "shard": "weights", "regather": True, "remat": "full"},
    "tensor": {"tensor": 4, "sequence_parallel": False},
    "sequence": {"tensor": 4, "sequence_parallel": True},
    "FSDP and tensor": {"data": 2, "tensor": 2, "shard": "weights", "regather": True},
    "ZeRO-1 and tensor": {"data": 2, "tensor": 2, "shard": "optimizer", "microbatches": 2},
    "HSDP": {"data": 4, "shard_group": 2, "shard": "weights", "regather": True},
    "context": {"data": 2, "context": 2, "tensor": 2, "shard": "weights", "regather": True},
    "GPipe": {"stages": 2, "microbatches": 8, "schedule": "gpipe"},
    "1F1B": {"stages": 2, "microbatches": 8, "schedule": "1f1b"},
    "ZB-V": {"stages": 2, "microbatches": 4, "schedule": "zero-bubble-v"},
    "all three": {
        "data": 2,
        "tensor": 2,
        "stages": 2,
        "microbatches": 4,
        "schedule": "zero-bubble",
    },
}


@functools.cache
def task_with(layers=LAYERS):
    def init():
        return [{name: jnp.zeros(shape) for name, shape in SHAPES.items()} for _ in range(layers)]

    def loss(model, x):
        for w in model:
            heads = ((x @ w[name]).reshape(len(x), LENGTH, HEADS, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
            x = x + mixed.reshape(x.shape) @ w["o"]
            x = x + jax.nn.relu(x @ w["up"]) @ w["down"]
        return jnp.square(x.astype("float32")).mean()

    batch = mw.Spec((ROWS, LENGTH, WIDTH), "bfloat16")
    return mw.Task(init, loss, optax.adam(1e-3), batch, compute_dtype="bfloat16")


def planned(task, device="h100", data=1, tensor=1, stages=1, **pins):
    """The arguments of `mw.check`, on just as many devices as the degrees need."""
    cluster = mw.Cluster(device, data * pins.get("context", 1) * tensor * stages)
    pins = {"microbatches": 1, "shard": "none", "remat": "none", **pins}
    return task, mw.plan(task, cluster, data=data, tensor=tensor, stages=stages, **pins), cluster


@functools.cache
def checked(name):
    """One of `PLANS` compiled for H100s, with cuDNN's attention."""
    return mw.check(*planned(task_with(), **PLANS[name]))


def moved(check, **wanted):
    """The bytes of the collectives that have these fields, such as `kind="all-gather"`."""
    matches = (x for x in check.collectives if all(getattr(x, k) == v for k, v in wanted.items()))
    return sum(x.nbytes for x in matches)
