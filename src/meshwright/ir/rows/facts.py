"""Batch-dim propagation through a graph, by comparing its traces at two batch sizes.

A value whose shape differs between the traces has rows. `rules.py` says what each operation does
with them; this module carries that through loops, branches and custom derivatives.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.linearity import Form, join
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of, resized
from meshwright.ir.rows import rules
from meshwright.ir.rows.retracing import Retracing
from meshwright.ir.rows.rules import Fact, because
from meshwright.sharding.placement import is_key

Twins = dict[Any, Any]
"""The values and operations of one trace, and their counterparts in another."""


class Rows:
    """The facts about every value of `loss`. `twins` pairs them with those of `other`."""

    def __init__(
        self, loss: LossGraph, other: LossGraph, twins: Twins, retracing: Retracing
    ) -> None:
        self.count, self._other, self.twins = loss.batch.rows, other.batch.rows, twins
        self._retracing = retracing
        self.facts: dict[Value, Fact] = {}
        self.partial_sums: dict[Value, Form] = {}
        """The reductions over rows that micro-batches can accumulate."""
        self.counts: list[Value] = []
        """Those sums that are not learned, so that they can be computed before any micro-batch."""
        self.plain: set[Value] = set()
        """The partial sums in which a row's share is the same in a batch of any size."""

        varying = {loss.key, *(loss.variables[path] for path in (*loss.trained, *loss.changed))}
        for value in loss.graph.inputs:
            dim = self.dim(value)
            self.facts[value] = Fact(dim, None if dim is None else 1, learned=value in varying)
        for op in loss.graph.ops:
            self._visit(op)
            if self.touches(op):
                self._collect_sums(op)

    def dim(self, value: Value) -> int | None:
        """The first dim of `value` whose size depends on the row count."""
        return next(iter(self._dims(value)), None)

    def touches(self, op: Op) -> bool:
        """Whether an operation reads or writes rows."""
        return any(self._dims(value) for value in (*op.inputs, *op.outputs))

    def fact(self, value: Value) -> Fact:
        if value not in self.facts:
            found = rules.constant_fact(value, self.dim(value))
            found = dataclasses.replace(found, counted=found.dim is None and self.sized(value))
            self.facts[value] = self._checked(value, found, None)
        return self.facts[value]

    def sized(self, value: Value) -> bool:
        """Whether `value` is a constant that was computed from the row count, as in a mean."""
        twin = self.twins.get(value, value)
        if not value.constant or value.data is twin.data or is_key(value):
            return False
        return np.asarray(value.data).tobytes() != np.asarray(twin.data).tobytes()

    def resize(self, graph: Graph, rows: int) -> Graph:
        """A copy of part of the graph for other rows, with the whole batch's constants."""
        copies: dict[Value, Value] = {}

        def copy(value: Value) -> Value:
            if value not in copies:
                copies[value] = self.resized_value(value, rows)
            return copies[value]

        def rewrite(op: Op) -> Op:
            new = resized(op, [*map(copy, op.inputs)], [*map(copy, op.outputs)])
            if not record_of(op).reference:
                return new.replace(bodies=tuple(map(walk, op.bodies))) if op.bodies else new
            return self._retracing.resized(new, rows) if self.touches(op) else new

        def walk(graph: Graph) -> Graph:
            inputs, ops = (*map(copy, graph.inputs),), (*map(rewrite, graph.ops),)
            return Graph(inputs, ops, (*map(copy, graph.outputs),))

        return walk(graph)

    def resized_value(self, value: Value, rows: int) -> Value:
        if (dim := self.dim(value)) is None:
            return value
        size = value.shape[dim] * rows // self.count
        shape = (*value.shape[:dim], size, *value.shape[dim + 1 :])
        data = (
            np.asarray(value.data).take(range(size), dim, mode="clip") if value.constant else None
        )
        inner = self.facts.get(value, Fact()).inner
        return Value(shape, value.dtype, data, value.weak, dim, inner)

    def _dims(self, value: Value) -> list[int]:
        twin = self.twins.get(value, value)
        return [i for i, (a, b) in enumerate(zip(value.shape, twin.shape, strict=True)) if a != b]

    def _checked(self, value: Value, fact: Fact, op: Op | None) -> Fact:
        """`fact`, marked as mixed unless the value's shape is that of whole rows on one dim."""
        found = self._dims(value)
        if not found:
            return fact
        times, rest = divmod(value.shape[found[0]], self.count)
        if len(found) > 1:
            reason = rules.TWO_DIMS
        elif rest or self.twins[value].shape[found[0]] != times * self._other:
            reason = rules.MOVED
        else:
            return fact
        inherited = op and next((self.fact(v).mixed for v in op.inputs if self.fact(v).mixed), None)
        return dataclasses.replace(fact, mixed=inherited or (because(reason, op) if op else reason))

    def _collect_sums(self, op: Op) -> None:
        for value in op.outputs:
            fact = self.facts[value]
            if fact.form in (Form.LINEAR, Form.MAX, Form.MIN):
                self.partial_sums[value] = fact.form
                if not fact.counted:
                    self.plain.add(value)
            if fact.form is Form.LINEAR and not fact.learned and not fact.mixed:
                self.counts.append(value)
                self.facts[value] = Fact(counted=True)
            if fact.form is Form.AFFINE:
                self.facts[value] = _mix(fact, because("a sum over rows is hidden in a loop", op))

    def _visit(self, op: Op) -> None:
        facts = [self.fact(value) for value in op.inputs]
        out_dims = [self.dim(value) for value in op.outputs]
        if record_of(op).reference:
            results = self._opaque(op, facts, out_dims)
        elif op.bodies and not record_of(op).dims:
            results = self._nested(op, facts)
        else:
            results = rules.after(op, facts, out_dims, self.count)
            if not self._cuts_in_proportion(op):
                results = [_mix(fact, because(rules.MOVED, op)) for fact in results]
        for value, fact, dim in zip(op.outputs, results, out_dims, strict=True):
            self.facts[value] = self._checked(value, dataclasses.replace(fact, dim=dim), op)

    def _cuts_in_proportion(self, op: Op) -> bool:
        """Whether any cut along the rows is at the same multiple of their count in both traces."""
        if op.name not in ("slice", "split") or (dim := self.dim(op.inputs[0])) is None:
            return True
        here, there = (
            [each.params["start_indices"][dim]]
            if op.name == "slice"
            else [value.shape[dim] for value in each.outputs]
            for each in (op, self.twins[op])
        )
        return all(a * self._other == b * self.count for a, b in zip(here, there, strict=True))

    def _call(self, graph: Graph, facts: Iterable[Fact] = ()) -> list[Fact]:
        for value, fact in zip(graph.inputs, facts, strict=False):
            self.facts[value] = dataclasses.replace(fact, dim=self.dim(value))
        for op in graph.ops:
            self._visit(op)
        return [self.fact(value) for value in graph.outputs]

    def _nested(self, op: Op, facts: list[Fact]) -> list[Fact]:
        found: dict[Value, list[Fact]] = {value: [] for value in op.outputs}

        def hand(source: Value, target: Value, shift: int) -> None:
            if target in found:
                found[target].append(self.fact(source))
            else:
                self.facts[target] = dataclasses.replace(self.fact(source), dim=self.dim(target))

        def carry(start: Value, end: Value) -> bool:
            before = self.facts[start]
            self.facts[start] = _either([before, self.fact(end)], op)
            return self.facts[start] != before

        bodies.follow(op, self._call, hand, carry)
        results = [_either(each, op) if each[1:] else each[0] for each in found.values()]
        carried = [self.facts[start] for start, _ in bodies.carries(op, op.bodies[-1])]
        results[: len(carried)] = carried
        for value in bodies.steering(op):
            results = _decided(op, self.fact(value), results)
        check = {"scan": self._scan, "custom": self._custom}.get(op.name)
        return check(op, facts, results) if check else results

    def _opaque(self, op: Op, facts: list[Fact], out_dims: list[int | None]) -> list[Fact]:
        """An operation that is traced again for fewer rows, and is not rewritten for them."""
        results = rules.after(op, facts, out_dims, self.count)
        reference = record_of(op).reference
        if not reference or not self.touches(op) or not (graph := reference(op)):
            return results
        twins: Twins = {}
        if paired := pair(graph, reference(self.twins[op]) or graph, twins):
            self.twins.update(twins)
        if paired and op.name != "rowwise":
            results = self._call(graph, facts)
        reason = None
        if not all(fact.form.fixed for fact in results):
            reason = "an opaque operation reduces the rows"
        elif any(is_inexact(v) and not v.shape and self.sized(v) for v in graph.constants()):
            reason = "a number in an opaque operation depends on how many rows there are"
        for draw in graph.walk():
            if record_of(draw).kind is Kind.DRAW or draw.name == "random_split":
                shares_key = self.touches(draw) and self.dim(draw.inputs[0]) is None
                if shares_key or not paired:
                    reason = "an opaque operation draws for all its rows from one key"
        return [_mix(fact, reason and because(reason, op)) for fact in results]

    def _scan(self, op: Op, facts: list[Fact], results: list[Fact]) -> list[Fact]:
        if op.params["length"] == self.twins[op].params["length"]:
            return results
        inners = {fact.inner for fact in facts} - {None}
        if (
            op.params["carry"]
            or len(inners) > 1
            or any(fact.dim is not None for fact in facts[: op.params["consts"]])
            or any(f.position is not None or f.never or not f.form.fixed for f in facts)
            or any(map(self.touches, op.bodies[0].walk()))
        ):
            return [_mix(fact, because("a loop runs along the rows", op)) for fact in results]
        # Each step reads its own part of one row, as `lax.map` over chunks of tokens does.
        inner = next(iter(inners), None)
        return [dataclasses.replace(fact, inner=inner, form=Form.FIXED) for fact in results]

    def _custom(self, op: Op, facts: list[Fact], results: list[Fact]) -> list[Fact]:
        """A custom derivative may mix rows where the function itself does not."""
        _, forward, backward = op.bodies
        residuals = self._call(forward, facts)[len(results) :]
        cotangents = [
            self._cotangent(value, fact, op.params["vjp"])
            for value, fact in zip(op.outputs, results, strict=True)
            if is_inexact(value)
        ]
        gradients = self._call(backward, [*residuals, *cotangents])
        sums = [g.form for g in gradients if g.dim is None] if op.params["vjp"] else []
        reason = None
        if not all(fact.form.fixed for fact in facts):
            reason = because(rules.NOT_LINEAR, op)
        elif mixed := next((g.mixed for g in gradients if g.mixed), None):
            # JAX records no line of the user's in a backward rule, so give that of its call.
            reason = f"in a custom derivative, {mixed.rsplit(' at ', 1)[0]} at {op.line})"
        elif join(sums) not in (Form.ZERO, Form.LINEAR):
            reason = because("a custom derivative is not a sum over rows", op)
        return [_mix(fact, reason) for fact in results]

    def _cotangent(self, value: Value, fact: Fact, arbitrary: bool) -> Fact:
        if (dim := self.dim(value)) is not None:
            return Fact(dim, fact.inner or value.shape[dim] // self.count, learned=True)
        # Each micro-batch sends a weight only its share, which an arbitrary rule must pass on.
        return Fact(form=Form.LINEAR if arbitrary and fact.form.fixed else Form.FIXED, learned=True)


def pair(first: Graph, second: Graph, twins: Twins) -> bool:
    """Match the values of two traces in `twins`. False if they are not the same program."""

    def match(left: Sequence[Value], right: Sequence[Value]) -> bool:
        return len(left) == len(right) and all(
            twins.setdefault(a, b) is b and a.ndim == b.ndim and a.constant == b.constant
            for a, b in zip(left, right, strict=True)
        )

    return (
        len(first.ops) == len(second.ops)
        and match(first.inputs, second.inputs)
        and all(
            a.name == twins.setdefault(a, b).name
            and match(a.inputs, b.inputs)
            and match(a.outputs, b.outputs)
            and len(a.bodies) == len(b.bodies)
            and (a.name == "rowwise" or all(map(pair, a.bodies, b.bodies, itertools.repeat(twins))))
            for a, b in zip(first.ops, second.ops, strict=True)
        )
        and match(first.outputs, second.outputs)
    )


def _mix(fact: Fact, reason: str | None) -> Fact:
    return dataclasses.replace(fact, mixed=fact.mixed or reason)


def _either(facts: Sequence[Fact], op: Op) -> Fact:
    """The fact of a value that may be any of these."""
    inners = [fact.inner for fact in facts if fact.inner is not None]
    form = join([fact.form for fact in facts])
    mixed = next((fact.mixed for fact in facts if fact.mixed), None)
    if form is Form.OTHER:
        mixed = mixed or because(rules.NOT_LINEAR, op)
    if len(set(inners)) > 1 or any(fact.position is not None or fact.never for fact in facts):
        mixed = mixed or because("rows are moved or numbered in a loop or a branch", op)
    learned, counted = any(f.learned for f in facts), any(f.counted for f in facts)
    return Fact(facts[0].dim, next(iter(inners), None), form, learned, counted, mixed=mixed)


def _decided(op: Op, test: Fact, results: Sequence[Fact]) -> list[Fact]:
    """The results of a loop or a branch that `test` steers."""
    reason = test.mixed
    if not test.form.fixed:
        reason = reason or because("a loop or a branch is steered by a sum over rows", op)
    return [
        dataclasses.replace(
            _mix(fact, reason),
            learned=fact.learned or test.learned,
            counted=fact.counted or test.counted,
        )
        for fact in results
    ]
