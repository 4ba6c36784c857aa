import json
import shutil
import subprocess
import sys

import commands
import jax
import numpy as np
import pytest
from distributed import two_processes as job

import meshwright as mw


def renamed_host():
    """A prefix for a command, under which the host's name does not stand for 127.0.0.1."""
    rename = "import os, socket, sys; socket.sethostname('127.0.0.9'); "
    rename += "os.execv(sys.argv[1], sys.argv[1:])"
    prefix = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", rename]
    trial = [*prefix, sys.executable, "-c", ""]
    works = shutil.which("unshare") and not subprocess.run(trial, capture_output=True).returncode
    return prefix if works else []


@pytest.mark.slow
def test_two_processes_equal_one_device_and_listen_on_loopback(tmp_path):
    done = commands.run("launch", "-n", 2, job.__file__, tmp_path, prefix=renamed_host())
    assert done.returncode == 0, done.stderr

    weights, losses = job.init(jax.random.key(0)), []
    for batch in job.batches():
        value, grads = jax.value_and_grad(job.loss)(weights, batch)
        weights = {name: weights[name] - job.RATE * grads[name] for name in weights}
        losses.append(float(value))

    for index in range(2):
        seen = json.loads((tmp_path / f"{index}.json").read_text())
        assert seen["counts"] == [2, 4, 2]
        assert {ip.removeprefix("::ffff:") for ip in seen["listening"]} == {"127.0.0.1"}
        for plan in job.PLANS:
            np.testing.assert_allclose(seen[plan]["losses"], losses, rtol=1e-5, err_msg=plan)
            for name, weight in weights.items():
                found = seen[plan]["weights"][name]
                np.testing.assert_allclose(found, weight, rtol=1e-5, atol=1e-6, err_msg=plan)


def test_initialize_after_jax_has_started_is_harmless():
    devices = jax.devices()
    mw.initialize()
    mw.initialize()
    assert (jax.devices(), jax.distributed.is_initialized()) == (devices, False)


def test_the_device_count_cannot_change_once_jax_has_started():
    count = jax.device_count()
    with pytest.raises(mw.Error, match=f"3 CPU devices: JAX has already started with {count}"):
        mw.initialize(cpu_devices=3)
    assert jax.device_count() == count


@pytest.mark.parametrize(("count", "error"), [(0, mw.Error), ("2", TypeError), (2.0, TypeError)])
def test_a_bad_device_count_is_refused(count, error):
    with pytest.raises(error, match="cpu_devices"):
        mw.initialize(cpu_devices=count)


@pytest.mark.parametrize(("chosen", "expected"), [(None, 0), ("1", 1)])
def test_initialize_caches_quick_compilations_unless_the_user_chose(chosen, expected, monkeypatch):
    name = "jax_persistent_cache_min_compile_time_secs"
    if chosen:
        monkeypatch.setenv(name.upper(), chosen)
    before = jax.config.values[name]
    jax.config.update(name, 1.0)
    try:
        mw.initialize()
        assert jax.config.values[name] == expected
    finally:
        jax.config.update(name, before)


CACHING = """
import sys, threading, warnings, jax, numpy as np, optax, meshwright as mw
from meshwright.distributed import compilation

mw.initialize(cpu_devices=1)
enabled = lambda: jax.config.values["jax_enable_compilation_cache"]
seen = [enabled()]
jax.default_backend, backend = lambda: "gpu", jax.default_backend
for name in ("shared", f"own-{jax.process_index()}"):
    jax.config.update("jax_compilation_cache_dir", f"{sys.argv[1]}/{name}")
    compilation.resume_cache_if_shared()
    seen.append(enabled())
jax.default_backend = backend

batch = np.ones((2, 2), np.float32)
task = mw.Task(lambda: {"w": batch}, lambda m, x: (x @ m["w"]).mean(), optax.sgd(1.0), batch)
trainer = mw.Trainer(task, mw.Plan(data=2))

def asking():
    while True:
        yield np.asarray(trainer.model()["w"])

try:
    trainer.fit(asking(), 4, progress=False)
except mw.Error as error:
    seen.append("pass prefetch=0" in str(error))
trainer.fit(asking(), 4, progress=False, prefetch=0)
print(seen, trainer.steps)
"""


@pytest.mark.slow
def test_hosts_use_no_cache_but_a_shared_one_and_launch_only_from_the_main_thread(tmp_path):
    (tmp_path / "job.py").write_text(CACHING)
    done = commands.run("launch", "-n", 2, tmp_path / "job.py", tmp_path)
    assert done.stdout.count("[False, True, False, True] 4") == 2, done.stderr
    assert done.stderr.count("The compilation cache is off") == 1
    assert not list(tmp_path.glob("*/.shared-*"))
