"""Every expert on every token, and then a sum that is weighted by gates which are mostly zero."""

from collections.abc import Callable, Iterator

from meshwright.ir.graph import Op
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import dims_of, record_of
from meshwright.patterns.experts.assembly import Laid, Mixture, token_dims
from meshwright.patterns.experts.core import Node, Walk, input_layouts, one_token
from meshwright.patterns.experts.gates import Liveness, choices, is_zero
from meshwright.patterns.experts.surroundings import (
    Surroundings,
    UnroutedError,
    Written,
    ranked_size,
)
from meshwright.patterns.factors import Factor, flat, fresh


def summed_labels(op: Op) -> dict[int, int]:
    """The size of each label that a matmul or a sum adds up over."""
    rule = dims_of(op)
    assert rule is not None
    pairs = zip(rule.inputs[0], op.inputs[0].shape, strict=True)
    return {x: n for x, n in pairs if x is not None and x not in rule.outputs[0] and n > 1}


def stacks_along(around: Surroundings, expert: Factor) -> Callable[[Node], bool]:
    """The test for a weight that has a matrix for each expert."""

    def is_stack(node: Node) -> bool:
        own = flat(node.layout)
        return node.value not in around.batch and expert in own and len(own) > 2

    return is_stack


def features_of(root: Node, is_stack: Callable[[Node], bool]) -> set[Factor]:
    """The factors that cannot number tokens: those of weights, and those that are mixed."""
    nodes = root.walk()
    sides = (arg.source for x in nodes if x.op and x.op.name == "dot_general" for arg in x.args)
    layouts = (*(x.layout for x in sides if is_stack(x)), *((x.mixed,) for x in nodes))
    return {factor for layout in layouts for factor in flat(layout)}


def dense(around: Surroundings, op: Op) -> list[Op] | None:
    """The operations that replace `op`, if it is such a sum."""
    routers = [x for value in op.inputs for x in around.routers.get(value, ())]
    for label, size in summed_labels(op).items():
        if size in map(ranked_size, routers):
            expert, layout = Factor(size, whole=True), fresh(op.outputs[0].shape)
            layouts, _ = input_layouts(op, op.outputs[0], layout, {label: (expert,)})
            is_stack = stacks_along(around, expert)
            root = Walk(around, (expert,), is_stack).root(op, layout, layouts)
            if root.core and (found := _routed(around, root, expert, is_stack)):
                return found
    return None


def _routed(
    around: Surroundings, root: Node, expert: Factor, is_stack: Callable[[Node], bool]
) -> list[Op] | None:
    nodes = root.walk()
    matmuls = [set(flat(x.layout)) for x in nodes if x.core and not any(y.core for y in x.args)]
    tokens = tuple(set(flat(root.layout)).intersection(*matmuls) - features_of(root, is_stack))
    if not tokens:
        return None
    assert root.op is not None
    written = Written(root.op)
    liveness = Liveness(around, written)
    gates = (x for x in _factors(around, root) if expert in flat(x.layout))
    if (gate := next((x for x in gates if liveness.of(x.value)), None)) is None:
        raise UnroutedError("its gates, or their derivatives, are not zero for the other experts")
    require_private(around, root, root.op)
    mixture = Mixture(
        token_dims(root.layout, tokens),
        (expert,),
        [Laid(node.value, node.layout) for node in root.operands],
        one_token(root, {*tokens, expert}),
        choices(around, gate.value, expert.size),
    )
    active = mixture.active(written, Laid(liveness.of(gate.value) or gate.value, gate.layout))
    return mixture.ops(written, active, Laid(root.value, root.layout))


def _factors(around: Surroundings, node: Node) -> Iterator[Node]:
    """The operands that make a node zero, and its derivatives too, wherever they are not live."""
    if (op := node.op) is None:
        yield node
    elif op.name == "select_n" and len(node.args) == 3 and is_zero(around, op.inputs[1]):
        yield from (x for i in (0, 2) for x in _factors(around, node.args[i]))
    elif op.name in ("mul", "dot_general"):
        yield from (x for arg in node.args for x in _factors(around, arg))
    elif (
        op.name in ("convert_element_type", "reduce_sum", "div") or record_of(op).kind is Kind.VIEW
    ):
        yield from _factors(around, node.args[0])


def require_private(around: Surroundings, root: Node, end: Op) -> None:
    """Whatever else read the experts' work would have it all computed anyway."""
    inside = [node for node in root.walk() if node.core]
    ops = {end, *(node.op for node in inside)}
    for node in (node for node in inside if node.op is not end):
        for reader in (x for x in around.readers[node.value] if x not in ops):
            what = f"{reader.name} at {reader.line} reads" if reader else "the loss returns"
            raise UnroutedError(f"{what} what every expert makes of every token")
