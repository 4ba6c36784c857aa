"""`LossGraph`: a task's loss traced for one batch shape, with the role of each input and output."""

import dataclasses
import functools
from typing import Any

from meshwright.ir.experts import EXPERTS
from meshwright.ir.graph import Graph, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.sharding.batches import BatchShape


@dataclasses.dataclass(frozen=True, eq=False)
class LossGraph:
    """`graph` maps `(*variables, key, *batch)` to `(loss, *aux, *new values of changed)`."""

    graph: Graph
    paths: tuple[str, ...]
    parameters: frozenset[str]
    """The paths of the framework's parameters, frozen ones too."""
    trained: tuple[str, ...]
    changed: tuple[str, ...]
    """The paths of the state that a call changes."""
    batch: BatchShape
    aux_tree: Any
    """Turns the list of `aux` arrays back into what the loss returned."""
    overwritten: frozenset[str] = frozenset()
    """The parameters whose "gradient" is their next value, as float8's scales are."""
    unrouted: tuple[str, ...] = ()
    """For each mixture of experts that must run as written, why."""

    @functools.cached_property
    def routes(self) -> bool:
        """Whether it routes tokens to experts."""
        return any(op.name == EXPERTS for op in self.graph.walk())

    @functools.cached_property
    def variables(self) -> dict[str, Value]:
        return dict(zip(self.paths, self.graph.inputs, strict=False))

    @property
    def key(self) -> Value:
        return self.graph.inputs[len(self.paths)]

    @property
    def leaves(self) -> tuple[Value, ...]:
        return self.graph.inputs[len(self.paths) + 1 :]

    @property
    def loss(self) -> Value:
        return self.graph.outputs[0]

    @property
    def aux(self) -> tuple[Value, ...]:
        return self.graph.outputs[1 : len(self.graph.outputs) - len(self.changed)]

    @property
    def state(self) -> tuple[Value, ...]:
        return self.graph.outputs[1 + len(self.aux) :]

    def backbone(self, graph: Graph | None = None) -> Backbone:
        """The backbone of the loss, or of a graph whose first inputs stand for the loss's."""
        graph = graph or self.graph
        pairs = zip(graph.inputs, self.paths, strict=False)
        parameters = {value: path for value, path in pairs if path in self.parameters}
        leaves = graph.inputs[len(self.paths) + 1 : len(self.graph.inputs)]
        return Backbone(graph, parameters, leaves)

    @property
    def ordered(self) -> bool:
        """Whether the loss draws random numbers or changes state, so that micro-batches show."""
        return bool(self.changed) or any(
            record_of(op).kind is Kind.DRAW for op in self.graph.walk()
        )
