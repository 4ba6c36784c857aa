"""The one walker for nested bodies: how values enter, go round and leave loops, branches and calls.

It knows an operation only by the `Nesting` in its record.
"""

from collections.abc import Callable, Iterable, Iterator

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.record import Nesting
from meshwright.ir.ops.table import record_of


def results(op: Op) -> tuple[Graph, ...]:
    """The bodies that compute an operation's outputs. Of several, one runs."""
    nesting = record_of(op).nesting
    return op.bodies[:1] if nesting is Nesting.CUSTOM else op.bodies[nesting is Nesting.WHILE :]


def differentiated(op: Op) -> tuple[Graph, ...]:
    """The bodies through which a gradient passes. A custom derivative has none."""
    return results(op) if op.bodies and record_of(op).nesting is not Nesting.CUSTOM else ()


def tests(op: Op) -> tuple[Graph, ...]:
    """The body that says whether a loop goes on, if there is one."""
    return op.bodies[:1] if record_of(op).nesting is Nesting.WHILE else ()


def steering(op: Op) -> list[Value]:
    """The values that choose a branch, or end a loop."""
    index = op.inputs[: len(op.inputs) - len(op.bodies[0].inputs)]
    return [*index, *(test.outputs[0] for test in tests(op))]


def arguments(op: Op, body: Graph) -> dict[Value, int]:
    """For each input of a body, the position of the operation's input that it comes from."""
    return {value: i for i, value in enumerate(body.inputs, len(op.inputs) - len(body.inputs))}


def carried(op: Op) -> range:
    """The positions of the inputs that a loop carries. Its step returns them first."""
    if record_of(op).nesting not in (Nesting.SCAN, Nesting.WHILE):
        return range(0)
    return range(op.params["consts"], op.params["consts"] + op.params.get("carry", len(op.outputs)))


def carries(op: Op, body: Graph) -> list[tuple[Value, Value]]:
    """What a loop carries, at the start and at the end of a step."""
    return [(body.inputs[i], end) for i, end in zip(carried(op), body.outputs, strict=False)]


def stacked(op: Op) -> tuple[Value, ...]:
    """The inputs of which each step of a scan reads one slice."""
    return op.inputs[carried(op).stop :] if record_of(op).nesting is Nesting.SCAN else ()


def follow(
    op: Op,
    visit: Callable[[Graph], object],
    hand: Callable[[Value, Value, int], object],
    carry: Callable[[Value, Value], bool],
) -> None:
    """Take a forward analysis through an operation's bodies, to a fixed point.

    `hand(source, target, shift)` passes what is known of a value into a body or out of it, and
    `shift` is what that adds to its dims. `carry(start, end)` merges the end of a step into its
    start, and says whether that changed anything, in which case the body is visited again.
    """
    for body in results(op):
        for inner, i in arguments(op, body).items():
            hand(op.inputs[i], inner, inner.ndim - op.inputs[i].ndim)
        visit(body)
        while sum(carry(start, end) for start, end in carries(op, body)):
            visit(body)
        for test in tests(op):
            for source, target in zip(body.inputs, test.inputs, strict=True):
                hand(source, target, 0)
            visit(test)
        for inner, outer in zip(body.outputs, op.outputs, strict=True):
            hand(inner, outer, outer.ndim - inner.ndim)


def forward_ops(graph: Graph) -> Iterator[Op]:
    """Every operation, those in bodies too, but for the rules of custom derivatives."""
    for op in graph.ops:
        yield op
        for body in (*tests(op), *results(op)) if op.bodies else ():
            yield from forward_ops(body)


def reached(
    graph: Graph,
    sources: Iterable[Value],
    affected: Callable[[Op], Iterable[Value]] = lambda op: op.outputs,
    enters: Callable[[Op], object] = lambda op: op.bodies,
) -> set[Value]:
    """The sources and all that depends on them, in the bodies of the operations that it `enters`.

    `affected` gives the outputs that any input of an operation reaches, whatever its bodies do.
    """
    found = set(sources)

    def hand(source: Value, target: Value, shift: int = 0) -> bool:
        if new := source in found and target not in found:
            found.add(target)
        return new

    def visit(graph: Graph) -> None:
        for op in graph.ops:
            if not found.isdisjoint(op.inputs):
                if enters(op):
                    follow(op, visit, hand, lambda start, end: hand(end, start))
                found.update(affected(op))

    visit(graph)
    return found


def varied(graph: Graph, wrt: Iterable[Value]) -> set[Value]:
    """The values that change smoothly with those in `wrt`, in bodies too."""

    def smooth(op: Op) -> Iterable[Value]:
        return () if record_of(op).flat or differentiated(op) else filter(is_inexact, op.outputs)

    return reached(graph, wrt, smooth, differentiated)
