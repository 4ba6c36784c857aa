"""Dim labels that cross an operation only at the price of a collective.

They suit a split over devices, and would be wrong for a batch's rows.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from meshwright.ir.graph import Op
from meshwright.ir.ops.dims import Dims, Labels

_FRESH = -1


@dataclasses.dataclass(frozen=True)
class Cut:
    """An operation's input is several arrays side by side, as from a fused projection."""

    dim: int
    spans: tuple[tuple[int, int], ...]
    """Where the parts that it takes start and stop."""
    stacked: int | None = None
    """The dim of the output that numbers the parts, if it gives them as one array."""

    def labelled(self, rule: Dims) -> Dims:
        made = self.dim if self.stacked is None else self.stacked + 1
        outputs = tuple(_labelled(labels, made) for labels in rule.outputs)
        return Dims((_labelled(rule.inputs[0], self.dim),), outputs)


def _labelled(labels: Labels, dim: int) -> Labels:
    return (*labels[:dim], _FRESH, *labels[dim + 1 :])


def _spans(sizes: Iterable[int]) -> tuple[tuple[int, int], ...]:
    return tuple(itertools.pairwise([0, *itertools.accumulate(map(int, sizes))]))


def split(op: Op, rule: Dims) -> Iterator[Cut]:
    if min(op.params["sizes"]) > 1:
        yield Cut(op.params["axis"], _spans(op.params["sizes"]))


def sliced(op: Op, rule: Dims) -> Iterator[Cut]:
    changed = [dim for dim, label in enumerate(rule.inputs[0]) if label is None]
    if len(changed) == 1 and all(stride == 1 for stride in op.params["strides"] or ()):
        start, stop = (op.params[key][changed[0]] for key in ("start_indices", "limit_indices"))
        if stop - start > 1:
            yield Cut(changed[0], ((start, stop),))


def reshape(op: Op, rule: Dims) -> Iterator[Cut]:
    """A dim becomes `[parts, heads, ...]`."""
    (before,), (after,), (labels,) = op.inputs, op.outputs, rule.outputs
    for dim, label in enumerate(labels[:-1]):
        if label is not None and labels[dim + 1] is None and after.shape[dim + 1] != 1:
            size, rest = divmod(before.shape[label], after.shape[dim])
            if size > 1 and not rest:
                yield Cut(label, _spans([size] * after.shape[dim]), dim)


def lookup(op: Op, rule: Dims) -> Dims:
    """Each device looks up the entries that it holds, and their results are added."""
    numbers = op.params["dimension_numbers"]
    indexed = numbers.start_index_map
    if len(indexed) == len(numbers.offset_dims) == op.inputs[0].ndim:
        # `table[i]` under `vmap` indexes every dim, but takes most of them whole.
        table, out = list(rule.inputs[0]), list(rule.outputs[0])
        for dim, window in enumerate(numbers.offset_dims):
            if op.params["slice_sizes"][dim] == op.inputs[0].shape[dim]:
                table[dim] = out[window] = _FRESH - 1 - dim
        rule = Dims((tuple(table), rule.inputs[1]), (tuple(out),))
    if len(indexed) != 1 or op.params["slice_sizes"][indexed[0]] != 1:
        return rule
    return Dims((_labelled(rule.inputs[0], indexed[0]), rule.inputs[1]), rule.outputs, "sum")


def grouped(op: Op, rule: Dims) -> Dims:
    """The groups of a grouped convolution are independent."""
    if op.params["feature_group_count"] == 1:
        return rule
    left, right, out = op.params["dimension_numbers"]
    inputs = (_labelled(rule.inputs[0], left[1]), _labelled(rule.inputs[1], right[0]))
    return Dims(inputs, (_labelled(rule.outputs[0], out[1]),))
