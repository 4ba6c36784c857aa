"""A VJP as separate forward and backward programs, for a pipeline to schedule.

The backward pass also splits into the inputs' gradient and the weights', the B and W of Zero Bubble
(Qi et al. 2024).
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

from meshwright.cost.activations import choose_residuals
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Value, rename, substitute
from meshwright.ir.inlining import inlined
from meshwright.lowering.rederiving import just_in_time


@dataclasses.dataclass(frozen=True)
class Passes:
    """The result of `differentiate`, rearranged so that no weight is among the residuals.

    The first `fixed` inputs stay the same for a whole step. Every backward graph takes them again,
    and recomputes what depends on them alone, and what is cheap to derive from the residuals. Of
    the gradients, the first `early` are the inputs' and the rest are the weights'.
    """

    primal: Graph
    pullback: Graph
    outputs: int
    fixed: int
    early: int

    @functools.cached_property
    def forward(self) -> Graph:
        """From the inputs to `(*outputs, *residuals)`."""
        results = (*self.primal.outputs[: self.outputs], *self._residuals)
        return extract(self.primal, self.primal.inputs, results, effects=True)

    @functools.cached_property
    def backward(self) -> Graph:
        """From `(*fixed, *residuals, *cotangents)` to all the gradients."""
        given = [*self.primal.inputs[: self.fixed], *self._residuals, *self._cotangents]
        return extract(self._joined, given, self._joined.outputs)

    @functools.cached_property
    def whole(self) -> Graph:
        """`backward`, as it runs where it is not halved."""
        residuals = self.backward.inputs[self.fixed :][: len(self._residuals)]
        cotangents = self.backward.inputs[self.fixed + len(residuals) :]
        return just_in_time(self.backward, residuals, cotangents)

    @functools.cached_property
    def halves(self) -> tuple[Graph, Graph]:
        """`backward` in two, with nothing costly computed twice.

        The first gives the inputs' gradients and then values to hand on. The second takes those
        after the same inputs, and gives the weights' gradients.
        """
        whole = inlined(self.backward, "recompute")
        early, late = whole.outputs[: self.early], whole.outputs[self.early :]
        first = extract(whole, whole.inputs, early)
        made = _computed(first, whole.inputs[self.fixed :])
        read = extract(whole, [*whole.inputs, *made], late).read()
        handed = _kept(first, made, read)
        second = extract(whole, [*whole.inputs, *handed], late)
        return Graph(first.inputs, first.ops, (*early, *handed)), second

    @functools.cached_property
    def _cotangents(self) -> tuple[Value, ...]:
        return self.pullback.inputs[len(self.primal.outputs) - self.outputs :]

    @functools.cached_property
    def _joined(self) -> Graph:
        names = dict(zip(self.pullback.inputs, self.primal.outputs[self.outputs :], strict=False))
        ops = (*self.primal.ops, *substitute(self.pullback.ops, names))
        inputs = (*self.primal.inputs, *self._cotangents)
        return Graph(inputs, ops, rename(self.pullback.outputs, names))

    @functools.cached_property
    def _residuals(self) -> list[Value]:
        varying = self.primal.inputs[self.fixed :]
        offered = [*varying, *_computed(self.primal, varying)]
        read = extract(self._joined, [*self._joined.inputs, *offered], self._joined.outputs).read()
        return _kept(self.primal, offered, read)


def _kept(graph: Graph, offered: Sequence[Value], read: Collection[Value]) -> list[Value]:
    """Those of `offered` from which a later program derives what it reads."""
    needs = dict.fromkeys(read, False)
    return list(choose_residuals(graph.inputs, graph.ops, needs, set(offered), apart=True))


def _computed(graph: Graph, sources: Sequence[Value]) -> list[Value]:
    """The values that operations compute from `sources`, in order."""
    reached = graph.reached(sources)
    return [value for op in graph.ops for value in op.outputs if value in reached]
