"""A small language model with whatever else reads or mixes positions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import meshwright as mw

SIZE, VOCABULARY = 4, 19


def rotary(x, positions):
    angles = positions[..., None, None] * 0.3 ** jnp.arange(1, SIZE // 2 + 1)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, gradient: (gradient.clip(-0.002, 0.002),))


def convolution(x):
    kernel = jnp.linspace(0.1, 1, 3 * x.shape[-1], dtype=x.dtype).reshape(3, 1, -1)
    names, groups = ("NWC", "WIO", "NWC"), x.shape[-1]
    return lax.conv_general_dilated(x, kernel, [1], [(2, 0)], None, None, names, groups)


def recurrence(x):
    step = lambda state, token: (jnp.tanh(0.5 * state + token),) * 2  # noqa: E731
    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


MIXERS = {
    "convolution": convolution,
    "recurrence": recurrence,
    "token shift": lambda x: x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1],
    "running mean": lambda x: x + x.cumsum(1) / 8 - x.max(1, keepdims=True),
    "pooled token": lambda x: x * jnp.tanh(x[:, -1:]) + x[:, 2:5].mean(1, keepdims=True),
    "own gradient": lambda x: clipped(x) + clipped(x.mean(1))[:, None],
    "batch norm": lambda x: (x - x.mean((0, 1))) / x.std((0, 1)),
}


def language_task(rows=2, length=12, heads=(4, 2), *, mixer=None, extras=(), layers=1, **options):
    """A task and two batches. `heads` counts those of the queries and those of the keys."""
    width = heads[0] * SIZE
    # Rounding to 16 bits flips a ReLU here and there, on one device too.
    activation = jax.nn.gelu if options.get("compute_dtype") else jax.nn.relu

    def init(key):
        shapes = {"query": (width, width), "key": (width, heads[1] * SIZE), "out": (width, width)}
        shapes |= {"value": shapes["key"], "up": (width, 16), "down": (16, width)}
        shapes = {name: (layers, *shape) for name, shape in shapes.items()}
        shapes |= {"embed": (VOCABULARY, width), "positions": (32, width)}
        keys = jax.random.split(key, len(shapes))
        made = {
            n: 0.3 * jax.random.normal(k, s) for (n, s), k in zip(shapes.items(), keys, strict=True)
        }
        ends = {name: made.pop(name) for name in ("embed", "positions")}
        each = [{name: stack[i] for name, stack in made.items()} for i in range(layers)]
        return {"blocks": made if "scan" in extras else each, **ends}

    def attend(p, x, batch, key):
        q, k, v = (
            (x @ p[name]).reshape(*x.shape[:2], -1, SIZE) for name in ("query", "key", "value")
        )
        q, k = (rotary(y, batch.get("positions", jnp.arange(length))) for y in (q, k))
        same = None
        if "packed" in extras:
            same = (batch["segments"][:, :, None] == batch["segments"][:, None])[:, None]
        if "dropout" not in extras:
            window = (3, 0) if "window" in extras else None
            return jax.nn.dot_product_attention(
                q, k, v, None, same, is_causal=True, local_window_size=window
            )
        k, v = (jnp.repeat(y, heads[0] // heads[1], 2) for y in (k, v))
        ahead = jnp.arange(length) - jnp.arange(length)[:, None]
        scores = (
            jnp.einsum("bqhd,bkhd->bhqk", q, k) + ahead * 0.1 * jnp.arange(heads[0])[:, None, None]
        )
        weights = jax.nn.softmax(jnp.where(ahead <= 0, scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", dropout(key, weights), v)

    def loss(p, batch, key):
        def block(x, p):
            x = x + attend(p, x, batch, key).reshape(x.shape) @ p["out"]
            x = MIXERS[mixer](x) if mixer else x
            hidden = activation(x.reshape(-1, width) @ p["up"])
            hidden = dropout(key, hidden) if "dropout" in extras else hidden
            return x + (hidden @ p["down"]).reshape(x.shape), None

        x = p["embed"][batch["tokens"]] + p["positions"][:length]
        if "scan" in extras:
            x, _ = lax.scan(block, x, p["blocks"])
        for each in () if "scan" in extras else p["blocks"]:
            x, _ = block(x, each)
        logits, targets, mask = (
            (x @ p["embed"].T)[:, :-1],
            batch["tokens"][:, 1:],
            batch["mask"][:, 1:],
        )
        each = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (each * mask).sum() / mask.sum(), {"each": each, "largest": x.max()}

    def batch(random):
        made = {"tokens": random.integers(0, VOCABULARY, (rows, length))}
        made["mask"] = (random.random((rows, length)) < 0.8).astype("f4")
        if "packed" in extras:
            made["segments"] = (random.random((rows, length)) < 0.25).cumsum(1)
            made["positions"] = random.integers(0, length, (rows, length))
        return made

    batches = [batch(np.random.default_rng(seed)) for seed in range(2)]
    return mw.Task(init, loss, optax.sgd(0.02), batches[0], **options), batches
