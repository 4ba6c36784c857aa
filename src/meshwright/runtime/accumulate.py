"""A batch's loss and gradient on one stage, as a loop over its micro-batches."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.planner.storage import TENSOR, Storage, without_data
from meshwright.runtime import totals
from meshwright.runtime.lowering import Lowering, split_rows
from meshwright.runtime.microbatches import Division
from meshwright.runtime.reduction import (
    by_replica,
    gather_weights,
    reduce_gradients,
    reduced_spec,
    rows_spec,
)
from meshwright.runtime.totals import Group

Carry = tuple[list[Any], list[Any]]
"""The gradients so far, and the state."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """What every micro-batch and replica reads whole."""

    variables: dict[str, Any]
    key: Any
    leaves: dict[int, Any]
    counts: list[Any]
    cotangents: list[Any]
    constants: list[Any]


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Traces the loop. `trained` is empty where no gradient is wanted."""

    division: Division
    trained: Sequence[str]
    storage: Storage
    mesh: Mesh
    constants: Sequence[int]
    """The keys of the constants that a call is given."""

    def __call__(
        self,
        variables: dict[str, Any],
        key: Any,
        leaves: Sequence[Any],
        constants: list[Any],
        scale: jax.Array | None,
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """The loss with `aux`, the gradients times the loss scale, and the new state."""
        split, parts = self.division.split, self.division.groups
        run = Lowering(self.mesh).interpreter(dict(zip(self.constants, constants, strict=True)))
        given = [*(variables[p] for p in split.whole.paths), jax.random.fold_in(key, 0), *leaves]
        counts = run(split.head, given)
        given += counts
        cotangents = totals.cotangents(split, run, given, scale) if self.trained else []

        whole = {i: leaf for i, leaf in enumerate(leaves) if i not in self._axes}
        if self.division.replicas > 1:
            specs = [self.storage.variables[path] for path in variables]
            gathered = gather_weights(list(variables.values()), specs, self.mesh)
            variables = dict(zip(variables, gathered, strict=True))
        shared = Shared(variables, key, whole, counts, cotangents, constants)
        dealt = {i: self.division.deal(leaves[i], a, self.mesh) for i, a in self._axes.items()}
        loop = self._by_replica if self.division.replicas > 1 else self._loop
        (gradients, state), stacks = loop(shared, dealt)

        by_total = zip(split.totals, *stacks, strict=True)
        combined = [totals.combine(total, each, parts) for total, *each in by_total]
        index = {path: i for i, path in enumerate(split.whole.paths)}
        wrt = [index[path] for path in self.trained]
        results, direct = totals.finish(split, run, given, combined, wrt, scale)
        gradients = [
            g + direct[i] if i in direct else g for i, g in zip(wrt, gradients, strict=True)
        ]
        return results, self._constrained(gradients, local=False), state

    @functools.cached_property
    def _axes(self) -> dict[int, int]:
        leaves = self.division.split.whole.batch.leaves
        return {i: leaf.row_axis for i, leaf in enumerate(leaves) if leaf.row_axis is not None}

    def _by_replica(self, shared: Shared, dealt: Mapping[int, Any]) -> tuple[Carry, list[Any]]:
        specs = [self.storage.gradients[path] for path in self.trained]

        def replica(number: Any, shared: Shared, dealt: Mapping[int, Any]) -> Any:
            (gradients, state), stacks = self._loop(shared, dealt, number)
            return (reduce_gradients(gradients, specs, self.mesh), state), stacks

        in_specs = (P(), {i: rows_spec(axis + 1) for i, axis in self._axes.items()})
        out_specs = (([reduced_spec(spec) for spec in specs], P()), rows_spec(1))
        carry, stacks = by_replica(replica, self.mesh, in_specs, out_specs)(shared, dealt)
        return carry, stacks

    def _loop(
        self, shared: Shared, dealt: Mapping[int, Any], replica: Any = 0
    ) -> tuple[Carry, list[Any]]:
        weights = [shared.variables[path] for path in self.trained]
        carry = (
            [jnp.zeros(weight.shape, totals.wide(weight.dtype)) for weight in weights],
            [shared.variables[path] for path in self.division.split.whole.changed],
        )
        stacks = []
        for which, group in enumerate(self.division.groups):
            step = functools.partial(self._microbatch, shared, group, replica)
            numbers = jnp.arange(group.first, group.first + group.count)
            sliced = (numbers, {i: each[which] for i, each in dealt.items()})
            if group.count == 1:  # Without a loop, XLA can overlap it with what follows.
                carry, shares = step(carry, jax.tree.map(lambda x: x[0], sliced))
                stacks.append([share[None] for share in shares])
            else:
                carry, shares = lax.scan(step, carry, sliced, unroll=self._written_out(group))
                stacks.append(shares)
        return carry, stacks

    def _written_out(self, group: Group) -> bool:
        """In a loop, XLA's CPU backend is ten or more times slower at a convolution's gradient."""
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        ops = self.division.bodies[group].ops if self.trained and on_cpu else ()
        return any(op.name == "conv_general_dilated" for op in ops)

    def _microbatch(
        self, shared: Shared, group: Group, replica: Any, carry: Carry, sliced: Any
    ) -> tuple[Carry, list[Any]]:
        split, local = self.division.split, self.division.replicas > 1
        (gradients, state), (number, own) = carry, sliced
        constants = dict(zip(self.constants, shared.constants, strict=True))
        run = self.division.lowering(self.mesh, group, replica).interpreter(constants)
        if not local:
            own = {i: split_rows(x, self._axes[i], self.mesh) for i, x in own.items()}
        leaves = [leaf for _, leaf in sorted((shared.leaves | own).items())]
        rest = [jax.random.fold_in(shared.key, number), *leaves, *shared.counts]
        current = shared.variables | dict(zip(split.whole.changed, state, strict=True))

        def forward(weights: list[Any]) -> tuple[list[Any], list[Any]]:
            values = current | dict(zip(self.trained, weights, strict=True))
            args = [*(values[path] for path in split.whole.paths), *rest]
            results = run(self.division.bodies[group], args)
            return [results[i] for i in split.differentiated], results

        if self.trained:
            sums, pull, results = jax.vjp(forward, [current[p] for p in self.trained], has_aux=True)
            (new,) = pull([c.astype(s.dtype) for c, s in zip(shared.cotangents, sums, strict=True)])
            overwritten = [path in split.whole.overwritten for path in self.trained]
            summed = list(map(totals.accumulated, gradients, new, overwritten))
            gradients = self._constrained(summed, local)
        else:
            _, results = forward([])
        pairs = zip(split.totals, results, strict=False)
        shares = [totals.as_share(total, x, self.division.rows(group)) for total, x in pairs]
        return (gradients, results[len(shares) :]), shares

    def _constrained(self, gradients: Sequence[Any], local: bool) -> list[Any]:
        specs = [self.storage.gradients[path] for path in self.trained]
        if self.mesh.size == 1 or (local and self.mesh.shape[TENSOR] == 1):
            return list(gradients)
        layouts = [without_data(s) if local else NamedSharding(self.mesh, s) for s in specs]
        return list(lax.with_sharding_constraint(list(gradients), layouts))
