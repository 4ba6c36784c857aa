"""The search space: the settings that agree with the pins, and which of two is the simpler."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshwright.hardware.cluster import Cluster
from meshwright.lowering.step import findings_of
from meshwright.parallel.context.sequence import sequence_length
from meshwright.parallel.expert.weights import expert_degrees
from meshwright.planner.estimate.workload import Workload
from meshwright.planner.review import example_analysis
from meshwright.plans.settings import CHOICES
from meshwright.schedules import Schedule
from meshwright.schedules.builders import NAMES
from meshwright.sharding.axes import TENSOR

_CHUNKS = (2, 3, 4, 6, 8)
_SCHEDULES = sorted(NAMES, key=lambda name: name == "gpipe")  # GPipe holds the most.

# A sequence is split only into long blocks, unless there are more devices than rows.
_LONG_BLOCK, _SHORTEST_BLOCK = 8192, 256


class Choice(NamedTuple):
    """The settings of a plan from which its cuts and layouts follow."""

    data: int
    tensor: int
    stages: int
    microbatches: int
    schedule: str | Schedule
    chunks: int
    shard: str
    regather: bool
    remat: str
    sequence_parallel: bool
    fuse: bool
    context: int = 1
    expert: int = 1
    shard_group: int | None = None
    remat_layers: int | None = None

    @property
    def devices(self) -> int:
        return self.data * self.context * self.tensor * self.stages

    @property
    def complexity(self) -> tuple[int, ...]:
        """Least for plain data parallelism. It orders all the choices of one search."""
        return (
            self.stages,
            self.tensor,
            self.context,
            self.expert,
            self.microbatches < self.stages,
            self.chunks,
            _SCHEDULES.index(self.schedule) if isinstance(self.schedule, str) else 0,
            CHOICES["remat"].index(self.remat),
            CHOICES["shard"].index(self.shard),
            self.regather,
            self.shard_group is not None,
            self.sequence_parallel,
            self.microbatches,
        )


SIMPLER = (
    "fewer stages",
    "less tensor parallelism",
    "less context parallelism",
    "less expert parallelism",
    "a micro-batch for each stage",
    "fewer chunks",
    "a plainer schedule",
    "less recomputation",
    "less sharding",
    "no gathers for each layer",
    "one shard group",
    "no sequence parallelism",
    "fewer micro-batches",
)
"""For each entry of `Choice.complexity`, what the choice with the smaller one has."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Space:
    """Where to search. The limits bind only what is not pinned."""

    pins: Mapping[str, Any]
    devices: int
    rows: int
    tensors: range
    pieces: int
    """The most pieces."""
    stages: Sequence[int]
    """The counts of stages that JAX can send between."""
    contexts: Callable[[int, int], bool]
    """Whether a context degree is worth a look, given the size of the pool."""
    experts: Sequence[int]
    host: int
    """The devices that share fast links."""
    whole_batch: bool
    """Whether the batch stays one micro-batch."""
    fuse: bool
    frugal: bool = False
    """Whether to offer only the settings that need the least memory."""

    def degrees(self) -> list[tuple[int, int, int, int]]:
        """Each `(data, context, tensor, stages)`."""
        pins, found = self.pins, []
        tensors = [t for t in divisors(self.devices) if t in self.tensors]
        for tensor in self._either("tensor", tensors):
            possible = [
                n for n in self.stages if n <= self.pieces and self.devices // tensor % n == 0
            ]
            for stages in self._either("stages", possible):
                pool, rest = divmod(self.devices, tensor * stages)
                if rest or pool % pins.get("shard_group", 1) or pool % pins.get("expert", 1):
                    continue
                contexts = [n for n in divisors(pool) if n == 1 or self.contexts(n, pool)]
                for context in self._either("context", contexts):
                    data, rest = divmod(pool, context)
                    if not rest and data == pins.get("data", data):
                        found.append((data, context, tensor, stages))
        return found

    def choices(self) -> Iterator[Choice]:
        for data, context, tensor, stages in self.degrees():
            sequence = self._either("sequence_parallel", [False, True][: 1 + (tensor > 1)])
            layers = self.pins.get("remat_layers")
            remats = self._either("remat", CHOICES["remat"][bool(layers) :])
            states = list(self._states(data * context, tensor))
            for count in self._either("microbatches", self._counts(data)):
                orders = self._schedules(stages, count)[: 1 if self.frugal else None]
                for order, state, *rest in itertools.product(orders, states, remats, sequence):
                    shard, regather, *groups = state
                    first = data, tensor, stages, count, *order, shard, regather, *rest
                    yield Choice._make([*first, self.fuse, context, *groups, layers])

    def _states(self, pool: int, tensor: int) -> Iterator[tuple[str, bool, int, int | None]]:
        """Each `(shard, regather, expert, shard_group)`. HSDP pays only where weights travel."""
        near = math.gcd(pool, max(self.host // tensor, 1))
        for shard, regather in self._shards(self.pins.get("shard_group", pool)):
            # A pinned `shard` alone means all the devices.
            hybrid = regather and 1 < near < pool and not (self.frugal or "shard" in self.pins)
            for group in self._either("shard_group", [None, near][: 1 + hybrid]):
                for expert in self._either("expert", self.experts):
                    if (group or pool) % expert == 0:
                        yield shard, regather, expert, group

    def _either(self, name: str, free: Sequence[Any]) -> Sequence[Any]:
        if name in self.pins:
            return [self.pins[name]]
        return free[-1:] if self.frugal and name in ("microbatches", "sequence_parallel") else free

    def _counts(self, data: int) -> list[int]:
        if self.whole_batch:
            return [1]
        each = -(-self.rows // data)
        even = divisors(each)
        # Rows with few divisors are also divided unevenly, so that there is a size in every range.
        powers = (2**i for i in range(each.bit_length()))
        return sorted({*even, *(n for n in powers if not any(n / 2 < x < 2 * n for x in even))})

    def _shards(self, group: int) -> list[tuple[str, bool]]:
        every = [("none", False), ("optimizer", False), ("weights", False), ("weights", True)]
        pins = self.pins
        pinned = [x for x in every if x == (pins.get("shard", x[0]), pins.get("regather", x[1]))]
        if group == 1:
            return pinned[:1]
        # Weights that are gathered for a whole step take more memory than replicated ones.
        return [x for x in pinned if x != ("weights", False) or "shard" in self.pins]

    def _schedules(self, stages: int, count: int) -> list[tuple[str | Schedule, int]]:
        schedule, chunks = self.pins.get("schedule"), self.pins.get("chunks")
        if schedule is not None and chunks is not None:
            return [(schedule, chunks)]
        several = [("interleaved", n) for n in _CHUNKS if stages * n <= self.pieces]
        if schedule is not None:
            return [*(several if stages > 1 else ())] or [("interleaved", 2)]
        if stages == 1:
            return [("1f1b", 1)]
        rounds = chunks is None and count % stages == 0
        as_v = [("zero-bubble-v", 2)] * (chunks is None and 2 * stages <= self.pieces)
        return [("1f1b", 1), ("zero-bubble", 1), *(several if rounds else ()), *as_v]


def spaces(
    load: Workload,
    pins: Mapping[str, Any],
    cluster: Cluster,
    devices: int,
    widest: int,
    any_count: bool = False,
) -> Iterator[Space]:
    """Where to search, in order: each only if nothing in those before it works.

    There are `devices` of the cluster's kind. `widest` bounds the tensor degree at first.
    `any_count` lets micro-batches change the numbers.
    """
    task, analysis = load.task, example_analysis(load.task)
    specs = (*pins.get("layouts", {}).values(), *task.abstract_model.layouts.values())
    asked = any(map(TENSOR.splits, specs))
    length, rows = sequence_length(load.findings or findings_of(task)), task.example.rows

    def usual_context(context: int, pool: int) -> bool:
        idle = pool // context >= rows and length // context >= _SHORTEST_BLOCK
        return idle or length // context >= _LONG_BLOCK

    usual = range(1 + asked, widest + 1), len(load.chain.layers), usual_context
    every = range(1, devices + 1), len(load.chain.places), lambda n, _: n <= length
    free = "microbatches" not in pins and pins.get("stages", 1) == 1 and not any_count
    for tensors, pieces, contexts in (usual, every):
        space = Space(
            pins=pins,
            devices=devices,
            rows=rows,
            tensors=tensors,
            pieces=pieces,
            stages=[
                n for n in divisors(devices) if n <= pieces and cluster.takes_stages(n, devices)
            ],
            contexts=contexts,
            experts=expert_degrees(task) if load.fuse else [1],
            host=cluster.host_devices,
            fuse=load.fuse,
            whole_batch=bool(analysis.keeps_whole),
        )
        if free and analysis.exact and analysis.inexact is None and analysis.whole.ordered:
            yield dataclasses.replace(space, pieces=1, whole_batch=True)
        yield space


def divisors(number: int) -> list[int]:
    """In rising order.

    >>> divisors(12)
    [1, 2, 3, 4, 6, 12]
    """
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
