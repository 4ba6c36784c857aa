"""The residuals of the backward pass: one rule for `mw.analyze`, the estimate and the engines.

JAX's derivatives save every intermediate of an activation function or a normalisation. We keep only
what those can be derived from, where only elementwise operations lie between. Within one program
XLA does the same, but for a matmul's operands. Where the passes are programs *apart*, we choose.
Choices compare bytes per element and never sizes, so a formula holds at every size.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from meshwright.cost.backward import Backward, reverse
from meshwright.cost.derivatives import Needs
from meshwright.cost.rules import Counter
from meshwright.frontends.base import is_inexact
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


def residuals_of(
    backward: Backward, data: Iterable[Value], count: Counter, apart: bool = False
) -> list[Residual]:
    """`graph_residuals` for a pass that is already worked out."""
    active = _activations(backward.forward, data)
    needs = dict(backward.needs)
    found: list[Residual] = []
    for op in backward.steps:
        if not op.scopes:
            found += _inside(backward, op, active, needs, count, apart)
    chosen = choose_residuals(backward.graph.inputs, backward.forward, needs, active, apart)
    readers = _first_readers(backward)
    own = (Residual(v, (readers[by],) if by in readers else ()) for v, by in chosen.items())
    return [*own, *found]


def _activations(ops: Iterable[Op], data: Iterable[Value]) -> set[Value]:
    found = set(data)
    for op in ops:
        if record_of(op).kind is Kind.DRAW or not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _inside(
    backward: Backward, op: Op, active: Collection[Value], needs: Needs, count: Counter, apart: bool
) -> Iterator[Residual]:
    """What the bodies of a loop or branch keep. What they only borrow is added to `needs`."""
    for inner in backward.steps[op].bodies:
        positions, carries = arguments(op, inner.graph), carried(op)
        data = [v for v, i in positions.items() if op.inputs[i] in active or i in carries]
        for item in residuals_of(inner, data, count, apart):
            if item.value in positions and positions[item.value] not in carries:
                needs[op.inputs[positions[item.value]]] = True
            else:
                yield Residual(item.value, (op, *item.ops), item.copies * count.repeats(op))


def choose_residuals(
    inputs: Iterable[Value],
    ops: Collection[Op],
    needs: Needs,
    active: Collection[Value],
    apart: bool,
) -> dict[Value, Value]:
    """Keep each needed value, or what it can be derived from if that takes no more bytes.

    Only `active` values cost anything. Each that is kept maps to the first that needed it.
    """
    chosen: dict[Value, Value] = {}
    viewed = _viewed(op for op in ops if _derivable(op, apart))
    wanted = {viewed.get(value, value) for value in needs}
    whole = {viewed.get(v, v) for v, in_memory in needs.items() if in_memory and not apart}
    # For each value, what else must be kept to derive it, in bytes for each of its elements.
    sources: dict[Value, dict[Value, int]] = {}

    def settle(value: Value, derived: dict[Value, int] | None, adds_on: bool = False) -> None:
        own = getattr(value.dtype, "itemsize", 0)
        # On a tie the earlier value wins, since other values may follow from it too. But a sum
        # onto what is kept, as in a residual stream, would be derived through all layers before.
        cheaper = derived is not None and sum(derived.values()) <= own - adds_on
        sources[value] = (
            derived if derived is not None and cheaper and value not in whole else {value: own}
        )
        for source in sources[value] if value in wanted else ():
            chosen.setdefault(source, value)

    for value in inputs:
        if value in active:
            settle(value, None)
    for op in ops:
        for value in op.outputs:
            if value not in active:
                continue
            derived = _derived(op, sources, chosen) if _derivable(op, apart) else None
            if value in viewed and derived is not None:
                sources[value] = derived
            else:
                adds_on = apart and op.name == "add" and any(v in chosen for v in op.inputs)
                settle(value, derived, adds_on)
    return chosen


def _derivable(op: Op, apart: bool) -> bool:
    """Another program may round a value differently, so nothing may magnify that."""
    record = record_of(op)
    safe = record.rederive == "exact" or (record.rederive and all(map(is_inexact, op.outputs)))
    return record.kind in (Kind.ELEMENTWISE, Kind.VIEW) and bool(safe or not apart)


def _viewed(ops: Iterable[Op]) -> dict[Value, Value]:
    """The original of each view."""
    viewed: dict[Value, Value] = {}
    for op in ops:
        if record_of(op).kind is Kind.VIEW and len(op.inputs) == 1:
            viewed[op.outputs[0]] = viewed.get(op.inputs[0], op.inputs[0])
    return viewed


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


def _first_readers(backward: Backward) -> dict[Value, Op]:
    """For each value, the first operation that reads it, or else the one that makes it."""
    readers: dict[Value, Op] = {}
    viewed = _viewed(backward.forward)
    for op, origin in reversed(list(backward.forward.items())):
        for value in op.outputs:
            readers.setdefault(value, origin)
        if record_of(op).kind is not Kind.VIEW:
            readers.update((viewed.get(value, value), origin) for value in op.inputs)
    return readers
