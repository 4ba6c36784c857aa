"""An expert's own operations, found by walking back from where the experts' results are combined.

The walk names each dim by factors. Those that number tokens and experts are the *slots*: with them
at size 1, the user's operations are one expert on one token.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.ir.graph import Op, Value
from meshwright.ir.interpreter import Interpreter, apply
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of, resized
from meshwright.patterns import factors
from meshwright.patterns.experts.pointwise import on_shape, rule_of
from meshwright.patterns.experts.surroundings import Surroundings
from meshwright.patterns.factors import Factors, Layout, Mismatch, flat, fresh, leaves

_KINDS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION)
_OTHERS = ("dot_general", "slice", "split", "concatenate", "pad", "cumsum", "stack", "unstack")
_RELABELS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A value, and unless it is an operand, how the expert computes it."""

    value: Value
    layout: Layout
    op: Op | None = None
    args: tuple["Node", ...] = ()
    core: bool = False
    """Whether it follows from a matmul by an expert's weight."""
    mixed: Factors = ()
    """The factors along which its operation mixes positions."""

    @property
    def source(self) -> "Node":
        """What it is a relabelling or a cast of."""
        passes = self.op is not None and self.op.name in (*_RELABELS, "convert_element_type")
        return self.args[0].source if passes else self

    def walk(self) -> list["Node"]:
        """It and all that it reads, in an order in which they can run."""
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            for arg in node.args:
                if arg not in found:
                    visit(arg)
            found[node] = None

        visit(self)
        return list(found)

    @property
    def operands(self) -> list["Node"]:
        return [x for x in self.walk() if x.op is None and not is_number(x.value)]


def is_number(value: Value) -> bool:
    return value.constant and not value.shape


def input_layouts(
    op: Op, out: Value, layout: Layout, summed: Mapping[int, Factors] | None = None
) -> tuple[list[Layout], Factors]:
    """Those of an operation's inputs, and the factors that it mixes. `summed` is by label."""
    if op.name in _RELABELS:
        return factors.before(op, layout, out), ()
    known = record_of(op).kind in _KINDS or op.name in (*_OTHERS, "custom")
    if not known or (rule := rule_of(op)) is None:
        raise Mismatch
    pairs = list(zip(rule.outputs[op.outputs.index(out)], layout, strict=True))
    by_label = {**(summed or {}), **{label: dim for label, dim in pairs if label is not None}}

    def of(label: int | None, size: int) -> Factors:
        (new,) = fresh([size])
        return new if label is None else by_label.setdefault(label, new)

    layouts = [
        tuple(map(of, *each))
        for each in zip(rule.inputs, (v.shape for v in op.inputs), strict=True)
    ]
    return layouts, tuple(x for label, dim in pairs if label is None for x in dim)


class Walk:
    """Goes back through whatever has all the `required` factors and keeps them apart."""

    def __init__(
        self,
        around: Surroundings,
        required: Factors,
        is_stack: Callable[[Node], bool],
        special: Callable[[Op], bool] = lambda op: False,
        named: Factors = (),
    ) -> None:
        """A `special` operation makes an operand that the caller replaces, whatever its casts.

        The `named` factors may turn out to be slots too.
        """
        self._around, self._required = around, required
        self._is_stack, self._special = is_stack, special
        self._named = (*required, *named)
        self._seen: dict[Hashable, Node] = {}
        self._operands: dict[Hashable, Node] = {}

    def root(self, op: Op, layout: Layout, layouts: Sequence[Layout]) -> Node:
        self._named += flat(layout)
        return self._applied(op, op.outputs[0], layout, layouts, ())

    def node(self, value: Value, layout: Layout) -> Node:
        if (key := self._key(value, layout)) not in self._seen:
            self._seen[key] = self._entered(value, layout) or self.operand(value, layout)
        return self._seen[key]

    def _key(self, value: Value, layout: Layout) -> Hashable:
        """Each reader names the dims that it sums over anew, so those names do not count."""
        named = set(leaves(self._named))
        return value, tuple(tuple(x if x in named else None for x in leaves(dim)) for dim in layout)

    def _entered(self, value: Value, layout: Layout) -> Node | None:
        op, required = self._around.producers.get(value), set(leaves(self._required))
        if op is None or value not in self._around.batch or not required <= set(flat(layout)):
            return None
        try:
            layouts, mixed = input_layouts(op, value, layout)
        except Mismatch:
            return None
        if (
            self._special(op)
            or value in self._around.finished
            or not required.isdisjoint(leaves(mixed))
        ):
            return None
        node = self._applied(op, value, layout, layouts, mixed)
        # An outer product, as of the tokens and their gates, is better made for each pair.
        grows = op.name in ("mul", "dot_general") and all(x.size < value.size for x in op.inputs)
        return node if node.core or (grows and not self._around.is_layer(op)) else None

    def _applied(
        self, op: Op, value: Value, layout: Layout, layouts: Sequence[Layout], mixed: Factors
    ) -> Node:
        args = tuple(map(self.node, op.inputs, layouts))
        matmul = op.name == "dot_general" and any(self._is_stack(arg.source) for arg in args)
        return Node(value, layout, op, args, matmul or any(arg.core for arg in args), mixed)

    def operand(self, value: Value, layout: Layout) -> Node:
        """A value that the expert is given, in the form from before it was broadcast."""
        op = self._around.producers.get(value)
        given = self._operands.setdefault(self._key(value, layout), Node(value, layout))
        if op is None or op.name not in (*_RELABELS, "convert_element_type"):
            return given
        try:
            inner = self.operand(op.inputs[0], factors.before(op, layout, value)[0])
        except Mismatch:
            return given
        maker = self._around.producers.get(inner.source.value)
        if op.name in _RELABELS or (maker and self._special(maker)):
            return Node(value, layout, op, (inner,))
        return given


def own_shape(layout: Layout, slots: Collection[Any]) -> tuple[int, ...]:
    """The shape of a value for one token and one expert."""
    return tuple(math.prod(x.size for x in leaves(dim) if x not in slots) for dim in layout)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def one_token(root: Node, slots: Collection[Any]) -> Callable[..., Any]:
    """The expert as a function of `root.operands`. No array of it has a dim of size 1."""
    nodes, operands = root.walk(), root.operands
    shapes = {node: own_shape(node.layout, slots) for node in nodes}

    def expert(*args: jax.Array) -> Any:
        found: dict[Node, Any] = dict(zip(operands, args, strict=True))
        results: dict[Hashable, Sequence[Any]] = {}
        for node in (node for node in nodes if node not in found):
            if (op := node.op) is None:
                found[node] = node.value.data
                continue
            if (key := (op, *(id(found[arg]) for arg in node.args))) not in results:
                given = [(found[arg], shapes[arg]) for arg in node.args]
                results[key] = _run(op, node.value, shapes[node], given)
            found[node] = results[key][op.outputs.index(node.value)]
        return found[root]

    return expert


def _run(
    op: Op, out: Value, shape: tuple[int, ...], given: Sequence[tuple[Any, tuple[int, ...]]]
) -> Sequence[Any]:
    """`op` on squeezed arrays, each with its shape from before. `shape` is that of `out`."""
    arrays, own = [x for x, _ in given], squeezed(shape)
    alike = all(squeezed(each) in (own, ()) for _, each in given)
    if op.name == "custom" and (rule := rule_of(op)):
        before = next(each for (_, each), x in zip(given, op.inputs, strict=True) if x.shape)
        order = [dim for dim in rule.outputs[0] if dim is not None and before[dim] != 1]
        (result,) = Interpreter()(on_shape(op, squeezed(before)), arrays)
        return [lax.transpose(result, [*map(sorted(order).index, order)])]
    if factors.is_elementwise(op) and alike:
        return apply(op, arrays)
    if op.name == "dot_general":
        return [_matmul(op, arrays, [each for _, each in given])]
    moves = op.name == "transpose" and len(own) > 1
    if (
        op.name in (*_RELABELS, "reduce_sum")
        and not moves
        and math.prod(given[0][1]) == math.prod(own)
    ):
        return [jnp.reshape(arrays[0], own)]
    inputs = [Value(each, value.dtype) for (_, each), value in zip(given, op.inputs, strict=True)]
    outputs = [
        Value(
            tuple(n if a == b else a for n, a, b in zip(shape, x.shape, out.shape, strict=True)),
            x.dtype,
        )
        for x in op.outputs
    ]
    results = apply(resized(op, inputs, outputs), [jnp.reshape(x, each) for x, each in given])
    return [x.reshape(squeezed(x.shape)) for x in results]


def _matmul(op: Op, arrays: Sequence[Any], shapes: Sequence[Sequence[int]]) -> Any:
    """A token's vector goes on the left, so that the tokens of a block become the rows."""
    kept = [[i for i, size in enumerate(shape) if size != 1] for shape in shapes]
    if not all(kept):
        return jnp.multiply(*(jnp.asarray(x, op.outputs[0].dtype) for x in arrays))
    summed, batch = (
        [
            tuple(own.index(i) for i in side if i in own)
            for side, own in zip(pair, kept, strict=True)
        ]
        for pair in op.params["dimension_numbers"]
    )
    step = -1 if len(summed[1]) == len(kept[1]) else 1
    numbers = tuple(summed[::step]), tuple(batch[::step])
    return apply(op.replace(params={**op.params, "dimension_numbers": numbers}), arrays[::step])[0]


def _atoms(layout: Layout, slots: Collection[Any]) -> Iterator[tuple[Any, int]]:
    """The slots of a layout, and the runs of other factors between them, each with its size."""
    for dim in layout:
        run = 1
        for factor in leaves(dim):
            if factor in slots:
                yield from [(object(), run)] * (run > 1)
                yield factor, factor.size
            run = 1 if factor in slots else run * factor.size
        yield from [(object(), run)] * (run > 1)


def _sizes(layout: Layout) -> list[int]:
    return [math.prod(factor.size for factor in dim) for dim in layout]


def with_leading(array: Any, layout: Layout, lead: Layout) -> jax.Array:
    """An array of the graph with these dims first, repeated along those that it lacks."""
    slots = flat(lead)
    atoms = dict(_atoms(layout, slots))
    names, rest = list(atoms), [name for name in atoms if name not in slots]
    wanted = {**{x: x.size for x in slots}, **{name: atoms[name] for name in rest}}
    order = [name for name in wanted if name in atoms]
    ordered = lax.transpose(jnp.reshape(array, [*atoms.values()]), [*map(names.index, order)])
    spread = lax.broadcast_in_dim(ordered, [*wanted.values()], [*map([*wanted].index, order)])
    return spread.reshape(*_sizes(lead), *squeezed(own_shape(layout, slots)))


def in_layout(array: jax.Array, lead: Layout, layout: Layout) -> jax.Array:
    """The way back, with a sum over those of the leading factors that the layout lacks."""
    slots = flat(lead)
    atoms = dict(_atoms(layout, slots))
    rest = [name for name in atoms if name not in slots]
    array = array.reshape(*(x.size for x in slots), *map(atoms.get, rest))
    if summed := [i for i, factor in enumerate(slots) if factor not in atoms]:
        array = array.sum(summed, dtype=array.dtype)
    names = [name for name in (*slots, *rest) if name in atoms]
    return lax.transpose(array, [*map(names.index, atoms)]).reshape(_sizes(layout))
