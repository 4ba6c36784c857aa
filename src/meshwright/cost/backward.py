"""Reverse-mode autodiff on paper: what a backward pass differentiates, reads and recomputes."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import jax.ad_checkpoint

from meshwright.cost.derivatives import Derivative, Needs, derivative, is_compound
from meshwright.cost.rules import Counter
from meshwright.ir import bodies
from meshwright.ir.bodies import arguments, carried, carries, differentiated
from meshwright.ir.graph import Graph, Op, Scope, Value
from meshwright.ir.ops.flops import Work
from meshwright.ir.ops.table import record_of
from meshwright.ir.remat import POLICIES


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The part of a backward pass that belongs to one forward operation."""

    op: Op
    reached: tuple[int, ...]
    """The inputs that get a gradient."""
    derivative: Derivative | None = None
    bodies: tuple["Backward", ...] = ()
    sums: tuple[Value, ...] = ()
    """The inputs whose gradient is added to one that a later use gave."""

    @property
    def missing(self) -> bool:
        """Whether JAX could not trace the derivative."""
        return self.derivative is None and not self.bodies and not record_of(self.op).saves

    def work(self, count: Counter) -> Work:
        """The work of this step, without that of its `bodies`."""
        added = Work(0, sum(count.size(value.shape) for value in self.sums))
        if loop := carried(self.op):
            # Each step adds to the gradients of what all steps read.
            shared = (self.op.inputs[i] for i in self.reached if i < loop.start)
            added += Work(0, sum(count.size(v.shape) for v in shared)) * count.repeats(self.op)
        if record_of(self.op).saves:  # A matmul like it for the gradient of either side.
            return added + count.op(self.op) * min(len(self.reached), 2)
        return added if self.derivative is None else added + self.derivative.work(self.op, count)


@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    graph: Graph
    steps: Mapping[Op, Step]
    reached: frozenset[Value]
    """The values that get a gradient."""
    forward: Mapping[Op, Op]
    """The forward pass with custom derivatives written out, each mapped to the graph's own op."""
    needs: Needs
    """What must last from the forward pass, once recomputation is allowed for."""
    recomputed: tuple[Op, ...]
    """The keys of `forward` that run again, once for each time."""


def reverse(graph: Graph, wrt: Iterable[Value], outputs: Iterable[Value] | None = None) -> Backward:
    """The pass that takes gradients from `outputs`, by default all, to the inputs in `wrt`."""
    varied = bodies.varied(graph, wrt)
    reached = varied.intersection(graph.outputs if outputs is None else outputs)
    steps: dict[Op, Step] = {}
    for op in reversed(graph.ops):
        if reached.isdisjoint(op.outputs):
            continue
        step = _step(op, varied, reached)
        sums = list(step.sums)
        for value in (op.inputs[i] for i in step.reached):
            sums += [value] if value in reached else []
            reached.add(value)
        steps[op] = dataclasses.replace(step, sums=tuple(sums)) if sums else step
    forward: dict[Op, Op] = {}
    reads: dict[Op, Needs] = {}
    for op in graph.ops:
        ops, needs = _reads(steps[op]) if op in steps else ([op], {})
        forward.update(dict.fromkeys(ops, op))
        reads[ops[-1]] = needs
    recomputed: list[Op] = []
    needs = _outlasting(list(forward), reads, 0, recomputed)
    return Backward(graph, steps, frozenset(reached), forward, needs, tuple(recomputed))


def _step(op: Op, varied: Collection[Value], reached: Collection[Value]) -> Step:
    wrt = tuple(i for i, value in enumerate(op.inputs) if value in varied)
    if record_of(op).saves:
        return Step(op, wrt)
    if not differentiated(op):
        found = derivative(op, wrt)
        return Step(op, wrt if found is None else found.reached, found)
    passes = tuple(_reverse_inside(op, body, varied, reached) for body in differentiated(op))
    inside = {i for p in passes for v, i in arguments(op, p.graph).items() if v in p.reached}
    return Step(op, tuple(i for i in wrt if i in inside), bodies=passes)


def _reverse_inside(
    op: Op, body: Graph, varied: Collection[Value], reached: Collection[Value]
) -> Backward:
    wrt = [value for value in body.inputs if value in varied]
    outputs = {
        inner for outer, inner in zip(op.outputs, body.outputs, strict=True) if outer in reached
    }
    while True:
        found = reverse(body, wrt, outputs)
        fed = {end for start, end in carries(op, body) if start in found.reached}
        if fed <= outputs:
            return found
        outputs |= fed


def _reads(step: Step) -> tuple[list[Op], Needs]:
    """The operations that a step's forward part runs, and what its backward part reads."""
    op = step.op
    if saves := record_of(op).saves:
        return [op], dict.fromkeys(saves(op, step.reached), True)
    if step.derivative is not None:
        if is_compound(op) and op.outputs:
            return step.derivative.written_out(op)
        return [op], step.derivative.needs(op)
    if step.bodies and not op.scopes:
        return [op], {}  # The bodies keep what they need.
    return [op], dict.fromkeys((*op.inputs, *op.outputs) if step.bodies else op.inputs, False)


def _outlasting(
    ops: Sequence[Op], reads: Mapping[Op, Needs], depth: int, recomputed: list[Op]
) -> Needs:
    """The residuals of these operations. Those that run again instead are added to `recomputed`."""
    needs: Needs = {}
    for scopes, members in itertools.groupby(ops, lambda op: op.scopes[depth : depth + 1]):
        group = list(members)
        if scopes:
            inside = _outlasting(group, reads, depth + 1, recomputed)
            found = [_before(group, scopes[0], inside, recomputed)]
        else:
            found = [reads.get(op, {}) for op in group]
        for value, whole in itertools.chain.from_iterable(each.items() for each in found):
            needs[value] = whole or needs.get(value, False)
    return needs


def _before(ops: Sequence[Op], scope: Scope, needs: Needs, recomputed: list[Op]) -> Needs:
    """Follow what a scope needs back to its inputs, and to the values that its policy saves."""
    needs = dict(needs)
    for op in reversed(ops):
        if any(value in needs for value in op.outputs) and not _saves(scope, op):
            recomputed.append(op)
            for value in op.outputs:
                needs.pop(value, None)
            needs.update(dict.fromkeys(op.inputs, True))
    return needs


def _saves(scope: Scope, op: Op) -> bool:
    if scope.policy is None or op.primitive is None:
        return op.name == "attention" and scope.policy is POLICIES["selective"]
    shapes = [jax.core.ShapedArray(value.shape, value.dtype) for value in op.inputs]
    verdict = scope.policy(op.primitive, *shapes, **op.params)
    # A policy may also answer that a value is offloaded, which takes it off the device.
    return verdict is True or verdict is jax.ad_checkpoint.Saveable
