"""One of `other_jobs` in data parallel: under Meshwright, JAX by hand, or `keras.distribution`."""

import functools

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshwright as mw
from benchmarks import other_jobs
from benchmarks.contenders.ours import stepper
from benchmarks.contenders.plain_jax import cast, place
from meshwright.distributed.processes import join


def build(member, machine, job, runner):
    if runner == "meshwright":
        mw.initialize(None if machine.gpu else 1)
    else:
        join(member)  # Only the meeting on loopback: none of Meshwright's tuning.
    runners = {"meshwright": _meshwright, "jax": _by_hand, "keras": _keras}
    step = runners[runner](*getattr(other_jobs, job)(), machine.dtype)
    return lambda reference_batch: step()


def _meshwright(init, loss, batch, dtype):
    task = mw.Task(init, loss, optax.sgd(other_jobs.RATE), batch, compute_dtype=dtype)
    return functools.partial(stepper(task, {}), batch)


def _by_hand(init, loss, batch, dtype):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    graphdef, *state = nnx.split(init(), nnx.Param, ...)
    state = jax.tree.map(lambda array: place(np.asarray(array), whole), state)

    def pure(params, rest, batch):
        model = nnx.merge(graphdef, cast(params, dtype), rest, copy=True)
        return loss(model, cast(batch, dtype)), nnx.split(model, nnx.Param, ...)[2]

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=whole)
    def train(state, batch):
        (value, rest), grads = jax.value_and_grad(pure, has_aux=True)(*state, batch)
        return [jax.tree.map(lambda w, g: w - other_jobs.RATE * g, state[0], grads), rest], value

    def step():
        nonlocal state
        state, value = train(state, {name: place(rows, split) for name, rows in batch.items()})
        jax.block_until_ready(state)
        return float(value)

    return step


def _keras(init, loss, batch, dtype):
    import keras

    keras.config.set_dtype_policy("mixed_bfloat16" if dtype == "bfloat16" else dtype)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    model = init()
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(other_jobs.RATE), entropy, jit_compile=True)
    inputs, targets = (
        np.split(x, jax.process_count())[jax.process_index()] for x in batch.values()
    )

    def step():
        model.reset_metrics()
        value = float(model.train_on_batch(inputs, targets))
        jax.block_until_ready([variable.value for variable in model.trainable_variables])
        return value

    return step
