"""The out-of-memory error of planning: what the task needs, what takes it, and what would fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshwright.errors import Error
from meshwright.hardware.cluster import Cluster
from meshwright.planner.candidates import Candidates
from meshwright.planner.choices import Choice, spaces
from meshwright.planner.estimate.estimator import Estimator
from meshwright.planner.pins import DEGREES
from meshwright.planner.ranking import Ranking
from meshwright.planner.review import example_analysis
from meshwright.plans.estimate import label
from meshwright.text.figures import human_bytes

_MOST_DEVICES = 2**16
# The pins that change a run's numbers, or that the estimator was built around.
_KEPT = ("microbatches", "layouts")


class ShortageError(Error):
    """No plan fits in memory."""


def shortage(
    candidates: Candidates,
    estimator: Estimator,
    cluster: Cluster,
    pins: Mapping[str, Any],
    least: Choice,
    widest: int,
) -> Error:
    """`least` is the choice that needs the least memory."""
    estimate = estimator.estimate(candidates.step(least))
    fullest = max(estimate.memory, key=lambda stage: sum(stage.values()))
    kinds = sorted(fullest, key=lambda kind: -fullest[kind])
    names = {kind: kind if label(kind) == kind else f"{label(kind)} ({kind})" for kind in kinds}
    taken = ", ".join(f"{names[kind]} {human_bytes(fullest[kind])}" for kind in kinds)
    agreeing = " that agrees with the pins" if pins else ""
    room = cluster.memory if cluster.budgeted else cluster.usable
    reserved = f", of which {cluster.reserve:.0%} is kept in reserve, leaving {human_bytes(room)}"
    reserved *= room < cluster.memory
    lines = [
        f"No plan{agreeing} fits in memory on {_devices(cluster.devices)}. It needs at least "
        f"{_bytes(estimate.peak_bytes)} on each device, and each has {_bytes(cluster.memory)}"
        f"{reserved}.",
        f"That is with {_settings(least)}: {taken}.",
    ]
    if estimate.peak_bytes <= cluster.memory:
        lines.append("With reserve=0 it is planned, though it may then run out of memory.")
    advice = _Advice(candidates, estimator, cluster, room, widest)
    kept = {name: pins[name] for name in _KEPT if name in pins}
    analysis = example_analysis(estimator.load.task)
    if "microbatches" not in pins and (reason := analysis.keeps_whole):
        lines.append(f"The batch stays whole unless you pin microbatches, because {reason}.")
    if analysis.two_pass:
        lines.append(
            f"The end of the loss needs all rows at once, because {analysis.reason}. "
            "Task(exact=False) computes it for each micro-batch."
        )
    for fewer in (kept, {name: x for name, x in kept.items() if name == "layouts"}):
        if len(fewer) < len(pins) and (choice := advice.fitting(cluster.devices, fewer)):
            lines.append(f"With fewer pins it fits: {_settings(choice)}.")
            break
    free = {k: v for k, v in pins.items() if k not in (*DEGREES, "cuts", "chunks", "schedule")}
    if found := advice.smallest_cluster(free):
        which = "larger cluster" if pins else "cluster"
        lines.append(
            f"The smallest {which} that would do has {_devices(found.devices)}, with "
            f"{_settings(found)}."
        )
    else:
        lines.append(
            f"Not even {_MOST_DEVICES:,} such devices would do. Use devices with more memory, "
            "or make the largest weight or the rows smaller."
        )
    return ShortageError("\n".join(lines))


class _Advice:
    def __init__(
        self, pinned: Candidates, estimator: Estimator, cluster: Cluster, room: int, widest: int
    ) -> None:
        self._candidates = Candidates(pinned.load, pinned.target, pinned.pinned)
        self._estimator, self._room = estimator, room
        self._cluster, self._widest = cluster, widest

    def fitting(self, devices: int, pins: Mapping[str, Any]) -> Choice | None:
        """A choice that fits on so many devices."""
        ranking = Ranking(self._candidates, self._estimator, self._room)
        for space in spaces(self._estimator.load, pins, self._cluster, devices, self._widest):
            tensors = range(space.tensors.start, self._widest + 1)
            frugal = dataclasses.replace(space, tensors=tensors, frugal=True)
            if found := ranking.any_fits(frugal.choices()):
                return found.choice
        return None

    def smallest_cluster(self, pins: Mapping[str, Any]) -> Choice | None:
        """Double the devices until a plan fits, then try the sizes on the way there."""
        short = self._cluster.devices
        enough = 2 ** short.bit_length()
        while not (found := self.fitting(enough, pins)):
            if enough >= _MOST_DEVICES:
                return None
            short, enough = enough, 2 * enough
        # Clusters come in whole hosts of 8, and large ones in larger steps.
        step = 1 if enough <= 8 else max(8, enough // 32)
        sizes = range(short + step - short % step, enough, step)
        return next(filter(None, (self.fitting(size, pins) for size in sizes)), found)


def _settings(choice: Choice) -> str:
    names = [name for name in DEGREES if name != "context" or choice.context > 1]
    names += [*["expert"] * (choice.expert > 1), "microbatches", "shard", "remat"]
    names += [
        name for name in ("regather", "shard_group", "sequence_parallel") if getattr(choice, name)
    ]
    names += [] if choice.fuse else ["fuse"]
    return ", ".join(f"{name}={getattr(choice, name)!r}" for name in names)


def _bytes(count: int) -> str:
    return f"{count:,} bytes" + (f" ({human_bytes(count)})" if count >= 2**20 else "")


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count > 1)}"
