"""The jitted forward, backward and gradient-reduction programs of one pipeline piece.

Every array that belongs to a micro-batch has a leading dim with an entry for each replica that
runs by itself. So has a piece's sum of gradients, which is reduced only when the step ends.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import is_inexact
from meshwright.ir.extract import extract, narrowed_inputs
from meshwright.ir.graph import Value
from meshwright.ir.interpreter import Interpreter, large_constants
from meshwright.ir.trace import differentiate, trace
from meshwright.lowering.microbatches import MicrobatchProgram
from meshwright.lowering.passes import Passes
from meshwright.lowering.residuals import with_lean_loops
from meshwright.parallel.data.partial_sums import Group, accumulated, as_share, wide
from meshwright.parallel.data.reduction import manual, reduce_gradients, reduced_spec, rows_spec
from meshwright.parallel.pipeline.pieces import Part, Piece
from meshwright.parallel.state import DATA, TENSOR, StateSharding, without_data
from meshwright.runtime.engine import step_key
from meshwright.runtime.pipeline.stages import stage_jit

_TOKEN = np.zeros((), bool)


@dataclasses.dataclass(frozen=True, eq=False)
class PiecePrograms:
    piece: Piece
    microbatching: MicrobatchProgram
    group: Group
    sharding: StateSharding
    mesh: Mesh
    seed: int
    active: Collection[Value]
    """The values of the pieces that lie between a trained weight and the loss."""

    @functools.cached_property
    def constants(self) -> dict[int, Value]:
        return large_constants([self.piece.graph])

    @functools.cached_property
    def fixed(self) -> list[Part]:
        """The parts that it reads and that stay the same during a step."""
        return [part for part in self.piece.parts if part not in self.piece.written]

    @functools.cached_property
    def trained(self) -> list[Part]:
        return [part for part in self.fixed if self._values[part] in self.active]

    @functools.cached_property
    def casts(self) -> dict[Part, Value]:
        """The fixed parts that it reads only in a narrower type, in which it takes them."""
        narrowed = narrowed_inputs(self.piece.graph)
        return {p: narrowed[self._values[p]] for p in self.fixed if self._values[p] in narrowed}

    @functools.cached_property
    def returned(self) -> list[Value]:
        """The received values whose cotangents it sends back."""
        return [value for value in self.piece.received if value in self.active]

    def empty(self) -> tuple[list[Any], list[Any]]:
        """Zeros for the sums of its gradients, and for each of its partial sums."""
        return self._empty()  # type: ignore[no-any-return]

    @functools.cached_property
    def forward(self) -> Callable[..., Any]:
        """`(fixed, state, numbers, whole, dealt, received, partials)` to
        `(token, state, sent, residuals, partials)`.

        `numbers` holds the step and the micro-batch. `whole` and `dealt` are what is `given`, by
        index: the second has the group's micro-batches stacked.
        """
        piece, graph = self.piece, self._passes.forward
        sums = [self.microbatching.split.partial_sums[i] for i in piece.results]

        def run(replica: Any, shared: Any, dealt: Any, received: Any, partials: Any) -> Any:
            fixed, state, (step, number), whole = shared
            at = number - self.group.first
            given = {0: jax.random.fold_in(step_key(self.seed, step), number), **whole}
            given |= {i: lax.dynamic_index_in_dim(x, at, keepdims=False) for i, x in dealt.items()}
            current = dict(zip(piece.written, state, strict=True))
            read = [current[part] for part in piece.parts if part in current]
            args = [*fixed, replica, *read, *(given[i] for i in piece.given), *_own(received)]
            sent, shares, state, residuals = _groups(
                Interpreter()(graph, args), len(piece.sent), len(sums), len(state)
            )
            rows = self.microbatching.rows(self.group)
            partials = [
                lax.dynamic_update_index_in_dim(stack, as_share(partial, share, rows), at, 0)
                for stack, partial, share in zip(partials, sums, shares, strict=True)
            ]
            return state, _stacked(sent), _stacked(residuals), partials

        dealt = {i: rows_spec(dim + 1) for i, dim in self.dealt_dims.items()}
        mapped = self._manual(
            run, (P(), dealt, P(DATA), rows_spec(1)), (P(), P(DATA), P(DATA), rows_spec(1))
        )
        state = [self._layout(self.sharding.variables[part.path]) for part in piece.written]
        sent = [self._crossing(value) for value in piece.sent]

        def forward(*args: Any) -> Any:
            *shared, dealt, received, partials = args
            arrived = list(map(self._arrived, piece.received, received))
            return _TOKEN, *mapped(shared, dealt, arrived, partials)

        return self._jit(
            forward,
            out_shardings=(self._layout(P()), state, sent, None, self._partials_layout),
            donate_argnums=6,
        )

    @functools.cached_property
    def dealt_dims(self) -> dict[int, int]:
        """The row dim of each array of the batch that it is given and that has rows."""
        leaves = enumerate(self.microbatching.split.whole.batch.leaves, start=1)
        dims = {i: leaf.row_axis for i, leaf in leaves if i in self.piece.given}
        return {i: dim for i, dim in dims.items() if dim is not None}

    @functools.cached_property
    def backward(self) -> Callable[..., Any]:
        """The whole backward pass. Like its two halves, it maps
        `(fixed, sum_cotangents, residuals, cotangents, handed, sums)` to
        `(token, returned, handed, sums)`.

        `sum_cotangents` has the cotangents of the partial sums, by index. `cotangents` has, for
        each sent value, a list of those that came back.
        """
        return self._backward("whole")

    @functools.cached_property
    def inputs_only(self) -> Callable[..., Any]:
        """The half that gives `returned` and `handed`. Call it with no sums."""
        return self._backward("inputs")

    @functools.cached_property
    def weights_only(self) -> Callable[..., Any]:
        """The half that takes `handed`, and adds to the sums."""
        return self._backward("weights")

    @functools.cached_property
    def reduce(self) -> Callable[..., Any]:
        """From the sums to the gradients, added over the replicas."""
        specs = [self.sharding.gradients[part.path] for part in self.trained]

        def run(replica: Any, sums: list[Any]) -> list[Any]:
            return reduce_gradients(_own(sums), specs, self.mesh) if self._local else _own(sums)

        mapped = self._manual(run, (P(DATA),), [reduced_spec(spec) for spec in specs])
        layouts = [self._layout(spec) for spec in specs]
        return self._jit(mapped, out_shardings=layouts, donate_argnums=() if self._local else 0)

    def _backward(self, half: str) -> Callable[..., Any]:
        piece, passes = self.piece, self._passes
        graph = passes.backward if half == "whole" else passes.halves[half == "weights"]
        early = 0 if half == "weights" else len(self.returned)
        overwritten = [
            part.path in self.microbatching.split.whole.overwritten for part in self.trained
        ]

        def run(
            replica: Any, shared: Any, residuals: Any, back: Any, handed: Any, sums: Any
        ) -> Any:
            fixed, sum_cotangents = shared
            found = [sum(_own(each[1:]), each[0][0]) if each else None for each in back]
            found += [sum_cotangents.get(i) for i in piece.results] + [None] * len(piece.written)
            cotangents = [
                jnp.zeros(value.shape, value.dtype) if x is None else x.astype(value.dtype)
                for value, x in zip(piece.graph.outputs, found, strict=True)
                if is_inexact(value)
            ]
            results = Interpreter()(graph, [*fixed, *_own(residuals), *cotangents, *_own(handed)])
            returned, rest = _stacked(results[:early]), _stacked(results[early:])
            if half == "inputs":
                return returned, rest, []
            return returned, [], list(map(accumulated, sums, rest, overwritten))

        mapped = self._manual(run, (P(), *[P(DATA)] * 4), P(DATA))
        returned = [self._crossing(value) for value in self.returned[:early]]
        sums = [] if half == "inputs" else self._sum_layouts

        def backward(fixed: Any, sum_cotangents: Any, residuals: Any, back: Any, *rest: Any) -> Any:
            back = [
                [self._arrived(v, x) for x in xs] for v, xs in zip(piece.sent, back, strict=True)
            ]
            return _TOKEN, *mapped((fixed, sum_cotangents), residuals, back, *rest)

        return self._jit(
            backward,
            out_shardings=(self._layout(P()), returned, None, sums),
            donate_argnums=5,
        )

    @functools.cached_property
    def _values(self) -> dict[Part, Value]:
        return dict(zip(self.piece.parts, self.piece.graph.inputs, strict=False))

    @functools.cached_property
    def _passes(self) -> Passes:
        """Of a function of `(*fixed parts, *constants, replica, *the piece's other inputs)`."""
        taken, replica = self._values | self.casts, Value((), np.dtype("int32"))
        given = (*taken.values(), *self.piece.graph.inputs[len(taken) :])
        graph = extract(self.piece.graph, given, self.piece.graph.outputs, effects=True)
        graph = with_lean_loops(graph) if self.active else graph
        fixed = [*(taken[part] for part in self.fixed), *self.constants.values()]
        inputs = [*fixed, replica, *(value for value in graph.inputs if value not in set(fixed))]

        def function(*args: Any) -> list[Any]:
            known = dict(zip(inputs, args, strict=True))
            constants = {key: known[value] for key, value in self.constants.items()}
            lowering = self.microbatching.lowering(self.mesh, self.group, known[replica])
            outputs = lowering.interpreter(constants)(graph, [known[v] for v in graph.inputs])
            pairs = zip(graph.outputs, outputs, strict=True)
            return [x if value in self.active else lax.stop_gradient(x) for value, x in pairs]

        index = {value: i for i, value in enumerate(inputs)}
        wrt = [index[v] for v in (*self.returned, *(taken[part] for part in self.trained))]
        if self.active:
            primal, pullback = differentiate(function, inputs, wrt)
        else:
            primal, pullback = trace(function, inputs), trace(list, [])
        return Passes(primal, pullback, len(graph.outputs), len(fixed), len(self.returned))

    @functools.cached_property
    def _empty(self) -> Any:
        replicas, rows = self.microbatching.replicas, self.microbatching.rows(self.group)
        shares = self.piece.graph.outputs[len(self.piece.sent) :]

        def zeros() -> tuple[list[Any], list[Any]]:
            weights = [self._values[part] for part in self.trained]
            partials = []
            for index, value in zip(self.piece.results, shares, strict=False):
                partial = self.microbatching.split.partial_sums[index]
                length, *rest = as_share(partial, jnp.zeros(value.shape, value.dtype), rows).shape
                partials.append(
                    jnp.zeros((self.group.count, length * replicas, *rest), value.dtype)
                )
            return [jnp.zeros((replicas, *w.shape), wide(w.dtype)) for w in weights], partials

        return self._jit(zeros, out_shardings=(self._sum_layouts, self._partials_layout))

    @property
    def _local(self) -> bool:
        return self.microbatching.replicas > 1

    def _manual(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self._local:
            return manual(fn, self.mesh, in_specs, out_specs)
        return lambda *args: fn(np.int32(0), *args)

    def _jit(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return stage_jit(fn, self.mesh, **options)

    def _layout(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    @property
    def _partials_layout(self) -> NamedSharding:
        return self._layout(rows_spec(1 if self._local else None))

    @property
    def _sum_layouts(self) -> list[NamedSharding]:
        specs = [self.sharding.gradients[part.path] for part in self.trained]
        stacked = (P(DATA, *without_data(s)) if self._local else P(None, *s) for s in specs)
        return [self._layout(spec) for spec in stacked]

    def _rows_dim(self, value: Value) -> int | None:
        """The dim of a value's stacked array that the replicas split."""
        if self._local:
            return 0
        dim = value.row_dim
        if dim is None and value.shape[:1] == (self.group.padded,):
            dim = 0
        return None if dim is None or value.shape[dim] % self.mesh.shape[DATA] else dim + 1

    def _crossing(self, value: Value) -> NamedSharding:
        """The layout in which a value, or its cotangent, goes to another piece.

        The devices of a tensor group each send a share, since the way to another stage is slower
        than that between them.
        """
        rows, degree = self._rows_dim(value), self.mesh.shape[TENSOR]
        entries: list[Any] = [DATA if dim == rows else None for dim in range(1 + value.ndim)]
        free = [i for i, n in enumerate(value.shape, 1) if i not in (1, rows) and n % degree == 0]
        if degree == 1 or not free or not is_inexact(value):
            return self._layout(rows_spec(rows))
        entries[free[0]] = TENSOR
        return self._layout(P(*entries))

    def _arrived(self, value: Value, array: Any) -> Any:
        """What came from another piece, whole on each device of a tensor group again."""
        if self.mesh.shape[TENSOR] == 1:
            return array
        return lax.with_sharding_constraint(array, self._layout(rows_spec(self._rows_dim(value))))


def _own(arrays: Sequence[Any]) -> list[Any]:
    return [array[0] for array in arrays]


def _stacked(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(array)[None] for array in arrays]


def _groups(items: list[Any], *sizes: int) -> list[list[Any]]:
    """Consecutive groups of these sizes, and the rest."""
    ends = np.cumsum([0, *sizes]).tolist()
    return [items[start:stop] for start, stop in zip(ends, [*ends[1:], None], strict=True)]
