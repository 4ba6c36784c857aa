"""Dataflow for sharding propagation: dim labels, and which values are weights or activations."""

import collections
from collections.abc import Collection

from meshwright.ir import bodies
from meshwright.ir.experts import EXPERTS, expert_count
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.sharding import Cut
from meshwright.ir.ops.table import dims_of, record_of
from meshwright.parallel.tensor.experts import find_experts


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
        self.ops = list(bodies.forward_ops(graph))
        """Every operation, but those of custom derivatives."""
        self.producers = {value: op for op in self.ops for value in op.outputs}
        self.readers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                self.readers[value].append(op)
        self.returned = {*graph.outputs}
        self.returned.update(v for op in self.ops for body in op.bodies for v in body.outputs)

        self.batch = bodies.reached(graph, leaves)
        """The values that depend on the batch."""
        self.weights = bodies.reached(graph, parameters) - self.batch
        """The values that depend on a parameter, and not on the batch."""
        self.learned = bodies.reached(graph, trained)
        self.cuts: dict[Op, Cut] = {}
        self.rules = {op: self._rule(op) for op in self.ops if not op.bodies}
        self.experts = find_experts(self.rules, self.weights, self.batch)
        mixtures = [op for op in self.ops if op.name == EXPERTS]
        self.expert_counts = {*self.experts.counts, *map(expert_count, mixtures)}
        self._routed = {inner for op in mixtures for inner in bodies.forward_ops(op.bodies[0])}

    def is_expert(self, op: Op, weight: int) -> bool:
        """Whether a projection is an expert's, in a mixture or picked from a stack."""
        return op in self._routed or op.inputs[weight] in self.experts.picked

    def weight_of(self, op: Op) -> int | None:
        """Which input is the weight, if `op` multiplies by one or looks up the batch in one."""
        multiplies = record_of(op).kind is Kind.MATMUL and self.rules[op]
        for weight in (0, 1) if multiplies else (0,) if op.name == "gather" else ():
            own, other = op.inputs[weight], op.inputs[1 - weight]
            if (own in self.weights or own in self.experts.picked) and other in self.batch:
                return None if op.outputs[0] in self.experts.picked else weight
        return None

    def takes_apart(self, value: Value, dim: int) -> bool:
        """Whether the positions along a dim are only ever used one by one."""

        def does(op: Op) -> bool:
            if op.name == "transpose":
                return self.takes_apart(op.outputs[0], op.params["permutation"].index(dim))
            picks = record_of(op).kind is Kind.LOOKUP or op.name in ("slice", "split", "unstack")
            if not picks or op.inputs[0] is not value:
                return False
            rule = dims_of(op)
            single = op.outputs[0].size * value.shape[dim] <= value.size
            return rule is not None and rule.inputs[0][dim] is None and single

        readers = self.readers.get(value, ())
        return bool(readers) and all(map(does, readers))

    def _rule(self, op: Op) -> Dims | None:
        record, rule = record_of(op), dims_of(op)
        if rule is None:
            return None
        for cut in record.cuts(op, rule) if record.cuts else ():
            if cut.stacked is None or self.takes_apart(op.outputs[0], cut.stacked):
                self.cuts[op] = cut
                return cut.labelled(rule)
        return record.sharded_dims(op, rule) if record.sharded_dims else rule
