"""A model of XLA's fusion: a loss as matmul kernels, and the fused operations between them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from meshwright.cost.backward import Backward, reverse
from meshwright.cost.rules import flops, matmul_flops
from meshwright.ir.bodies import arguments, carried, differentiated
from meshwright.ir.experts import EXPERTS
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.parallel.expert.dispatch import COMPUTED

# A function such as `exp` is a polynomial of about this many operations.
_SLOW_OPERATIONS = 8
_EXCHANGE_BUFFERS = 8
_COPIES = {"conv_general_dilated": 3, "reduce_window_max": 5, "reduce_window_sum": 2}


@dataclasses.dataclass(frozen=True, slots=True)
class Work:
    """What one operation adds to the kernel that it is part of."""

    op: Op
    kernel: tuple[int, int]
    """Equal for the operations that are fused with each other."""
    span: range
    """The segments that run it."""
    times: float
    """How often each of those runs it for one micro-batch."""
    matmuls: int = 0
    """FLOPs in matmuls and convolutions."""
    elements: int = 0
    """Other operations."""
    draws: int = 0
    """Random numbers."""
    moved: tuple[Value, ...] = ()
    """What it reads from memory or writes there."""
    gradients: tuple[Value, ...] = ()
    """The activations among its inputs that get a gradient."""
    weights: int = 0
    """How many of its other inputs get one."""
    transients: tuple[Value, ...] = ()
    """Its kernel's backward pass holds an array like each of these at once."""
    within: Op | None = None
    """The fused operation that it is part of."""
    computed: float = 1
    """The part of it that a kernel does not skip."""
    redone: bool = False
    """Whether a kernel's backward pass does it again."""

    @property
    def half(self) -> bool:
        """Whether its operands have 16 bits or fewer."""
        return all(getattr(value.dtype, "itemsize", 4) <= 2 for value in self.op.inputs[:2])

    @property
    def backward_matmuls(self) -> tuple[int, int]:
        """How many matmuls like the forward one give the inputs' gradients, and the weights'."""
        weights = min(self.weights, 2 if self.op.name in SIDES else 1)
        return min(len(self.gradients), 2 - weights), weights


def works(backward: Backward, data: Collection[Value], made: Mapping[Value, range]) -> list[Work]:
    """The work of a graph's operations. `made` gives the segments of its values."""
    return list(_Fusion(backward, data, made, range(1), 1).works())


class _Fusion:
    """One graph or body. Fused operations that wait for the same matmuls form one kernel.

    Elementwise work that does not depend on the batch, such as a mask, is done where it is needed.
    """

    def __init__(
        self,
        backward: Backward,
        data: Collection[Value],
        made: Mapping[Value, range],
        span: range,
        times: float,
    ) -> None:
        self._backward, self._made, self._span, self._times = backward, made, span, times
        self._graph = graph = backward.graph
        self._active = graph.reached(data)
        self._original: dict[Value, Value] = {}
        self._level: dict[Op, int] = {}
        self._stored = set(graph.inputs)
        ready: dict[Value, int] = {}
        for op in graph.ops:
            inputs = self._inputs(op)
            if record_of(op).alias and len(inputs) == 1:
                self._original[op.outputs[0]] = inputs[0]
                continue
            level = max((ready.get(value, 0) for value in inputs), default=0)
            if _fuses(op):
                self._level[op] = level
                self._stored.update(value for value in inputs if ready.get(value, 0) < level)
            else:
                self._stored.update(inputs, op.outputs)
            ready.update(dict.fromkeys(op.outputs, level + (op not in self._level)))
        self._stored.update(self._original.get(value, value) for value in graph.outputs)
        lookups = (op for op in graph.ops if record_of(op).kind is Kind.LOOKUP)
        self._picked = {value for op in lookups for value in self._inputs(op)[:1]}
        self._seen: set[tuple[Value, int, int]] = set()
        # For each fused value: its largest source in memory, its level, and the reductions before.
        self._source: dict[Value, tuple[Value, int, int]] = {}

    def works(self) -> Iterator[Work]:
        for index, op in enumerate(self._graph.ops):
            if not op.outputs or op.outputs[0] in self._original:
                continue
            span = next((self._made[v] for v in op.outputs if v in self._made), self._span)
            times = self._times / (len(span) if self._made else 1)
            on_batch = op.outputs[0] in self._active
            if "kernel" in op.params:
                yield from self._kernel(op, span, times)
            elif differentiated(op):
                yield from self._nested(op, span, times) if on_batch else ()
            elif record_of(op).kind is Kind.DRAW:
                yield Work(op, (id(self), ~index), span, times, draws=op.outputs[-1].size)
            elif op in self._level:
                yield from [self._fused(op, span, times)] if on_batch else ()
            elif on_batch or matmul_flops(op):
                yield self._alone(op, index, span, times)

    def _inputs(self, op: Op) -> list[Value]:
        return [self._original.get(value, value) for value in op.inputs if value in self._active]

    def _reached(self, op: Op) -> list[Value]:
        step = self._backward.steps.get(op)
        return [op.inputs[i] for i in step.reached] if step else []

    def _nested(self, op: Op, span: range, times: float) -> Iterator[Work]:
        step, choices = self._backward.steps.get(op), differentiated(op)
        dearest = max(range(len(choices)), key=lambda i: sum(map(flops, choices[i].ops)))
        body = choices[dearest]
        inner = step.bodies[dearest] if step and step.bodies else _without_gradient(body)
        positions = arguments(op, body).items()
        data = [v for v, i in positions if op.inputs[i] in self._active or i in carried(op)]
        steps = op.params["length"] if op.name == "scan" else 1
        found = _Fusion(inner, data, {}, span, times * steps).works()
        return map(_of_experts, found) if op.name == EXPERTS else found

    def _kernel(self, op: Op, span: range, times: float) -> Iterator[Work]:
        """Tiles do the work of the user's own operations. A library stores no scores."""
        kernel, reference = op.params["kernel"], op.params["reference"]
        formula, reached = kernel.formula, self._reached(op)
        data = [value for value in reference.inputs if value in self._active]
        mixtures, computed = [node.op for node in formula.mixtures], kernel.computed
        for work in _Fusion(reverse(reference, reached), data, {}, span, times).works():
            redone = bool(reached) and not op.params["expected"] and work.op not in mixtures
            work = dataclasses.replace(work, within=op, computed=computed, redone=redone)
            if not kernel.library:
                yield work
            elif work.matmuls:
                moved = (value for value in work.moved if value.size < formula.scores.value.size)
                yield dataclasses.replace(work, moved=tuple(moved))

    def _fused(self, op: Op, span: range, times: float) -> Work:
        level, inputs = self._level[op], self._inputs(op)
        sources = [self._source.get(value, (value, -1, 0)) for value in inputs]
        outside = [v for v, (_, at, _) in zip(inputs, sources, strict=True) if at != level]
        read = [value for value in outside if self._first(value, level, 0)]
        inside = [source for source in sources if source[1] == level]
        largest = max([*outside, *(source[0] for source in inside)], key=lambda v: v.size)
        # What follows a reduction must wait for it, and so passes over its source again.
        passes = max((source[2] for source in inside), default=0) + _reduces(op)
        again = [largest] if passes and self._first(largest, level, passes) else []
        self._source.update(dict.fromkeys(op.outputs, (largest, level, passes)))
        written = [value for value in op.outputs if value in self._stored]
        reached = self._reached(op)
        gradients = tuple(v for v in reached if self._original.get(v, v) in read)
        elements = flops(op) * (_SLOW_OPERATIONS if record_of(op).slow else 1)
        moved = (*read, *again, *written)
        kernel = (id(self), level)
        whole = [value for value in written if value not in self._picked]
        held = (*gradients, *again * (passes == 1), *whole, *whole) if reached else ()
        amounts = 0, elements, 0
        return Work(op, kernel, span, times, *amounts, moved, gradients, int(bool(reached)), held)

    def _first(self, value: Value, level: int, passes: int) -> bool:
        new = (value, level, passes) not in self._seen
        self._seen.add((value, level, passes))
        return new

    def _alone(self, op: Op, index: int, span: range, times: float) -> Work:
        matmuls, reached = matmul_flops(op), self._reached(op)
        moved = (*(op.outputs if record_of(op).kind is Kind.LOOKUP else op.inputs), *op.outputs)
        gradients = tuple(value for value in reached if value in self._active)
        amounts = (matmuls, flops(op) - matmuls, 0)
        weights = len(reached) - len(gradients)
        # Convolutions work on padded copies, and pooling on copies and indices.
        held = (*op.outputs, *gradients * _COPIES.get(op.name, 1))
        return Work(op, (id(self), ~index), span, times, *amounts, moved, gradients, weights, held)


def _of_experts(work: Work) -> Work:
    """Experts run in blocks, beside the buffers in which tokens and their gradients travel."""
    tokens = sorted(work.transients, key=lambda value: value.size)[:1] if work.matmuls else []
    held = (*work.transients[:1], *tokens * _EXCHANGE_BUFFERS)
    return dataclasses.replace(work, computed=COMPUTED, transients=held)


def _fuses(op: Op) -> bool:
    if op.name == "custom":
        return all(map(_fuses, op.bodies[0].ops))
    return record_of(op).fuses


def _reduces(op: Op) -> int:
    reduces = record_of(op).kind is Kind.REDUCTION
    return sum(map(_reduces, op.bodies[0].ops)) if op.bodies else reduces


def _without_gradient(graph: Graph) -> Backward:
    return Backward(graph, {}, frozenset(), {}, {}, ())


Sides = list[list[tuple[int, int]]]
"""For each side, its dims: each in the left operand (0), the right (1) or the result (2)."""


def _dot_sides(op: Op) -> Sides:
    summed, batch = op.params["dimension_numbers"]
    free = [
        [(i, dim) for dim in range(op.inputs[i].ndim) if dim not in (*summed[i], *batch[i])]
        for i in (0, 1)
    ]
    return [*free, [(i, dim) for i in (0, 1) for dim in summed[i]]]


def _conv_sides(op: Op) -> Sides:
    _, kernel, out = op.params["dimension_numbers"]
    positions = [(2, dim) for dim in (out[0], *out[2:])]
    return [positions, [(1, kernel[0])], [(1, dim) for dim in kernel[1:]]]


SIDES = {"dot_general": _dot_sides, "conv_general_dilated": _conv_sides}
