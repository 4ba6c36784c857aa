"""One-hot dispatch with a capacity, as in GShard: tokens fill slots, and experts run on the slots.

If each slot holds at most one token, and a token reads only its own slots, then which slot it has
does not matter. Only whether it has one does, so the arrays of tokens by slots are never made.
"""

import itertools
from typing import Any

import jax
import numpy as np

from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.patterns.experts.assembly import Laid, Mixture
from meshwright.patterns.experts.core import Node, Walk, input_layouts, one_token, with_leading
from meshwright.patterns.experts.dense import require_private, stacks_along, summed_labels
from meshwright.patterns.experts.gates import Liveness, choices
from meshwright.patterns.experts.probes import holds_for_any_scores
from meshwright.patterns.experts.slots import Slots
from meshwright.patterns.experts.surroundings import Surroundings, UnroutedError, Written
from meshwright.patterns.factors import Factor, Layout, flat

_SAMPLES = 8


def dispatched(around: Surroundings, op: Op) -> list[Op] | None:
    """The operations that replace `op`, if it combines the slots' results for each token."""
    summed = summed_labels(op) if op.name == "dot_general" else {}
    if len(summed) != 2 or around.is_layer(op):
        return None
    for side, (first, second) in itertools.product((0, 1), itertools.permutations(summed)):
        if op.inputs[side] not in around.routers:
            continue
        expert, slot = Factor(summed[first], whole=True), Factor(summed[second], whole=True)
        layout = tuple((Factor(n, whole=n > 1),) * (n > 1) for n in op.outputs[0].shape)
        layouts, _ = input_layouts(op, op.outputs[0], layout, {first: (expert,), second: (slot,)})

        def fills(op: Op) -> bool:
            routed = any(value in around.routers for value in op.inputs)
            return op.name == "dot_general" and routed and not around.is_layer(op)

        walk = Walk(around, (expert, slot), stacks_along(around, expert), fills, flat(layout))
        root = walk.node(op.inputs[1 - side], layouts[1 - side])
        entries = [x for x in root.operands if slot in flat(x.layout)]
        if root.core and any((y := around.producers.get(x.value)) and fills(y) for x in entries):
            combine = Laid(op.inputs[side], layouts[side])
            return _Dispatch(around, op, expert, slot, combine).ops(root, layout)
    return None


class _Dispatch:
    def __init__(
        self, around: Surroundings, op: Op, expert: Factor, slot: Factor, combine: Laid
    ) -> None:
        self._around, self._expert, self._slot, self._combine = around, expert, slot, combine
        self._written = Written(op)
        self._tokens = tuple(dim for dim in combine.layout if dim and dim[0] not in (expert, slot))

    def ops(self, root: Node, layout: Layout) -> list[Op]:
        around, written, combine = self._around, self._written, self._combine
        require_private(around, root, written.like)
        slots = {self._expert, self._slot, *flat(self._tokens)}
        operands = [self._operand(node, slots) for node in root.operands]
        gates = Laid(self._at(written, combine, None), self._without_slots(combine.layout))
        # The gates are new, so they are read in a graph that has them.
        graph = Graph(around.graph.inputs, (*around.graph.ops, *written.ops), ())
        varied = bodies.varied(graph, around.varied)
        live = Liveness(Surroundings(graph, graph.reached(around.batch), varied, []), written)
        if (found := live.of(gates.value)) is None:
            raise UnroutedError("its gates, or their derivatives, are not zero for other experts")
        expert, dtype = one_token(root, slots), written.like.outputs[0].dtype

        def weighted(gate: jax.Array, *args: jax.Array) -> Any:
            return expert(*args).astype(dtype) * gate.astype(dtype)

        count = choices(around, combine.value, self._expert.size)
        mixture = Mixture(self._tokens, (self._expert,), [gates, *operands], weighted, count)
        active = mixture.active(written, gates._replace(value=found))
        return mixture.ops(written, active, Laid(written.like.outputs[0], layout))

    def _without_slots(self, layout: Layout) -> Layout:
        return tuple(() if dim == (self._slot,) else dim for dim in layout)

    def _operand(self, node: Node, slots: set[Factor]) -> Laid:
        """What fills the slots, for each token."""
        if slots.intersection(flat(node.layout)) <= {self._expert}:
            return Laid(node.value, node.layout)
        op = self._around.producers.get(node.value)
        if op is None or op.name != "dot_general":
            raise UnroutedError("its experts read something for each slot, such as a dropout mask")
        layouts, _ = input_layouts(op, node.value, node.layout)
        side = int(self._slot in flat(layouts[1]))
        # The factors that it sums over are the tokens, in order.
        tokens, names = iter(self._tokens), {}
        for dim in (x for x in layouts[side] if x and x[0] not in (self._expert, self._slot)):
            names[dim] = next((x for x in tokens if x[0].size == dim[0].size), None)
        if None in names.values() or any(
            dim[0] in slots and dim != to for dim, to in names.items()
        ):
            raise UnroutedError("it fills its slots with other tokens than those that read them")
        dispatch, given = (
            Laid(op.inputs[i], tuple(names.get(dim) or dim for dim in layouts[i]))
            for i in (side, 1 - side)
        )
        groups = {dim for dim in names if dim[0] in slots}
        if dispatch.value in self._around.varied or not self._is_one_to_one(dispatch, groups):
            raise UnroutedError("a slot may hold several tokens, or a weighted one")
        (value,) = self._written.call(lambda x: [x.astype(node.value.dtype)], given.value)
        return given._replace(value=value)

    def _is_one_to_one(self, dispatch: Laid, groups: set[tuple[Factor, ...]]) -> bool:
        """Tried on some of the slots: the first, where a mistake shows, and some later ones."""
        last, written = self._slot.size - 1, Written(self._written.like)
        samples = np.union1d(np.arange(_SAMPLES // 2), np.linspace(0, last, _SAMPLES // 2).round())
        samples = samples[samples <= last]
        sampled = Factor(len(samples))
        own = [dim for dim in self._tokens if dim in dispatch.layout]
        lead = (*self._tokens, (self._expert,), (sampled,))

        def spread(laid: Laid, slots: np.ndarray | None) -> Value:
            slot = () if slots is None else (sampled,)
            layout = tuple(slot if dim == (self._slot,) else dim for dim in laid.layout)
            value = self._at(written, laid, slots)
            return written.call(lambda x: [with_leading(x.astype("f4"), layout, lead)], value)[0]

        others = tuple(i for i, dim in enumerate(self._tokens) if dim not in own)
        tokens = tuple(i for i, dim in enumerate(self._tokens) if dim not in groups)

        def test(sent: np.ndarray, read: np.ndarray, gates: np.ndarray) -> bool:
            alone = sent.max(others, keepdims=True).sum(tokens).max() <= 1
            binary = ((sent == 0) | (sent == 1)).all()
            return bool(alone and binary and np.allclose(read, gates * sent, 1e-2, 0))

        combine = self._combine
        arrays = spread(dispatch, samples), spread(combine, samples), spread(combine, None)
        return holds_for_any_scores(self._around, written.ops, arrays, test, 0 not in tokens)

    def _at(self, written: Written, laid: Laid, samples: np.ndarray | None) -> Value:
        """An array at some of the slots, or with `None` at whichever slot each token has."""
        dim = laid.layout.index((self._slot,))
        return Slots(self._around, written, self._slot.size, samples).at(laid.value, dim, 0)
