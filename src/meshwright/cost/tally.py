"""Forward and backward FLOPs, attributed to the forward operations that cause them."""

from collections.abc import Iterable, Iterator, Sequence

from meshwright.cost.backward import Backward, Step
from meshwright.cost.counting import FormulaCounter
from meshwright.cost.declared import REPLACED, STAND_IN, UNTRACED, declaration
from meshwright.ir import bodies
from meshwright.ir.graph import Op
from meshwright.ir.marks import marks_in
from meshwright.ir.ops.flops import Work

Shares = Iterator[tuple[Op, Work]]


class Tally:
    """Goes into loops and branches, so that the layers in them get their own shares."""

    def __init__(self, count: FormulaCounter) -> None:
        self._count = count
        self._bearers: dict[tuple[object, ...], Op] = {}
        self._steps: dict[tuple[object, ...], Work] = {}

    def forward(self, ops: Iterable[Op]) -> Shares:
        for op in ops:
            if inside := bodies.differentiated(op):
                for test in bodies.tests(op):
                    yield from self._repeated(op, self.forward(test.ops))
                yield from self._dearest(op, [self.forward(body.ops) for body in inside])
            else:
                yield op, self._own(op)

    def backward(self, backward: Backward) -> Shares:
        for op, step in backward.steps.items():
            if STAND_IN not in _kinds(op):
                yield op, self._step(step)
            if step.bodies:
                yield from self._dearest(op, [*map(self.backward, step.bodies)])
        for op in backward.recomputed:
            if backward.forward[op] is op:
                yield from self.forward([op])
            else:
                yield backward.forward[op], self._count.op(op)

    def _own(self, op: Op) -> Work:
        kinds = _kinds(op)
        if UNTRACED in kinds:
            self._count.notes[_UNTRACED_NOTE] = None
        if STAND_IN in kinds:
            return Work()
        if REPLACED in kinds:
            return Work(self._count.op(op).matmul, 0)
        if (declared := declaration(op, self._count)) is None:
            return self._count.op(op)
        # Each output has the label, in case the others are unused. The first one counts.
        first = self._bearers.setdefault((declared[0], *map(id, op.calls[:-1])), op)
        return Work(0, declared[1] if first is op else 0)

    def _step(self, step: Step) -> Work:
        op = step.op
        if step.missing:
            self._count.note(f"JAX cannot differentiate '{op.name}', so backward leaves it out", op)
        if op.name == "while":
            self._count.note("JAX cannot differentiate a while loop: backward counts a scan", op)
        if step.derivative is None:
            return step.work(self._count)
        key = (step.derivative, *(value.shape for value in step.sums))
        if key not in self._steps:
            self._steps[key] = step.work(self._count)
        return self._steps[key]

    def _repeated(self, op: Op, shares: Shares) -> Shares:
        times = self._count.repeats(op)
        return ((inner, work * times) for inner, work in shares)

    def _dearest(self, op: Op, branches: Sequence[Shares]) -> Shares:
        """The shares of the dearest branch. If that depends on the sizes, `op` takes it all."""
        if len(branches) == 1:
            return self._repeated(op, branches[0])
        shares = [list(branch) for branch in branches]
        totals = [sum((work for _, work in branch), Work()) for branch in shares]
        dearest = self._count.dearest(totals)
        return iter(shares[totals.index(dearest)] if dearest in totals else [(op, dearest)])


_UNTRACED_NOTE = (
    "An Fn with declared outputs could not be traced, so it counts only the flops that it declares."
)


def _kinds(op: Op) -> set[str]:
    return {mark.kind for source in op.calls for mark in marks_in(source)}
