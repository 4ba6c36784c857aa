"""Each kind of plan, compiled for H100s: what it sends and holds, against the mathematics."""

import re

import jax.numpy as jnp
import optax
import pytest

import meshwright as mw
from tests_compile.steps import LAYERS, PARAMETERS, PLANS, STREAM, checked, moved, planned

#: The bytes of the weights, or of their gradients, or of one of Adam's moments.
WEIGHTS = 4 * PARAMETERS


def about(nbytes):
    """The loss and the gradient's norm add a few bytes."""
    return pytest.approx(nbytes, abs=1024)


def state(name):
    """The bytes on a device that a step replaces."""
    return sum(x.memory_analysis().alias_size_in_bytes for x in checked(name).programs)


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_compiles_to_cublas_and_cudnn(name):
    check, pins = checked(name), PLANS[name]
    assert (check.platform, check.fits) == ("cuda", True)
    assert len(check.stage_bytes) == pins.get("stages", 1)
    passes = LAYERS * pins.get("microbatches", 1)
    assert check.kernels["cuDNN attention, backward"] == passes
    assert check.kernels["cuBLAS matmul"] >= 9 * passes
    assert "Triton matmul" not in check.kernels


@pytest.mark.parametrize(
    ("name", "copies"),
    [("one device", 3), ("data", 3), ("ZeRO-1", 1.5), ("FSDP", 0.75), ("tensor", 0.75)],
)
def test_a_device_holds_its_share_of_the_weights_and_moments_and_updates_them_in_place(
    name, copies
):
    assert state(name) == about(copies * WEIGHTS)


@pytest.mark.parametrize(
    ("less", "more"),
    [
        ("recomputed", "one device"),
        ("accumulated", "one device"),
        ("FSDP", "ZeRO-1"),
        ("sequence", "tensor"),
        ("1F1B", "GPipe"),
    ],
)
def test_what_is_meant_to_save_memory_does(less, more):
    assert checked(less).peak_bytes < checked(more).peak_bytes


def test_one_device_sends_nothing():
    assert checked("accumulated").collectives == ()


def test_replicas_reduce_each_gradient_once_for_all_the_micro_batches():
    check = checked("data")
    assert moved(check) == moved(check, kind="all-reduce", axis="data") == about(WEIGHTS)


@pytest.mark.parametrize("name", ["ZeRO-1", "sharded weights"])
def test_sharded_state_scatters_the_gradients_and_gathers_the_weights_once(name):
    check = checked(name)
    assert moved(check, kind="reduce-scatter", axis="data", dtype="f32") == WEIGHTS / 4
    assert WEIGHTS / 2 <= moved(check, kind="all-gather", axis="data") <= WEIGHTS
    assert moved(check, kind="all-reduce") == about(0)


def test_a_gradient_stays_split_over_the_tensor_axis_while_it_is_scattered():
    check = checked("ZeRO-1 and tensor")
    assert moved(check, kind="reduce-scatter", axis="data") == about(WEIGHTS / 4)


def test_kernels_run_beside_some_of_fsdps_collectives():
    assert 0 < checked("FSDP").exposed_share < 1


def test_tensor_parallelism_reduces_the_stream_twice_in_each_layer_and_pass():
    """As in Megatron-LM, but for the gradient of the batch, which nothing needs."""
    check = checked("tensor")
    assert moved(check) == moved(check, kind="all-reduce", axis="tensor")
    assert moved(check) == about((4 * LAYERS - 1) * STREAM)


def test_sequence_parallelism_scatters_and_gathers_in_place_of_reducing():
    check = checked("sequence")
    assert moved(check, kind="all-reduce") == about(0)
    assert moved(check, kind="reduce-scatter", axis="tensor") == (4 * LAYERS - 1) * STREAM / 4
    assert moved(check, kind="all-gather", axis="tensor") >= (4 * LAYERS - 1) * STREAM


def test_stages_send_the_stream_forward_and_its_cotangent_back():
    assert moved(checked("1F1B")) == moved(checked("1F1B"), kind="send") == about(2 * STREAM)


def test_each_axis_of_a_mixed_plan_has_its_own_traffic():
    check = checked("all three")
    # Each stage has half of the layers, and each device half of those.
    assert moved(check, kind="all-reduce", axis="data") == about(WEIGHTS / 2)
    assert moved(check, axis="tensor") >= (4 * LAYERS - 1) * STREAM / 2
    assert STREAM / 2 <= moved(check, kind="send") <= STREAM + 1024


@pytest.mark.parametrize(
    "name", ["one device", "data", "FSDP", "FSDP and tensor", "1F1B", "all three"]
)
def test_the_estimate_of_memory_is_at_most_5_percent_under(name):
    check = checked(name)
    assert max(check.estimated_bytes) > 0.95 * check.peak_bytes


def test_an_embedding_s_gradient_is_added_up_in_float32():
    task = mw.Task(
        lambda: {"table": jnp.zeros((64, 128)), "w": jnp.zeros((128, 128))},
        lambda m, ids: jnp.tanh(m["table"][ids] @ m["w"]).mean(),
        optax.sgd(0.1),
        mw.Spec((8, 512), "int32"),
        compute_dtype="bfloat16",
    )
    (program,) = mw.check(*planned(task)).programs
    assert re.findall(r"= (\w+)\[64,128\]\S* scatter\(", program.as_text()) == ["f32"]
