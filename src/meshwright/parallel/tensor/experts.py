"""Routed experts: weights that each token picks from a stack, as in `x @ up[ids]`.

What an embedding looks up is an activation. What is picked from a stack of experts depends on the
batch too, but it is the weight of a matmul, and is split as one.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.dims import Dims


@dataclasses.dataclass(frozen=True)
class Experts:
    picked: Collection[Value]
    """The picked matrices and their biases, and the casts and transposes of those."""
    counts: Collection[int]
    """How many experts the stacks hold."""


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """A value that depends on the batch only through the indices into a table."""

    entries: int
    dims: frozenset[int]
    """Those of its dims that are the table's."""
    sources: tuple[Value, ...] = ()


def find_experts(
    rules: Mapping[Op, Dims | None], weights: Collection[Value], batch: Collection[Value]
) -> Experts:
    """The experts among some operations, which are in the order in which they run."""
    lookups: dict[Value, _Lookup] = {}
    results: dict[Value, int] = {}  # Of the experts' matmuls, with the number of experts.
    used = []
    for op, rule in rules.items():
        read = [value for value in op.inputs if value in batch]
        if rule is None or not read or not op.outputs:
            continue
        if op.name in ("gather", "dynamic_slice") and op.inputs[0] in weights:
            (table, *_), (out,) = op.inputs, op.outputs
            dims = frozenset(_along(rule.outputs[0], rule.inputs[0]))
            size = max(math.prod(out.shape[dim] for dim in dims), 1)
            lookups[out] = _Lookup(table.size // size, dims)
        elif op.name == "dot_general":
            for side, value in enumerate(op.inputs):
                if len(read) == 2 and value in lookups and _is_matrix(lookups[value], rule, side):
                    used.append(value)
                    results[op.outputs[0]] = lookups[value].entries
        elif all(value in lookups for value in read):
            own = [
                labels[dim]
                for value, labels in zip(op.inputs, rule.inputs, strict=True)
                for dim in (lookups[value].dims if value in lookups else ())
            ]
            for out, labels in zip(op.outputs, rule.outputs, strict=True):
                dims = frozenset(_along(labels, own))
                lookups[out] = _Lookup(lookups[read[0]].entries, dims, tuple(read))
        elif counts := [results[value] for value in read if value in results]:
            biases = [v for v in read if v in lookups and lookups[v].entries == counts[0]]
            used += biases
            if len(read) == len(biases) + 1:
                results |= dict.fromkeys(op.outputs, counts[0])
    picked: set[Value] = set()
    while used:
        if (value := used.pop()) not in picked:
            picked.add(value)
            used += lookups[value].sources
    return Experts(picked, set(results.values()))


def _along(labels: Iterable[int | None], among: Collection[int | None]) -> list[int]:
    return [dim for dim, label in enumerate(labels) if label is not None and label in among]


def _is_matrix(lookup: _Lookup, rule: Dims, side: int) -> bool:
    """Whether a matmul sums over one of the table's dims, and makes another."""
    own = {rule.inputs[side][dim] for dim in lookup.dims}
    return bool(own - {*rule.outputs[0]} and own - {*rule.inputs[1 - side]})
