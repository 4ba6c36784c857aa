"""Time the reference job under each contender, in turns, and print ratios of the medians."""

import argparse
import contextlib
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import CONTENDERS, LONG, PEAK
from benchmarks.machine import Machine
from benchmarks.team import Team

_WARM_UP_STEPS = 2
# The ResNet magnifies rounding: one plain loop and the same with its rows reversed differ by 3e-6
# in the first four steps, and by 2e-4 within ten.
_COMPARED_STEPS = {"resnet": 4}
# The long job learns its one batch by heart. In bfloat16 its two peers differ from each other by
# 1e-3 in the first four steps, and by 5e-2 at the tenth.
_COMPARED_IN_16_BITS = _COMPARED_STEPS | {"long": 4}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONTENDER", help=", ".join(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=8, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a turn")
    parser.add_argument(
        "--pins", type=json.loads, default={}, help="more pins for Meshwright's plans, as JSON"
    )
    parser.add_argument("--processes", type=int, choices=(1, 2), help="default: 2, or 1 on one GPU")
    parser.add_argument(
        "--dtype", choices=report.LOSS_TOLERANCES, help="default: float32, or bfloat16 on a GPU"
    )
    parser.add_argument("--rows", type=int, help="of the reference job; default: 16, 512 on a GPU")
    parser.add_argument("--save", type=Path, help="write every timing and loss to this JSON file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CONTENDERS]:
        parser.error(f"unknown contender {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    if arguments.rows is not None and (arguments.rows < 1 or arguments.rows % 8):
        parser.error("--rows must be a multiple of 8, which every contender can divide")
    return arguments


def measure(names, machine, rounds, steps, pins):
    """Seconds, losses and peak bytes by contender."""
    seconds = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        teams = []
        for name in names:
            print(f"Starting {name}", file=sys.stderr)
            contender = CONTENDERS[name]
            settings = contender.settings | (pins if contender.module == "ours" else {})
            own = dataclasses.replace(machine, processes=1) if name in LONG else machine
            teams.append(stack.enter_context(Team(name, own, settings)))
            teams[-1].ask(_WARM_UP_STEPS)
            if not machine.gpu:  # Beside a GPU, the cores are free for all to compile at once.
                teams[-1].wait()
        for team in teams:
            team.wait()
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            # Every other round runs backwards, so that a drift in the machine favours nobody.
            for team in reversed(teams) if number % 2 else teams:
                seconds[team.name] += [team.step() for _ in range(steps)]
    losses = {team.name: team.losses for team in teams if team.name != PEAK}
    return seconds, losses, {team.name: team.peak_bytes for team in teams}


def main():
    arguments = parse()
    given = {name: getattr(arguments, name) for name in ("processes", "dtype", "rows")}
    machine = dataclasses.replace(Machine.found(), **{k: v for k, v in given.items() if v})
    possible = [name for name, each in CONTENDERS.items() if each.processes <= machine.processes]
    if left_out := [name for name in arguments.names if name not in possible]:
        sys.exit(f"{left_out[0]} needs two processes, each with a device. Leave it out.")
    usual = [name for name in possible if name not in LONG]
    names = list(dict.fromkeys([PEAK, *(arguments.names or usual)]))
    rounds, steps = arguments.rounds, arguments.steps
    seconds, losses, peaks = measure(names, machine, rounds, steps, arguments.pins)
    if arguments.save:
        arguments.save.write_text(json.dumps({"seconds": seconds, "losses": losses}))
    print(f"On {machine}\n{report.table(seconds, peaks, machine.rows)}")
    for job in dict.fromkeys(CONTENDERS[name].job for name in losses):
        limits = _COMPARED_STEPS if machine.dtype == "float32" else _COMPARED_IN_16_BITS
        steps = slice(limits.get(job))
        shared = {name: x[steps] for name, x in losses.items() if CONTENDERS[name].job == job}
        compare(shared, report.LOSS_TOLERANCES[machine.dtype])


def compare(losses, tolerance):
    """Stop unless these contenders, which share a job, had the same losses."""
    if len(losses) > 1:
        first, differences = next(iter(losses)), report.loss_differences(losses)
        worst = max(differences, key=differences.get)
        print(f"Losses differ from {first}'s by at most {differences[worst]:.1e} ({worst}).")
        if differences[worst] > tolerance:
            sys.exit("The contenders did not do the same job, so their times cannot be compared.")


if __name__ == "__main__":
    main()
