"""A device's experts on its tokens: a loop over blocks, each of one expert's tokens.

The loop runs as many blocks as the routing makes, so no token is dropped and the work is the routed
work, as in MegaBlocks. JAX cannot differentiate such a loop, so the backward pass is ours.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.frontends.base import wide
from meshwright.ir.experts import BY_ROW, Role
from meshwright.kernels.arrays import zeros_after
from meshwright.parallel.expert.dispatch import Dispatch

Arrays = list[jax.Array]
Gradients = dict[int, jax.Array]


class Expert(NamedTuple):
    """Both passes of one expert on one block."""

    forward: Callable[[Arrays], tuple[jax.Array, Arrays]]
    """From the operands to the result and the residuals."""
    backward: Callable[[Arrays, Arrays, jax.Array], Gradients]
    """From the operands, the residuals and the cotangent."""
    result: jax.ShapeDtypeStruct
    residuals: Sequence[jax.ShapeDtypeStruct]


def listed(active: jax.Array, spare: int) -> jax.Array:
    """For each column, the numbers of its active rows, and then numbers past the last row.

    >>> listed(jnp.array([[True, False], [True, True], [False, True]]), 1).tolist()
    [[0, 1, 3, 3], [1, 2, 3, 3]]
    """
    rows, columns = active.shape
    places = jnp.where(active, jnp.cumsum(active, 0, jnp.int32) - 1, rows + spare)
    table = jnp.full((columns, rows + spare), rows, jnp.int32)
    return table.at[jnp.arange(columns), places].set(jnp.arange(rows)[:, None], mode="drop")


def taken(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows by number, with zeros for those past the last."""
    return array.at[rows].get(mode="fill", fill_value=0)


def added(total: jax.Array, index: Any, terms: jax.Array) -> jax.Array:
    return total.at[index].add(terms.astype(total.dtype), mode="drop")


@dataclasses.dataclass(frozen=True, eq=False)
class Grouped:
    """Its operands have one dim of tokens, and the device's own experts."""

    dispatch: Dispatch
    expert: Expert
    roles: Sequence[Role]
    wrt: Sequence[int]

    def forward(self, active: jax.Array, operands: Arrays, keep: bool) -> tuple[jax.Array, Arrays]:
        """The result, and with `keep` the residuals of the first blocks."""
        result, kept = self.expert.result, self.dispatch.kept
        count, block = self._blocks(active)

        def step(number: jax.Array, carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
            (total, stored), (expert, rows) = carry, block(number)
            found, residuals = self.expert.forward(self._parts(operands, expert, rows))
            # Blocks past those that are kept write the first again, before it is itself written.
            at = jnp.where(number < kept, number, 0)
            pairs = zip(stored, residuals, strict=False)
            stored = [lax.dynamic_update_index_in_dim(x, new, at, 0) for x, new in pairs]
            return added(total, rows, found), stored

        total = zeros_after(active, result.update(shape=(len(active), *result.shape[1:])), wide)
        stacks = [x.update(shape=(kept, *x.shape)) for x in self.expert.residuals if keep]
        stored = zeros_after(active, stacks)
        total, stored = lax.fori_loop(
            0, count, lambda i, x: step(count - 1 - i, x), (total, stored)
        )
        return total.astype(result.dtype), stored

    def backward(
        self,
        active: jax.Array,
        operands: Arrays,
        stored: Arrays | None,
        cotangent: jax.Array,
        sums: Gradients,
    ) -> Gradients:
        """The gradients, added to those `sums` that are given."""
        count, block = self._blocks(active)

        def step(number: jax.Array, sums: Gradients) -> Gradients:
            expert, rows = block(number)
            parts = self._parts(operands, expert, rows)

            def again() -> Arrays:
                return self.expert.forward(parts)[1]

            def read() -> Arrays:
                return [x[number] for x in stored or ()]

            residuals = (
                again() if stored is None else lax.cond(number < self.dispatch.kept, read, again)
            )
            new = self.expert.backward(parts, residuals, taken(cotangent, rows))
            return {i: _added(self.roles[i], x, expert, rows, new[i]) for i, x in sums.items()}

        zeros = zeros_after(cotangent, {i: operands[i] for i in self.wrt if i not in sums}, wide)
        found: Gradients = lax.fori_loop(0, count, step, zeros | sums)
        return found

    def _blocks(self, active: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
        """How many there are, and a function from the number of one to its expert and its rows."""
        size = self.dispatch.block
        table, each = listed(active, size), -(-active.sum(0, jnp.int32) // size)
        ends = jnp.cumsum(each)

        def block(number: jax.Array) -> tuple[jax.Array, jax.Array]:
            expert = (ends <= number).sum(dtype=jnp.int32)
            start = (number - ends[expert] + each[expert]) * size
            return expert, lax.dynamic_slice(table, (expert, start), (1, size))[0]

        return ends[-1], block

    def _parts(self, operands: Arrays, expert: jax.Array, rows: jax.Array) -> Arrays:
        """The padding repeats the block's first row, so that what it computes is finite."""

        def part(role: Role, array: jax.Array) -> jax.Array:
            if role in ("pair", "stack"):
                array = lax.dynamic_index_in_dim(array, expert, keepdims=False)
            return array[jnp.where(rows < len(array), rows, rows[0])] if role in BY_ROW else array

        return list(map(part, self.roles, operands))


def _added(
    role: Role, total: jax.Array, expert: jax.Array, rows: jax.Array, new: jax.Array
) -> jax.Array:
    if role in BY_ROW:
        return added(total, rows if role == "token" else (expert, rows), new)
    if role == "shared":
        return total + new.astype(total.dtype)
    own = lax.dynamic_index_in_dim(total, expert) + new.astype(total.dtype)
    return jnp.asarray(lax.dynamic_update_index_in_dim(total, own, expert, 0))
