"""Finding tensor-parallel regions: each dim that a weight makes, up to the weights that sum it.

The hidden width of an MLP, the heads of attention, a vocabulary and a convolution's channels are
all such *features*. Nothing here depends on the number of devices, or on a layer's name.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from meshwright.ir.bodies import follow
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.parallel.tensor.adapters import ParameterDim, Projection, find_adapters
from meshwright.parallel.tensor.flow import Flow

_Sources = dict[ParameterDim, None]
"""The dims of parameters that run along one dim of a weight, each once and in order."""

_RANKING = ("argmax", "argmin", "top_k", "sort")


@dataclasses.dataclass(eq=False)
class Feature:
    """One dim of the activations, and the dims of parameters that run along it."""

    order: int
    width: int
    """How many outputs the widest of its makers has."""
    makers: list[ParameterDim]
    """The weights that make it, or the table whose entries it numbers."""
    others: list[ParameterDim]
    """The dims that its makers sum over, or the table's other dims."""
    table: bool = False
    consumers: list[ParameterDim] = dataclasses.field(default_factory=list)
    followers: list[ParameterDim] = dataclasses.field(default_factory=list)
    """Biases, scales and the like."""
    units: set[int] = dataclasses.field(default_factory=set)
    """The numbers of heads or groups into which it is reshaped."""
    repeated: set[int] = dataclasses.field(default_factory=set)
    """Those units that are then repeated, as key heads are."""
    groups: dict[int, int] = dataclasses.field(default_factory=dict)
    """Those units that are groups of heads, with the number of heads in all."""
    ops: list[Op] = dataclasses.field(default_factory=list)
    """The operations that run along it, but for matmuls by weights."""
    stream: bool = False
    """Whether layers write to it after others have read it, as to a residual stream."""
    compared: bool = False
    """Whether a matmul of two activations sums over it."""
    routes: bool = False
    """Whether it holds the scores by which experts are picked."""
    in_experts: bool = False
    """Whether it is the hidden width of experts."""
    merged: "Feature | None" = None

    @property
    def root(self) -> "Feature":
        found = self
        while found.merged is not None:
            found = found.merged
        return found

    def join(self, other: "Feature") -> "Feature":
        """Make two features one, and return it."""
        first, second = sorted((self.root, other.root), key=lambda feature: feature.order)
        if first is not second:
            first.stream |= second.stream or bool(first.consumers)
            first.compared |= second.compared
            first.routes |= second.routes
            first.width = max(first.width, second.width)
            for name in ("makers", "others", "consumers", "followers", "ops"):
                getattr(first, name).extend(getattr(second, name))
            for name in ("units", "repeated", "groups"):
                getattr(first, name).update(getattr(second, name))
            second.merged = first
        return first


class Features:
    """The features of a graph, given its parameters' paths."""

    def __init__(self, flow: Flow, parameters: Mapping[Value, str]) -> None:
        self.flow = flow
        self._made: list[Feature] = []
        self._along: dict[Value, dict[int, Feature]] = {}
        self._sources: dict[Value, dict[int, _Sources]] = {
            value: {dim: {(path, dim): None} for dim in range(value.ndim)}
            for value, path in parameters.items()
        }
        self._projections: list[tuple[Projection, dict[Feature, _Sources]]] = []
        self._factors: dict[Value, set[str]] = {}
        self._visit(flow.graph)
        self.all = [feature for feature in self._made if feature.merged is None]
        projections = [
            dataclasses.replace(each, made={feature.root: dims for feature, dims in made.items()})
            for each, made in self._projections
        ]
        self.adapters = find_adapters(flow, projections)
        experts = {path for p in projections if flow.is_expert(p.op, p.weight) for path in p.paths}
        for feature in self.all:
            for role in (feature.makers, feature.others, feature.consumers, feature.followers):
                role[:] = [dim for dim in role if dim[0] not in self.adapters.paths]
            ends = (feature.makers, feature.consumers)
            feature.in_experts = all(any(path in experts for path, _ in end) for end in ends)

    def is_stream(self, value: Value, dim: int) -> bool:
        feature = self._along.get(value, {}).get(dim)
        return feature is not None and feature.root.stream

    def _visit(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.bodies:
                self._nested(op)
            elif (rule := self.flow.rules[op]) and op.outputs:
                out = op.outputs[0]
                if out in self.flow.batch and out not in self.flow.experts.picked:
                    self._activation(op, rule)
                else:
                    self._weight(op, rule)

    def _nested(self, op: Op) -> None:
        def carry(start: Value, end: Value) -> bool:
            self._pass(start, end, 0)
            for feature in self._along.get(end, {}).values():
                feature.root.stream |= op.name == "while" or end is not start
            return False

        follow(op, self._visit, self._pass, carry)

    def _pass(self, source: Value, target: Value, shift: int) -> None:
        for dim, feature in list(self._along.get(source, {}).items()):
            if dim + shift >= 0:
                self._along.setdefault(target, {}).setdefault(dim + shift, feature).join(feature)
        if source in self._sources:
            moved = {dim + shift: found for dim, found in self._sources[source].items()}
            self._sources[target] = {dim: found for dim, found in moved.items() if dim >= 0}
            self._factors[target] = self._factors.get(source, set())

    def _parameters(self, op: Op, rule: Dims) -> dict[int, _Sources]:
        """The dims of parameters that run along each label."""
        found: dict[int, _Sources] = {}
        for value, labels in zip(op.inputs, rule.inputs, strict=True):
            for dim, sources in self._sources.get(value, {}).items():
                if (label := labels[dim]) is None:
                    continue
                if label in found:
                    found[label].update(sources)
                else:  # A running sum of weights is too long to copy each time.
                    found[label] = sources if self._is_temporary(value) else dict(sources)
        return found

    def _is_temporary(self, value: Value) -> bool:
        op = self.flow.producers.get(value)
        alone = op is not None and not op.bodies and len(op.outputs) == 1
        return alone and len(self.flow.readers[value]) == 1 and value not in self.flow.returned

    def _weight(self, op: Op, rule: Dims) -> None:
        if found := self._parameters(op, rule):
            for value, labels in zip(op.outputs, rule.outputs, strict=True):
                self._sources[value] = {i: found[x] for i, x in enumerate(labels) if x in found}
            factors = {path for value in op.inputs for path in self._factors.get(value, ())}
            if op.name == "dot_general" and all(value.ndim > 1 for value in op.inputs):
                factors |= {path for dims in found.values() for path, _ in dims}
            self._factors |= dict.fromkeys(op.outputs, factors)

    def _activation(self, op: Op, rule: Dims) -> None:
        along: dict[int, Feature] = {}
        for value, labels in zip(op.inputs, rule.inputs, strict=True):
            for dim, feature in self._along.get(value, {}).items():
                if op.name in _RANKING and value.shape[dim] in self.flow.expert_counts:
                    feature.root.routes = True
                if (label := labels[dim]) is not None:
                    along[label] = along.get(label, feature).join(feature)
        parameters, weight = self._parameters(op, rule), self.flow.weight_of(op)
        for label, feature in list(along.items()):
            feature, summed = feature.root, label not in rule.outputs[0]
            role = feature.consumers if summed and weight is not None else feature.followers
            role.extend(parameters.get(label, ()))
            if weight is None:
                feature.ops.append(op)
                feature.compared |= summed and record_of(op).kind is Kind.MATMUL
            if op.name == "reshape" and not self._reshaped(op, rule, label, feature):
                del along[label]
        if weight is not None:
            made = self._make(op, rule, weight, parameters)
            self._project(op, rule, weight, parameters, made)
            along |= made
        elif op.name == "dot_general" and not self.flow.batch.issuperset(op.inputs):
            self._project(op, rule, int(op.inputs[0] in self.flow.batch), {}, {})
        for value, labels in zip(op.outputs, rule.outputs, strict=True):
            if found := {dim: along[x] for dim, x in enumerate(labels) if x in along}:
                self._along[value] = found

    def _project(
        self,
        op: Op,
        rule: Dims,
        weight: int,
        parameters: Mapping[int, _Sources],
        made: Mapping[int, Feature],
    ) -> None:
        labels = (x for x in rule.inputs[weight] if x is not None and x not in rule.outputs[0])
        summed = [parameters.get(label, {}) for label in labels]
        projection = Projection(op, weight, summed, {}, self._factors.get(op.inputs[weight], set()))
        self._projections.append((projection, {made[x]: parameters[x] for x in made}))

    def _make(
        self, op: Op, rule: Dims, weight: int, parameters: Mapping[int, _Sources]
    ) -> dict[int, Feature]:
        (out,), (labels,) = op.outputs, rule.outputs
        own = [x for x in rule.inputs[weight] if x is not None and x in parameters]
        made = [x for x in own if x in labels and x not in rule.inputs[1 - weight]]
        summed = [dim for x in own if x not in labels for dim in parameters[x]]
        if op.name == "gather":
            others = [dim for x in made for dim in parameters[x]]
            if summed:
                entries = op.inputs[0].shape[op.params["dimension_numbers"].start_index_map[0]]
                self._new(entries, summed, others).table = True
            return {label: self._new(0, [], []) for label in made}
        width = math.prod(out.shape[labels.index(label)] for label in made)
        return {
            label: self._new(width, parameters[label], summed)
            for label in made
            if out.shape[labels.index(label)] > 1
            and not self._numbers_parts(out, labels.index(label))
        }

    def _numbers_parts(self, value: Value, dim: int) -> bool:
        """Whether a dim only tells queries from keys and values, or the like."""
        readers = self.flow.readers.get(value, [])
        if len(readers) == 1 and readers[0].name == "add":  # The bias.
            value = readers[0].outputs[0]
        return self.flow.takes_apart(value, dim)

    def _new(
        self, width: int, makers: Iterable[ParameterDim], others: Iterable[ParameterDim]
    ) -> Feature:
        self._made.append(Feature(len(self._made), width, list(makers), list(others)))
        return self._made[-1]

    def _reshaped(self, op: Op, rule: Dims, label: int, feature: Feature) -> bool:
        """Record what a reshape does to a feature. Returns whether the feature goes on."""
        (before,), (after,) = op.inputs, op.outputs
        dim = rule.outputs[0].index(label)
        old, new = before.shape[rule.inputs[0].index(label)], after.shape[dim]
        if new < old:
            feature.units.add(new)
            if dim + 2 < after.ndim and rule.outputs[0][dim + 1] is None:
                feature.groups[new] = new * after.shape[dim + 1]
        source = self.flow.producers.get(before)
        if new > old and source and source.name == "broadcast_in_dim":
            feature.repeated.add(old)
            return False
        return True
