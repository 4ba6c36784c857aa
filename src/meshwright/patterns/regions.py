"""Growing a formula from a matmul that feeds a softmax.

It grows forward through all that reads the scores, and backward through whatever computes a mask,
a bias or a one-hot label, so that none of those need be whole either.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from meshwright.ir.draws import hashes_its_index
from meshwright.ir.graph import Op, Value
from meshwright.patterns import factors
from meshwright.patterns.factors import Factor, Layout, Mismatch, expands, flat, fresh, roots
from meshwright.patterns.factors import is_elementwise as elementwise
from meshwright.patterns.factors import is_relabelling as relabels
from meshwright.patterns.formula import Formula, Node, is_real
from meshwright.patterns.picks import read_pick

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
# A formula cannot follow these, but the user should hear that they stood in its way.
_EDITS = ("concatenate", "pad", "scatter", "scatter-add", "dynamic_update_slice", "dynamic_slice")
_PLACES = ("argmax", "argmin")


class NearMiss(Exception):
    """Why a softmax of a matmul must run as written."""


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """A graph, indexed."""

    ops: Sequence[Op]
    order: Mapping[Op, int]
    producers: Mapping[Value, Op]
    """Those outside a loop too, for its constants."""
    readers: Mapping[Value, Sequence[Op]]
    returned: Collection[Value]
    static: Collection[Value]
    """What is computed from constants alone."""


@dataclasses.dataclass(frozen=True)
class Region:
    formula: Formula
    outputs: Sequence[Value]
    members: Sequence[Op]
    """The operations that it replaces."""
    copied: Collection[Op]
    """Those that it repeats, and that others may still need."""
    rest: Sequence[Op]
    """New operations, which finish reductions over more than the inner factor."""


def softmaxes(graph: Neighbourhood) -> dict[Op, list[Op]]:
    """Each matmul whose result is exponentiated and summed, with the operations on the way."""
    found: dict[Op, list[Op]] = {}
    for op in graph.ops:
        hidden = op.name == "custom" and {"exp", "reduce_sum"} <= {x.name for x in op.bodies[0].ops}
        if hidden or (op.name == "reduce_sum" and len(op.params["axes"]) == 1):
            ways = (way for value in op.inputs for way in _paths(graph, value, hidden, set()))
            path = next(ways, [])
            if path and path[0] not in found:
                found[path[0]] = [*path[1:], op]
    return dict(sorted(found.items(), key=lambda item: graph.order[item[0]]))


def _paths(graph: Neighbourhood, value: Value, past: bool, seen: set[Value]) -> Iterator[list[Op]]:
    """The ways back to a matmul. The `exp` must be among the first few operations."""
    op = graph.producers.get(value)
    if op is None or op not in graph.order or value in seen or len(seen) > (64 if past else 8):
        return
    seen.add(value)
    if op.name == "dot_general" and past and value.size > 1:
        yield [op]
    elif elementwise(op) or (relabels(op) and not expands(op)) or op.name in _EDITS:
        for source in op.inputs:
            if source.size * (1 + (op.name in _EDITS)) >= value.size:
                ways = _paths(graph, source, past or op.name == "exp", seen)
                yield from ([*path, op] for path in ways)


def grow(graph: Neighbourhood, dot: Op, path: Sequence[Op], later: Collection[Op]) -> Region:
    """The region of one of `softmaxes`. It reads nothing that depends on a `later` one."""
    if path[-1].bodies:
        raise NearMiss("the softmax is inside a function that has a derivative of its own")
    return _Growth(graph, dot, path).region(later)


class _Growth:
    def __init__(self, graph: Neighbourhood, dot: Op, path: Sequence[Op]) -> None:
        self._graph, self._dot = graph, dot
        self._layout = fresh(dot.outputs[0].shape)
        self._inner = self._find_inner(path)
        self._inner.whole = True
        self._known: dict[Value, tuple[Node, Layout]] = {}
        """The values that it has grown to."""
        self._behind: dict[tuple[Value, Layout], Node] = {}
        self._dependent = set(dot.outputs)
        self._members, self._copied, self._rest = [dot], set[Op](), list[Op]()

        if self._inner in roots(self._layout[: len(dot.params["dimension_numbers"][1][0])]):
            raise NearMiss("the softmax runs along a batch dim of the matmul")
        self._scores = self._matmul(dot, self._layout)
        self._known[dot.outputs[0]] = self._scores, self._layout

    @property
    def _query(self) -> Factor | None:
        """The longest factor on the other side of the matmul from the inner one."""
        (summed, _), (batch, _) = self._dot.params["dimension_numbers"]
        end = self._dot.inputs[0].ndim - len(summed)
        left, right = roots(self._layout[len(batch) : end]), roots(self._layout[end:])
        own = right if self._inner in left else left
        return max(reversed(own), key=lambda factor: factor.size, default=None)

    def _find_inner(self, path: Sequence[Op]) -> Factor:
        layout, (*steps, total) = self._layout, path
        for op, reader in zip(steps, path[1:], strict=True):
            if op.name in _EDITS:
                raise NearMiss(_read_by(op))
            if relabels(op):
                out = next(value for value in op.outputs if value in reader.inputs)
                try:
                    layout = factors.after(op, layout, out)
                except Mismatch:
                    raise NearMiss(_read_by(op)) from None
        inner = roots((layout[total.params["axes"][0]],))
        if len(inner) != 1:
            raise NearMiss("the softmax is not over one dim of the matmul")
        return inner[0]

    def region(self, later: Collection[Op]) -> Region:
        graph, index = self._graph, self._graph.order[self._dot]
        last = self._last_reader(self._dot)
        while index < last:
            op = graph.ops[index := index + 1]
            if not self._known.keys().isdisjoint(op.inputs) and not op.effect:
                with contextlib.suppress(Mismatch):
                    self._known |= self._grown(op)
                    self._members.append(op)
                    last = max(last, self._last_reader(op))
            if op in later or not self._dependent.isdisjoint(op.inputs):
                self._dependent.update(op.outputs)
        outputs = [value for value in self._known if self._escape(value)]
        for value in outputs:
            if self._inner in roots(self._known[value][1]):
                raise NearMiss(self._escape(value))
        if not outputs:
            raise NearMiss("nothing reads the softmax")
        results, layouts = zip(*map(self._known.__getitem__, outputs), strict=True)
        formula = Formula(self._scores, self._layout, self._inner, results, layouts)
        if formula.mixtures and (len(set(results)) > 1 or len(formula.mixtures) > 1):
            raise NearMiss("attention's scores or weights are read for more than the values")
        return Region(formula, outputs, self._members, self._copied, self._rest)

    def _last_reader(self, op: Op) -> int:
        readers = (x for value in op.outputs for x in self._graph.readers.get(value, ()))
        return max(map(self._graph.order.__getitem__, readers), default=0)

    def _escape(self, value: Value) -> str | None:
        """What needs a value outside the region, if anything does."""
        if value in self._graph.returned or any(value in op.inputs for op in self._rest):
            return "the whole array is returned"
        for op in self._graph.readers.get(value, ()):
            if op not in self._members and (
                op not in self._copied or any(map(self._escape, op.outputs))
            ):
                return _read_by(op)
        return None

    # Forward.

    def _grown(self, op: Op) -> dict[Value, tuple[Node, Layout]]:
        known = [value for value in op.inputs if value in self._known]
        source = max(known, key=lambda value: value.size)
        (node, layout), out = self._known[source], op.outputs[0]
        mixed = not set(roots(layout)) <= set(roots(self._layout))
        if mixed and not self._finishes_attention(op):
            raise Mismatch
        if relabels(op):
            return {value: (node, factors.after(op, layout, value)) for value in op.outputs}
        if elementwise(op):
            if source.shape != out.shape:
                raise Mismatch
            return {out: (self._map(op, layout), layout)}
        inner = next((i for i, dim in enumerate(layout) if roots((dim,)) == (self._inner,)), None)
        if inner is None:
            raise Mismatch
        along, others = (layout[inner],), (*layout[:inner], *layout[inner + 1 :])
        if op.name in (*_REDUCTIONS, *_PLACES) and inner in op.params["axes"]:
            out = self._reduced(op, inner)
            return {out: (Node("reduce", out, (node,), along, op), others)}
        if op.name == "gather" and source is op.inputs[0]:
            indices, own, result = read_pick(op, layout, inner, self._graph.producers)
            return {out: (Node("pick", out, (node, self._node(indices, own)), along, op), result)}
        if op.name == "dot_general":
            return {out: self._contracted(op, op.inputs.index(source), inner)}
        raise Mismatch

    def _finishes_attention(self, op: Op) -> bool:
        """Whether it may be part of dividing the mixed values by the softmax's sum."""
        own = self._dependent.issuperset(op.inputs)
        return own and op.name in ("transpose", "convert_element_type", "div", "mul")

    def _reduced(self, op: Op, inner: int) -> Value:
        """The result of a reduction over the inner dim alone."""
        (source,), axes = op.inputs, op.params["axes"]
        if len(axes) == 1:
            return op.outputs[0]
        rows = None if source.row_dim is None else source.row_dim - (source.row_dim > inner)
        if source.row_dim == inner:
            raise Mismatch
        shape = (*source.shape[:inner], *source.shape[inner + 1 :])
        part = Value(shape, source.dtype, None, source.weak, rows, source.row_inner)
        others = tuple(dim - (dim > inner) for dim in axes if dim != inner)
        self._rest.append(op.replace(inputs=(part,), params={**op.params, "axes": others}))
        return part

    def _contracted(self, op: Op, side: int, inner: int) -> tuple[Node, Layout]:
        (node, layout), other = self._known[op.inputs[side]], op.inputs[1 - side]
        summed, batch = op.params["dimension_numbers"]
        if tuple(summed[side]) != (inner,):
            raise Mismatch
        theirs = list(fresh(other.shape))
        for here, there in zip(*((*summed[i], *batch[i]) for i in (side, 1 - side)), strict=True):
            theirs[there] = layout[here]
        sides = (layout, tuple(theirs)) if side == 0 else (tuple(theirs), layout)
        free = (
            dim
            for i in (0, 1)
            for at, dim in enumerate(sides[i])
            if at not in (*summed[i], *batch[i])
        )
        args = node, self._node(other, tuple(theirs))
        result = (*(layout[dim] for dim in batch[side]), *free)
        return Node("dot", op.outputs[0], args, (layout[inner],), op), result

    # Backward.

    def _node(self, value: Value, layout: Layout) -> Node:
        if value in self._known:
            node, own = self._known[value]
            if not factors.same(own, layout):
                raise Mismatch
            return node
        if (value, layout) not in self._behind:
            self._behind[value, layout] = self._new_node(value, layout)
        return self._behind[value, layout]

    def _new_node(self, value: Value, layout: Layout) -> Node:
        op, dependent = self._graph.producers.get(value), value in self._dependent
        if op and not op.effect and (dependent or self._is_worth_copying(op, layout)):
            with contextlib.suppress(Mismatch):
                node = self._copy(op, layout, value)
                self._copied.add(op)
                return node
        if dependent:
            raise Mismatch
        number = value.constant and value.size == 1 and is_real(value.dtype)
        return Node("number", value) if number else Node("operand", value, layout=layout)

    def _is_worth_copying(self, op: Op, layout: Layout) -> bool:
        """Whether its result is a mask or a bias, or hides a repeat or a mask's positions."""
        own = set(roots(layout))
        telling = self._inner in own or op.outputs[0] in self._graph.static
        if telling and (own <= set(roots(self._layout)) or {self._inner, self._query} <= own):
            return True
        if op.name == "reshape":
            source = self._graph.producers.get(op.inputs[0])
            return source is not None and expands(source)
        return op.name in ("transpose", "broadcast_in_dim")

    def _copy(self, op: Op, layout: Layout, value: Value) -> Node:
        # What a loop takes as a constant is another value than the one that was made outside.
        out = value if value in op.outputs else op.outputs[0]
        if len(op.outputs) > 1 and out is not value:
            raise Mismatch
        if relabels(op):
            return self._node(op.inputs[0], *factors.before(op, layout, out))
        if elementwise(op):
            return self._map(op, layout)
        if op.name == "iota":
            return Node("iota", out, layout=(layout[op.params["dimension"]],))
        if hashes_its_index(op):
            (key,) = op.inputs
            return Node("draw", out, (self._node(key, layout[: key.ndim]),), layout[key.ndim :], op)
        if op.name == "gather":
            return self._lookup(op, layout)
        if op.name == "dot_general" and {self._inner} < set(roots(layout)):
            return self._matmul(op, layout)
        raise Mismatch

    def _matmul(self, op: Op, layout: Layout) -> Node:
        """The scores, or a term of them. The operand that has the inner factor comes second."""
        (summed, _), _ = op.params["dimension_numbers"]
        sums = fresh(op.inputs[0].shape[dim] for dim in summed)
        sides = list(zip(op.inputs, _dot_operands(op, layout, sums), strict=True))
        sides.sort(key=lambda side: self._inner in roots(side[1]))
        args = tuple(self._node(value, own) for value, own in sides)
        return Node("dot", op.outputs[0], args, sums, op)

    def _map(self, op: Op, layout: Layout) -> Node:
        layouts = factors.before(op, layout, op.outputs[0])
        return Node("map", op.outputs[0], tuple(map(self._node, op.inputs, layouts)), op=op)

    def _lookup(self, op: Op, layout: Layout) -> Node:
        """Rows of a table by index, as a learned bias for each distance is looked up."""
        (table, indices), numbers = op.inputs, op.params["dimension_numbers"]
        if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
            raise Mismatch
        (indexed,), sizes = numbers.start_index_map, op.params["slice_sizes"]
        whole = all(n == table.shape[dim] for dim, n in enumerate(sizes) if dim != indexed)
        if not whole or numbers.collapsed_slice_dims != (indexed,) or table.shape[indexed] == 1:
            raise Mismatch
        entries = (Factor(table.shape[indexed], whole=True),)
        own = [layout[dim] for dim in numbers.offset_dims]
        own.insert(indexed, entries)
        places = (*(dim for i, dim in enumerate(layout) if i not in numbers.offset_dims), ())
        if self._inner in flat(tuple(own)) or table in self._dependent:
            raise Mismatch
        args = Node("operand", table, layout=tuple(own)), self._node(indices, places)
        return Node("lookup", op.outputs[0], args, (entries,), op)


def _dot_operands(op: Op, layout: Layout, sums: Layout) -> Iterator[Layout]:
    summed, batch = op.params["dimension_numbers"]
    free = iter(layout[len(batch[0]) :])
    for side, value in enumerate(op.inputs):
        given = dict(zip(batch[side], layout, strict=False))
        given |= dict(zip(summed[side], sums, strict=True))
        yield tuple(given[dim] if dim in given else next(free) for dim in range(value.ndim))


def _read_by(op: Op) -> str:
    return f"{op.name} reads the whole array" + (f" at {op.line}" if op.line else "")
