"""Which variables belong to experts, and whether a number of devices can share those out."""

import collections
import math
from collections.abc import Iterator, Mapping

from meshwright.errors import Error
from meshwright.ir import bodies
from meshwright.ir.experts import EXPERTS, expert_count, stacks_of_experts
from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.table import dims_of
from meshwright.task import TracedTask, per_task

ALONE = -1
"""In place of a dim, for a weight that belongs to one expert."""


@per_task
def mixtures(task: TracedTask) -> list[Op]:
    """The operations of the example's loss that route tokens."""
    graph = task.under(fuse=True).loss_graph(task.example, True).graph
    return [op for op in graph.walk() if op.name == EXPERTS]


def expert_degrees(task: TracedTask) -> list[int]:
    """The numbers of devices that divide the experts of every mixture."""
    count = math.gcd(*map(expert_count, mixtures(task))) or 1
    return [n for n in range(1, count + 1) if count % n == 0]


def require_experts(task: TracedTask, degree: int) -> None:
    if degree in (degrees := expert_degrees(task)):
        return
    if counts := sorted({expert_count(op) for op in mixtures(task)}):
        raise Error(
            f"expert={degree} does not divide the {' and '.join(map(str, counts))} experts of a "
            f"layer. Use one of {', '.join(map(str, degrees))}."
        )
    misses = task.under(fuse=True).loss_graph(task.example, True).unrouted
    why = "no top-k routing was found in the loss"
    if misses:
        why = f"the loss's mixture cannot be routed, because {misses[0]}"
    raise Error(
        f"expert={degree} shares out a mixture's experts, and {why}.\n"
        "Use expert=1. To split the weights anyway, use shard='weights' or tensor."
    )


def scores_experts(task: TracedTask, matmul: Op) -> bool:
    """Whether it has the shape of a router, whose softmax is too small to be worth a kernel."""
    return any(
        expert_count(op) in matmul.outputs[0].shape[-1:]
        and matmul.outputs[0].size <= op.inputs[0].size
        for op in mixtures(task)
    )


def expert_notes(task: TracedTask) -> list[str]:
    """What is routed, and what is not and why."""
    counts = collections.Counter(expert_count(op) for op in mixtures(task))
    notes = [
        f"Routed {n} mixture{'s' * (n > 1)} of {experts} experts: each runs only on its tokens."
        for experts, n in counts.items()
    ]
    misses = task.loss_graph(task.example, True).unrouted
    return notes + [f"Not routed: a mixture runs as written, because {why}." for why in misses]


@per_task
def expert_dims(task: TracedTask) -> dict[str, int]:
    """For each variable of the experts, the dim that stacks them, or `ALONE`."""
    if not mixtures(task):
        return {}
    loss = task.under(fuse=True).loss_graph(task.example, True)
    ops = list(bodies.forward_ops(loss.graph))
    producers = {value: op for op in ops for value in op.outputs}
    outer = {
        value: op.inputs[i]
        for op in ops
        for body in (bodies.results(op) if op.bodies else ())
        for value, i in bodies.arguments(op, body).items()
        if i not in bodies.carried(op)
    }
    paths = {value: path for path, value in loss.variables.items() if path in loss.parameters}
    stacks = (op.inputs[i] for op in mixtures(task) for i in stacks_of_experts(op))
    found = (pair for stack in stacks for pair in _sources(stack, 0, producers, outer))
    return {paths[value]: dim for value, dim in found if value in paths}


def _sources(
    value: Value, dim: int, producers: Mapping[Value, Op], outer: Mapping[Value, Value]
) -> Iterator[tuple[Value, int]]:
    """Follow a dim back through casts, transposes, scaling and a scan over layers."""
    yield value, dim
    if (source := outer.get(value)) is not None:
        shift = source.ndim - value.ndim
        yield from _sources(source, dim if dim == ALONE else dim + shift, producers, outer)
    elif (op := producers.get(value)) and not op.bodies and (rule := dims_of(op)):
        label = None if dim == ALONE else rule.outputs[op.outputs.index(value)][dim]
        for source, labels in zip(op.inputs, rule.inputs, strict=True):
            if label is not None and label in labels:
                yield from _sources(source, labels.index(label), producers, outer)
            elif label is None and (op.name in ("stack", "concatenate") or dim == ALONE):
                yield from _sources(source, ALONE, producers, outer)
