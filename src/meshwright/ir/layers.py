"""Layer boundaries.

The *backbone* is the operations that depend on both a parameter and the batch. Pipeline cuts and
recomputation both fall on it.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from meshwright.ir.bodies import reached
from meshwright.ir.graph import Graph, Op, Scope, Value
from meshwright.ir.groups import Groups, numbered


@dataclasses.dataclass(frozen=True)
class Boundary:
    """A place to cut, before `Backbone.ops[index]`."""

    index: int
    name: str
    """The path at which what follows starts."""
    live: int
    """The bytes that cross."""
    inside: bool
    """Whether it falls inside a layer."""


def _as_is(op: Op, floating: list[Op]) -> list[Op]:
    return scoped([*floating, op], op.scopes)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """The operations that depend on both a parameter and the batch.

    The others, such as casts of weights, masks and random numbers, *float*: they can be computed
    wherever they are needed, and have no say in where the graph is cut.
    """

    graph: Graph
    parameters: Mapping[Value, str]
    leaves: Collection[Value]

    @functools.cached_property
    def ops(self) -> tuple[Op, ...]:
        both = self.graph.reached(self.parameters) & self.graph.reached(self.leaves)
        return tuple(op for op in self.graph.ops if not both.isdisjoint(op.outputs))

    @functools.cached_property
    def activations(self) -> set[Value]:
        """The values that depend on both, those in bodies too."""
        return reached(self.graph, self.parameters) & reached(self.graph, self.leaves)

    @functools.cached_property
    def floating(self) -> dict[Value, Op]:
        """The producer of each floating value."""
        fixed = set(self.ops)
        return {value: op for op in self.graph.ops if op not in fixed for value in op.outputs}

    @functools.cached_property
    def _order(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.graph.ops)}

    def support(self, values: Iterable[Value], done: set[Op]) -> list[Op]:
        """The floating operations behind `values` that are not in `done`, which gains them."""
        found, stack = [], list(values)
        while stack:
            op = self.floating.get(stack.pop())
            if op is not None and op not in done:
                done.add(op)
                found.append(op)
                stack += op.inputs
        return sorted(found, key=self._order.__getitem__)

    @functools.cached_property
    def first_reads(self) -> list[list[str]]:
        """For each operation, the parameters that it is the first to need."""
        done: set[Op] = set()
        left = dict(self.parameters)
        groups = ([*self.support(op.inputs, done), op] for op in self.ops)
        return [[left.pop(v) for op in ops for v in op.inputs if v in left] for ops in groups]

    @functools.cached_property
    def readers(self) -> dict[Value, list[int]]:
        """For each of the graph's inputs, the operations that need it."""
        sources = {value: {value} for value in self.graph.inputs}
        for op in self.graph.ops:
            if op.outputs and op.outputs[0] in self.floating:
                behind = set().union(*(sources.get(value, ()) for value in op.inputs))
                sources |= dict.fromkeys(op.outputs, behind)
        found = collections.defaultdict(list)
        for index, op in enumerate(self.ops):
            for source in set().union(*(sources.get(value, ()) for value in op.inputs)):
                found[source].append(index)
        return dict(found)

    @functools.cached_property
    def live(self) -> list[int]:
        """The bytes of the backbone's values that are live before each operation."""
        born = self._index
        last = {value: i for i, op in enumerate(self.ops) for value in op.inputs if value in born}
        changes = [0] * (len(self.ops) + 1)
        for value, end in last.items():
            changes[born[value] + 1] += value.nbytes
            changes[end + 1] -= value.nbytes
        return list(itertools.accumulate(changes))

    @functools.cached_property
    def boundaries(self) -> list[Boundary]:
        """One place before each operation that reads a new parameter, where least data is live."""
        readers = [i for i, paths in enumerate(self.first_reads) if paths]
        pairs = [
            (self.first_reads[before][-1], self.first_reads[index][0])
            for before, index in itertools.pairwise(readers)
        ]
        found = []
        entered: set[str] = set()
        for (before, index), (_, path), inside in zip(
            itertools.pairwise(readers), pairs, self._in_one_layer(pairs), strict=True
        ):
            entered.update(n for read in self.first_reads[before] for n in self.groups.names(read))
            # A name stands for the first reader of anything under it, so it must be a new one.
            names = [name for name in self.groups.names(path) if name not in entered]
            at, within = self.cut_before(index), inside or self._adds_bias(index, path)
            found += [Boundary(at, name, self.live[at], within) for name in names[:1]]
        return found

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups({path: value.shape for value, path in self.parameters.items()})

    def _in_one_layer(self, pairs: Sequence[tuple[str, str]]) -> Iterator[bool]:
        """For each pair of parameters that are read in turn, whether their paths say so."""
        root = len(self.groups.common(path for paths in self.first_reads for path in paths))
        # Where the number comes last, as in `q_0`, `k_0`, `q_1`, the same two series meet again.
        series = [
            (a[0], b[0]) if (a := numbered(old)) and (b := numbered(new)) and a[1] == b[1] else None
            for old, new in pairs
        ]
        meetings = collections.Counter(filter(None, series))
        for (old, new), both in zip(pairs, series, strict=True):
            shared = self.groups.common([old, new])
            siblings = len(shared) == len(self.groups.above[new]) - 1 > root and not numbered(new)
            again = both is not None and meetings[both] > 1
            yield siblings or again or not self.groups.layers.isdisjoint(shared[root:])

    def uses(self, state: Value, updated: Value) -> tuple[int, int] | None:
        """For state that is updated from activations, the stretch that must stay in one piece."""
        if updated not in self._index:
            return None
        copies = self.graph.reached([state]) - self._index.keys()
        found = [i for i, op in enumerate(self.ops) if not copies.isdisjoint(op.inputs)]
        found.append(self._index[updated])
        return min(found), max(found)

    @functools.cached_property
    def _index(self) -> dict[Value, int]:
        return {value: i for i, op in enumerate(self.ops) for value in op.outputs}

    def cut_before(self, index: int) -> int:
        """Move a cut back to where the least data is live, but not past a parameter's reader."""
        first = index
        while first > 1 and self.weights.isdisjoint(self.ops[first - 1].inputs):
            first -= 1
        # The end of the first such stretch, so that a norm stays whole with its scale.
        at = min(range(first, index + 1), key=self.live.__getitem__)
        while at < index and self.live[at + 1] == self.live[at]:
            at += 1
        return at

    @functools.cached_property
    def weights(self) -> set[Value]:
        """The parameters, and the floating values that are computed from them."""
        return {*self.parameters, *(self.graph.reached(self.parameters) & self.floating.keys())}

    def in_depth_order(self) -> "Backbone":
        """The same graph, with each operation as near as it can be to the parameters it reads.

        A model that is called twice then passes each layer once, and each term of a weight penalty
        joins the backbone beside its weight.
        """
        ranks = {path: i for i, paths in enumerate(self.first_reads) for path in paths}
        depth = {value: ranks.get(path, len(self.ops)) for value, path in self.parameters.items()}
        terms: list[Value] = []
        for op in self.graph.ops:
            level = max((depth.get(value, -1) for value in op.inputs), default=-1)
            depth.update(dict.fromkeys(op.outputs, level))
            reduces = any(value in self.weights and value.size > 1 for value in op.inputs)
            if (
                reduces
                and op.outputs
                and all(v.size == 1 and v in self.floating for v in op.outputs)
            ):
                terms += op.outputs
        wider = Backbone(self.graph, self.parameters, [*self.leaves, *terms])
        late = wider.graph.reached(value for op in self.ops for value in op.outputs)
        ordered = sorted(wider.ops, key=lambda op: (depth[op.outputs[0]], op.outputs[0] in late))
        return dataclasses.replace(wider, graph=wider.arranged(ordered))

    def arranged(
        self, ops: Iterable[Op], change: Callable[[Op, list[Op]], list[Op]] = _as_is
    ) -> Graph:
        """The graph with the backbone in this order, and floating operations where first needed.

        `change` may rewrite each operation of the backbone with the floating ones before it.
        """
        done: set[Op] = set()
        arranged = [new for op in ops for new in change(op, self.support(op.inputs, done))]
        done.update(self.ops)
        arranged += [op for op in self.graph.ops if op not in done]
        return Graph(self.graph.inputs, tuple(arranged), self.graph.outputs)

    def _adds_bias(self, index: int, path: str) -> bool:
        return self.ops[index].name == "add" and self._ranks[path] <= 1

    @functools.cached_property
    def _ranks(self) -> dict[str, int]:
        return {path: value.ndim for value, path in self.parameters.items()}


def scoped(ops: Sequence[Op], scopes: tuple[Scope, ...]) -> list[Op]:
    """The operations in these scopes, but for those whose effects must happen once."""
    return [op.replace(scopes=() if op.effect == "other" else scopes) for op in ops]
