"""`Stages`: all that an engine asks of devices. Programs, transfers, and a limit on the queue."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.distributed.tuning import PROGRAMS_IN_FLIGHT, has_reserved_threads
from meshwright.hardware.targets import Target
from meshwright.ir.graph import Graph
from meshwright.sharding.placement import bits, from_bits, gathered, place
from meshwright.variables.abstract_model import materialize


def is_local(mesh: Mesh) -> bool:
    """Whether this process has any of a mesh's devices."""
    return jax.process_index() in _owners(mesh)


@functools.cache
def _owners(mesh: Mesh) -> frozenset[int]:
    return frozenset(device.process_index for device in mesh.devices.flat)


def _absent(like: Any, layout: NamedSharding) -> jax.Array:
    """An array that lies wholly in other processes."""
    return jax.make_array_from_single_device_arrays(like.shape, layout, [], dtype=like.dtype)


class Stages:
    """Every process makes the same calls in the same order, whichever stages it has devices of."""

    def __init__(self, meshes: Sequence[Mesh], target: Target) -> None:
        self.meshes, self.target = meshes, target
        owners = list(map(_owners, meshes))
        self._local = list(map(is_local, meshes))
        self.speakers = sorted({each: stage for stage, each in enumerate(owners)}.values())
        """One stage of each group of processes. What these have, every process can read."""
        self._queued: list[collections.deque[Any]] = [collections.deque() for _ in meshes]
        # A CPU device holds a thread while it waits in a collective, and by default has just one.
        # One stage's program has many collectives, and nothing to gain from a queue.
        waits = target.platform == "cpu" and meshes[0].size > 1
        starved = waits and (len(meshes) == 1 or not has_reserved_threads())
        self._limit = 1 if starved else PROGRAMS_IN_FLIGHT

    def jit(
        self, fn: Callable[..., Any], stage: int, name: str, **options: Any
    ) -> Callable[..., Any]:
        """`jax.jit` for one stage. A process with none of its devices compiles and runs nothing."""
        jitted = self._jit(fn, **options)
        if self._local[stage]:
            return jitted  # type: ignore[no-any-return]
        results: list[Any] = []

        def elsewhere(*args: Any) -> Any:
            if not results:
                shapes = jitted.eval_shape(*args)
                layouts = self._laid_out(shapes, options["out_shardings"], stage)
                results.append(jax.tree.map(_absent, shapes, layouts))
            return results[0]

        return elsewhere

    def create(self, graph: Graph, layouts: Sequence[NamedSharding]) -> list[jax.Array]:
        """The outputs of a graph without inputs, each born in its layout."""
        return materialize(graph, graph.outputs, layouts)

    def place(self, array: Any, layout: NamedSharding) -> jax.Array:
        return place(array, layout)

    def _jit(self, fn: Callable[..., Any], **options: Any) -> Any:
        return jax.jit(fn, compiler_options=self.target.compiler_options or None, **options)

    def _laid_out(self, shapes: Any, layouts: Any, stage: int) -> Any:
        """A layout for each of `shapes`, from a prefix of their tree in which `None` is whole."""
        each = jax.tree.broadcast(layouts, shapes, is_leaf=lambda x: x is None)
        return jax.tree.map(lambda _, layout: layout or self.layout(stage), shapes, each)

    def layout(self, stage: int, spec: P | None = None) -> NamedSharding:
        return NamedSharding(self.meshes[stage], spec or P())

    def move(self, arrays: Sequence[Any], stage: int) -> list[Any]:
        """Start sending arrays to a stage, in the layouts that they have."""
        moved, mesh = list(arrays), self.meshes[stage]
        away: dict[Mesh, dict[int, NamedSharding]] = {}
        for i, array in enumerate(arrays):
            if (source := array.sharding.mesh) == mesh:
                continue
            layout = self.layout(stage, array.sharding.spec)
            if not is_local(mesh) and _owners(mesh) == _owners(source):
                moved[i] = _absent(array, layout)  # It moves within another process.
            elif array.size:
                away.setdefault(source, {})[i] = layout
            else:  # Sending an empty array between processes hangs.
                moved[i] = place(np.zeros(array.shape, array.dtype), layout)
        # One call for each source: given several, processes may pair the transfers up differently.
        for layouts in away.values():
            data = jax.device_put([bits(arrays[i]) for i in layouts], [*layouts.values()])
            for i, array in zip(layouts, data, strict=True):
                moved[i] = from_bits(array, arrays[i])
        return moved

    def readable(self, copies: Sequence[Any]) -> Any:
        """Of one replicated array on each of the `speakers`, this process's."""
        mine = next(x for stage, x in zip(self.speakers, copies, strict=True) if self._local[stage])
        return mine if mine.is_fully_addressable else mine.addressable_data(0)

    def everywhere(self, array: Any) -> Any:
        """An array of any stage, on devices from which this process can gather it."""
        if len(self.speakers) == 1:  # Each process has devices of every stage.
            return array
        whole = gathered(array)
        return self.readable([self.move([whole], stage)[0] for stage in self.speakers])

    def make_room(self, stage: int) -> None:
        """Wait until the stage has fewer programs queued than the limit."""
        queued = self._queued[stage]
        while len(queued) >= self._limit:
            queued.popleft().block_until_ready()

    def queued(self, stage: int, token: Any) -> None:
        """Note a program that was dispatched, by a small output that nothing else uses."""
        if self._local[stage]:
            self._queued[stage].append(token)
