"""Ahead-of-time compilation of a pipeline's programs, with no weights allocated.

The executor's own step is traced, with shapes for weights and one micro-batch of each size. Each
call in that trace is then compiled for the layouts that the calls before it give.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, NamedSharding

from meshwright.parallel.pipeline.staging import staging
from meshwright.parallel.state import StateSharding
from meshwright.plans.plan import Plan
from meshwright.runtime.check.collectives import Collective, collectives, compiled
from meshwright.runtime.engine import Placed
from meshwright.runtime.guard import Controls
from meshwright.runtime.pipeline.across import Pipeline
from meshwright.runtime.pipeline.engine import for_parts
from meshwright.runtime.pipeline.executor import execute
from meshwright.runtime.pipeline.holdings import Holdings
from meshwright.runtime.pipeline.prepared import Prepared
from meshwright.runtime.pipeline.stages import Stages
from meshwright.sharding.placement import replicated
from meshwright.task import TracedTask

ONCE = "once for the step"

Counts = collections.Counter[Collective]


class _OneMesh(Stages):
    """Stages that take turns on the same devices. A transfer only leaves a mark in the trace."""

    def move(self, arrays: Sequence[Any], stage: int) -> list[Any]:
        return list(jax.lax.optimization_barrier(list(arrays))) if arrays else []

    def readable(self, copies: Sequence[Any]) -> Any:
        return copies[0]

    def queued(self, stage: int, token: Any) -> None:
        pass


def rehearse(
    task: TracedTask, plan: Plan, sharding: StateSharding, mesh: Mesh
) -> dict[str, Counts]:
    """The collectives and transfers in each part of a step."""
    placed, stages = staging(task, plan), _OneMesh([mesh] * plan.stages)
    variables = Holdings(placed.variables, sharding.variables, stages)
    pairs = zip(placed.slots.items(), sharding.slots, strict=True)
    specs = {path: for_parts(spec, held) for (path, held), spec in pairs}
    slots = Holdings(placed.slots, specs, stages)
    pipeline = Pipeline(task, plan, sharding, placed.partition, stages, variables, slots)
    prepared = Prepared(pipeline, task.analysis(task.example, True), plan.microbatches, train=True)
    scopes = {"": (ONCE, 1)}

    def first_of_each_size(order: Sequence[Any]) -> Iterator[Any]:
        for action in order:
            if (group := prepared.group_of[action.microbatch]).first == action.microbatch:
                scope = str(len(scopes))
                scopes[scope] = f"piece {action.piece} {action.kind}", group.count
                with jax.named_scope(scope):
                    yield action

    def step(*arrays: list[Any]) -> Any:
        for holdings, parts in zip((variables, slots), arrays, strict=True):
            holdings.write(holdings.of(list(holdings)), parts)
        batch = [np.zeros(leaf.shape, leaf.dtype) for leaf in task.example.leaves]
        return execute(prepared, Placed(task.example, batch), Controls(0))

    prepared.order = first_of_each_size(prepared.order)  # type: ignore[assignment]
    kept = (
        _shapes(variables, dict(task.abstract_model.shapes), mesh),
        _shapes(slots, {slot.path: slot for slot in task.slots}, mesh),
    )
    found: dict[str, Counts] = collections.defaultdict(Counts)
    for call, counts in _calls(jax.make_jaxpr(step)(*kept), [*kept[0], *kept[1]], mesh):
        part, times = scopes[str(call.source_info.name_stack).partition("/")[0]]
        # Outside the passes, and between the chunks of one stage, most moves go nowhere.
        sends = part != ONCE and plan.stages > 1
        found[part].update({c: n * times for c, n in counts.items() if sends or c.kind != "send"})
    return found


def _shapes(holdings: Holdings, arrays: dict[str, Any], mesh: Mesh) -> list[Any]:
    return [
        jax.ShapeDtypeStruct(
            shape, arrays[path].dtype, sharding=NamedSharding(mesh, holdings.specs[path])
        )
        for path, held in holdings.held.items()
        for shape in held.shapes
    ]


def _calls(traced: Any, inputs: Sequence[Any], mesh: Mesh) -> Iterator[tuple[Any, Counts]]:
    """Each call in a trace, with what it sends."""
    graph = traced.jaxpr
    given = zip([*graph.constvars, *graph.invars], [*traced.consts, *inputs], strict=True)
    layouts = {var: getattr(array, "sharding", None) for var, array in given}

    def shape(var: Any) -> jax.ShapeDtypeStruct:
        known = None if isinstance(var, core.Literal) else layouts.get(var)
        layout = known if isinstance(known, NamedSharding) else replicated(mesh)
        return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, sharding=layout)

    for call in graph.eqns:
        args = [shape(var) for var in call.invars]
        if call.primitive.name == "optimization_barrier":
            results = [arg.sharding for arg in args]
            shards = (np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in args)
            yield call, Counts([Collective("send", "stages", int(sum(shards)))])
        elif call.primitive.name == "device_put":
            results = list(call.params["devices"])
        else:
            program = _compile(call, args)
            results = jax.tree.leaves(program.output_shardings, is_leaf=lambda x: x is None)
            yield call, collectives(program.as_text(), mesh.devices.shape[1])
        layouts.update(zip(call.outvars, results, strict=True))


def _compile(call: Any, args: Sequence[Any]) -> Any:
    def run(*arrays: Any) -> list[Any]:
        results = call.primitive.bind(*arrays, **call.params)
        return list(results) if call.primitive.multiple_results else [results]

    asked = call.params.get("out_shardings", [None] * len(call.outvars))
    layouts = [layout if isinstance(layout, NamedSharding) else None for layout in asked]
    return compiled(jax.jit(run, out_shardings=layouts).lower(*args))
