"""`Blocks`: a dim in equal blocks, one for each device, and how it passes through an operation."""

import dataclasses
import math
from collections.abc import Sequence

from meshwright.ir.draws import hashes_its_index
from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import dims_of, record_of
from meshwright.patterns.factors import Factor, Layout, leaves, roots
from meshwright.patterns.formula import ATTENTION, Formula
from meshwright.sharding.layouts import Shape


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Entry `j` on device `i` is position `i * size + j - start`. Other entries are padding.

    A slice only changes `start` and `length`, so it moves nothing. A dim that is longer than
    `length`, such as rows and sequence reshaped to one, holds several runs, each split like this.
    """

    dim: int
    length: int
    size: int
    devices: int
    start: int = 0

    @classmethod
    def even(cls, dim: int, length: int, devices: int) -> "Blocks":
        return cls(dim, length, math.ceil(length / devices), devices)

    @property
    def padded(self) -> bool:
        return (self.start, self.length) != (0, self.size * self.devices)

    @property
    def covers(self) -> bool:
        """Whether every position is on some device."""
        return 0 <= self.start <= self.size * self.devices - self.length

    def runs(self, value: Value) -> int:
        return int(value.shape[self.dim]) // self.length

    def shape(self, value: Value) -> Shape:
        """That of a device's part."""
        own = self.runs(value) * self.size
        return (*value.shape[: self.dim], own, *value.shape[self.dim + 1 :])

    def along(self, dim: int) -> "Blocks":
        return dataclasses.replace(self, dim=dim)

    def scaled(self, times: int, over: int = 1) -> "Blocks | None":
        """In a finer or coarser unit, if all its bounds are whole numbers of that."""
        bounds = [n * times for n in (self.length, self.size, self.start)]
        if any(n % over for n in bounds):
            return None
        length, size, start = (n // over for n in bounds)
        return Blocks(self.dim, length, size, self.devices, start)

    def sliced(self, start: int, length: int) -> "Blocks":
        return dataclasses.replace(self, start=self.start + start, length=length)


@dataclasses.dataclass(frozen=True)
class Work:
    """How an operation runs on blocks: those that it needs of each input, and those it makes."""

    inputs: Sequence[Blocks | None]
    outputs: Sequence[Blocks | None]
    reduce: str | None = None
    """How the devices' results combine, if it reduces over the dim."""
    factors: dict[Factor, Blocks] = dataclasses.field(default_factory=dict)
    """For a kernel, the factors that are split."""


def work_along(op: Op, place: int, blocks: Blocks) -> Work | None:
    """How `op` runs if one of `(*inputs, *outputs)` is in these blocks. `None` if it mixes them."""
    if not op.outputs or op.effect:
        return None
    if "kernel" in op.params:
        return _kernel(op, place, blocks)
    if op.name == "reshape":
        return _reshape(op, place, blocks)
    if (rule := dims_of(op)) is None:
        return None
    values, every = (*op.inputs, *op.outputs), (*rule.inputs, *rule.outputs)
    if (label := every[place][blocks.dim]) is None:
        return _slice(op, place, blocks) if op.name == "slice" else None
    found = [blocks.along(x.index(label)) if label in x else None for x in every]
    size = values[place].shape[blocks.dim]
    if any(x and v.shape[x.dim] != size for v, x in zip(values, found, strict=True)):
        return None
    inputs, outputs = found[: len(op.inputs)], found[len(op.inputs) :]
    if shares_key(op, Work(inputs, outputs)) and (op.inputs[0].ndim or not hashes_its_index(op)):
        return None
    if any(outputs):
        return Work(inputs, outputs)
    reduces = rule.reduce is not None and record_of(op).kind is not Kind.SCATTER
    return Work(inputs, outputs, rule.reduce) if reduces else None


def shares_key(op: Op, work: Work) -> bool:
    """Whether the devices draw their blocks from one key."""
    return op.name in ("random_bits", "random_split") and work.inputs[0] is None


def _pair(place: int, given: Blocks, other: Blocks | None) -> Work | None:
    if other is None or not other.covers:
        return None
    return Work([other], [given]) if place else Work([given], [other])


def _reshape(op: Op, place: int, blocks: Blocks) -> Work | None:
    source, target = (*op.inputs, *op.outputs)[:: -1 if place else 1]
    if op.params["dimensions"] is not None:
        return None
    return _pair(place, blocks, _regrouped(blocks, source.shape, target.shape))


def _regrouped(blocks: Blocks, old: Sequence[int], new: Sequence[int]) -> Blocks | None:
    """The same blocks of the same elements, in another shape."""
    before = math.prod(old[: blocks.dim + 1]) // blocks.length
    for dim in range(len(new)):
        if before % math.prod(new[: dim + 1]):
            inside = math.prod(old[blocks.dim + 1 :]), math.prod(new[dim + 1 :])
            found = blocks.along(dim).scaled(*inside)
            return found if found and new[dim] % found.length == 0 else None
    return None


def _slice(op: Op, place: int, blocks: Blocks) -> Work | None:
    source, target = (*op.inputs, *op.outputs)[:: -1 if place else 1]
    dim, strides = blocks.dim, op.params["strides"]
    if blocks.runs(source) > 1 or (strides and strides[dim] > 1) or not target.shape[dim]:
        return None
    start = int(op.params["start_indices"][dim])
    return _pair(place, blocks, blocks.sliced(-start if place else start, target.shape[dim]))


def _kernel(op: Op, place: int, blocks: Blocks) -> Work | None:
    """A loss's tokens are independent. Attention is where a split starts, so it has its own."""
    formula: Formula = op.params["formula"]
    if op.name == ATTENTION:
        return None
    own = [leaves(dim) for dim in kernel_layouts(op)[place]][blocks.dim]
    found = _regrouped(blocks.along(0), [math.prod(x.size for x in own)], [x.size for x in own])
    if found is None or (factor := own[found.dim]).root not in formula.outer:
        return None
    if found.length < factor.size:  # Several runs, whose positions the kernel could not count.
        nodes = (node for node in formula.nodes if node.kind in ("iota", "draw"))
        if factor.root.whole or any(factor in roots(node.layout) for node in nodes):
            return None
        return kernel_work(op, {factor: found})
    return kernel_work(op, {factor.root: found.sliced(-factor.start, factor.root.size)})


def kernel_layouts(op: Op) -> list[Layout]:
    """Those of a kernel's inputs, and then of its outputs."""
    formula: Formula = op.params["formula"]
    expected = (formula.layouts[i] for i in op.params["expected"])
    return [*(node.layout for node in formula.operands), *expected, *formula.layouts]


def kernel_work(op: Op, factors: dict[Factor, Blocks]) -> Work | None:
    """Each array is split along the first of these factors that it has."""
    found = [blocks_of(layout, factors) for layout in kernel_layouts(op)]
    inputs, outputs = found[: len(op.inputs)], found[len(op.inputs) :]
    return Work(inputs, outputs, None, factors) if all(x and x.covers for x in outputs) else None


def blocks_of(layout: Layout, factors: dict[Factor, Blocks]) -> Blocks | None:
    """The blocks of an array with this layout, given those of some factors."""
    for root, blocks in factors.items():
        for dim, own in enumerate(map(leaves, layout)):
            for at, factor in enumerate(own):
                if factor.root is root:
                    found = blocks if factor is root else blocks.sliced(factor.start, factor.size)
                    return found.along(dim).scaled(math.prod(x.size for x in own[at + 1 :]))
    return None
