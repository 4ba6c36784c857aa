"""The same Llama in JAX, tuned by hand: FSDP under `shard_map`, with the backward pass written out.

Attention is cuDNN's, with grouped keys. The loss and both its gradients come from one pass over
tiles of tokens. Weights are gathered in 16 bits, a layer ahead of their use. Their gradients
are reduce-scattered in float32 beside the next layer. The state is donated. Matmuls give 16 bits,
as XLA's cost model prices one that gives float32 at sixty times as much.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.kernels import plain
from meshwright.hardware.compiler_options import compiler_options

AXIS, TILE = "data", 2048


def _cross_entropy(x, head, targets, scale):
    """The scaled sum over the tokens, and its gradients by `x` and by `head`."""
    size = math.gcd(targets.size, TILE)

    def tile(sums, each):
        (total, by_head), (x, targets) = sums, each
        logits = (x @ head.T).astype(jnp.float32)
        normalizer = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        picked = jnp.take_along_axis(logits, targets[:, None], 1, mode="promise_in_bounds")
        hot = jnp.arange(len(head)) == targets[:, None]
        by_logits = ((jnp.exp(logits - normalizer) - hot) * scale).astype(x.dtype)
        by_head += by_logits.T @ x
        return (total + (normalizer - picked).sum() * scale, by_head), by_logits @ head

    tiles = x.reshape(-1, size, x.shape[-1]), targets.reshape(-1, size)
    zeros = jnp.zeros((), jnp.float32), jnp.zeros_like(head)
    (total, by_head), by_x = lax.scan(tile, zeros, tiles)
    return total, by_x.reshape(x.shape), by_head.astype(jnp.float32)


def _loss_and_gradients(job, kernel, shards, inputs, targets):
    """On one device, for its rows and shards. Barriers say when a collective starts and ends."""
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=kernel)
    layer = functools.partial(plain.layer, job, attend=attend)
    alone = lax.axis_size(AXIS) == 1

    def gather(tree):
        tree = jax.tree.map(lambda x: x.astype(job.dtype), tree)
        return tree if alone else lax.all_gather(tree, AXIS, tiled=True)

    def scatter(tree):
        return tree if alone else lax.psum_scatter(tree, AXIS, tiled=True)

    def widened(tree):
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    layers, head = shards["layers"], "table" if job.tied_head else "head"
    x, whole, saved = gather(shards["table"])[inputs], gather(layers[0]), []
    for following in [*layers[1:], (shards["norm"], shards[head])]:
        x, whole, following = lax.optimization_barrier((x, whole, following))
        saved.append(x)
        x, whole = layer(whole, x), gather(following)

    x, (scale, matrix), following = lax.optimization_barrier((x, whole, layers[-1]))
    whole = gather(following)
    x, pull = jax.vjp(plain.norm, x, widened(scale))
    total, by_x, by_head = _cross_entropy(x, matrix, targets, 1 / (job.rows * job.tokens))
    by_x, by_scale = pull(by_x)

    # `pending` is whole, and is scattered beside the next layer's work.
    pending, done = (by_scale, by_head), [()]
    for following in [*layers[-2::-1], ()]:
        tied = lax.optimization_barrier((saved.pop(), by_x, whole, following, pending, done.pop()))
        x, by_x, whole, following, pending, last = tied
        done += [last, scatter(pending)]
        pending, by_x = jax.vjp(layer, whole, x)[1](by_x)
        pending = widened(pending)
        whole = gather(following)
    _, (by_scale, by_head), *by_layers = *done, scatter(pending)

    def with_lookups(start):
        return start.at[inputs].add(by_x.astype(jnp.float32), mode="promise_in_bounds")

    gradients = {"layers": by_layers[::-1], "norm": by_scale, head: by_head}
    if job.tied_head and alone:
        gradients["table"] = with_lookups(by_head)
    else:
        by_table = scatter(with_lookups(jnp.zeros((job.vocabulary, job.width), jnp.float32)))
        gradients["table"] = by_table + by_head if job.tied_head else by_table
    return lax.psum(total, AXIS), gradients


def loss_and_gradients(job, mesh):
    """A function of the weights, the inputs and the targets, each split along its first dim."""
    kernel = "cudnn" if mesh.devices.flat[0].platform == "gpu" else "xla"
    body, split = functools.partial(_loss_and_gradients, job, kernel), P(AXIS)
    return jax.shard_map(body, mesh=mesh, in_specs=split, out_specs=(P(), split), check_vma=False)


def compiled(job, devices):
    """The programs `init() -> state`, not yet compiled, and `step(state, batch) -> state, loss`."""
    mesh = Mesh(np.array(devices), (AXIS,))

    def init():
        weights = plain.init(job)
        return weights, plain.OPTIMIZER.init(weights)

    def step(state, batch):
        weights, moments = state
        loss, gradients = loss_and_gradients(job, mesh)(weights, *batch)
        updates, moments = plain.OPTIMIZER.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    shapes = jax.eval_shape(init), job.batch()
    state, batch = jax.tree.map(lambda x: NamedSharding(mesh, P(*[AXIS][: x.ndim])), shapes)
    jitted = jax.jit(
        step,
        in_shardings=(state, batch),
        out_shardings=(state, NamedSharding(mesh, P())),
        donate_argnums=0,
        compiler_options=compiler_options(devices[0].platform) or None,
    )
    return jax.jit(init, out_shardings=state), jitted.lower(*shapes).compile()
