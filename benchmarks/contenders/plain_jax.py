"""The job as one writes it in JAX by hand: one jitted step, donated state, named shardings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import job
from meshwright.distributed.processes import join


def linear(params, path, x):
    return x @ params[f"{path}/kernel"] + params[f"{path}/bias"]


def norm(params, path, x):
    x = jax.nn.standardize(x.astype(jnp.float32), epsilon=job.NORM_EPSILON).astype(x.dtype)
    return x * params[f"{path}/scale"] + params[f"{path}/bias"]


def block(params, path, x):
    qkv = linear(params, f"{path}/attention/qkv", norm(params, f"{path}/attention_norm", x))
    q, k, v = (part.reshape(*x.shape[:2], job.HEADS, -1) for part in jnp.split(qkv, 3, axis=-1))
    kernel = "cudnn" if jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16 else None
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    x = x + linear(params, f"{path}/attention/out", attended.reshape(x.shape))
    hidden = linear(params, f"{path}/mlp/up", norm(params, f"{path}/mlp_norm", x))
    return x + linear(params, f"{path}/mlp/down", jax.nn.gelu(hidden))


def loss(params, batch):
    x = params["tokens/embedding"][batch["inputs"]] + params["positions/embedding"]
    for i in range(job.LAYERS):
        x = block(params, f"blocks/{i}", x)
    logits = (norm(params, "norm", x) @ params["head/kernel"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def place(array, layout):
    return jax.make_array_from_callback(array.shape, layout, lambda index: array[index])


def cast(tree, dtype):
    """The floating-point arrays in `dtype`."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)


def build(member, machine, fsdp):
    join(member)  # Only the meeting on loopback: none of Meshwright's tuning.
    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))

    def layout(array):
        return split if fsdp and array.ndim == 2 else whole

    optimizer = optax.adamw(job.LEARNING_RATE, weight_decay=job.WEIGHT_DECAY)
    params = {path: place(array, layout(array)) for path, array in job.fused_weights().items()}
    layouts = jax.tree.map(layout, (params, jax.eval_shape(optimizer.init, params)))
    state = params, jax.jit(optimizer.init, out_shardings=layouts[1])(params)

    def gathered_loss(params, batch):
        # Left alone, XLA may split the matmuls and move activations, which is not FSDP.
        return loss(jax.lax.with_sharding_constraint(cast(params, machine.dtype), whole), batch)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(layouts, whole))
    def train(state, batch):
        params, opt_state = state
        value, grads = jax.value_and_grad(gathered_loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    def step(batch):
        nonlocal state
        state, value = train(state, {name: place(rows, split) for name, rows in batch.items()})
        jax.block_until_ready(state)
        return float(value)

    return step
