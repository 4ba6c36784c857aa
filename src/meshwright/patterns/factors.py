"""Named dims, as in `einops`: so a transpose, reshape or broadcast only relabels an array."""

import dataclasses
from collections.abc import Iterable, Sequence

from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of


class Mismatch(Exception):
    """An operation moves elements in a way that factors cannot follow."""


@dataclasses.dataclass(eq=False)
class Factor:
    """One index, such as the heads or the keys. A reshape may later split it in two."""

    size: int
    whole: bool = False
    """Whether it must not be split."""
    parts: tuple["Factor", ...] = ()
    within: "Factor | None" = None
    start: int = 0
    """A slice makes a factor whose position `i` is position `start + i` of the one it is within."""
    _slices: dict[tuple[int, int], "Factor"] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def root(self) -> "Factor":
        return self.within or self

    def sliced(self, start: int, size: int) -> "Factor":
        """These positions. They may reach past this factor, for the array before a slice."""
        root, start = self.root, self.start + start
        if (start, size) == (0, root.size):
            return root
        root.whole = True
        return root._slices.setdefault((start, size), Factor(size, True, (), root, start))


Factors = tuple[Factor, ...]
Layout = tuple[Factors, ...]
"""The factors of each dim of an array, from the major one. A dim of size 1 has none."""


def fresh(sizes: Iterable[int]) -> Layout:
    return tuple((Factor(size),) if size != 1 else () for size in sizes)


def leaves(factors: Iterable[Factor]) -> Factors:
    """The factors, with each that was split replaced by its parts."""
    return tuple(x for factor in factors for x in (leaves(factor.parts) or (factor,)))


def flat(layout: Layout) -> Factors:
    return leaves(factor for dim in layout for factor in dim)


def roots(layout: Layout) -> Factors:
    return tuple(factor.root for factor in flat(layout))


def same(first: Layout, second: Layout) -> bool:
    return [*map(leaves, first)] == [*map(leaves, second)]


def is_elementwise(op: Op) -> bool:
    if op.name == "bitcast_convert_type":
        return op.inputs[0].shape == op.outputs[0].shape
    copies = op.name in ("stop_gradient", "copy", "name")
    return copies or (record_of(op).kind is Kind.ELEMENTWISE and len(op.outputs) == 1)


def is_relabelling(op: Op) -> bool:
    return op.name in ("transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "split")


def expands(op: Op) -> bool:
    return op.name == "broadcast_in_dim" and op.outputs[0].size != op.inputs[0].size


def after(op: Op, layout: Layout, out: Value) -> Layout:
    """The layout of a result of a relabelling, given that of its input."""
    if op.name == "transpose":
        return tuple(layout[dim] for dim in op.params["permutation"])
    if op.name in ("slice", "split"):
        return _sliced(layout, _starts(op, out), op.inputs[0].shape, out.shape)
    if expands(op):
        raise Mismatch
    return _regrouped(op, layout, out.shape)


def before(op: Op, layout: Layout, out: Value) -> list[Layout]:
    """The layouts of the inputs of a relabelling or an elementwise operation."""
    shape = op.inputs[0].shape
    if op.name == "transpose":
        order = op.params["permutation"]
        return [tuple(layout[order.index(dim)] for dim in range(len(order)))]
    if op.name in ("slice", "split"):
        return [_sliced(layout, [-start for start in _starts(op, out)], out.shape, shape)]
    if op.name == "broadcast_in_dim":
        return [_narrowed([layout[dim] for dim in op.params["broadcast_dimensions"]], shape)]
    if is_relabelling(op):
        return [_regrouped(op, layout, shape)]
    return [_narrowed(layout, value.shape) for value in op.inputs]


def _narrowed(layout: Sequence[Factors], shape: Sequence[int]) -> Layout:
    return tuple(() if size == 1 else dim for size, dim in zip(shape, layout, strict=False))


def _starts(op: Op, out: Value) -> Sequence[int]:
    if op.name == "split":
        start = sum(op.params["sizes"][: op.outputs.index(out)])
        return [int(start) * (dim == op.params["axis"]) for dim in range(out.ndim)]
    if any(stride != 1 for stride in op.params["strides"] or ()):
        raise Mismatch
    return [int(start) for start in op.params["start_indices"]]


def _sliced(
    layout: Layout, starts: Sequence[int], old: Sequence[int], new: Sequence[int]
) -> Layout:
    found = []
    for dim, start, was, size in zip(map(leaves, layout), starts, old, new, strict=True):
        if size != was and (len(dim) != 1 or size <= 1):
            raise Mismatch
        found.append(dim if size == was else (dim[0].sliced(start, size),))
    return tuple(found)


def _regrouped(op: Op, layout: Layout, shape: Sequence[int]) -> Layout:
    """The same factors in the same order, as dims of other sizes."""
    if op.name == "reshape" and op.params["dimensions"] is not None:
        raise Mismatch
    pending, found = list(flat(layout)), []
    for size in shape:
        dim: list[Factor] = []
        while size > 1:
            factor = pending.pop(0)
            if size % factor.size:
                if factor.size % size or factor.whole:
                    raise Mismatch
                factor.parts = Factor(size), Factor(factor.size // size)
                pending[:0] = factor.parts
                continue
            dim.append(factor)
            size //= factor.size
        found.append(tuple(dim))
    return tuple(found)
