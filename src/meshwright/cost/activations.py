"""Activation memory: the residuals of the backward pass, once elementwise operations are fused.

A matmul needs its operands in memory. Anything else that the backward pass reads is derived
again from the residuals, where only elementwise operations lie between. Choices compare bytes per
element and never sizes, so a formula holds at every size.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from meshwright.cost.backward import Backward, reverse
from meshwright.cost.derivatives import Needs
from meshwright.cost.rules import Counter
from meshwright.ir.bodies import arguments, carried
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of


@dataclasses.dataclass(frozen=True, slots=True)
class Residual:
    """An array that lasts from the forward pass to the backward pass."""

    value: Value
    ops: tuple[Op, ...]
    """The graph's first operation that needs it, then that within its body, and so on."""
    copies: Any = 1
    """The product of the lengths of the loops around it."""

    @property
    def nbytes(self) -> Any:
        return self.value.nbytes * self.copies


def loss_residuals(loss: LossGraph) -> list[Residual]:
    """What a task's loss keeps for the gradient of its trained variables."""
    trained = [loss.variables[path] for path in loss.trained]
    return graph_residuals(loss.graph, trained, loss.leaves, [loss.loss])


def graph_residuals(
    graph: Graph,
    wrt: Iterable[Value],
    data: Iterable[Value],
    outputs: Iterable[Value] | None = None,
) -> list[Residual]:
    """What `graph` keeps to take gradients from `outputs` to the inputs in `wrt`.

    Only what depends on `data` or on random numbers counts: weights and their casts do not.
    """
    return residuals_of(reverse(graph, wrt, outputs), data, Counter())


def residuals_of(backward: Backward, data: Iterable[Value], count: Counter) -> list[Residual]:
    """`graph_residuals` for a pass that is already worked out."""
    active = _activations(backward.forward, data)
    needs = dict(backward.needs)
    found: list[Residual] = []
    for op in backward.steps:
        if not op.scopes:
            found += _inside(backward, op, active, needs, count)
    return [*_chosen(backward, needs, active), *found]


def _activations(ops: Iterable[Op], data: Iterable[Value]) -> set[Value]:
    found = set(data)
    for op in ops:
        if record_of(op).kind is Kind.DRAW or not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _inside(
    backward: Backward, op: Op, active: Collection[Value], needs: Needs, count: Counter
) -> Iterator[Residual]:
    """What the bodies of a loop or branch keep. What they only borrow is added to `needs`."""
    for inner in backward.steps[op].bodies:
        positions, carries = arguments(op, inner.graph), carried(op)
        data = [v for v, i in positions.items() if op.inputs[i] in active or i in carries]
        for item in residuals_of(inner, data, count):
            if item.value in positions and positions[item.value] not in carries:
                needs[op.inputs[positions[item.value]]] = True
            else:
                yield Residual(item.value, (op, *item.ops), item.copies * count.repeats(op))


def _chosen(backward: Backward, needs: Needs, active: Collection[Value]) -> Iterator[Residual]:
    """Keep each needed value, or what it can be derived from if that takes no more bytes."""
    chosen: dict[Value, Op | None] = {}
    viewed: dict[Value, Value] = {}
    for op in backward.forward:
        if record_of(op).kind is Kind.VIEW and len(op.inputs) == 1:
            viewed[op.outputs[0]] = viewed.get(op.inputs[0], op.inputs[0])
    readers = _first_readers(backward, viewed)
    wanted = {viewed.get(value, value) for value in needs}
    whole = {viewed.get(value, value) for value, in_memory in needs.items() if in_memory}
    # For each value, what else must be kept to derive it, in bytes for each of its elements.
    sources: dict[Value, dict[Value, int]] = {}

    def settle(value: Value, derived: dict[Value, int] | None) -> None:
        own = getattr(value.dtype, "itemsize", 0)
        # On a tie the earlier value wins, since other values may follow from it too.
        cheaper = derived is not None and value not in whole and sum(derived.values()) <= own
        sources[value] = derived if derived is not None and cheaper else {value: own}
        if value in wanted:
            for source in sources[value]:
                chosen.setdefault(source, readers.get(value))

    for value in backward.graph.inputs:
        if value in active:
            settle(value, None)
    for op in backward.forward:
        for value in op.outputs:
            if value not in active:
                continue
            fused = record_of(op).kind in (Kind.ELEMENTWISE, Kind.VIEW)
            derived = _derived(op, sources, chosen) if fused else None
            if value in viewed and derived is not None:
                sources[value] = derived
            else:
                settle(value, derived)
    for value, reader in chosen.items():
        yield Residual(value, () if reader is None else (reader,))


def _derived(
    op: Op, sources: dict[Value, dict[Value, int]], chosen: Collection[Value]
) -> dict[Value, int]:
    """What is missing to compute a fused operation. What it broadcasts weighs nothing."""
    found: dict[Value, int] = {}
    for value in op.inputs:
        same = op.name != "broadcast_in_dim" and (
            record_of(op).kind is Kind.VIEW or value.shape == op.outputs[0].shape
        )
        for source, weight in sources.get(value, {}).items():
            if source not in chosen:
                found[source] = max(found.get(source, 0), weight * same)
    return found


def _first_readers(backward: Backward, viewed: dict[Value, Value]) -> dict[Value, Op]:
    """For each value, the first operation that reads it, or else the one that makes it."""
    readers: dict[Value, Op] = {}
    for op, origin in reversed(list(backward.forward.items())):
        for value in op.outputs:
            readers.setdefault(value, origin)
        if record_of(op).kind is not Kind.VIEW:
            readers.update((viewed.get(value, value), origin) for value in op.inputs)
    return readers
