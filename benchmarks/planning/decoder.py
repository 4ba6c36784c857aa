"""A decoder of any published shape, in plain JAX, with its layers stacked for a scan."""

import jax
import jax.numpy as jnp
import optax

import meshwright as mw
from benchmarks.kernels.plain import norm, rotate


def _init(*, layers, width, heads, kv_heads, head_dim, mlp_width, gated, vocab, tied):
    shapes = {"query": (width, heads * head_dim), "out": (heads * head_dim, width)}
    shapes |= dict.fromkeys(("key", "value"), (width, kv_heads * head_dim))
    shapes |= dict.fromkeys(("up", "gate")[: 1 + gated], (width, mlp_width))
    shapes |= {"down": (mlp_width, width), "attention_norm": (width,), "mlp_norm": (width,)}
    tables = {name: jnp.zeros((vocab, width)) for name in ("table", "head")[: 2 - tied]}
    stack = {name: jnp.zeros((layers, *shape)) for name, shape in shapes.items()}
    return {"layers": stack, "norm": jnp.ones(width), **tables}


def _layer(x, w, head_dim):
    h = norm(x, w["attention_norm"])
    query, key, value = (
        (h @ w[name]).reshape(*x.shape[:2], -1, head_dim) for name in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
    x += mixed.reshape(*x.shape[:2], -1) @ w["out"]
    h = norm(x, w["mlp_norm"])
    up = h @ w["up"]
    return x + (jax.nn.silu(h @ w["gate"]) * up if "gate" in w else jax.nn.gelu(up)) @ w["down"]


def task(rows, sequence, **sizes):
    """Predicting the next token, in bfloat16 with AdamW."""

    def loss(model, batch):
        x = model["table"][batch["inputs"]]
        x, _ = jax.lax.scan(
            lambda x, w: (_layer(x, w, sizes["head_dim"]), None), x, model["layers"]
        )
        logits = norm(x, model["norm"]) @ model.get("head", model["table"]).T
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return entropy(logits.astype(jnp.float32), batch["targets"]).mean()

    batch = dict.fromkeys(("inputs", "targets"), mw.Spec((rows, sequence), "int32"))
    return mw.Task(lambda: _init(**sizes), loss, optax.adamw(3e-4), batch, compute_dtype="bfloat16")
