"""Dataflow for sharding propagation: dim labels, and which values are weights or activations.

The labels are those of `dims_of`, and some more: these cross an operation at the price of a
collective, which suits a split over devices but would be wrong for a batch's rows.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims, Labels, dims_of

MATMULS = ("dot_general", "conv_general_dilated")
_WEIGHT_INPUTS = {**dict.fromkeys(MATMULS, (0, 1)), "gather": (0,)}
_TAKE_APART = ("slice", "split", "unstack", "gather", "dynamic_slice")
_FRESH = -1

Link = tuple[Value, Value, int]
"""A value outside a body, its counterpart inside, and the stacked dims that the first has more."""


@dataclasses.dataclass(frozen=True)
class Cut:
    """An operation's input is several arrays side by side, as from a fused projection."""

    dim: int
    spans: tuple[tuple[int, int], ...]
    """Where the parts that it takes start and stop."""


class Flow:
    """The labels of every operation, and the role of every value."""

    def __init__(
        self,
        graph: Graph,
        parameters: Collection[Value],
        trained: Collection[Value],
        leaves: Collection[Value],
    ) -> None:
        self.graph = graph
        self.ops = list(_walk(graph))
        """Every operation, but those of custom derivatives."""
        self.producers = {value: op for op in self.ops for value in op.outputs}
        self.readers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                self.readers[value].append(op)
        self.returned = {*graph.outputs}
        self.returned.update(v for op in self.ops for body in op.bodies for v in body.outputs)

        self.batch = _reached(graph, set(leaves))
        """The values that depend on the batch."""
        self.weights = _reached(graph, set(parameters)) - self.batch
        """The values that depend on a parameter, and not on the batch."""
        self.learned = _reached(graph, set(trained))
        self.cuts: dict[Op, Cut] = {}
        self.rules = {op: self._rule(op) for op in self.ops if not op.bodies}

    def weight_of(self, op: Op) -> int | None:
        """Which input is the weight, if `op` multiplies by one or looks up the batch in one."""
        for weight in _WEIGHT_INPUTS.get(op.name, ()):
            if op.inputs[weight] in self.weights and op.inputs[1 - weight] in self.batch:
                return weight
        return None

    def takes_apart(self, value: Value, dim: int) -> bool:
        """Whether the positions along a dim are only ever used one by one."""

        def does(op: Op) -> bool:
            if op.name == "transpose":
                return self.takes_apart(op.outputs[0], op.params["permutation"].index(dim))
            if op.name not in _TAKE_APART or op.inputs[0] is not value:
                return False
            rule = dims_of(op)
            single = op.outputs[0].size * value.shape[dim] <= value.size
            return rule is not None and rule.inputs[0][dim] is None and single

        readers = self.readers.get(value, ())
        return bool(readers) and all(map(does, readers))

    def _rule(self, op: Op) -> Dims | None:
        rule = dims_of(op)
        if rule is None:
            return None
        if op.name in _CUTS and (found := _CUTS[op.name](self, op, rule)):
            self.cuts[op], made = found
            inputs = _labelled(rule.inputs[0], self.cuts[op].dim)
            return Dims((inputs,), tuple(_labelled(labels, made) for labels in rule.outputs))
        return _WIDER[op.name](op, rule) if op.name in _WIDER else rule


def followed(op: Op) -> tuple[Graph, ...]:
    """The bodies that compute an operation's results."""
    return op.bodies[:1] if op.name == "custom" else op.bodies


def entering(op: Op, body: Graph) -> list[Link]:
    """The inputs of an operation, with those of one of its bodies."""
    whole = op.params["consts"] + op.params["carry"] if op.name == "scan" else len(op.inputs)
    pairs = zip(op.inputs[len(op.inputs) - len(body.inputs) :], body.inputs, strict=True)
    return [(outer, inner, int(i >= whole)) for i, (outer, inner) in enumerate(pairs)]


def leaving(op: Op, body: Graph) -> list[Link]:
    """The outputs of an operation, with those of one of its bodies."""
    if op.name == "while" and body is op.bodies[0]:
        return []
    whole = op.params["carry"] if op.name == "scan" else len(op.outputs)
    pairs = zip(op.outputs, body.outputs, strict=True)
    return [(outer, inner, int(i >= whole)) for i, (outer, inner) in enumerate(pairs)]


def carried(op: Op, body: Graph) -> list[tuple[Value, Value]]:
    """What a loop carries, at the start and at the end of a step."""
    if op.name not in ("scan", "while") or not leaving(op, body):
        return []
    ends = body.outputs[: op.params.get("carry", len(body.outputs))]
    return list(zip(body.inputs[op.params["consts"] :], ends, strict=False))


def _walk(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        yield op
        for body in followed(op):
            yield from _walk(body)


def _reached(graph: Graph, found: set[Value]) -> set[Value]:
    """Add to `found` all that depends on it, in bodies too."""
    for op in graph.ops:
        if found.isdisjoint(op.inputs):
            continue
        for body in followed(op):
            found.update(inner for outer, inner, _ in entering(op, body) if outer in found)
            _reached(body, found)
            while late := [a for a, b in carried(op, body) if b in found and a not in found]:
                found.update(late)
                _reached(body, found)
        found.update(op.outputs)
    return found


def _labelled(labels: Labels, dim: int) -> Labels:
    return (*labels[:dim], _FRESH, *labels[dim + 1 :])


def _spans(sizes: Collection[int]) -> tuple[tuple[int, int], ...]:
    return tuple(itertools.pairwise([0, *itertools.accumulate(map(int, sizes))]))


def _split(flow: Flow, op: Op, rule: Dims) -> tuple[Cut, int] | None:
    dim, sizes = op.params["axis"], op.params["sizes"]
    return (Cut(dim, _spans(sizes)), dim) if min(sizes) > 1 else None


def _slice(flow: Flow, op: Op, rule: Dims) -> tuple[Cut, int] | None:
    changed = [dim for dim, label in enumerate(rule.inputs[0]) if label is None]
    if len(changed) != 1 or any(stride != 1 for stride in op.params["strides"] or ()):
        return None
    (dim,) = changed
    start, stop = op.params["start_indices"][dim], op.params["limit_indices"][dim]
    return (Cut(dim, ((start, stop),)), dim) if stop - start > 1 else None


def _reshape(flow: Flow, op: Op, rule: Dims) -> tuple[Cut, int] | None:
    """A dim becomes `[parts, heads, ...]`, and the parts are then taken apart."""
    (before,), (after,), (labels,) = op.inputs, op.outputs, rule.outputs
    for dim, label in enumerate(labels[:-1]):
        if label is None or labels[dim + 1] is not None or after.shape[dim + 1] == 1:
            continue
        size, rest = divmod(before.shape[label], after.shape[dim])
        if size > 1 and not rest and flow.takes_apart(after, dim):
            return Cut(label, _spans([size] * after.shape[dim])), dim + 1
    return None


# Each gives the cut, if there is one, and the dim of the outputs along which a part runs.
_CUTS: dict[str, Callable[[Flow, Op, Dims], tuple[Cut, int] | None]] = {
    "split": _split,
    "slice": _slice,
    "reshape": _reshape,
}


def _lookup(op: Op, rule: Dims) -> Dims:
    """Each device looks up the entries that it holds, and their results are added."""
    indexed = op.params["dimension_numbers"].start_index_map
    if len(indexed) != 1 or op.params["slice_sizes"][indexed[0]] != 1:
        return rule
    return Dims((_labelled(rule.inputs[0], indexed[0]), rule.inputs[1]), rule.outputs, "sum")


def _grouped(op: Op, rule: Dims) -> Dims:
    """The groups of a grouped convolution are independent."""
    if op.params["feature_group_count"] == 1:
        return rule
    left, right, out = op.params["dimension_numbers"]
    inputs = (_labelled(rule.inputs[0], left[1]), _labelled(rule.inputs[1], right[0]))
    return Dims(inputs, (_labelled(rule.outputs[0], out[1]),))


_WIDER = {"gather": _lookup, "conv_general_dilated": _grouped}
