"""A job that stalls once: `stalling.py FOLDER WHERE PROCESS`. "nowhere" is only slow."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import meshwright as mw
from meshwright.training.checkpoints import store

folder, where, victim = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
mw.initialize(cpu_devices=1)
LONG = 2 * float(os.environ["MESHWRIGHT_WATCHDOG"])


def stall(place):
    if (where, victim) == (place, jax.process_index()) and not (folder / "stalled").exists():
        (folder / "stalled").touch()
        if place == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        (ctypes.PyDLL(None) if place in ("frozen", "save") else time).sleep(1000)


def batches():
    for number in range(6):
        if number == 4:
            stall("data")
            stall("stopped")
            stall("frozen")
        yield np.full((2, 2), number, np.float32)


def be_slow(step, _):
    if step == 1 and jax.process_index() == victim:
        jax.jit(lambda x: time.sleep(LONG) or x)(1.0)
        for _ in range(20):  # Many short ones add up too.
            jax.jit(lambda x: time.sleep(LONG / 25) or x)(1.0)
        write = store.write
        store.write = lambda *given: time.sleep(LONG) or write(*given)


task = mw.Task(
    lambda: {"w": np.ones(2, np.float32)},
    lambda model, x: (x @ model["w"]).mean(),
    optax.sgd(1.0),
    next(batches()),
)
trainer = mw.Trainer(task, mw.Plan(data=jax.device_count()))
if where == "loop":
    for batch in batches():
        trainer.step(batch)
        stall("loop")
elif where == "nowhere":
    trainer.fit(batches(), 6, folder / "run", on_step=be_slow, progress=False)
else:
    merge = store.merge
    store.merge = lambda *given: stall("save") or merge(*given)
    trainer.fit(batches(), 6, folder / "run", save_every=2, progress=False)
print("weights", trainer.model()["w"].tolist())
