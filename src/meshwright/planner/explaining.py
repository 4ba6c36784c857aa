"""Saying what an estimate is made of, and why one plan lost to another."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np

from meshwright.hardware.cluster import Cluster
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.lowering.step import Step
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY
from meshwright.planner.choices import SIMPLER
from meshwright.planner.estimate.estimator import Estimator
from meshwright.planner.estimate.footprint import row_share
from meshwright.planner.estimate.kernels import Work
from meshwright.planner.ranking import Ranked
from meshwright.plans.estimate import Estimate, label
from meshwright.sharding.axes import CONTEXT, EXPERT, ROWS, STATE, TENSOR
from meshwright.text.figures import human_seconds

_MOST_PARTS, _LEAST_SHARE = 4, 0.03
# A fused kernel is named by the first of these that it has an operation of.
_KERNELS = {
    "normalisation": {"rsqrt", "sqrt"},
    "activation function": {"logistic", "tanh", "erf", "erfc"},
    "softmax": {"exp", "exp2"},
    "pooling": {"reduce_window_max", "reduce_window_sum"},
}
_WITHIN = {ATTENTION: "attention's softmax", CROSS_ENTROPY: "the loss's softmax"}
_KINDS = {Kind.DRAW: "random numbers", Kind.LOOKUP: "lookup", Kind.REDUCTION: "reduction"}


def explained(estimate: Estimate, step: Step, estimator: Estimator, cluster: Cluster) -> Estimate:
    """With the largest parts of its two catch-all entries, and the links of each axis."""
    fullest = int(np.argmax([sum(stage.values()) for stage in estimate.memory]))
    others = _other_operations(step, estimator)
    scale = estimate.time["other operations"] / (sum(others.values()) or 1)
    parts = {
        "working": _largest(estimator.footprint.working(step, fullest)),
        "other operations": _largest({name: x * scale for name, x in others.items()}),
    }
    return dataclasses.replace(estimate, parts=parts, links=_links(step, cluster))


def _largest(parts: Mapping[str, float]) -> dict[str, float]:
    least = _LEAST_SHARE * sum(parts.values())
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    return {name: amount for name, amount in ranked[:_MOST_PARTS] if amount > least}


def _other_operations(step: Step, estimator: Estimator) -> Mapping[str, float]:
    """The seconds of the kernels that are no matmuls, by what they do and where that is written."""
    load, part = estimator.load, estimator.footprint.share(step)
    seconds, is_matmul = estimator.kernel_seconds(part, "none", row_share(step))
    runs, found = load.runs("none"), collections.defaultdict[str, float](float)
    for row in np.flatnonzero(~is_matmul):
        members = runs.terms.indices[runs.terms.indptr[row] : runs.terms.indptr[row + 1]]
        name = _kernel_name([load.works[at % len(load.works)] for at in members])
        found[name] += float(seconds[row] * runs.times[row])
    return found


def _kernel_name(works: Sequence[Work]) -> str:
    work = max(works, key=lambda work: work.elements + work.draws)
    name = _KINDS.get(record_of(work.op).kind, "elementwise")
    for kind, names in _KERNELS.items():
        if telling := [x for x in works if _has(x, names)]:
            name, work = kind, telling[0]
            break
    if work.within is not None:
        return _WITHIN.get(work.within.name, name)
    place = PurePath(work.op.line)
    # What we traced again, such as an expert's body, has lost the user's lines.
    ours = place.parent.match("meshwright/ir") or not place.name
    return name if ours else f"{name} at {place.name}"


def _has(work: Work, names: set[str]) -> bool:
    inner = (op.name for body in work.op.bodies for op in body.walk())
    return work.op.name in names or not names.isdisjoint(inner)


def _links(step: Step, cluster: Cluster) -> dict[str, str]:
    plan, axes = step.plan, step.sharding.axes
    spans = {"stages": plan.devices if plan.stages > 1 else 1, "data": ROWS.span(axes)}
    if plan.shard_group and plan.shard != "none":
        spans["shard_group"] = STATE.span(axes)
    roles = {"context": CONTEXT, "expert": EXPERT, "tensor": TENSOR}
    spans |= {name: role.span(axes) for name, role in roles.items()}
    unit = "slice" if cluster.platform == "tpu" else "host"
    return {
        name: f"across {unit}s" if cluster.crosses(span) else f"within a {unit}"
        for name, span in spans.items()
        if span > 1
    }


def why_it_lost(loser: Ranked, winner: Ranked) -> str:
    """A sentence for an alternative's first note."""
    own, best = loser.estimate, winner.estimate
    more = own.step_seconds / best.step_seconds - 1
    if more < 0.005:
        speed = "about as fast" if more > -0.005 else f"only {-more:.0%} faster"
        pairs = zip(SIMPLER, winner.choice.complexity, loser.choice.complexity, strict=True)
        simpler = next((f", with {words}" for words, a, b in pairs if a < b), "")
        return f"It is {speed} by the estimate, and the chosen plan is simpler{simpler}."
    excess = {cause: own.time[cause] - best.time[cause] for cause in own.time}
    first, second = sorted(excess, key=lambda cause: -excess[cause])[:2]
    causes = [
        f"{human_seconds(own.time[cause])} for '{label(cause)}' against "
        f"{human_seconds(best.time[cause]) if best.time[cause] else 'none'}"
        for cause in [first, second][: 1 + (excess[second] > excess[first] / 2)]
    ]
    return f"Its step takes {more:.0%} longer: {', and '.join(causes)}."
