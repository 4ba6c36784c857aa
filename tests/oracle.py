"""The plain one-device loop that every plan must match. It uses nothing from the package."""

import inspect

import jax
import numpy as np
import optax
from flax import nnx

import meshwright as mw


def by_path(model):
    """A model's arrays by path, on the host."""
    tree = nnx.as_pure(nnx.state(model)) if isinstance(model, nnx.Module) else model
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/"): host(leaf)
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def host(array):
    typed = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(array) if typed else array)


def plain_loop(task, batches, microbatches=1, weigh=None):
    """Train on one device. Returns each step's (loss, aux, gradient norm), and the last arrays.

    With several micro-batches, the loss is the mean of theirs, weighted by rows or by `weigh`.
    A `compute_dtype` rounds the weights and never the batch. The arithmetic stays in float32, so
    compare with `assert_matches_when_rounded`.
    """
    wants = inspect.signature(task.loss).parameters
    keyed = "key" in inspect.signature(task.init).parameters
    model = task.init(key=jax.random.key(task.seed)) if keyed else task.init()
    is_nnx = isinstance(model, nnx.Module)
    graphdef, params, state = nnx.split(model, nnx.Param, ...) if is_nnx else (None, model, None)

    @jax.jit
    def gradient(params, state, batch, key):
        def loss(params):
            params = jax.tree.map(lambda x: rounded(x, task.compute_dtype), params)
            model = nnx.merge(graphdef, params, state, copy=True) if is_nnx else params
            extras = {n: v for n, v in {"key": key, "training": True}.items() if n in wants}
            result = task.loss(model, batch, **extras)
            value, aux = result if isinstance(result, tuple) else (result, None)
            return value, (aux, nnx.split(model, nnx.Param, ...)[2] if is_nnx else None)

        return jax.value_and_grad(loss, has_aux=True)(params)

    @jax.jit
    def update(params, slots, grads, value):
        optimizer = optax.with_extra_args_support(task.optimizer)
        updates, slots = optimizer.update(grads, slots, params, value=value)
        return optax.apply_updates(params, updates), slots, optax.tree.norm(grads)

    slots, results = task.optimizer.init(params), []
    for step, batch in enumerate(batches):
        count = min(microbatches, rows_of(batch)) if microbatches > 1 else 1
        parts = [batch] if count == 1 else [part(batch, i, count) for i in range(count)]
        weights = np.array([(weigh or rows_of)(p) for p in parts], float) if count > 1 else [1.0]
        total = None
        for i, each in enumerate(parts):
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(task.seed), step), i)
            (value, (aux, state)), grads = gradient(params, state, each, key)
            share = float(weights[i] / sum(weights))
            found = jax.tree.map(lambda x, share=share: share * np.asarray(x), (value, grads))
            total = found if total is None else jax.tree.map(np.add, total, found)
        params, slots, norm = update(params, slots, total[1], total[0])
        results.append((total[0], aux if count == 1 else None, norm))
    return results, by_path(nnx.merge(graphdef, params, state) if is_nnx else params)


def rounded(array, dtype):
    """`array` to the digits of `dtype`. Its gradient keeps all of its own."""
    if dtype is None:
        return array
    return array + jax.lax.stop_gradient(array.astype(dtype).astype(array.dtype) - array)


def rows_of(batch):
    return next(len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf))


def part(batch, i, count):
    return jax.tree.map(lambda leaf: leaf[i::count] if np.ndim(leaf) else leaf, batch)


def close(found, expected, what=""):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, err_msg=what)


def plan_for(task, data=1, tensor=1, stages=1, **pins):
    """A plan on just as many devices as its degrees need."""
    cluster = mw.Cluster.local(data * pins.get("context", 1) * tensor * stages)
    pins = {"microbatches": 1, "shard": "none", "remat": "none", "expert": 1, **pins}
    return mw.plan(task, cluster, data=data, tensor=tensor, stages=stages, **pins)


def assert_matches(task, batches, *, loop_microbatches=1, weigh=None, **pins):
    """Assert that the plan with these pins trains as one device does. Returns its trainer."""
    trainer = mw.Trainer(task, plan_for(task, **pins))
    expected, arrays = plain_loop(task, batches, loop_microbatches, weigh)
    for batch, (loss, aux, norm) in zip(batches, expected, strict=True):
        result = trainer.step(batch)
        close(result.loss, loss, "loss")
        close(result.grad_norm, norm, "gradient norm")
        if aux is not None:
            jax.tree.map(lambda a, b: close(a, b, "aux"), result.aux, aux)
            assert jax.tree.map(np.shape, result.aux) == jax.tree.map(np.shape, aux)
    found = by_path(trainer.model())
    assert found.keys() == arrays.keys()
    for path, array in arrays.items():
        close(found[path], array, path)
    return trainer


def assert_matches_when_rounded(task, batch, **pins):
    """Assert that a step in 16 bits is one device's to a few of its digits. Returns the trainer."""
    trainer = mw.Trainer(task, plan_for(task, **pins))
    before = by_path(trainer.model())
    ((loss, _, _),), expected = plain_loop(task, [batch])
    np.testing.assert_allclose(trainer.step(batch).loss, loss, rtol=2e-2)
    largest = max(np.abs(expected[path] - before[path]).max() for path in expected)
    for path, array in by_path(trainer.model()).items():
        np.testing.assert_allclose(array, expected[path], rtol=0, atol=3e-2 * largest, err_msg=path)
    return trainer
