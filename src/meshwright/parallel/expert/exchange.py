"""Sending tokens to their experts' devices and back, by all-to-alls of a fixed capacity.

A token goes once to each device that has any of its experts. What does not fit in the first round
goes in further ones, whose count the devices agree on. Those keep no residuals.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.frontends.base import wide
from meshwright.ir.experts import BY_ROW, Role
from meshwright.kernels.arrays import zeros_after
from meshwright.parallel.expert.grouped import (
    Arrays,
    Gradients,
    Grouped,
    added,
    listed,
    taken,
)


class _Round(NamedTuple):
    """What a device has received."""

    active: jax.Array
    operands: Gradients


@dataclasses.dataclass(frozen=True, eq=False)
class Routed:
    """A mixture on one device. Its operands have one dim of tokens, and its own experts."""

    grouped: Grouped
    axes: tuple[str, ...]

    def __call__(self, active: jax.Array, operands: Arrays) -> jax.Array:
        return jnp.asarray(_differentiable(self, active, operands))

    def forward(self, active: jax.Array, operands: Arrays, keep: bool) -> tuple[jax.Array, Any]:
        if self.grouped.dispatch.devices == 1:
            return self.grouped.forward(active, operands, keep)
        count, rows_of = self._rounds(active)

        def run(number: Any, total: jax.Array, keep: bool = False) -> tuple[jax.Array, Any]:
            got = self._received(active, operands, rows := rows_of(number))
            found, stored = self.grouped.forward(got.active, _with(operands, got.operands), keep)
            return added(total, rows, self._turned(found, rows)), (got, stored)

        result = self.grouped.expert.result
        total, residuals = run(
            0,
            zeros_after(active, result.update(shape=(len(active), *result.shape[1:])), wide),
            keep,
        )
        total = lax.fori_loop(1, count, lambda number, total: run(number, total)[0], total)
        return total.astype(result.dtype), residuals

    def backward(
        self, active: jax.Array, operands: Arrays, residuals: Any, cotangent: jax.Array
    ) -> Gradients:
        grouped, roles = self.grouped, self.grouped.roles
        if grouped.dispatch.devices == 1:
            return grouped.backward(active, operands, residuals, cotangent, {})
        count, rows_of = self._rounds(active)

        def run(number: Any, sums: Gradients, kept: Any = None) -> Gradients:
            rows = rows_of(number)
            got, stored = kept or (self._received(active, operands, rows), None)
            own = {i: x for i, x in sums.items() if roles[i] not in BY_ROW}
            arrived = self._sent("token", taken(cotangent, rows))
            new = grouped.backward(got.active, _with(operands, got.operands), stored, arrived, own)
            return new | {
                i: self._returned(roles[i], sums[i], rows, new[i].astype(operands[i].dtype))
                for i in sums.keys() - own
            }

        zeros = zeros_after(cotangent, {i: operands[i] for i in grouped.wrt}, wide)
        sums = run(0, zeros, residuals)
        found: Gradients = lax.fori_loop(1, count, run, sums)
        return found

    def _rounds(self, active: jax.Array) -> tuple[jax.Array, Any]:
        """How many there are, and a function from the number of one to its rows for each device."""
        devices, capacity = self.grouped.dispatch.devices, self.grouped.dispatch.capacity
        goes = active.reshape(len(active), devices, -1).any(2)
        count = lax.pmax(-(-goes.sum(0, jnp.int32).max() // capacity), self.axes)
        table = listed(goes, capacity)
        return count, lambda number: lax.dynamic_slice_in_dim(table, number * capacity, capacity, 1)

    def _received(self, active: jax.Array, operands: Arrays, rows: jax.Array) -> _Round:
        """No expert takes the padding of a round, so it is never computed."""
        roles, devices = self.grouped.roles, jnp.arange(len(rows))[:, None]

        def outgoing(role: Role, array: jax.Array) -> jax.Array:
            if role == "token":
                return taken(array, rows)
            by_device = array.reshape(len(rows), -1, *array.shape[1:])
            return by_device.at[devices, :, rows].get(mode="fill", fill_value=0)

        by_row = {i: x for i, x in enumerate(operands) if roles[i] in BY_ROW}
        return _Round(
            self._sent("token", outgoing("pair", active.T)),
            {i: self._sent(roles[i], outgoing(roles[i], x)) for i, x in by_row.items()},
        )

    def _sent(self, role: Role, array: jax.Array) -> jax.Array:
        """From `[devices, capacity, ...]` on each device to the operand that each has received."""
        got = lax.all_to_all(array, self.axes, 0, 0, tiled=True).reshape(-1, *array.shape[2:])
        return jnp.asarray(got.swapaxes(0, 1) if role == "pair" else got)

    def _turned(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        by_device = array.reshape(*rows.shape, *array.shape[1:])
        return jnp.asarray(lax.all_to_all(by_device, self.axes, 0, 0, tiled=True))

    def _returned(self, role: Role, total: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
        if role == "token":
            return added(total, rows, self._turned(new, rows))
        by_device = total.reshape(len(rows), -1, *total.shape[1:])
        index = jnp.arange(len(rows))[:, None], slice(None), rows
        return added(by_device, index, self._turned(new.swapaxes(0, 1), rows)).reshape(total.shape)


def _with(operands: Arrays, new: Gradients) -> Arrays:
    return [new.get(*each) for each in enumerate(operands)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(routed: Routed, active: jax.Array, operands: Arrays) -> jax.Array:
    return routed.forward(active, operands, keep=False)[0]


def _forward(routed: Routed, active: jax.Array, operands: Arrays) -> tuple[jax.Array, Any]:
    result, residuals = routed.forward(active, operands, keep=True)
    return result, (active, operands, residuals)


def _backward(routed: Routed, saved: Any, cotangent: jax.Array) -> tuple[None, list[Any]]:
    active, operands, residuals = saved
    found = routed.backward(active, operands, residuals, cotangent)
    return None, [found[i].astype(x.dtype) if i in found else None for i, x in enumerate(operands)]


_differentiable.defvjp(_forward, _backward)
