"""One process of one contender. It sleeps on its input, and takes a step for each line there."""

import importlib
import json
import os
import sys
import time

from meshwright.distributed import cores, membership


def main(name, machine, settings):
    member = membership.current()
    # Libraries size their thread pools as they load.
    cores.pin(member.cores)
    from benchmarks import job
    from benchmarks.contenders import CONTENDERS
    from benchmarks.machine import Machine

    machine = Machine(**json.loads(machine))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.contenders.{CONTENDERS[name].module}")
    step = module.build(member, machine, **json.loads(settings))
    for number, _ in enumerate(sys.stdin):
        batch = job.batch(number, machine.rows)
        start = time.perf_counter()
        loss = step(batch)
        print(json.dumps([time.perf_counter() - start, loss]), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
