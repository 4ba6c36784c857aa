"""Running a graph that spans stages, such as the update, as a jitted program for each phase."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Graph, Value
from meshwright.ir.interpreter import large_constants
from meshwright.lowering.ops import Lowering
from meshwright.parallel.pipeline.phases import Phase, into_phases
from meshwright.runtime.stages import Stages
from meshwright.sharding.placement import is_key


@dataclasses.dataclass(frozen=True, eq=False)
class _Pack:
    """Scalars of one type that leave a phase as one array, since each transfer has its price."""

    values: list[Value]


@dataclasses.dataclass(frozen=True)
class _Compiled:
    phase: Phase
    function: Any
    reads: Sequence[tuple[Hashable, int | None]]
    results: Sequence[int]
    writes: Sequence[Hashable]
    constants: list[Any]


class Phased:
    """A function whose inputs lie on the stages `homes`, or on the host where that is `None`.

    `targets` gives each output's stage and layout. `donated` maps the index of an output to that of
    the input whose memory it may take.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        homes: Sequence[int | None],
        targets: Sequence[tuple[int, P]],
        stages: Stages,
        donated: Mapping[int, int],
    ) -> None:
        self._inputs = list(zip(graph.inputs, homes, strict=True))
        self._name, self._targets, self._stages = name, targets, stages
        phases = into_phases(graph, homes, [stage for stage, _ in targets])
        pairs = [(p, v, s) for p in phases for v, s in zip(p.graph.inputs, p.sources, strict=True)]
        self._crossing = {value for p, value, source in pairs if source not in (None, p.stage)}
        self._last = {value: phase for phase, value, _ in pairs}
        # An array that is sent to another process cannot be donated.
        self._donors = {
            output: graph.inputs[i]
            for output, i in donated.items()
            if graph.inputs[i] not in self._crossing
        }
        self._packs: dict[Value, _Pack] = {}
        self._compiled = [self._compile(phase) for phase in phases]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        stages = self._stages
        results: dict[int, Any] = {}
        env: dict[Any, Any] = dict(zip(self._inputs, args, strict=True))
        for step in self._compiled:
            stage = step.phase.stage
            absent = [(key, source) for key, source in step.reads if (key, stage) not in env]
            away = [(key, source) for key, source in absent if source is not None]
            moved = stages.move([env[item] for item in away], stage)
            env.update({(key, stage): x for (key, _), x in zip(away, moved, strict=True)})
            for key, source in absent:
                if source is None:
                    env[key, stage] = stages.place(env[key, None], stages.layout(stage))
            stages.make_room(stage)
            finals, token, kept = step.function(
                step.constants, *(env[k, stage] for k, _ in step.reads)
            )
            stages.queued(stage, token)
            env.update({(key, stage): x for key, x in zip(step.writes, kept, strict=True)})
            results.update(zip(step.results, finals, strict=True))
        return [results[i] for i in range(len(self._targets))]

    def _compile(self, phase: Phase) -> _Compiled:
        graph, stages = phase.graph, self._stages
        keys = [
            (self._packs.get(value, value) if source != phase.stage else value, source)
            for value, source in zip(graph.inputs, phase.sources, strict=True)
        ]
        # JAX hands donated inputs to outputs of their shape in order, so both must be in one order.
        # Otherwise a weight lands in the optimizer state's memory, and XLA copies both.
        donors = {
            i: self._donors[i]
            for i in phase.results
            if i in self._donors and self._last.get(self._donors[i]) is phase
        }
        reads = list(dict.fromkeys([*((value, phase.stage) for value in donors.values()), *keys]))
        results = list(dict.fromkeys([*donors, *phase.results]))
        kept = graph.outputs[: len(graph.outputs) - len(phase.results)]
        packs: dict[Any, _Pack] = {}
        for value in kept:
            if value in self._crossing and value.size == 1 and not is_key(value):
                self._packs[value] = packs.setdefault(value.dtype, _Pack([]))
                self._packs[value].values.append(value)
        constants = large_constants([graph])

        def function(placed: list[Any], *args: Any) -> Any:
            known: dict[Any, Any] = {}
            for (key, _), array in zip(reads, args, strict=True):
                if isinstance(key, _Pack):
                    known |= {v: array[i].reshape(v.shape) for i, v in enumerate(key.values)}
                else:
                    known[key] = array
            lowering = Lowering(stages.meshes[phase.stage], stages.target)
            run = lowering.interpreter(dict(zip(constants, placed, strict=True)))
            outputs = run(graph, [known[value] for value in graph.inputs])
            made = dict(zip(kept, outputs, strict=False))
            packed = [jnp.stack([made[v].reshape(()) for v in p.values]) for p in packs.values()]
            finals = dict(zip(phase.results, outputs[len(kept) :], strict=True))
            return [finals[i] for i in results], np.zeros((), bool), [*made.values(), *packed]

        whole = stages.layout(phase.stage)
        layouts = [whole if value in self._crossing else None for value in kept]
        finals = [stages.layout(*self._targets[i]) for i in results]
        compiled = stages.jit(
            function,
            phase.stage,
            self._name,
            out_shardings=(finals, whole, layouts + [whole] * len(packs)),
            donate_argnums=range(1, 1 + len(donors)),
        )
        placed = [stages.place(value.data, whole) for value in constants.values()]
        return _Compiled(phase, compiled, reads, results, [*kept, *packs.values()], placed)
