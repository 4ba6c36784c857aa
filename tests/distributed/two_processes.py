"""The job of `test_processes.py`: as a script, it trains by several plans and saves the results."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import meshwright as mw

RATE = 0.1
PLANS = {
    "data": {"data": 4, "shard": "none"},
    "weights": {"data": 4, "shard": "weights", "microbatches": 3},
    "optimizer": {"data": 4, "shard": "optimizer"},
    "tensor": {"data": 2, "tensor": 2, "layouts": {"up": jax.P(None, "tensor")}},
}


def init(key):
    up, down = jax.random.split(key)
    return {"up": jax.random.normal(up, (4, 8)), "down": jax.random.normal(down, (8,))}


def loss(model, batch):
    errors = (jnp.tanh(batch["x"] @ model["up"]) @ model["down"] - batch["y"]) ** 2
    return jnp.sum(errors * batch["mask"]) / jnp.sum(batch["mask"])


def batches():
    random = np.random.default_rng(0)
    for rows in (8, 7, 8):
        x, y = (random.standard_normal(shape, np.float32) for shape in [(rows, 4), rows])
        yield {"x": x, "y": y, "mask": (np.arange(rows) % 3 != 1).astype(np.float32)}


def train(pins):
    task = mw.Task(init, loss, optax.sgd(RATE), next(batches()))
    trainer, losses = mw.Trainer(task, mw.plan(task, **pins)), []
    trainer.fit(batches(), on_step=lambda _, result: losses.append(float(result.loss)))
    weights = {name: np.asarray(weight).tolist() for name, weight in trainer.model().items()}
    return {"losses": losses, "weights": weights}


if __name__ == "__main__":
    mw.initialize(cpu_devices=2)
    mw.initialize()
    seen = {name: train(pins) for name, pins in PLANS.items()}
    seen["counts"] = [jax.process_count(), jax.device_count(), jax.local_device_count()]
    sockets = psutil.Process().net_connections()
    seen["listening"] = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    Path(sys.argv[1], f"{jax.process_index()}.json").write_text(json.dumps(seen))
