"""cuDNN's and Splash's calls on one device's arrays, against attention written out."""

import dataclasses
import functools

import cudnn_stand_in
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
from meshwright.hardware.targets import Target
from meshwright.ir.remat import is_attended
from meshwright.kernels.library import Call, library_for

CUDNN, SPLASH = library_for(Target("gpu", 8, 9)), library_for(Target("tpu", 4))
CAUSAL = Call(12, 12, 8, 8, jnp.dtype("bfloat16"), 0.4, (None, 0), False, None)


def like(**changes):
    return dataclasses.replace(CAUSAL, **changes)


def inputs_of(call):
    rng = np.random.default_rng(0)
    shapes = [
        (2, call.queries, 4, call.size),
        (2, call.keys, 2, call.size),
        (2, call.keys, 2, call.value_size),
    ]
    return [rng.normal(size=shape).astype(call.dtype) for shape in shapes]


def visible_in(call):
    left, right = (10**6 if side is None else side for side in call.band)
    i, j = np.arange(call.queries)[:, None], np.arange(call.keys)
    visible = ((i - left <= j) & (j <= i + right))[None, None]
    if call.masked:
        drawn = np.random.default_rng(1).random((2, 1, call.queries, call.keys)) < 0.6
        visible = visible & (drawn | (i == j))
    assert visible.any(-1).all()
    return visible


def written_out(call, *arrays):
    query, key, value = (x.astype("float32") for x in arrays)
    scores = call.scale * jnp.einsum("bqhd,bkhd->bhqk", query, key.repeat(2, 2))
    if call.cap:
        scores = call.cap * jnp.tanh(scores / call.cap)
    weights = jax.nn.softmax(jnp.where(visible_in(call), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value.repeat(2, 2))


def through(library, call):
    assert library.refusal(call) is None
    mask = visible_in(call) if call.masked else None
    return lambda *arrays: library.attend(call, *arrays, mask)


def both_passes(attend):
    def run(*arrays):
        output, pull = jax.vjp(lambda *x: attend(*x).astype("float32"), *arrays)
        return output, *pull(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.jit(run)


def assert_agrees(library, call, tolerance):
    found = both_passes(through(library, call))(*inputs_of(call))
    wanted = both_passes(functools.partial(written_out, call))(*inputs_of(call))
    for a, b in zip(found, wanted, strict=True):
        a, b = np.asarray(a, "float32"), np.asarray(b, "float32")
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), equal_nan=False)


@pytest.mark.parametrize(
    "call",
    [
        like(keys=7),
        like(band=(3, 0), queries=11, keys=11),
        like(band=(None, None), keys=5, size=12, value_size=20),
        like(band=(2, 3), queries=9, keys=11),
        like(band=(2, None)),
        like(band=(4, 0), masked=True, queries=11, keys=11),
    ],
    ids=lambda call: str(call.band),
)
def test_cudnn_is_asked_for_the_same_attention(call, monkeypatch):
    cudnn_stand_in.install(monkeypatch)
    assert_agrees(CUDNN, call, 1e-2)


@pytest.mark.parametrize(
    "changes",
    [
        {"queries": 200, "keys": 300, "band": (70, 0), "cap": 2.0},
        {"queries": 20, "keys": 128, "band": (None, None), "value_size": 16},
    ],
)
def test_splash_interpreted_gives_the_same_attention(changes):
    assert_agrees(SPLASH, like(dtype=jnp.dtype("float32"), **changes), 1e-5)


@pytest.mark.parametrize(("policy", "kernels"), [(is_attended, 3), (None, 4)])
def test_splash_is_exported_as_kernels_and_a_policy_keeps_its_results(policy, kernels):
    call = like(queries=256, keys=256, size=64, value_size=64)
    run = both_passes(jax.checkpoint(through(SPLASH, call), policy=policy))
    with jax.default_matmul_precision("default"):
        text = jax.export.export(run, platforms=["tpu"])(*inputs_of(call)).mlir_module()
    assert text.count("@tpu_custom_call") == kernels


@pytest.mark.parametrize("plugin", [False, True])
def test_cudnn_is_traced_on_any_machine_and_a_policy_keeps_its_results(plugin, monkeypatch):
    if plugin:
        cudnn_stand_in.install(monkeypatch)
    call = like(size=200, value_size=200, masked=True)
    counts = []
    for policy in (is_attended, None):
        run = both_passes(jax.checkpoint(through(CUDNN, call), policy=policy))
        text = str(run.trace(*inputs_of(call)).jaxpr)
        counts.append(text.count("ffi_call[") + text.count("_wrapper["))
    assert counts == [2, 3]


def test_a_refusal_gives_its_reason():
    wide = like(size=256, value_size=256)
    h100, a100 = (library_for(Target.of_cluster(mw.Cluster(x, 8))) for x in ("h100", "a100"))
    assert h100.refusal(wide) is None
    assert "at most 128" in a100.refusal(wide)
    assert "16 bits" in h100.refusal(like(dtype=jnp.dtype("float32")))
    assert "cap" in h100.refusal(like(cap=30.0))
    assert "2 GiB" in h100.refusal(like(masked=True, queries=65536, keys=65536))
    assert "Ampere" in library_for(Target("gpu", 8, 7)).refusal(CAUSAL)
    assert "mask" in SPLASH.refusal(like(masked=True))
    assert library_for(Target("cpu", 8)) is library_for(Target("gpu", 8, 0)) is None
