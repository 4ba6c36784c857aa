"""Faults that only one of two processes has. Each prints what it was told."""

import functools
import json
import resource
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import resumable

import meshwright as mw


def outcome(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            action()
        except mw.Error as error:
            return str(error)
    return " ".join(str(each.message) for each in caught)


def main(folder):
    resumable.prepare(1)
    me, task = jax.process_index(), resumable.task()
    plan = mw.Plan(data=2, shard="weights")
    wider = resumable.task(functools.partial(resumable.init, width=4 + 2 * me))
    bent = mw.Task(
        resumable.init,
        lambda model, batch, key: (jnp.sin if me else jnp.cos)(resumable.loss(model, batch, key)),
        task.optimizer,
        task.batch,
    )
    seen = {
        "shape": outcome(lambda: mw.Trainer(wider, plan)),
        "code": outcome(lambda: mw.Trainer(bent, plan)),
        "seed": outcome(lambda: mw.Trainer(resumable.task(seed=me), plan)),
        "plan": outcome(lambda: mw.Trainer(task, mw.Plan(data=2, microbatches=1 + me))),
    }
    trainer = mw.Trainer(task, plan)
    seen["steps"] = outcome(lambda: trainer.fit(resumable.batches(), 1 + me))
    trainer.fit(resumable.batches(), 2, folder, save_every=1, progress=False)
    seen["folder"] = outcome(lambda: trainer.save(folder.with_name(f"own {me}")))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50 if me else limits[0], limits[1]))
    seen["disk"] = outcome(lambda: trainer.save(folder, keep=1))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    if me == 0:
        file = next(folder.glob("*-step-2/arrays/ocdbt.process_1/d/*"))
        file.write_bytes((~np.fromfile(file, np.uint8)).tobytes())
    seen["damage"] = outcome(lambda: trainer.restore(folder))

    def unreadable():
        yield from resumable.batches(2)
        if me:
            raise mw.Error("The third is unreadable.")
        yield resumable.batch(2)

    other = folder.with_name("other")
    told = outcome(lambda: trainer.fit(unreadable(), 9, other, progress=False))
    seen["data"] = " ".join([told, *(path.name for path in other.glob("0*"))])
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
