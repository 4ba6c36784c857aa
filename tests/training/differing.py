"""Two processes whose weights or data differ. Each prints what it was told."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import resumable

import meshwright as mw
from meshwright.distributed import agreement


def outcome(action):
    try:
        return str(action())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def joined(number):
    """A batch of which each process has made only its own half."""
    layout, me = jax.NamedSharding(mw.mesh(rows=2), jax.P("rows")), jax.process_index()
    halves = jax.tree.map(lambda x: x[4 * me : 4 * me + 4], resumable.batch(number))
    return jax.make_array_from_process_local_data(layout, halves)


def main(folder, pins):
    resumable.prepare(1)
    me, task, plan = jax.process_index(), resumable.task(), mw.Plan(microbatches=2, **pins)
    unseeded = resumable.task(
        lambda key: resumable.init(key) | {"tied": np.random.default_rng().random((4, 4), "f4")}
    )
    seen = {
        "init": outcome(lambda: mw.Trainer(unseeded, plan)),
        "rate": outcome(lambda: mw.Trainer(resumable.task(optimizer=optax.sgd(1 + me)), plan)),
    }
    trainer = mw.Trainer(task, plan)
    history = trainer.fit(map(joined, range(3)), progress=False)
    seen["joined"] = [*(record["loss"] for record in history), float(trainer.step(joined(3)).loss)]
    seen["step"] = outcome(lambda: trainer.step(resumable.batch(me)))
    seen["evaluation"] = outcome(lambda: trainer.evaluate(list(resumable.batches(1 + me))))

    def fit(name, batches, **options):
        before = trainer.steps
        told = outcome(lambda: trainer.fit(batches, None, folder / name, progress=False, **options))
        saved = [int(path.name.rpartition("-")[2]) - before for path in (folder / name).glob("0*")]
        seen[name] = f"{told} Saved {saved} of {trainer.steps - before}."

    def fail(step, _):
        if me and step == last:
            raise KeyError("mine")

    def numbered(*numbers):
        return [resumable.batch(10 + len(seen)), *map(resumable.batch, numbers)]

    fit("later", numbered(1, 2 + me, 4))
    fit("longer", numbered(*range(2 + me)))
    fit("nan", [*numbered(1), jax.tree.map(lambda x: x * np.nan, resumable.batch(0)), *numbered()])
    last = trainer.steps + 2
    fit("callback", numbered(1, 2, 3), on_step=fail)

    gather, calls = agreement._gather, []
    agreement._gather = lambda *given: calls.append(1) or gather(*given)
    counts = []
    for steps in (1, 2, 6):  # The first follows a failure, and so checks its data's start.
        calls.clear()
        fit(f"{steps} steps", numbered(*range(steps - 1)))
        counts.append(len(calls))
    seen["exchanges a step"] = (counts[2] - counts[1]) / 4
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
