"""Gradient accumulation on one stage: a `scan` over micro-batches, manual where it can be.

*Manual* means under `shard_map` over the data axis, where gradients are reduced once for each step.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.lowering.microbatches import MicrobatchProgram
from meshwright.lowering.ops import Lowering, split_rows
from meshwright.parallel.data import partial_sums
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.data.reduction import (
    gather_weights,
    manual,
    reduce_gradients,
    reduced_spec,
    rows_spec,
)
from meshwright.parallel.state import TENSOR, StateSharding, without_data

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

    microbatching: MicrobatchProgram
    trained: Sequence[str]
    sharding: StateSharding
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
        split, parts = self.microbatching.split, self.microbatching.groups
        run = Lowering(self.mesh).interpreter(dict(zip(self.constants, constants, strict=True)))
        given = [*(variables[p] for p in split.whole.paths), jax.random.fold_in(key, 0), *leaves]
        counts = run(split.head, given)
        given += counts
        cotangents = partial_sums.cotangents(split, run, given, scale) if self.trained else []

        whole = {i: leaf for i, leaf in enumerate(leaves) if i not in self._dims}
        if self.microbatching.replicas > 1:
            specs = [self.sharding.variables[path] for path in variables]
            gathered = gather_weights(list(variables.values()), specs, self.mesh)
            variables = dict(zip(variables, gathered, strict=True))
        shared = Shared(variables, key, whole, counts, cotangents, constants)
        dealt = {i: self.microbatching.deal(leaves[i], a, self.mesh) for i, a in self._dims.items()}
        loop = self._manual if self.microbatching.replicas > 1 else self._loop
        (gradients, state), stacks = loop(shared, dealt)

        by_sum = zip(split.partial_sums, *stacks, strict=True)
        combined = [partial_sums.combine(partial, each, parts) for partial, *each in by_sum]
        index = {path: i for i, path in enumerate(split.whole.paths)}
        wrt = [index[path] for path in self.trained]
        results, direct = partial_sums.finish(split, run, given, combined, wrt, scale)
        gradients = [
            g + direct[i] if i in direct else g for i, g in zip(wrt, gradients, strict=True)
        ]
        return results, self._constrained(gradients, local=False), state

    @functools.cached_property
    def _dims(self) -> dict[int, int]:
        leaves = self.microbatching.split.whole.batch.leaves
        return {i: leaf.row_axis for i, leaf in enumerate(leaves) if leaf.row_axis is not None}

    def _manual(self, shared: Shared, dealt: Mapping[int, Any]) -> tuple[Carry, list[Any]]:
        specs = [self.sharding.gradients[path] for path in self.trained]

        def replica(number: Any, shared: Shared, dealt: Mapping[int, Any]) -> Any:
            (gradients, state), stacks = self._loop(shared, dealt, number)
            return (reduce_gradients(gradients, specs, self.mesh), state), stacks

        in_specs = (P(), {i: rows_spec(dim + 1) for i, dim in self._dims.items()})
        out_specs = (([reduced_spec(spec) for spec in specs], P()), rows_spec(1))
        carry, stacks = manual(replica, self.mesh, in_specs, out_specs)(shared, dealt)
        return carry, stacks

    def _loop(
        self, shared: Shared, dealt: Mapping[int, Any], replica: Any = 0
    ) -> tuple[Carry, list[Any]]:
        weights = [shared.variables[path] for path in self.trained]
        carry = (
            [jnp.zeros(weight.shape, partial_sums.wide(weight.dtype)) for weight in weights],
            [shared.variables[path] for path in self.microbatching.split.whole.changed],
        )
        stacks = []
        for which, group in enumerate(self.microbatching.groups):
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
        ops = self.microbatching.bodies[group].ops if self.trained and on_cpu else ()
        return any(op.name == "conv_general_dilated" for op in ops)

    def _microbatch(
        self, shared: Shared, group: Group, replica: Any, carry: Carry, sliced: Any
    ) -> tuple[Carry, list[Any]]:
        split, local = self.microbatching.split, self.microbatching.replicas > 1
        (gradients, state), (number, own) = carry, sliced
        constants = dict(zip(self.constants, shared.constants, strict=True))
        run = self.microbatching.lowering(self.mesh, group, replica).interpreter(constants)
        if not local:
            own = {i: split_rows(x, self._dims[i], self.mesh) for i, x in own.items()}
        leaves = [leaf for _, leaf in sorted((shared.leaves | own).items())]
        rest = [jax.random.fold_in(shared.key, number), *leaves, *shared.counts]
        current = shared.variables | dict(zip(split.whole.changed, state, strict=True))

        def forward(weights: list[Any]) -> tuple[list[Any], list[Any]]:
            values = current | dict(zip(self.trained, weights, strict=True))
            args = [*(values[path] for path in split.whole.paths), *rest]
            results = run(self.microbatching.bodies[group], args)
            return [results[i] for i in split.differentiated], results

        if self.trained:
            sums, pull, results = jax.vjp(forward, [current[p] for p in self.trained], has_aux=True)
            (new,) = pull([c.astype(s.dtype) for c, s in zip(shared.cotangents, sums, strict=True)])
            overwritten = [path in split.whole.overwritten for path in self.trained]
            summed = list(map(partial_sums.accumulated, gradients, new, overwritten))
            gradients = self._constrained(summed, local)
        else:
            _, results = forward([])
        pairs = zip(split.partial_sums, results, strict=False)
        shares = [
            partial_sums.as_share(partial, x, self.microbatching.rows(group))
            for partial, x in pairs
        ]
        return (gradients, results[len(shares) :]), shares

    def _constrained(self, gradients: Sequence[Any], local: bool) -> list[Any]:
        specs = [self.sharding.gradients[path] for path in self.trained]
        if self.mesh.size == 1 or (local and self.mesh.shape[TENSOR] == 1):
            return list(gradients)
        layouts = [without_data(s) if local else NamedSharding(self.mesh, s) for s in specs]
        return list(lax.with_sharding_constraint(list(gradients), layouts))
