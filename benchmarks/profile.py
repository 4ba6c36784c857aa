"""Where a step of the reference job goes: `meshwright launch -n 2 -m benchmarks.profile [PINS]`.

PINS is JSON, by default `{"data": 2}`. It reads XLA's trace of each CPU process, which has one
core. An operation counts with its median time.
"""

import collections
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import meshwright as mw
from benchmarks import job
from benchmarks.contenders import ours

STEPS = 9
_SPARE_BYTES = 3 << 29
# The first that is among the operations that an instruction runs gives its kind.
KINDS = {
    "matmuls and convolutions": {"dot", "convolution"},
    "collectives, with the wait for the other": {"all-to-all", "all-gather", "all-reduce"},
    "reductions": {"reduce", "reduce-window"},
    "elementwise": {"add", "subtract", "multiply", "divide", "select"},
}
_OTHER, _ENCLOSING = "copies and transposes", {"while", "call", "conditional"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = .*? ([\w-]+)\((?:.*calls=%([^\s,]+))?", re.M)


def kinds_in(text):
    """The kind of each instruction of a compiled program, but for loops and calls."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    found = {}
    for name, opcode, called in _INSTRUCTION.findall(text):
        runs = {opcode, *(inner for _, inner, _ in _INSTRUCTION.findall(bodies.get(called, "")))}
        if opcode not in _ENCLOSING:
            found[name] = next((kind for kind, codes in KINDS.items() if runs & codes), _OTHER)
    return found


def seconds_by_kind(folder):
    """For one step, from the trace and the programs that were written into `folder`."""
    programs = {
        int(re.search(r"\d+", path.name)[0]): kinds_in(path.read_text())
        for path in folder.glob("*after_optimizations.txt")
    }
    times = collections.defaultdict(list)
    trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        program = dict(event.stats).get("program_id")
        if event.name in programs.get(program, ()):
            times[program, event.name].append(event.duration_ns / 1e9)
    total = dict.fromkeys([*KINDS, _OTHER], 0.0)
    for (program, name), each in times.items():
        total[programs[program][name]] += statistics.median(each) * len(each) / STEPS
    return total


def step_seconds(trainer):
    batch, start = job.batch(trainer.steps), time.perf_counter()
    float(trainer.step(batch).loss)
    return time.perf_counter() - start


def main(folder, pins='{"data": 2}'):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={folder}"
    # A matmul that XLA hands to a second thread is missing from the trace.
    os.environ["PJRT_NPROC"] = "1"
    mw.initialize(cpu_devices=1)
    task = ours.task()
    trainer = mw.Trainer(task, mw.plan(task, **json.loads(pins)))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    for _ in range(2):
        step_seconds(trainer)
    # The tracer's records fragment the heap, and operations would pay for the new pages.
    np.ones(_SPARE_BYTES, np.uint8)
    with jax.profiler.trace(folder, profiler_options=options):
        step = statistics.median(step_seconds(trainer) for _ in range(STEPS))
    times = seconds_by_kind(Path(folder))
    times["in no operation"] = step - sum(times.values())
    lines = [f"  {kind:42} {x * 1e3:5.0f} ms {x / step:4.0%}" for kind, x in times.items()]
    print(f"Process {jax.process_index()}: {step * 1e3:.0f} ms a step", *lines, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, *sys.argv[1:])
