"""Each described card, cuDNN's calls, and a machine that has the extra and no GPU."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import meshwright as mw
from meshwright.hardware.presets import PRESETS
from tests_compile.steps import LAYERS, checked, planned, task_with

JOB = """
import jax.numpy as jnp, optax, meshwright as mw
loss = lambda weight, batch: jnp.square(batch @ weight).mean()
task = mw.Task(lambda: jnp.zeros((64, 64)), loss, optax.sgd(0.1), mw.Spec((32, 64)))
"""
CHECK = "print(mw.check(task, mw.Plan(data=16), mw.Cluster('h100', 16)).platform)"


def python(*arguments):
    """Run as a user would, with nothing set to keep JAX off GPUs."""
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("name", [name for name in PRESETS if PRESETS[name].platform == "gpu"])
def test_every_nvidia_preset_compiles(name):
    check = mw.check(*planned(task_with(layers=1), name, data=2))
    assert (check.platform, check.fits) == ("cuda", True)
    assert all(part in check.device for part in name.upper().split("-"))
    assert check.kernels["cuDNN attention"] == 1


def test_a_cluster_file_compiles_for_its_preset_and_is_judged_by_its_own_memory(tmp_path):
    (tmp_path / "lab.toml").write_text('preset = "A100"\ndevices = 1\nmemory = "200 MB"')
    check = mw.check(task_with(layers=1), mw.Plan(), mw.Cluster.load(tmp_path / "lab.toml"))
    assert (check.platform, "A100" in check.device, check.fits) == ("cuda", True, False)
    assert "The plan does not fit" in " ".join(str(check).split())


def test_cudnn_runs_in_each_layer_and_pass_and_the_result_owns_up_to_the_stand_in():
    check = checked("recomputed")
    assert check.kernels["cuDNN attention, backward"] == LAYERS
    assert check.kernels["cuDNN attention"] > LAYERS
    assert "stand-in" in check.notes[0]
    assert "__cudnn$fmhaSoftmax" in check.programs[0].as_text()


def test_convolutions_go_to_cudnn():
    def loss(kernel, images):
        layouts = ("NHWC", "HWIO", "NHWC")
        features = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, layouts)
        return jnp.square(features).mean()

    task = mw.Task(
        lambda: jnp.zeros((3, 3, 16, 16)), loss, optax.sgd(0.1), mw.Spec((8, 32, 32, 16))
    )
    assert mw.check(*planned(task, data=2)).kernels["cuDNN convolution"] == 2


def test_a_kernel_that_the_platform_lacks_is_one_error():
    def loss(w, x):
        return (
            w * jax.ffi.ffi_call("only_on_gpus", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        ).sum()

    task = mw.Task(lambda: jnp.zeros(4), loss, optax.sgd(0.1), mw.Spec((2, 4)))
    with pytest.raises(mw.Error, match="does not compile for simulated CPU devices"):
        mw.check(task, mw.Plan(), mw.Cluster("tpu-v4", 1))


def test_the_command_compiles_for_h100s_and_says_nothing_of_a_missing_gpu(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    flags = ["--cluster", "h100:16", "--data-parallel", 16, "--check", "--json"]
    done = python("-m", "meshwright", "plan", tmp_path / "job.py", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["check"]["platform"] == "cuda"
    assert done.stderr.lstrip().startswith("Compiling the step")
    assert "cuda" not in done.stderr.lower()


def test_a_script_is_quiet_and_leaves_nothing_untuned_in_the_compilation_cache(tmp_path):
    cache = f"import jax; jax.config.update('jax_compilation_cache_dir', {str(tmp_path / 'jax')!r})"
    listing = f"import glob; print(len(glob.glob({str(tmp_path / 'jax' / '*train*')!r})))"
    done = python("-c", "\n".join([JOB, cache, "mw.initialize()", CHECK, listing]))
    assert (done.stdout, done.stderr) == ("cuda\n0\n", "")


def test_the_check_works_where_jax_started_before_the_import():
    done = python("-c", f"import jax; jax.devices()\n{JOB}\n{CHECK}")
    assert done.stdout == "cuda\n", done.stderr
