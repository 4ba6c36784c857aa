"""`BatchAnalysis`: whether gradient accumulation is exact for a loss, and if not, why."""

import dataclasses
import functools
from collections.abc import Callable

from meshwright.frontends.base import is_inexact
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.linearity import Form
from meshwright.ir.ops.table import is_unknown
from meshwright.ir.rows.facts import Rows, Twins, pair
from meshwright.ir.rows.retracing import Retracing
from meshwright.ir.rows.rules import FLOWS_BACK, UNKNOWN, because
from meshwright.ir.rows.tails import has_layers, is_share, with_sums_exposed


@dataclasses.dataclass(frozen=True, eq=False)
class BatchAnalysis:
    """A loss, and what a second trace shows about its rows. Each part is found on first use."""

    whole: LossGraph
    retrace: Callable[[int], LossGraph]
    """Traces the same loss for another number of rows."""
    origin: "BatchAnalysis | None" = None
    """The analysis of the loss from which this one was extracted, if it was."""
    exact: bool = True
    """Whether the task asks for the whole batch's loss where rows interact."""

    @functools.cached_property
    def other(self) -> LossGraph | None:
        """A trace with more rows, unless the loss works only for this count."""
        for rows in (self.whole.batch.rows + 1, self.whole.batch.rows * 2):
            try:
                return self.retrace(rows)
            except Exception:
                # The user never asked for this count, so whatever it raises is no error of theirs.
                continue
        return None

    @functools.cached_property
    def rows(self) -> Rows | None:
        """The facts about each value, if the two traces are the same program."""
        twins: Twins = {}
        if self.whole.batch.rows == 1 or self.other is None:
            return None
        origin = self.origin or self
        retracing = Retracing(origin.whole, origin.retrace)
        same = pair(self.whole.graph, self.other.graph, twins)
        return Rows(self.whole, self.other, twins, retracing) if same else None

    @functools.cached_property
    def reason(self) -> str | None:
        """Why rows interact, or `None` if accumulating their sums gives the whole batch's loss."""
        whole, rows = self.whole, self.rows
        if rows is None:
            inside = {
                x for op in whole.graph.walk() if op.name == "rowwise" for x in op.bodies[0].walk()
            }
            opaque = next(
                (op for op in whole.graph.walk() if is_unknown(op) and op not in inside), None
            )
            other = "the loss is another program for another number of rows"
            return f"{other}, and {because(UNKNOWN, opaque)}" if opaque else other
        if effects := [op for op in whole.graph.walk() if op.effect == "other"]:
            return because("the loss has a side effect", effects[-1])
        fact = rows.fact(whole.loss)
        if fact.mixed or fact.form in (Form.MAX, Form.MIN):
            return fact.mixed or "the loss is the largest or smallest over the rows"
        if any(rows.dim(value) is not None for value in whole.graph.reached(self.statistics)):
            return FLOWS_BACK
        tail = extract(whole.graph, [*whole.graph.inputs, *rows.partial_sums], [whole.loss])
        if self.varies(tail):
            return "the loss reads random numbers or changing state outside its sums over rows"
        return None

    def varies(self, tail: Graph) -> bool:
        """Whether a part of the loss reads what differs from one micro-batch to the next."""
        whole = self.whole
        return not tail.read().isdisjoint({whole.key, *map(whole.variables.get, whole.changed)})

    @functools.cached_property
    def two_pass(self) -> bool:
        """Whether rows interact, but only at the end, and the task asks for the exact result."""
        whole, rows = self.whole, self.rows
        if not (self.reason and self.exact) or rows is None:
            return False
        if any(op.effect == "other" for op in whole.graph.walk()):
            return False
        # Running statistics are each micro-batch's own, so the rows must be normalised by those.
        sums = self._made_for_state.intersection([*rows.counts, *rows.partial_sums])
        if any(rows.dim(value) is not None for value in whole.graph.reached(sums)):
            return False
        made = (value for op in self.graph.ops for value in op.outputs)
        shares = [value for value in made if value in self.from_model and is_share(rows, value)]
        tail = extract(self.graph, [*whole.graph.inputs, *rows.counts, *shares], [whole.loss])
        parameters = [whole.variables[path] for path in whole.parameters]
        return not self.varies(tail) and not has_layers(tail, rows, parameters)

    @property
    def inexact(self) -> str | None:
        """Why micro-batches do not give the whole batch's loss, or `None` if they do."""
        return None if self.two_pass else self.reason

    @property
    def keeps_whole(self) -> str | None:
        """Why the planner must not choose micro-batches, if it must not."""
        return (self.inexact or self.feedback) if self.exact else None

    @functools.cached_property
    def graph(self) -> Graph:
        """The loss's graph, with its sums over rows laid open where two passes may need them."""
        if self.reason and self.exact and self.rows is not None:
            return with_sums_exposed(self.whole.graph, self.rows)
        return self.whole.graph

    @functools.cached_property
    def feedback(self) -> str | None:
        """Why a micro-batch's loss depends on the rows before it, though `reason` may be `None`."""
        whole = self.whole
        if not whole.changed:
            return None
        from_batch = whole.graph.reached(whole.leaves)
        read = extract(whole.graph, whole.graph.inputs, [whole.loss]).read()
        for path, new in zip(whole.changed, whole.state, strict=True):
            if new in from_batch and whole.variables[path] in read and is_inexact(new):
                return f"the loss reads '{path}', which it also updates from the rows"
        return None

    @functools.cached_property
    def state(self) -> Graph:
        """The part of the graph that computes the new state."""
        return extract(self.whole.graph, self.whole.graph.inputs, self.whole.state)

    @functools.cached_property
    def statistics(self) -> set[Value]:
        """The counts that also reach the state, which must see each micro-batch's own."""
        return self._made_for_state.intersection(self.rows.counts if self.rows else ())

    @functools.cached_property
    def _made_for_state(self) -> set[Value]:
        return {value for op in self.state.ops for value in op.outputs}

    @functools.cached_property
    def state_reads_rows(self) -> bool:
        """Whether the new state depends on the rows or their number, unlike a counter."""
        rows = self.rows
        return (
            rows is None
            or any(map(rows.touches, self.state.walk()))
            or any(map(rows.sized, self.state.constants()))
        )

    @functools.cached_property
    def from_model(self) -> set[Value]:
        """The values that depend on a variable or the key: those worth computing in pieces."""
        return self.graph.reached([*self.whole.variables.values(), self.whole.key])
