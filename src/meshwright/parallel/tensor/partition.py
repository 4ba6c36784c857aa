"""Writing tensor parallelism into a graph, as operations that `collectives.py` runs.

Only the edges of a split region are written, and XLA fills in what lies between:

- `relayout`: the same array, moved from the split dim `source` to `target`. `None` is whole.
- `gather_copies`: an all-gather that leaves each device a copy, along a new first dim. However many
  matmuls read the copies, their gradients are added on each device first and reduced once.
- `own_copy`: one of those copies, as a whole array.
- `local_matmul`: each device runs the matmul `op` on its parts of the inputs. Terms of a sum are
  added, and scattered along `target`.
- `local_lookup`: likewise for a table whose entries are split.
- `regroup`: a fused array reordered so that each device holds its share of every part.
- `take_parts`: the `op` that cuts such an array, which then needs no collective.
"""

from collections.abc import Sequence
from typing import Any

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.parallel.tensor.propagation import Propagation, Work

Spans = tuple[tuple[int, int], ...]

_LOCAL = {"dot_general": "local_matmul", "gather": "local_lookup"}


def partition(found: Propagation, *, by_hand: bool) -> Graph:
    """The graph with its layouts. `by_hand` allows operations that run under a `shard_map`."""
    return _Partitioner(found, by_hand).graph(found.flow.graph)


class _Partitioner:
    def __init__(self, found: Propagation, by_hand: bool) -> None:
        self._found, self._flow, self._by_hand = found, found.flow, by_hand
        self._whole_weights = self._flow.weights - found.split.keys()
        self._regrouped: dict[tuple[Op, Value], tuple[int, Spans]] = {}
        self._cutting: dict[Op, Spans] = {}
        for op in filter(found.regroups, self._flow.cuts):
            if op not in self._cutting:
                self._plan_cut(op.inputs[0], self._flow.cuts[op].dim)

    def _plan_cut(self, value: Value, dim: int) -> None:
        readers = self._flow.readers[value]
        if not all(map(self._found.regroups, readers)):
            return
        spans = tuple(sorted({span for op in readers for span in self._flow.cuts[op].spans}))
        starts, stops = zip(*spans, strict=True)
        covered = (*starts, value.shape[dim]) == (0, *stops)
        if covered and not any(stop % self._found.degree for stop in stops):
            self._cutting |= dict.fromkeys(readers, spans)
            self._hoist(readers, value, dim, spans)

    def _hoist(self, readers: Sequence[Op], value: Value, dim: int, spans: Spans) -> None:
        """Regroup the weights that make `value` in its place, if they are smaller."""
        op = self._flow.producers.get(value)
        private = value not in self._flow.returned and set(self._flow.readers[value]) == {*readers}
        work = self._found.work.get(op) if op and private and _keeps_order(op) else None
        if op and work and work.made == dim and op not in self._flow.cuts:
            sources = [(v, i) for v, i in zip(op.inputs, work.inputs, strict=True) if i is not None]
            fit = all(v.size <= value.size and v.shape[i] == value.shape[dim] for v, i in sources)
            if fit and len(op.outputs) == 1 and len(dict(sources)) == len(set(sources)):
                for source, along in sources:
                    self._hoist([op], source, along, spans)
                return
        self._regrouped |= {(reader, value): (dim, spans) for reader in readers}

    def graph(self, graph: Graph) -> Graph:
        writer = _Writer()
        for op in graph.ops:
            if op.bodies:  # A custom derivative is left as its author wrote it.
                bodies = op.bodies if op.name == "custom" else tuple(map(self.graph, op.bodies))
                writer.ops.append(op.replace(inputs=self._entering(writer, op), bodies=bodies))
            elif op in self._found.work:
                self._write(writer, op, self._found.work[op])
            else:
                writer.ops.append(op)
        return Graph(graph.inputs, tuple(writer.ops), graph.outputs)

    def _entering(self, writer: "_Writer", op: Op) -> tuple[Value, ...]:
        """A mixture's inputs are gathered once, and not for each block of tokens."""
        if (work := self._found.work.get(op)) is None:
            return op.inputs
        return tuple(
            value if held == needed else writer.add(op, "relayout", value, source=held, target=None)
            for value, needed in zip(op.inputs, work.inputs, strict=True)
            for held in [self._found.split.get(value)]
        )

    def _write(self, writer: "_Writer", op: Op, work: Work) -> None:
        inputs = list(op.inputs)
        for i, value in enumerate(op.inputs):
            if (op, value) in self._regrouped:
                dim, spans = self._regrouped[op, value]
                inputs[i] = writer.add(op, "regroup", value, dim=dim, spans=spans)
            elif value in self._whole_weights and work.inputs[i] is not None:
                # Otherwise XLA splits what makes it, and adds up a whole table's gradient.
                inputs[i] = writer.add(op, "relayout", value, source=None, target=None)
        weight = self._flow.weight_of(op)
        if op in self._cutting:
            params = {"op": op, "cut": self._flow.cuts[op]}
            writer.ops.append(_instead(op, "take_parts", inputs, op.outputs, params))
        elif "kernel" in op.params:
            writer.ops.append(op.replace(inputs=tuple(inputs), params={**op.params, "work": work}))
        elif weight is not None:
            self._matmul(writer, op, work, weight, inputs)
        else:
            writer.ops.append(op.replace(inputs=tuple(inputs)))

    def _matmul(
        self, writer: "_Writer", op: Op, work: Work, weight: int, inputs: list[Value]
    ) -> None:
        split, (out,) = self._found.split, op.outputs
        held, target = [split.get(value) for value in op.inputs], split.get(out)
        # XLA adds up whole results well by itself, but on some platforms never scatters them.
        scatters = work.partial and target is not None
        local = self._by_hand and work.inputs[weight] is not None
        local &= op.inputs[weight].row_dim is None  # A sum over rows must mask the padding.
        if op.name == "gather":
            local &= scatters and held[1] is None
        else:
            local &= op.name == "dot_general" and (scatters or not work.partial)
        for i, (value, needed) in enumerate(zip(inputs, work.inputs, strict=True)):
            if i == weight or op.name == "gather":
                if held[i] != needed and not local:
                    inputs[i] = writer.add(op, "relayout", value, source=held[i], target=needed)
            elif needed is None and (local or (self._by_hand and held[i] is not None)):
                inputs[i] = writer.gather_copies(op, value, held[i], self._found.degree)
                if not local:
                    inputs[i] = writer.add(op, "own_copy", inputs[i], _like(value))
            else:
                inputs[i] = writer.add(op, "relayout", value, source=held[i], target=needed)
        made = target if work.partial else work.made
        result = _like(out)
        if local:
            params = {"op": op, "work": work, "weight": weight, "stored": held[weight]}
            params["target"] = made
            writer.ops.append(_instead(op, _LOCAL[op.name], inputs, [result], params))
        else:
            writer.ops.append(op.replace(inputs=tuple(inputs), outputs=(result,)))
        writer.add(op, "relayout", result, out, source=made, target=target)


class _Writer:
    """The operations of one graph. Those that several readers need are written once."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._written: dict[Any, Value] = {}

    def add(
        self, reader: Op, name: str, value: Value, out: Value | None = None, **params: Any
    ) -> Value:
        key = (name, value, reader.scopes, *params.items())
        if key not in self._written:
            self._written[key] = out or _like(value)
            self.ops.append(_instead(reader, name, [value], [self._written[key]], params))
        return self._written[key]

    def gather_copies(self, reader: Op, value: Value, source: int | None, degree: int) -> Value:
        rows = None if value.row_dim is None else value.row_dim + 1
        copies = Value((degree, *value.shape), value.dtype, None, value.weak, rows, value.row_inner)
        return self.add(reader, "gather_copies", value, copies, source=source)


def _keeps_order(op: Op) -> bool:
    """Whether reordering a dim of its inputs reorders its output in the same way."""
    return record_of(op).kind in (Kind.ELEMENTWISE, Kind.VIEW) or op.name == "dot_general"


def _like(value: Value) -> Value:
    return Value(value.shape, value.dtype, None, value.weak, value.row_dim, value.row_inner)


def _instead(
    op: Op, name: str, inputs: Sequence[Value], outputs: Sequence[Value], params: dict[str, Any]
) -> Op:
    return op.replace(
        name=name,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        params=params,
        primitive=None,
        bodies=(),
    )
