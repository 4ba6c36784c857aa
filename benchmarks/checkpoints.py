"""The host memory and time of a save, beside the bytes that it writes.

    python -m benchmarks.checkpoints [FOLDER] [--megabytes N] [--arrays N]

FOLDER may be an address in a bucket. The default is a temporary folder.
"""

import argparse
import ctypes
import sys
import tempfile
import threading
import time

import jax
import numpy as np
import optax
import psutil

import meshwright as mw

MOST_COPIES, DEVICES = 1.25, 4


def trainer(megabytes, arrays):
    shape = (1024, megabytes * 2**20 // (4 * 1024 * arrays))

    def init(key):
        return [jax.random.uniform(each, shape) for each in jax.random.split(key, arrays)]

    def loss(model, x):
        return sum((x @ w).mean() for w in model)

    task = mw.Task(init, loss, optax.sgd(0.1), np.ones((DEVICES, 1024), "float32"))
    return mw.Trainer(task, mw.Plan(data=DEVICES, shard="weights"))


def measured(action):
    """The seconds that `action` takes, and the most that the process grows meanwhile."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    action()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return seconds, max(sizes) - sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--arrays", type=int, default=32)
    arguments = parser.parse_args()
    mw.initialize(cpu_devices=DEVICES)
    with tempfile.TemporaryDirectory() as scratch:
        trainer(1, 1).save(f"{scratch}/imports")
        large = trainer(arguments.megabytes, arguments.arrays)
        jax.block_until_ready(dict(large.variables))
        # The allocator keeps what `init` freed, and a save must not hide in that.
        ctypes.CDLL(None).malloc_trim(0)
        folder = arguments.folder or f"{scratch}/run"
        seconds, grown = measured(lambda: large.save(folder))
        restoring, _ = measured(lambda: large.restore(folder))
    copies = grown / (arguments.megabytes * 2**20)
    print(
        f"A save holds {copies:.2f} copies and takes {seconds:.1f} s. A restore: {restoring:.1f} s."
    )
    if copies > MOST_COPIES:
        sys.exit(f"Missed the target of {MOST_COPIES} copies.")


if __name__ == "__main__":
    main()
