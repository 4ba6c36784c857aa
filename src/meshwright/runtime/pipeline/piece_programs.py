"""The jitted forward, backward and gradient-reduction programs of one pipeline piece.

Every array that belongs to a micro-batch has a leading dim with an entry for each device of the
pool that runs by itself. So has a piece's sum of gradients, which is reduced when the step ends.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import is_inexact, wide
from meshwright.ir.graph import Value
from meshwright.lowering.differentiated import Differentiated, Half
from meshwright.parallel.data.partial_sums import accumulated, as_share, from_share
from meshwright.parallel.data.reduction import Replicas, shard_spec
from meshwright.runtime.engine import step_key
from meshwright.runtime.stages import Stages
from meshwright.sharding.axes import POOL, ROWS, TENSOR
from meshwright.sharding.layouts import spec_of

Arrays = list[jax.Array]
_TOKEN = np.zeros((), bool)


class ForwardInputs(NamedTuple):
    fixed: Arrays
    state: Arrays
    numbers: Any
    """The step and the micro-batch."""
    whole: dict[int, jax.Array]
    """By index, what the piece is `given` that has no rows."""
    dealt: dict[int, jax.Array]
    """The rest, with the group's micro-batches stacked."""
    received: Arrays


class ForwardOutputs(NamedTuple):
    state: Arrays
    sent: Arrays
    residuals: Arrays
    partials: Arrays
    """For each of its partial sums, the shares of the group's micro-batches."""


class BackwardInputs(NamedTuple):
    fixed: Arrays
    sum_cotangents: dict[int, jax.Array]
    """By index, those of the partial sums, with the group's micro-batches stacked."""
    number: Any
    """The micro-batch, if there are any of those."""
    residuals: Arrays
    cotangents: list[Arrays]
    """For each value that it sent, those that came back."""
    handed: Arrays
    """What the half for the inputs left for the half for the weights."""


class BackwardOutputs(NamedTuple):
    returned: Arrays
    handed: Arrays
    sums: Arrays


class PiecePrograms:
    """A pass's program takes its inputs and an array to add to, and returns a token and outputs."""

    def __init__(self, function: Differentiated, index: int, stages: Stages) -> None:
        self.function, self.index, self._stages = function, index, stages
        self._step, self.piece, self.group = function.step, function.piece, function.group
        self.stage = self._step.staging.placement[index]
        self._rows, self._sharding = self._step.microbatches, self._step.sharding
        self._replicas = Replicas(function.mesh, self._step.buckets)
        self._pool, self._by_rows = POOL.on(function.mesh), ROWS.on(function.mesh)
        leaves = enumerate(self._step.loss.batch.leaves, start=1)
        dims = {i: leaf.row_axis for i, leaf in leaves if i in self.piece.given}
        self.dealt_dims = {i: dim for i, dim in dims.items() if dim is not None}
        """The row dim of each array of the batch that it is given and that has rows."""
        self.backward = functools.cache(self._backward)

    def zeros(self) -> tuple[Arrays, Arrays]:
        """The first sums of its gradients, and the first `partials`."""
        copies, rows, partials = self._rows.copies, self._rows.rows(self.group), []
        for index, value in self.piece.shares.items():
            partial = self._rows.split.partial_sums[index]
            length, *rest = as_share(partial, jnp.zeros(value.shape, value.dtype), rows).shape
            partials.append(jnp.zeros((self.group.count, length * copies, *rest), value.dtype))
        shapes = self._step.task.abstract_model.shapes
        trained = self.function.trained.items()
        devices = copies * self._step.plan.context
        sums = [jnp.zeros((devices, *v.shape), wide(shapes[p.path].dtype)) for p, v in trained]
        return sums, partials

    @functools.cached_property
    def empty(self) -> Callable[[], tuple[Arrays, Arrays]]:
        layouts = (self._sum_layouts, self._partials_layout)
        return self._jit(self.zeros, "zeros", out_shardings=layouts)

    @functools.cached_property
    def forward(self) -> Callable[[ForwardInputs, Arrays], tuple[jax.Array, ForwardOutputs]]:
        piece, rows = self.piece, self._rows.rows(self.group)
        sums = [self._rows.split.partial_sums[i] for i in piece.results]
        _ = self.function.passes

        def run(replica: jax.Array, inputs: ForwardInputs, partials: Arrays) -> ForwardOutputs:
            step, number = inputs.numbers
            at, key = number - self.group.first, step_key(self._step.task.task.seed, step)
            given = {0: jax.random.fold_in(key, number), **inputs.whole}
            for i, stack in inputs.dealt.items():
                given[i] = lax.dynamic_index_in_dim(stack, at, keepdims=False)
            state = dict(zip(piece.written, inputs.state, strict=True))
            read = [state[part] for part in piece.parts if part in state]
            rest = [*read, *(given[i] for i in piece.given), *_own(inputs.received)]
            outputs, residuals = self.function.forward(inputs.fixed, replica, rest)
            sent, outputs = outputs[: len(piece.sent)], outputs[len(piece.sent) :]
            partials = [
                lax.dynamic_update_index_in_dim(stack, as_share(partial, share, rows), at, 0)
                for stack, partial, share in zip(partials, sums, outputs, strict=False)
            ]
            return ForwardOutputs(
                outputs[len(sums) :], _stacked(sent), _stacked(residuals), partials
            )

        own, shares = self._pool.spec(), self._by_rows.spec(1)
        dealt = {i: self._step.dealt_spec(piece, i - 1) for i in self.dealt_dims}
        specs = ForwardInputs._make([self._fixed_specs, P(), P(), P(), dealt, own])
        made = ForwardOutputs._make([P(), own, own, shares])
        mapped = self._manual(run, (specs, shares), made)

        def forward(inputs: ForwardInputs, partials: Arrays) -> Any:
            arrived = list(map(self._arrived, piece.received, inputs.received))
            return _TOKEN, mapped(inputs._replace(received=arrived), partials)

        state = [self._layout(self._sharding.variables[part.path]) for part in piece.written]
        sent = list(map(self._crossing, piece.sent))
        layouts = (
            self._layout(P()),
            ForwardOutputs._make([state, sent, None, self._partials_layout]),
        )
        return self._jit(forward, "forward", out_shardings=layouts, donate_argnums=1)

    def _backward(
        self, half: Half
    ) -> Callable[[BackwardInputs, Arrays], tuple[jax.Array, BackwardOutputs]]:
        """The half for the inputs takes no sums."""
        piece, function = self.piece, self.function
        early = 0 if half == "weights" else len(function.returned)
        overwritten = [part.path in self._step.loss.overwritten for part in function.trained]

        def run(replica: jax.Array, inputs: BackwardInputs, sums: Arrays) -> BackwardOutputs:
            found = [sum(_own(x[1:]), x[0][0]) if x else None for x in inputs.cotangents]
            known = {
                i: from_share(self._rows.split.partial_sums[i], x[inputs.number - self.group.first])
                for i, x in inputs.sum_cotangents.items()
            }
            found += [*map(known.get, piece.results), *[None] * len(piece.written)]
            residuals, handed = _own(inputs.residuals), _own(inputs.handed)
            results = _stacked(function.backward(half, inputs.fixed, residuals, found, handed))
            returned, rest = results[:early], results[early:]
            if half == "inputs":
                return BackwardOutputs(returned, rest, [])
            return BackwardOutputs(returned, [], list(map(accumulated, sums, rest, overwritten)))

        own, shares = self._pool.spec(), self._by_rows.spec(1)
        specs = BackwardInputs._make([self._fixed_specs, shares, P(), own, own, own])
        mapped = self._manual(run, (specs, own), own)

        def backward(inputs: BackwardInputs, sums: Arrays) -> Any:
            pairs = zip(piece.sent, inputs.cotangents, strict=True)
            arrived = [[self._arrived(value, x) for x in each] for value, each in pairs]
            return _TOKEN, mapped(inputs._replace(cotangents=arrived), sums)

        returned = list(map(self._crossing, function.returned[:early]))
        sums = [] if half == "inputs" else self._sum_layouts
        layouts = self._layout(P()), BackwardOutputs._make([returned, None, sums])
        name = "weights" if half == "weights" else "backward"
        return self._jit(backward, name, out_shardings=layouts, donate_argnums=1)

    @functools.cached_property
    def reduce(self) -> Callable[[Arrays], Arrays]:
        """From the sums to the gradients, added over the replicas."""
        paths, manual = [part.path for part in self.function.trained], self._rows.manual
        specs = [self._sharding.gradients[path] for path in paths]
        taken = [self._sharding.taken[path] for path in paths]

        def reduce(replica: jax.Array, sums: Arrays) -> Arrays:
            return self._replicas.reduce(_own(sums), taken, specs) if manual else _own(sums)

        mapped = self._manual(reduce, (self._pool.spec(),), list(map(shard_spec, specs)))
        reused = not manual or taken == specs
        layouts = list(map(self._layout, specs))
        return self._jit(mapped, "reduce", out_shardings=layouts, donate_argnums=[0] * reused)

    def _manual(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self._rows.manual:
            return self._replicas.manual(fn, in_specs, out_specs)
        return lambda *args: fn(0, *args)

    def _jit(self, fn: Callable[..., Any], name: str, **options: Any) -> Callable[..., Any]:
        return self._stages.jit(fn, self.stage, f"piece {self.index} {name}", **options)

    def _layout(self, spec: P) -> NamedSharding:
        return self._stages.layout(self.stage, spec)

    @property
    def _fixed_specs(self) -> list[P]:
        specs = [shard_spec(self._sharding.taken[part.path]) for part in self.function.fixed]
        return specs + [P()] * len(self.function.constants)

    @property
    def _partials_layout(self) -> NamedSharding:
        return self._layout(self._by_rows.spec(1 if self._rows.manual else None))

    @property
    def _sum_layouts(self) -> list[NamedSharding]:
        specs = [self._sharding.gradients[part.path] for part in self.function.trained]
        manual = self._rows.manual
        return [
            self._layout(P(self._pool.names, *POOL.without(s)) if manual else P(None, *s))
            for s in specs
        ]

    def _rows_dim(self, value: Value) -> int | None:
        """The dim of a value's stacked array that the replicas split."""
        if self._rows.manual:
            return 0
        dim = value.row_dim
        if dim is None and value.shape[:1] == (self.group.padded,):
            dim = 0
        return None if dim is None or value.shape[dim] % self._rows.replicas else dim + 1

    def _crossing(self, value: Value) -> NamedSharding:
        """The layout in which a value, or its cotangent, goes to another piece.

        The devices of a tensor group each send a share, since the way to another stage is slower
        than that between them.
        """
        rows, degree = self._rows_dim(value), self._step.plan.tensor
        split = [self._pool.names if dim == rows else () for dim in range(1 + value.ndim)]
        free = [i for i, n in enumerate(value.shape, 1) if i not in (1, rows) and n % degree == 0]
        if degree == 1 or not free or not is_inexact(value):
            return self._layout(self._pool.spec(rows))
        split[free[0]] = TENSOR.names
        return self._layout(spec_of(split))

    def _arrived(self, value: Value, array: jax.Array) -> jax.Array:
        """What came from another piece, whole on each device of a tensor group again."""
        if self._step.plan.tensor > 1:
            layout = self._layout(self._pool.spec(self._rows_dim(value)))
            array = lax.with_sharding_constraint(array, layout)
        return array


def _own(arrays: Sequence[jax.Array]) -> Arrays:
    return [array[0] for array in arrays]


def _stacked(arrays: Sequence[jax.Array]) -> Arrays:
    return [jnp.asarray(array)[None] for array in arrays]
