"""A step of the real engine on arrays that have no data: it compiles every program, and runs none.

An array counts against its stage's memory for as long as the engine refers to it, which is just how
long a real one would be kept.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from meshwright.hardware.targets import Target
from meshwright.ir.graph import Graph
from meshwright.lowering.step import lower
from meshwright.plans.settings import Settings
from meshwright.runtime.guard import Controls
from meshwright.runtime.stages import Stages
from meshwright.runtime.start import engine_for, stage_meshes
from meshwright.sharding.lazy import LazyRows
from meshwright.sharding.placement import is_key
from meshwright.task import TracedTask


@dataclasses.dataclass
class DryProgram:
    name: str
    stage: int
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled
    calls: int = 0
    """In each step."""


@dataclasses.dataclass(frozen=True)
class Send:
    """A transfer of a program's results to another stage. `nbytes` is for one device."""

    program: str
    nbytes: int


@dataclasses.dataclass(frozen=True)
class DryRun:
    programs: list[DryProgram]
    sends: collections.Counter[Send]
    peak_bytes: list[int]
    """For one device of each stage: its arrays, and the running program's temporaries."""


Compile = Callable[[jax.stages.Traced], jax.stages.Compiled]


def dry_run(
    task: TracedTask,
    plan: Settings,
    devices: Sequence[jax.Device],
    target: Target,
    compile_program: Compile = lambda traced: traced.lower().compile(),
) -> DryRun:
    """Compile one step of the task's example for these devices, which need not exist."""
    step = lower(task, plan, target)
    stages = _DryStages(stage_meshes(plan, devices), target)
    engine = engine_for(step, stages)
    stages.compile = compile_program
    batch = engine.place(task.example, [_no_data(leaf) for leaf in task.example.leaves])
    engine.program(step)(batch, Controls(0))
    return stages.found


def _no_data(leaf: Any) -> Any:
    if is_key(leaf):
        return jax.numpy.zeros(leaf.shape, leaf.dtype)
    if leaf.row_axis == 0:
        return LazyRows(np.arange(leaf.shape[0]), np.asarray, leaf.shape[1:], leaf.dtype)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)


class _Array:
    """Takes room in `live`, by mesh, until it is donated or dropped."""

    def __init__(
        self, like: Any, sharding: NamedSharding, live: collections.Counter[Any], origin: str = ""
    ) -> None:
        self.shape, self.dtype, self.sharding = tuple(like.shape), like.dtype, sharding
        self.weak_type, self.origin, self._live = getattr(like, "weak_type", False), origin, live
        self.nbytes = math.prod(sharding.shard_shape(self.shape)) * self.dtype.itemsize
        live[sharding.mesh] += self.nbytes

    def release(self) -> None:
        self._live[self.sharding.mesh] -= self.nbytes
        self.nbytes = 0

    __del__ = release


def _abstract(x: Any) -> Any:
    if not isinstance(x, _Array):
        return x
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding, weak_type=x.weak_type)


class _DryStages(Stages):
    def __init__(self, meshes: Sequence[Mesh], target: Target) -> None:
        self.meshes, self.target, self.speakers = meshes, target, [0]
        self.found = DryRun([], collections.Counter(), [0] * len(meshes))
        self.compile: Compile | None = None
        """Until it is set, programs are only traced: they make the first state."""
        self._live: collections.Counter[Any] = collections.Counter()

    def jit(self, fn: Callable[..., Any], stage: int, name: str, **options: Any) -> Any:
        jitted, mesh = self._jit(fn, **options), self.meshes[stage]
        donated = np.ravel(options.get("donate_argnums", ())).astype(int)
        made: list[tuple[DryProgram | None, Any, Any]] = []

        def call(*args: Any) -> Any:
            if not made:
                traced = jitted.trace(*jax.tree.map(_abstract, args))
                made.append(self._compiled(traced, stage, name, options["out_shardings"]))
            ((program, shapes, layouts),) = made
            if program is not None:
                program.calls += 1
                used, peaks = program.compiled.memory_analysis(), self.found.peak_bytes
                assert used is not None
                new = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
                peaks[stage] = max(peaks[stage], self._live[mesh] + new)
            for array in jax.tree.leaves([args[i] for i in donated]):
                array.release()
            return jax.tree.map(lambda x, at: _Array(x, at, self._live, name), shapes, layouts)

        return call

    def _compiled(
        self, traced: jax.stages.Traced, stage: int, name: str, asked: Any
    ) -> tuple[DryProgram | None, Any, Any]:
        if self.compile is None:
            return None, traced.out_info, self._laid_out(traced.out_info, asked, stage)
        program = DryProgram(name, stage, traced, self.compile(traced))
        self.found.programs.append(program)
        layouts = self._laid_out(traced.out_info, program.compiled.output_shardings, stage)
        return program, traced.out_info, layouts

    def create(self, graph: Graph, layouts: Sequence[NamedSharding]) -> list[Any]:
        return [_Array(*pair, self._live) for pair in zip(graph.outputs, layouts, strict=True)]

    def place(self, array: Any, layout: NamedSharding) -> Any:
        dtype = array.dtype if is_key(array) else jax.dtypes.canonicalize_dtype(array.dtype)
        return _Array(jax.ShapeDtypeStruct(array.shape, dtype), layout, self._live)

    def move(self, arrays: Sequence[Any], stage: int) -> list[Any]:
        away = {i: x for i, x in enumerate(arrays) if x.sharding.mesh != self.meshes[stage]}
        if away:
            origin = next(iter(away.values())).origin or "weights"
            self.found.sends[Send(origin, sum(x.nbytes for x in away.values()))] += 1
        return [
            _Array(x, self.layout(stage, x.sharding.spec), self._live) if i in away else x
            for i, x in enumerate(arrays)
        ]

    def readable(self, copies: Sequence[Any]) -> Any:
        return copies[0]

    def make_room(self, stage: int) -> None:
        pass

    def queued(self, stage: int, token: Any) -> None:
        pass
