"""Losses whose rows interact only at the end: what each row computes alone, and what follows.

A contrastive loss, a router's balance loss and a root mean square are such. Two passes make their
micro-batches exact, as in GradCache.
"""

from collections.abc import Collection, Iterator, Sequence

from meshwright.ir.extract import narrow_scan, prune
from meshwright.ir.graph import Graph, Op, Value, substitute
from meshwright.ir.ops.linearity import Form
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import form_after, record_of
from meshwright.ir.rows.facts import Rows
from meshwright.ir.rows.rules import Fact


def is_share(rows: Rows, value: Value) -> bool:
    """Whether micro-batches can compute a value exactly: as a sum over rows, or row by row."""
    fact = rows.fact(value)
    by_row = fact.dim is not None and fact.position is None and not fact.never
    return not fact.mixed and (value in rows.partial_sums or by_row)


def has_layers(tail: Graph, rows: Rows, parameters: Collection[Value]) -> bool:
    """Whether rows that have interacted go on to a layer, as after batch normalisation."""
    others = (value for value in tail.inputs if rows.dim(value) is not None)
    weights = {x for x in tail.reached(parameters) - tail.reached(others) if x.size > 1}
    return any(
        not weights.isdisjoint(op.inputs) and rows.touches(op) and _may_multiply(op)
        for op in tail.ops
    )


def _may_multiply(op: Op) -> bool:
    record = record_of(op)
    return record.kind is Kind.MATMUL or bool(op.bodies) or record.dims is None


def with_sums_exposed(graph: Graph, rows: Rows) -> Graph:
    """`graph`, where a scan over layers stacks its sums over rows for a second scan to go on with.

    Otherwise a balance loss that is computed in each step would hold the whole scan in the tail.
    """
    ops = [new for op in graph.ops for new in (_in_two(op, rows) if op.name == "scan" else [op])]
    return graph if len(ops) == len(graph.ops) else Graph(graph.inputs, tuple(ops), graph.outputs)


def _in_two(op: Op, rows: Rows) -> Sequence[Op]:
    (body,), length = op.bodies, op.params["length"]
    late = [value for value in op.outputs if rows.fact(value).mixed and rows.dim(value) is None]
    made = (value for inner in body.ops if rows.touches(inner) for value in inner.outputs)
    sums = [x for x in made if rows.fact(x).form is Form.LINEAR and not rows.fact(x).mixed]
    if not late or not sums or op.effect or length != rows.twins[op].params["length"]:
        return [op]
    stacks = [Value((length, *value.shape), value.dtype) for value in sums]
    given = {value: Value.like(value) for value in sums}
    rest = Graph(
        (*body.inputs, *given.values()),
        tuple(substitute(body.ops, given)),
        tuple(given.get(value, value) for value in body.outputs),
    )
    second = narrow_scan(op.replace(inputs=(*op.inputs, *stacks), bodies=(prune(rest),)), late)
    if any(map(rows.touches, (second, *second.bodies[0].ops))):
        return [op]
    stacking = Graph(body.inputs, body.ops, (*body.outputs, *sums))
    first = op.replace(outputs=(*op.outputs, *stacks), bodies=(stacking,))
    first = narrow_scan(first, {*first.outputs} - {*late})
    if not set(late).isdisjoint(first.outputs):
        return [op]
    for stack in stacks:
        rows.facts[stack], rows.partial_sums[stack] = (
            Fact(form=Form.LINEAR, learned=True),
            Form.LINEAR,
        )
    spare = (Value.like(value) if value in first.outputs else value for value in second.outputs)
    return [first, second.replace(outputs=tuple(spare))]


def interacting_terms(graph: Graph, rows: Rows, total: Value) -> list[Value]:
    """The terms of a weighted sum in which rows interact. A mean over rows stays in one piece."""
    producers = graph.producers()

    def interacts(value: Value) -> bool:
        fact = rows.fact(value)
        return bool(fact.mixed) or fact.form in (Form.MAX, Form.MIN)

    def terms(value: Value) -> Iterator[Value]:
        op = producers[value]
        forms = [Form.LINEAR if interacts(x) else rows.fact(x).form for x in op.inputs]
        counted = any(rows.fact(x).counted and not interacts(x) for x in op.inputs)
        scales_by_count = counted and op.name not in ("add", "sub")
        if rows.touches(op) or scales_by_count or form_after(op, forms) is Form.OTHER:
            yield value
        else:
            yield from (term for x in op.inputs if interacts(x) for term in terms(x))

    return list(dict.fromkeys(terms(total))) if interacts(total) else []
