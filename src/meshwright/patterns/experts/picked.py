"""Weights that each token picks by index, as in `up[ids]`."""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from meshwright.ir.graph import Op, Value
from meshwright.patterns.experts.assembly import Laid, Mixture
from meshwright.patterns.experts.core import Node, Walk, input_layouts, one_token
from meshwright.patterns.experts.surroundings import Surroundings, Written, op_signature
from meshwright.patterns.factors import Factor, Layout, flat, fresh, is_elementwise, leaves

# A table with more entries, and no router before it, is an embedding.
_MOST_WITHOUT_ROUTER = 64


class _Pick(NamedTuple):
    """A gather of whole entries along one dim of a weight."""

    op: Op
    dim: int
    column: int
    """Which column of the indices numbers the entries."""
    key: Hashable
    """Equal for picks by the same numbers from equally many entries."""

    def tokens(self, layout: Layout) -> Layout:
        """Of the layout of its result, the dims of the indices."""
        windows = self.op.params["dimension_numbers"].offset_dims
        return tuple(dim for i, dim in enumerate(layout) if i not in windows)

    def stack(self, layout: Layout, expert: Factor) -> Laid:
        numbers = self.op.params["dimension_numbers"]
        windows = iter(layout[i] for i in numbers.offset_dims)
        own = [
            () if i in numbers.collapsed_slice_dims else next(windows)
            for i in range(self.op.inputs[0].ndim)
        ]
        own[self.dim] = (expert,)
        return Laid(self.op.inputs[0], tuple(own))


class Picks:
    """The picks of one graph."""

    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._number = functools.cache(self._number_of)
        found = (self._pick(op) for op in around.graph.ops if op.name == "gather")
        self._picks = {pick.op: pick for pick in found if pick}

    def mixtures(self) -> Iterator[tuple[Op, list[Op]]]:
        """The last operation of each mixture, and those that replace it."""
        done: set[Op | None] = set()
        for op in reversed(self._around.graph.ops) if self._picks else ():
            if op.name == "dot_general" and op not in done and (found := self._mixture(op)):
                root, ops = found
                done.update(node.op for node in root.walk())
                yield self._around.producers[root.value], ops

    def _mixture(self, dot: Op) -> tuple[Node, list[Op]] | None:
        around, layout = self._around, fresh(dot.outputs[0].shape)
        layouts, _ = input_layouts(dot, dot.outputs[0], layout)
        for side in (1, 0):
            peeler = Walk(around, (), lambda node: False, self._picks.__contains__)
            source = peeler.operand(dot.inputs[side], layouts[side]).source
            if (pick := self._pick_of(source)) and _is_matrix(
                pick, source, layout, layouts[1 - side]
            ):
                return self._routed(dot, layout, layouts, pick, pick.tokens(source.layout))
        return None

    def _routed(
        self, dot: Op, layout: Layout, layouts: list[Layout], first: _Pick, tokens: Layout
    ) -> tuple[Node, list[Op]]:
        def own(node: Node) -> _Pick | None:
            pick = self._pick_of(node)
            same = pick and [*map(leaves, pick.tokens(node.layout))] == [*map(leaves, tokens)]
            return pick if pick and same and pick.key == first.key else None

        walk = Walk(self._around, flat(tokens), lambda x: bool(own(x)), self._picks.__contains__)
        root = walk.root(dot, layout, layouts)
        if set(flat(tokens)) <= set(flat(layout)):
            root = walk.node(self._with_bias(root.value, first, walk, layout), layout)
        expert = Factor(first.op.inputs[0].shape[first.dim], whole=True)
        operands = [
            pick.stack(x.layout, expert) if (pick := own(x)) else Laid(x.value, x.layout)
            for x in root.operands
        ]
        lead = tuple(dim for dim in tokens if dim)
        mixture = Mixture(lead, (expert,), operands, one_token(root, {*flat(tokens)}), 1)
        written = Written(self._around.producers[root.value])
        active = mixture.chosen(written, Laid(first.op.inputs[1], tokens), first.column)
        return root, mixture.ops(written, active, Laid(root.value, layout))

    def _with_bias(self, value: Value, first: _Pick, walk: Walk, layout: Layout) -> Value:
        """The value after the last of the elementwise steps that reads another such pick."""
        last = value
        while len(readers := self._around.readers[value]) == 1 and (op := readers[0]):
            if not is_elementwise(op) or op.outputs[0].shape != value.shape:
                break
            (value,), (layouts, _) = op.outputs, input_layouts(op, op.outputs[0], layout)
            picks = (self._pick_of(x.source) for x in map(walk.operand, op.inputs, layouts))
            last = value if any(pick and pick.key == first.key for pick in picks) else last
        return last

    def _pick_of(self, node: Node) -> _Pick | None:
        op = self._around.producers.get(node.value)
        return self._picks.get(op) if op else None

    def _pick(self, op: Op) -> _Pick | None:
        around, (table, indices) = self._around, op.inputs
        numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
        cut = [dim for dim, size in enumerate(sizes) if size != table.shape[dim]]
        if table in around.batch or indices not in around.batch or numbers.operand_batching_dims:
            return None
        if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map:
            return None
        (dim,), column = cut, numbers.start_index_map.index(cut[0])
        if table.shape[dim] > _MOST_WITHOUT_ROUTER and indices not in around.routers:
            return None
        # Under `vmap`, the other columns are zeros that are joined to it.
        own = around.columns(indices)[column]
        key = self._number(own), table.shape[dim], column if own is indices else 0
        return _Pick(op, dim, column, key)

    def _number_of(self, value: Value) -> Hashable:
        """Equal for the same integers in the same order, as each use of an index makes them."""
        if value.constant:
            return np.asarray(value.data).tobytes()
        op = self._around.producers.get(value)
        if op is None or op.bodies or not all(map(_is_whole_number, op.inputs)):
            return value
        if (
            op.name in ("reshape", "broadcast_in_dim", "squeeze")
            and op.inputs[0].size == value.size
        ):
            return self._number(op.inputs[0])
        return op_signature(op), op.outputs.index(value), *map(self._number, op.inputs)


def _is_whole_number(value: Value) -> bool:
    return bool(value.dtype == np.bool_ or jnp.issubdtype(value.dtype, np.integer))


def _is_matrix(pick: _Pick, source: Node, result: Layout, other: Layout) -> bool:
    """Whether a matmul sums over one of an entry's dims and makes another, for several tokens."""
    tokens = set(flat(pick.tokens(source.layout)))
    own = set(flat(source.layout)) - tokens
    return bool(tokens and own - set(flat(result)) and own - set(flat(other)))
