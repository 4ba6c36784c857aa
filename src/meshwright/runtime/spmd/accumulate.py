"""Gradient accumulation on one stage: a `scan` over micro-batches, manual where it can be.

*Manual* means under `shard_map` over the replicas, where gradients are reduced once for each step.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import wide
from meshwright.ir import bodies
from meshwright.lowering.differentiated import Differentiated, body_lowering, differentiated
from meshwright.lowering.ops import split_rows
from meshwright.lowering.step import Step
from meshwright.parallel.data.partial_sums import Group, accumulated, as_share, deal, from_share
from meshwright.parallel.data.reduction import Replicas, shard_spec
from meshwright.parallel.pipeline.pieces import Part
from meshwright.sharding.axes import POOL, ROWS, TENSOR

Arrays = list[jax.Array]
Stacks = dict[int, Arrays]
"""By index, an array for each group, in which its micro-batches are stacked."""


class Shared(NamedTuple):
    """What every micro-batch and replica reads, besides the variables."""

    key: jax.Array
    leaves: dict[int, jax.Array]
    """By index, the batch's arrays that have no rows."""
    counts: Arrays
    constants: dict[int, jax.Array]


class Dealt(NamedTuple):
    """What each micro-batch has for itself."""

    leaves: Stacks
    cotangents: Stacks | None


class Carry(NamedTuple):
    gradients: Arrays
    state: Arrays


class Accumulator:
    """Traces the loop of a step or an evaluation."""

    def __init__(self, step: Step, mesh: Mesh) -> None:
        self._step, self._mesh, self._rows = step, mesh, step.microbatches
        self._replicas = Replicas(mesh, step.buckets)
        leaves = enumerate(step.loss.batch.leaves)
        self.row_dims = {i: leaf.row_axis for i, leaf in leaves if leaf.row_axis is not None}
        self._apart: dict[Group, Differentiated] = {}
        for group in self._rows.groups if step.sharding.in_shards else ():
            (self._apart[group],) = differentiated(step, group, [mesh])
            _ = self._apart[group].passes

    def __call__(
        self,
        variables: dict[str, jax.Array],
        shared: Shared,
        leaves: Sequence[jax.Array],
        cotangents: Stacks | None,
    ) -> tuple[Carry, list[Arrays]]:
        """The gradients and the new state, and each group's shares of the partial sums.

        Without `cotangents` it is a forward pass, and there are no gradients.
        """
        dealt = Dealt({i: self._deal(leaves[i], d) for i, d in self.row_dims.items()}, cotangents)
        loop = self._manual if self._rows.manual else self._loop
        (gradients, state), stacks = loop(variables, shared, dealt)
        return Carry(self._constrained(gradients, manual=False), state), stacks

    def _deal(self, array: jax.Array, dim: int) -> Arrays:
        first, *others = self._rows.groups
        if others or first.padded != first.rows:  # Rows change hands, so every device reads all.
            array = lax.with_sharding_constraint(array, NamedSharding(self._mesh, P()))
        return deal(array, dim, self._rows.groups)

    def _manual(
        self, variables: dict[str, jax.Array], shared: Shared, dealt: Dealt
    ) -> tuple[Carry, list[Arrays]]:
        sharding, rows = self._step.sharding, ROWS.on(self._mesh)
        whole = [P() if p in sharding.in_shards else sharding.variables[p] for p in variables]
        gathered = self._replicas.gather(list(variables.values()), whole)
        specs = [sharding.gradients[path] for path in self._trained(dealt)]
        taken = [sharding.taken[path] for path in self._trained(dealt)]

        def device(
            number: jax.Array, variables: dict[str, jax.Array], shared: Shared, dealt: Dealt
        ) -> tuple[Carry, list[Arrays]]:
            (gradients, state), stacks = self._loop(variables, shared, dealt, number)
            return Carry(self._replicas.reduce(gradients, taken, specs), state), stacks

        shards = {path: shard_spec(sharding.taken[path]) for path in variables}
        leaves = {
            i: [self._step.dealt_spec(x, i) for (x,) in self._step.pieces.values()]
            for i in self.row_dims
        }
        in_specs = shards, P(), Dealt._make([leaves, rows.spec(1)])
        out_specs = Carry._make([list(map(shard_spec, specs)), P()]), rows.spec(1)
        mapped = self._replicas.manual(device, in_specs, out_specs)
        carry, stacks = mapped(dict(zip(variables, gathered, strict=True)), shared, dealt)
        return carry, stacks

    def _trained(self, dealt: Dealt) -> Sequence[str]:
        return () if dealt.cotangents is None else self._step.task.trained

    def _loop(
        self,
        variables: dict[str, jax.Array],
        shared: Shared,
        dealt: Dealt,
        replica: jax.Array | int = 0,
    ) -> tuple[Carry, list[Arrays]]:
        weights = [variables[path] for path in self._trained(dealt)]
        carry = Carry(
            [jnp.zeros(weight.shape, wide(weight.dtype)) for weight in weights],
            [variables[path] for path in self._step.loss.changed],
        )
        stacks = []
        for which, group in enumerate(self._rows.groups):
            run = _Microbatch(self._step, group, self._mesh, replica, variables, shared)
            step = functools.partial(self._microbatch, run)
            numbers = jnp.arange(group.first, group.first + group.count)
            own = ({i: each[which] for i, each in x.items()} if x else x for x in dealt)
            sliced = numbers, *own
            if group.count == 1:  # Without a loop, XLA can overlap it with what follows.
                carry, shares = step(carry, jax.tree.map(lambda x: x[0], sliced))
                stacks.append([share[None] for share in shares])
            else:
                carry, shares = lax.scan(step, carry, sliced, unroll=self._step.unrolls(group))
                stacks.append(shares)
        return carry, stacks

    def _microbatch(
        self, run: "_Microbatch", carry: Carry, sliced: tuple[Any, ...]
    ) -> tuple[Carry, Arrays]:
        (number, own, cotangents), shared, loss = sliced, run.shared, self._step.loss
        if not self._rows.manual:
            own = {i: split_rows(x, self.row_dims[i], self._mesh) for i, x in own.items()}
        leaves = [leaf for _, leaf in sorted((shared.leaves | own).items())]
        given = [jax.random.fold_in(shared.key, number), *leaves, *shared.counts]
        state = dict(zip(loss.changed, carry.state, strict=True))
        sums, apart = self._rows.split.partial_sums, self._apart.get(run.group)
        cotangents = cotangents and {i: from_share(sums[i], x) for i, x in cotangents.items()}
        passes = run.together if apart is None else functools.partial(run.apart, apart)
        results, new = passes(state, given, cotangents)
        gradients = [
            accumulated(so_far, new[path], path in loss.overwritten) if path in new else so_far
            for path, so_far in zip(self._step.task.trained, carry.gradients, strict=False)
        ]
        pairs = zip(sums, results, strict=False)
        shares = [as_share(partial, x, self._rows.rows(run.group)) for partial, x in pairs]
        return Carry(
            self._constrained(gradients, self._rows.manual), results[len(shares) :]
        ), shares

    def _constrained(self, gradients: Arrays, manual: bool) -> Arrays:
        specs = self._step.sharding.gradients.values()
        if not gradients or self._mesh.size == 1 or (manual and TENSOR.size(self._mesh) == 1):
            return gradients
        layouts = [POOL.without(s) if manual else NamedSharding(self._mesh, s) for s in specs]
        return list(lax.with_sharding_constraint(gradients, layouts))


@dataclasses.dataclass(frozen=True)
class _Microbatch:
    """Both passes of one micro-batch: its body's outputs, and the gradients by path."""

    step: Step
    group: Group
    mesh: Mesh
    replica: jax.Array | int
    variables: Mapping[str, jax.Array]
    shared: Shared

    def together(
        self, state: Mapping[str, jax.Array], given: Arrays, cotangents: dict[int, jax.Array] | None
    ) -> tuple[Arrays, dict[str, jax.Array]]:
        """By `jax.vjp`, which leaves the residuals to XLA."""
        step = self.step
        (piece,) = step.pieces[self.group]
        lowering = body_lowering(step, self.group, self.mesh, self.replica)
        run = lowering.interpreter(self.shared.constants)
        if cotangents is not None and step.plan.remat != "none" and step.microbatches.count == 1:
            # To hide the reduction that follows, XLA would put off all the weights' gradients, and
            # so keep what every layer has recomputed.
            trained = [piece.held[Part(path)] for path in step.task.trained]
            run = dataclasses.replace(run, ordered=bodies.varied(piece.graph, trained))

        def forward(weights: Arrays) -> tuple[Arrays, Arrays]:
            values = {
                **self.variables,
                **state,
                **dict(zip(step.task.trained, weights, strict=False)),
            }
            results = run(piece.graph, [*(values[path] for path in step.loss.paths), *given])
            return [results[i] for i in cotangents or ()], results

        if cotangents is None:
            return forward([])[1], {}
        weights = [state.get(path, self.variables[path]) for path in step.task.trained]
        sums, pull, results = jax.vjp(forward, weights, has_aux=True)
        (new,) = pull([c.astype(s.dtype) for c, s in zip(cotangents.values(), sums, strict=True)])
        return results, dict(zip(step.task.trained, new, strict=True))

    def apart(
        self,
        piece: Differentiated,
        state: Mapping[str, jax.Array],
        given: Arrays,
        cotangents: dict[int, jax.Array] | None,
    ) -> tuple[Arrays, dict[str, jax.Array]]:
        """As two graphs, each of which gathers the weights that it needs."""
        fixed = [self.variables[part.path] for part in piece.fixed]
        fixed += [self.shared.constants[key] for key in piece.constants]
        read = [state[path] for path in self.step.loss.paths if path in state]
        results, residuals = piece.forward(fixed, self.replica, [*read, *given])
        if cotangents is None or not piece.trained:
            return results, {}
        new = piece.backward("whole", fixed, residuals, [*map(cotangents.get, range(len(results)))])
        return results, {part.path: g for part, g in zip(piece.trained, new, strict=True)}
