"""`mw.check` against what a step takes of a real GPU."""

import gc

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import plan_for

import meshwright as mw
from meshwright.models.presets import next_token_loss

CONFIG = mw.models.LlamaConfig(
    vocabulary=2048, context=1024, width=1024, heads=8, key_heads=2, layers=4, mlp_width=4096
)


def test_the_compilers_peak_is_the_devices():
    """The device's peak cannot be reset, so this step is far larger than any other test's."""
    ids = np.random.default_rng(0).integers(CONFIG.vocabulary, size=(32, 1025), dtype=np.int32)
    task = mw.Task(
        lambda: mw.models.Llama(CONFIG, rngs=nnx.Rngs(0)),
        next_token_loss,
        optax.adamw(3e-4),
        {"inputs": ids[:, :-1], "targets": ids[:, 1:]},
        compute_dtype="bfloat16",
    )
    device, plan = jax.devices()[0], plan_for(task)
    at_hand = mw.check(task, plan)
    print(at_hand)
    assert (at_hand.platform, at_hand.device, at_hand.fits) == ("cuda", device.device_kind, True)
    assert at_hand.kernels["cuDNN attention"] == CONFIG.layers
    assert at_hand.kernels["cuDNN attention, backward"] == CONFIG.layers

    # Before the step, which would fail if it were given this program in place of its own.
    card = {8: "a100", 9: "h100"}.get(int(float(device.compute_capability)), "b200")
    described = mw.check(task, plan, mw.Cluster(card, 1))
    assert described.platform == "cuda"

    gc.collect()
    before = device.memory_stats()
    assert np.isfinite(float(mw.Trainer(task, plan).step(task.batch).loss))
    measured = device.memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"]
    print(
        f"Bytes measured: {measured:,}; compiled on the GPU: {at_hand.peak_bytes:,}; compiled for "
        f"an {card.upper()}: {described.peak_bytes:,}; estimated: {plan.estimate.peak_bytes:,}; "
        f"the peak before the step: {before['peak_bytes_in_use']:,}."
    )
    assert at_hand.peak_bytes == pytest.approx(measured, rel=0.1)
    assert described.peak_bytes == pytest.approx(measured, rel=0.2)


def test_a_plan_for_more_gpus_than_there_are_is_checked_beside_a_real_one():
    config = mw.models.GPT2Config(vocabulary=256, context=64, width=256, heads=4, layers=2)
    ids, cluster = mw.Spec((32, 64), "int32"), mw.Cluster("h100", 16)
    task = mw.Task(
        lambda: mw.models.GPT2(config, rngs=nnx.Rngs(0)),
        next_token_loss,
        optax.sgd(0.1),
        {"inputs": ids, "targets": ids},
        compute_dtype="bfloat16",
    )
    fuse = jax.__version_info__[:2] != (0, 11)  # See the limits in docs/kernels.md.
    check = mw.check(task, mw.plan(task, cluster, data=4, tensor=2, stages=2, fuse=fuse), cluster)
    assert check.platform == "cuda"
    assert {"data", "tensor", "stages"} <= {each.axis for each in check.collectives}
