"""The plain Llama under Meshwright."""

import functools

import jax

import meshwright as mw
from benchmarks.kernels import plain


def task(job):
    loss = functools.partial(plain.loss, job)
    dtype = None if job.dtype == "float32" else job.dtype
    return mw.Task(lambda: plain.init(job), loss, plain.OPTIMIZER, job.batch(), compute_dtype=dtype)


class Contender:
    def __init__(self, job, gpu, preset=None, ahead=False, **pins):
        """With `ahead` it compiles now, and the trainer finds the programs in JAX's cache."""
        mw.initialize(None if gpu else 1)
        self._task, self._batch = task(job), job.batch()
        self._plan = mw.plan(self._task, mw.Cluster(preset, 1) if preset else None, **pins)
        estimate = self._plan.estimate
        self.facts = {"estimate": [estimate.step_seconds, estimate.peak_bytes]}
        if ahead:
            check = mw.check(self._task, self._plan, mw.Cluster.local(1))
            self.facts["cudnn"] = sum(n for name, n in check.kernels.items() if "cuDNN" in name)

    def start(self):
        self._trainer = mw.Trainer(self._task, self._plan)

    def step(self):
        result = self._trainer.step(self._batch)
        jax.block_until_ready(dict(self._trainer.variables))
        return float(result.loss)

    def device_peak(self):
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
