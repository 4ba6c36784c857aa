"""Finding the sequence dim from the recognised attention, and splitting a graph along it."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from meshwright.errors import Error
from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.loss import LossGraph
from meshwright.parallel.spmd.blocks import Blocks, Work, blocks_of, kernel_work, work_along
from meshwright.parallel.spmd.partition import Partitioner
from meshwright.parallel.spmd.propagation import Propagation, is_entered
from meshwright.patterns.formula import ATTENTION, Formula
from meshwright.patterns.fusing import Finding
from meshwright.sharding.axes import CONTEXT

# Gathering less than this share of the queries' bytes is not worth a word.
_SMALL = 0.25


def attentions(findings: Sequence[Finding]) -> list[Finding]:
    """Those findings that are attention over a sequence of queries."""
    fused = ((x, x.outcome) for x in findings if isinstance(x.outcome, Op))
    return [x for x, op in fused if op.name == ATTENTION and op.params["formula"].query]


def sequence_length(findings: Sequence[Finding]) -> int:
    """The longest sequence that attention runs along, or 1."""
    return max(
        (query.size for x in attentions(findings) if (query := _formula(x).query)), default=1
    )


def require_attention(findings: Sequence[Finding], degree: int) -> None:
    if (length := sequence_length(findings)) >= degree:
        return
    if length > 1:
        raise Error(
            f"context={degree} is more than the {length} positions of the sequence. Use a divisor "
            f"of the devices that is at most {length}, and give the others to data or tensor."
        )
    misses = (
        f" One softmax was passed over, because {x.outcome}."
        for x in findings
        if isinstance(x.outcome, str)
    )
    raise Error(
        f"context={degree} splits the sequence that attention runs along, and no attention was "
        "found in the loss: a softmax between two matmuls, or jax.nn.dot_product_attention."
        f"{next(misses, '')}\nUse context=1, and give the devices to data, tensor or stages."
    )


def split_sequence(
    loss: LossGraph, graph: Graph, findings: Sequence[Finding], degree: int
) -> "SequenceSplit":
    """For a graph whose first inputs stand for the loss's. `findings` may be left unfused in it."""
    backbone = loss.backbone(graph)
    pairs = zip(backbone.leaves, loss.batch.leaves, strict=True)
    return SequenceSplit(
        backbone, findings, degree, [x for x, y in pairs if y.row_axis is not None]
    )


@dataclasses.dataclass(frozen=True, eq=False)
class SequenceSplit:
    """A graph's values and work along the sequence, over `degree` devices."""

    backbone: Backbone
    findings: Sequence[Finding]
    degree: int
    rowed: Collection[Value]
    """The arrays of the batch that may arrive in blocks."""

    @functools.cached_property
    def found(self) -> Propagation:
        graph, seeds = self.backbone.graph, {}
        ops = list(bodies.forward_ops(graph))
        for op in ops:
            if op.name == ATTENTION and (work := self._around(op)):
                seeds[op] = work
        unfused = {x.dot.outputs[0]: _formula(x) for x in attentions(self.findings)}
        for op in ops:
            if op.name == "dot_general" and (formula := unfused.get(op.outputs[0])):
                assert formula.query is not None
                queries = {formula.query: Blocks.even(0, formula.query.size, self.degree)}
                blocks = blocks_of(formula.layout, queries)
                if blocks and (work := work_along(op, len(op.inputs), blocks)):
                    seeds[op] = work
        inner = (value for op in ops for body in op.bodies for value in body.inputs)
        every = {*inner, *(value for op in ops for value in op.outputs)}
        found = Propagation(graph, every - self.backbone.activations, {}, seeds)
        for value in self.rowed:
            found.take_in_blocks(value)
        return found

    def _around(self, op: Op) -> Work | None:
        """Masks and tables reach attention whole, since it needs them whole in the end."""
        formula: Formula = op.params["formula"]
        if formula.query is None:
            return None
        factors = {x: Blocks.even(0, x.size, self.degree) for x in (formula.query, formula.inner)}
        if (work := kernel_work(op, factors)) is None:
            return None
        pairs = zip(op.inputs, work.inputs, strict=True)
        inputs = [x if value in self.backbone.activations else None for value, x in pairs]
        return dataclasses.replace(work, inputs=inputs)

    def partitioned(self, shares: int) -> Graph:
        """The graph of one device. Its outputs are whole, and the first `shares` have gradients."""
        graph = self.backbone.graph
        last = ["real_gradient" if is_inexact(value) else None for value in graph.outputs[:shares]]
        partitioner = Partitioner(CONTEXT, _on_device, _own_bits)
        return partitioner.graph(self.found, graph, [None] * len(graph.outputs), last)

    @functools.cached_property
    def unsplit(self) -> set[Value]:
        found = self.found
        return {value for op in found.ops() if op not in found.work for value in op.outputs}

    @functools.cached_property
    def gathers(self) -> list[tuple[Op, Value]]:
        """Each split value that an operation needs whole, or in other blocks."""
        found = self.found
        return [
            (op, value)
            for op in found.ops()
            for value, needed in zip(op.inputs, found.needs(op), strict=True)
            if (held := found.blocks.get(value)) and held != needed and held.length > held.size
        ]

    @property
    def notes(self) -> list[str]:
        places = dict.fromkeys(f"{x.name} at {x.line}" if x.line else x.name for x in self._slow())
        return [
            f"context={self.degree} cannot split {place}, which mixes positions. The result is "
            "exact, but each device holds the whole sequence there and repeats that work."
            for place in places
        ]

    def _slow(self) -> Iterator[Op]:
        found, activations = self.found, self.backbone.activations
        formulas = [_formula(x) for x in attentions(self.findings)]
        least = _SMALL * min(formula.scores.args[0].value.size for formula in formulas)
        yield from (op for op, x in self.gathers if x.size >= least and op not in found.work)
        whole = found.graph.reached(x for _, x in self.gathers)
        makers = {value: op for op in found.ops() for value in op.outputs}
        for op in found.ops():
            for value, needed in zip(op.inputs, found.needs(op), strict=True):
                unsplit = needed and value in activations and value not in found.blocks
                new = value in makers and value not in whole and not is_entered(op)
                if unsplit and new and value.size >= least:
                    yield makers[value]


def _formula(finding: Finding) -> Formula:
    assert isinstance(finding.outcome, Op)
    formula: Formula = finding.outcome.params["formula"]
    return formula


def _on_device(value: Value, blocks: Blocks | None) -> Value:
    if blocks is None:
        return dataclasses.replace(value)
    inner = value.row_inner
    if inner and value.row_dim == blocks.dim and inner >= blocks.length:
        inner = inner // blocks.length * blocks.size
    return dataclasses.replace(value, shape=blocks.shape(value), row_inner=inner)


def _own_bits(op: Op, blocks: Blocks) -> Op:
    return op.replace(name="own_bits", params={"blocks": blocks}, primitive=None)
