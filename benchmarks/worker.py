"""One process of one contender. It sleeps on its input, and takes a step for each line there."""

import importlib
import json
import os
import resource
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
        reply = [time.perf_counter() - start, loss, peak_bytes(machine.gpu)]
        print(json.dumps(reply), file=replies, flush=True)


def peak_bytes(gpu):
    """The most that the process has held, or on a GPU that its libraries have there."""
    if not gpu:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return sys.modules["jax"].local_devices()[0].memory_stats()["peak_bytes_in_use"]


if __name__ == "__main__":
    main(*sys.argv[1:])
