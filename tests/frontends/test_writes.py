"""A loss that assigns to a parameter."""

import warnings

import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from oracle import assert_matches, plan_for
from toys import points

import meshwright as mw


def task_of(init, loss, **options):
    return mw.Task(init, loss, optax.sgd(0.1), points(4), **options)


def linear():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


def clip_nnx(model, batch):
    model.kernel[...] = jnp.clip(model.kernel[...], -0.1, 0.1)
    return model(batch["x"]).mean()


def clip_entry(model, batch):
    model["w"] = jnp.clip(model["w"], -0.1, 0.1)
    return (batch["x"] @ model["w"] + model["b"]).mean()


class Clipped(linen.Module):
    @linen.compact
    def __call__(self, x):
        w = self.param("w", linen.initializers.ones, (4,)) + self.param("b", lambda _: jnp.ones(4))
        self.put_variable("params", "w", jnp.clip(w, -0.1, 0.1))
        return x @ w


def clip_linen(variables, batch):
    return Clipped().apply(variables, batch["x"], mutable=True)[0].mean()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("init", "loss", "path"),
    [
        (linear, clip_nnx, "kernel"),
        (lambda: {"w": jnp.ones(4), "b": 0.0}, clip_entry, "w"),
        (lambda key: Clipped().init(key, jnp.ones(4)), clip_linen, "params/w"),
    ],
)
def test_the_warning_names_the_parameter(init, loss, path, dtype):
    with pytest.warns(UserWarning, match=rf"assigns to the parameter '{path}'\."):
        plan_for(task_of(init, loss, compute_dtype=dtype))


def test_layers_that_normalise_a_weight_in_place_train_without_a_warning():
    def init():
        rngs = nnx.Rngs(1)
        spectral = nnx.SpectralNorm(linear(), rngs=rngs)
        return nnx.Sequential(spectral, nnx.WeightNorm(linear(), use_scale=False, rngs=rngs))

    task = task_of(init, lambda model, batch: jnp.mean(model(batch["x"]) ** 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_matches(task, [points(4), points(4, 1)], data=2)


def looped(model, x):
    return nnx.scan(
        lambda x, model: model(x), in_axes=(nnx.Carry, None), out_axes=nnx.Carry, length=2
    )(x, model)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    "run",
    [
        looped,
        nnx.remat(lambda model, x: model(x)),
        nnx.jit(lambda model, x: model(x)),
        nnx.vmap(lambda model, x: model(x), in_axes=(None, 0)),
        lambda model, x: nnx.cond(x[0, 0] > 0, lambda m: m(x), lambda m: -m(x), model),
        lambda model, x: nnx.fori_loop(0, 2, lambda _, c: (c[0], c[0](c[1])), (model, x))[1],
    ],
)
def test_passing_through_a_transformation_is_no_write(run, dtype):
    task = task_of(linear, lambda model, batch: run(model, batch["x"]).mean(), compute_dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        plan_for(task)
