"""Tokens that are sorted by expert for `ragged_dot`, and put back in order afterwards.

Whatever treats the sorted rows one by one gives the same in any order. So it is written again for
the rows as they came, with each `ragged_dot` as a matmul by picked weights.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.ir.extract import extract, without_unread
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.trace import trace
from meshwright.patterns.experts.indices import Static, indexed_dims
from meshwright.patterns.experts.pointwise import rule_of
from meshwright.patterns.experts.probes import Arrays, holds
from meshwright.patterns.experts.surroundings import Surroundings, Written, ranked_size
from meshwright.patterns.factors import is_relabelling

_SAME_NUMBERS = ("reshape", "transpose", "squeeze", "convert_element_type")


def sortings(around: Surroundings) -> Iterator["Unsorting"]:
    """One for each list of integers that is sorted, in a graph that has a `ragged_dot`."""
    if any(op.name == "ragged_dot_general" for op in around.graph.ops):
        sorts = (op.inputs[0] for op in around.graph.ops if op.name == "sort")
        for keys in dict.fromkeys(sorts):
            if keys.ndim == 1 and keys in around.batch and jnp.issubdtype(keys.dtype, np.integer):
                yield Unsorting(around, keys)


class Unsorting:
    """Follows all that is in the order of some sorted `keys`."""

    def __init__(self, around: Surroundings, keys: Value) -> None:
        self._around, self._keys = around, keys
        self._unsorted: dict[Value, tuple[Value, int]] = {}
        """For each sorted value, the same in the first order, and the dim."""
        self._inverse: dict[Value, Value] = {}
        """For each value that says where rows went, one that says where they were."""
        self._orders: set[Value] = set()
        self._routed: set[Value] = set()
        """What follows from a `ragged_dot`."""
        self._static = Static(around)
        self.added: dict[Op, list[Op]] = {}
        """New operations, which follow the graph's own."""
        self.replaced: dict[Op, list[Op]] = {}
        self.by_token = True
        """Whether every token is seen to get its own results back."""
        for op in around.graph.ops:
            if keys in op.inputs or any(
                x in self._unsorted or x in self._inverse for x in op.inputs
            ):
                written = Written(op)
                if (result := self._visit(op, written)) is not None:
                    self.replaced[op] = written.ending_in(result, op.outputs[0])
                else:
                    self.added[op] = written.ops
                    self._static.made |= Graph((), tuple(written.ops), ()).producers()

    def as_written(self, op: Op) -> Op:
        """One of the `replaced`, with the sorting before it, as a call of `mw.rowwise`."""
        graph = self._around.graph
        routing = graph.reached([self._origin]) - {self._origin}
        gates = {x for x in routing if x in self._around.varied} - {*self._unsorted, *op.outputs}
        every = (*graph.inputs, *graph.producers())
        given = [x for x in every if x in gates or (x not in routing and x not in self._static)]
        part = without_unread(extract(graph, given, op.outputs))
        body = trace(Interpreter().function(part), part.inputs, differentiable=True)
        return op.replace(
            name="rowwise", inputs=part.inputs, params={}, primitive=None, bodies=(body,)
        )

    def _visit(self, op: Op, written: Written) -> Value | None:
        """Returns the result of `op`, if it is the end of a mixture."""
        first = op.inputs[0]
        if op.name == "sort" and first.ndim == 1 and all(map(self._static.is_iota, op.inputs[1:])):
            if first is self._keys and (op.params["is_stable"] or not self._orders):
                self._unsorted |= {y: (x, 0) for x, y in zip(op.inputs, op.outputs, strict=True)}
                self._orders.update(op.outputs[1:])
            elif first in self._orders:
                self._inverse |= zip(op.outputs[1:], op.inputs[1:], strict=True)
        elif op.name == "ragged_dot_general":
            self._picked(op, written)
        elif op.name == "gather" and op.inputs[1] in self._inverse:
            if first in self._routed and self._is_sorted(first) and indexed_dims(op) == 1:
                return self._gather(
                    op, written, self._unsorted[first][0], self._inverse[op.inputs[1]]
                )
        elif op.name in ("scatter", "scatter-add") and first not in self._unsorted:
            return self._scatter(op, written)
        elif self._inverse.keys() & op.inputs:
            self._follow_inverse(op, written)
        else:
            self._follow(op, written)
        return None

    def _follow(self, op: Op, written: Written) -> None:
        rule, found = rule_of(op), [self._unsorted.get(value) for value in op.inputs]
        if rule is None or op.name.startswith("scatter") or not op.outputs or not any(found):
            return
        label, *others = {x[own[1]] for x, own in zip(rule.inputs, found, strict=True) if own}
        sides = zip((*op.inputs, *op.outputs), (*rule.inputs, *rule.outputs), strict=True)
        along = [(value, x.index(label)) for value, x in sides if label in x]
        if others or label is None or any(label not in labels for labels in rule.outputs):
            return
        for value, dim in along:
            known = value in op.outputs or value in self._unsorted or self._is_uniform(value, dim)
            if not known or value.shape[dim] != self._keys.size:
                return
        inputs = [own[0] if own else value for value, own in zip(op.inputs, found, strict=True)]
        outputs: Sequence[Value]
        if op.name == "gather" and not found[0]:
            outputs = [self._gather(op, written, *inputs)]
        else:
            outputs = written.add(
                op.replace(inputs=tuple(inputs), outputs=(*map(Value.like, op.outputs),))
            )
        for old, new, labels in zip(op.outputs, outputs, rule.outputs, strict=True):
            self._unsorted[old] = new, labels.index(label)
        if not self._routed.isdisjoint(op.inputs):
            self._routed.update(op.outputs)

    def _follow_inverse(self, op: Op, written: Written) -> None:
        if (index := self._around.unwrapped(op)) and index in self._inverse:
            self._inverse[op.outputs[0]] = self._inverse[index]
        elif is_relabelling(op) or op.name == "convert_element_type":
            new = op.replace(
                inputs=(self._inverse[op.inputs[0]],), outputs=(*map(Value.like, op.outputs),)
            )
            self._inverse |= zip(op.outputs, written.add(new), strict=True)

    def _picked(self, op: Op, written: Written) -> None:
        """Rows whose key is past the last group get zeros, as in `ragged_dot`."""
        rows, weights, sizes = op.inputs
        numbers = op.params["ragged_dot_dimension_numbers"]
        summed, batch = numbers.dot_dimension_numbers
        usual = (
            rows.ndim,
            weights.ndim,
            *numbers.lhs_ragged_dimensions,
            *numbers.rhs_group_dimensions,
        )
        if not self._is_sorted(rows) or usual != (2, 3, 0, 0) or any(map(len, batch)):
            return
        if (
            op.params.get("group_offset") is not None
            or weights in self._around.batch
            or not self._counts(sizes)
        ):
            self._around.misses.append(
                f"the sizes of the ragged_dot at {op.line} are not the counts of the sorted keys"
            )
            return
        options = {key: op.params[key] for key in ("precision", "preferred_element_type")}

        router = self._around.producers.get(self._origin)
        in_range = (
            router and router.name in ("top_k", "argmax") and ranked_size(router) <= sizes.size
        )

        def picked(rows: jax.Array, weights: jax.Array, keys: jax.Array) -> list[jax.Array]:
            dims = ((tuple(summed[0]), tuple(summed[1])), ((0,), (0,)))
            result = lax.dot_general(rows, weights.at[keys].get(mode="clip"), dims, **options)
            return [result if in_range else jnp.where((keys < len(weights))[:, None], result, 0)]

        (result,) = written.call(picked, self._unsorted[rows][0], weights, self._keys)
        self._unsorted[op.outputs[0]] = result, 0
        self._routed.update(op.outputs)

    @functools.cached_property
    def _origin(self) -> Value:
        value = self._keys
        while (op := self._around.producers.get(value)) and op.name in _SAME_NUMBERS:
            if not jnp.issubdtype(op.inputs[0].dtype, np.integer):
                break
            value = op.inputs[0]
        return value

    def _counts(self, sizes: Value) -> bool:
        """Whether `sizes` is how often each key occurs."""
        origin, groups = self._origin, sizes.size
        graph = extract(self._around.graph, [origin], [origin, sizes])
        if sizes.ndim != 1 or any(
            not x.constant for x in graph.read() - {origin, *graph.producers()}
        ):
            return False

        def inputs(generator: np.random.Generator, skewed: bool) -> Arrays:
            odds = generator.dirichlet(np.full(groups + 1, 0.1 if skewed else 10))
            return [generator.choice(groups + 1, origin.shape, p=odds).astype(origin.dtype)]

        def counted(keys: np.ndarray, found: np.ndarray) -> bool:
            return np.array_equal(
                np.bincount(keys.ravel().astype(int), minlength=groups)[:groups], found
            )

        return holds(graph, inputs, counted)

    def _gather(self, op: Op, written: Written, table: Value, indices: Value) -> Value:
        """By indices that repeat each row, it is a broadcast."""
        rank, (out,) = indexed_dims(op), op.outputs
        if repeats := self._static.repeats(indices, table.shape[:rank]):
            return written.call(lambda x: [repeats.gathered(x, rank).reshape(out.shape)], table)[0]
        self.by_token &= table not in self._around.batch or indices not in self._static
        return written.add(op.replace(inputs=(table, indices), outputs=(Value.like(out),)))[0]

    def _scatter(self, op: Op, written: Written) -> Value | None:
        base, indices, updates = op.inputs
        if not self._is_sorted(indices) or indices.ndim != 2:
            return None
        repeats = self._static.repeats(self._unsorted[indices][0], base.shape[: indexed_dims(op)])
        if repeats is None or (op.name == "scatter" and base.size != updates.size):
            return None
        if op.name == "scatter" and self._static.is_iota(updates):
            self._inverse[op.outputs[0]] = updates
        if updates not in self._routed or not self._is_sorted(updates):
            return None

        def put(base: jax.Array, updates: jax.Array) -> list[jax.Array]:
            if op.name == "scatter":
                return [updates.reshape(base.shape)]
            return [base + repeats.summed(updates).reshape(base.shape)]

        return written.call(put, base, self._unsorted[updates][0])[0]

    def _is_sorted(self, value: Value) -> bool:
        """Whether its first dim is."""
        return value in self._unsorted and self._unsorted[value][1] == 0

    def _is_uniform(self, value: Value, dim: int) -> bool:
        op = self._around.producers.get(value)
        rule = (
            rule_of(op) if op and op.name in ("broadcast_in_dim", "convert_element_type") else None
        )
        if op is None or rule is None:
            return False
        (own,) = rule.inputs
        return dim not in own or self._is_uniform(op.inputs[0], own.index(dim))
