"""A piece's forward and backward pass as two functions, with residuals that we choose.

A pipeline needs them apart to schedule them. FSDP needs them apart so that no gathered weight is
among the residuals.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Graph, Value
from meshwright.ir.interpreter import Interpreter, large_constants
from meshwright.ir.trace import differentiate, trace
from meshwright.lowering.ops import Lowering
from meshwright.lowering.step import Step
from meshwright.lowering.vjp import Passes
from meshwright.parallel.data import gathers
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.data.prefetch import prefetched
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.pipeline.pieces import Part, Piece
from meshwright.sharding.axes import POOL

Half = Literal["whole", "inputs", "weights"]
"""A backward pass, or either half of one."""


def body_lowering(step: Step, group: Group, mesh: Mesh, device: jax.Array | int) -> Lowering:
    """How the operations of a group's body run on the device with this number in the pool."""
    rows = RowSlice(group, step.microbatches.rows(group))
    return Lowering(mesh, step.target, rows, step.microbatches.manual).on(device)


@dataclasses.dataclass(frozen=True, eq=False)
class Differentiated:
    """Both passes take `fixed`: the arrays of `self.fixed`, and then of `self.constants`."""

    step: Step
    group: Group
    piece: Piece
    mesh: Mesh
    active: Collection[Value]
    """The values of all pieces that lie between a trained weight and the loss."""

    @functools.cached_property
    def constants(self) -> dict[int, Value]:
        return large_constants([self.piece.graph])

    @functools.cached_property
    def fixed(self) -> dict[Part, Value]:
        """The parts that it reads and that stay the same during a step, as it takes them."""
        written = set(self.piece.written)
        return {part: value for part, value in self.piece.held.items() if part not in written}

    @functools.cached_property
    def trained(self) -> dict[Part, Value]:
        return {part: value for part, value in self.fixed.items() if value in self.active}

    @functools.cached_property
    def returned(self) -> list[Value]:
        """The received values whose cotangents it sends back."""
        return [value for value in self.piece.received if value in self.active]

    def forward(
        self, fixed: Sequence[jax.Array], replica: jax.Array | int, rest: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The piece's outputs and the residuals. `rest` is its state, then its other inputs."""
        results = self._run(self.passes.forward, [*fixed, jnp.int32(replica), *rest], len(fixed))
        return results[: self.passes.outputs], results[self.passes.outputs :]

    def backward(
        self,
        half: Half,
        fixed: Sequence[jax.Array],
        residuals: Sequence[jax.Array],
        cotangents: Sequence[jax.Array | None],
        handed: Sequence[jax.Array] = (),
    ) -> list[jax.Array]:
        """The gradients of `returned`, then of `trained`, given a cotangent for each output.

        The half for the inputs gives values to hand to the other in place of the weights'.
        """
        graph = self.passes.whole if half == "whole" else self.passes.halves[half == "weights"]
        floats = [
            jnp.zeros(value.shape, value.dtype) if x is None else x.astype(value.dtype)
            for value, x in zip(self.piece.graph.outputs, cotangents, strict=True)
            if is_inexact(value)
        ]
        return self._run(graph, [*fixed, *residuals, *floats, *handed], len(fixed) + len(residuals))

    @functools.cached_property
    def passes(self) -> Passes:
        """Of a function of `(*fixed, replica, *rest)`. Ask for it outside of any trace."""
        graph, replica = self.piece.graph, Value((), np.dtype("int32"))
        fixed = dict.fromkeys([*self.fixed.values(), *self.constants.values()])
        inputs = [*fixed, replica, *(value for value in graph.inputs if value not in fixed)]

        def function(*args: jax.Array) -> list[jax.Array]:
            known = dict(zip(inputs, args, strict=True))
            constants = {key: known[value] for key, value in self.constants.items()}
            lowering = body_lowering(self.step, self.group, self.mesh, known[replica])
            outputs = lowering.interpreter(constants)(graph, [known[v] for v in graph.inputs])
            pairs = zip(graph.outputs, outputs, strict=True)
            return [x if value in self.active else lax.stop_gradient(x) for value, x in pairs]

        index = {value: i for i, value in enumerate(inputs)}
        manual = POOL.on(self.mesh).names if self.step.microbatches.manual else ()
        axes = [(name, self.mesh.shape[name]) for name in manual]
        if self.active:
            wrt = [index[value] for value in (*self.returned, *self.trained.values())]
            primal, pullback = differentiate(function, inputs, wrt, axes)
        else:
            primal, pullback = trace(function, inputs, axes=axes), trace(list, [])
        return Passes(primal, pullback, len(graph.outputs), len(fixed), len(self.returned))

    def _run(self, graph: Graph, args: Sequence[Any], first_source: int) -> list[jax.Array]:
        run = Interpreter(functools.partial(gathers.apply, self.mesh))
        return run(prefetched(graph, graph.inputs[first_source:]), args)


def differentiated(step: Step, group: Group, meshes: Sequence[Mesh]) -> list[Differentiated]:
    """The pieces of a group's micro-batches, each for the mesh of its stage."""
    pieces, placement = step.pieces[group], step.staging.placement
    active = _active(step, pieces) if step.train else set()
    return [
        Differentiated(step, group, piece, meshes[stage], active)
        for piece, stage in zip(pieces, placement, strict=True)
    ]


def _active(step: Step, pieces: Sequence[Piece]) -> set[Value]:
    """The floating-point values that depend on a trained weight, and on which the loss depends."""
    ops, paths = tuple(op for piece in pieces for op in piece.graph.ops), set(step.task.trained)
    weights = [v for piece in pieces for part, v in piece.held.items() if part.path in paths]
    needed = {
        value
        for piece in pieces
        for index, value in piece.shares.items()
        if index in step.microbatches.split.differentiated
    }
    for op in reversed(ops):
        if op.name != "stop_gradient" and not needed.isdisjoint(op.outputs):
            needed.update(filter(is_inexact, op.inputs))
    return needed & Graph((), ops, ()).reached(weights)
