"""`mw.plan`: the search over the settings that the user has not pinned."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright.collector import collector_paused
from meshwright.errors import Error
from meshwright.hardware import presets
from meshwright.hardware.cluster import Cluster
from meshwright.hardware.compile_targets import card_memory
from meshwright.hardware.gpu_memory import share_notes
from meshwright.hardware.targets import Target
from meshwright.hardware.traits import TIMED_GPU, TRAITS
from meshwright.lowering.fusion import kernel_notes
from meshwright.lowering.step import findings_of
from meshwright.parallel.context.sequence import require_attention
from meshwright.parallel.expert.weights import expert_notes, require_experts, scores_experts
from meshwright.parallel.pipeline.staging import staging
from meshwright.parallel.tensor.layouts import tensor_layouts
from meshwright.planner.candidates import Candidates
from meshwright.planner.choices import Choice, Space, spaces
from meshwright.planner.estimate.estimator import Estimator
from meshwright.planner.estimate.footprint import Footprint
from meshwright.planner.estimate.rates import Rates
from meshwright.planner.estimate.workload import Workload
from meshwright.planner.explaining import explained, why_it_lost
from meshwright.planner.pins import read_pins
from meshwright.planner.ranking import Ranked, Ranking, Ties
from meshwright.planner.review import ORDERED, example_analysis, review
from meshwright.planner.shortage import shortage
from meshwright.plans.plan import Plan
from meshwright.plans.settings import settings_by_name
from meshwright.sharding.layouts import LayoutMap
from meshwright.task import Task, TracedTask, traced
from meshwright.text.figures import human_seconds

# A step with fewer operations than this is over in a millisecond or two under any plan.
_TINY = 2e8
# The share of a step by which a plan must beat a simpler one. Measured speeds are noisy.
_MARGIN, _MEASURED_MARGIN = 0.01, 0.015
# A difference in speed gets a note if it is more than this factor.
_WORTH_A_WORD = 1.05
# Tiles that compute no more than this share of the scores are the faster, even computed twice.
_MAKES_UP = 0.7


def plan(task: Task, cluster: Cluster | None = None, **pins: Any) -> Plan:
    """The fastest plan that fits in memory and agrees with the pins. Of near ties, the simplest.

    A pin is any setting of `Plan`, or `microbatch_size`: the rows of a micro-batch over all
    replicas. `cluster` defaults to the devices at hand. No weight is allocated.
    """
    found = traced(task)
    if cluster is not None and not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be an mw.Cluster, not {type(cluster).__name__}.")
    cluster = cluster or Cluster.local()
    settings = read_pins(pins, cluster.devices, found.example.rows)
    with collector_paused():
        search = _Search(found, cluster, settings, settings.get("fuse", True))
        if "fuse" not in settings and search.tiles_add_work:
            as_written = _Search(found, cluster, settings, fuse=False)
            search = as_written if as_written.beats(search) else search
        return search.plan()


def fits(task: Task, cluster: Cluster, **pins: Any) -> bool:
    """Whether some plan leaves the reserve free. It is quicker than finding the best."""
    found = traced(task)
    settings = read_pins(pins, cluster.devices, found.example.rows)
    with collector_paused():
        return _Search(found, cluster, settings, settings.get("fuse", True)).fits()


class _Search:
    def __init__(
        self, task: TracedTask, cluster: Cluster, pins: Mapping[str, Any], fuse: bool
    ) -> None:
        task = task.under(fuse)
        self._task, self._cluster, self._pins = task, cluster, pins
        if pins.get("context", 1) > 1:
            require_attention(findings_of(task), pins["context"])
        require_experts(task, pins.get("expert", 1))
        target, layouts = Target.of_cluster(cluster), pins.get("layouts", {})
        self._load = load = Workload(task, target, fuse)
        self._candidates = Candidates(load, target, LayoutMap.of(layouts), pins.get("cuts", ()))
        if pins.get("cuts"):  # Cuts that do not work are the user's error, on any cluster.
            staging(task, Plan(**{k: v for k, v in pins.items() if k not in ("data", "tensor")}))
        self._tiny = load.operations < _TINY
        untimed = self._tiny and cluster.members
        speeds = presets.UNTIMED[cluster.platform] if untimed else cluster.speeds
        at_hand = cluster.platform == "gpu" and speeds.measured
        traits = TIMED_GPU if at_hand else TRAITS[cluster.platform]
        rates = Rates(cluster.platform, cluster.devices, cluster.host_devices, speeds, traits)
        self._estimator = Estimator(Footprint(load), rates)
        self._ties = Ties(_MEASURED_MARGIN if speeds.measured else _MARGIN, speeds.dispatch)
        self._ranking = self._ranking_for(cluster.usable)

    def _ranking_for(self, memory: int) -> Ranking:
        by_layer = not {"remat", "remat_layers"} & self._pins.keys()
        ties = None if self._tiny else self._ties
        return Ranking(self._candidates, self._estimator, memory, ties, by_layer)

    @functools.cached_property
    def _ranked(self) -> list[Ranked]:
        if not (found := self._best()) and self._cluster.budgeted:
            self._ranking = self._ranking_for(self._cluster.memory)
            found = self._best()
        return found

    def _best(self) -> list[Ranked]:
        each = self._spaces()
        return next(filter(None, (self._ranking.best(space.choices()) for space in each)), [])

    def fits(self) -> bool:
        frugal = (dataclasses.replace(space, frugal=True) for space in self._spaces())
        found = any(self._ranking.any_fits(space.choices()) for space in frugal)
        if self._ranking.smallest is None:
            raise self._failure()
        return found

    def _spaces(self, any_count: bool = False) -> Iterator[Space]:
        sizes = self._cluster, self._cluster.devices, self._widest
        return spaces(self._load, self._pins, *sizes, any_count)

    @property
    def tiles_add_work(self) -> bool:
        """Whether some kernel computes its tiles again, and skips too few to make up for that."""
        redone = (work for work in self._load.works if work.redone)
        tiled = (x for x in redone if x.within and not x.within.params["kernel"].library)
        return not self._tiny and any(work.computed > _MAKES_UP for work in tiled)

    def beats(self, other: "_Search") -> bool:
        """Whether its plan is clearly the faster, with the same numbers."""
        if not (self._ranked and other._ranked):
            return bool(self._ranked)
        own, theirs = self._ranked[0], other._ranked[0]
        if own.estimate.peak_bytes > max(self._cluster.usable, theirs.estimate.peak_bytes):
            return False
        ordered = example_analysis(self._task).whole.ordered
        if ordered and own.choice.microbatches > theirs.choice.microbatches:
            return False
        return self._ties.limit(own.estimate.step_seconds) < theirs.estimate.step_seconds

    def plan(self) -> Plan:
        if not self._ranked:
            raise self._failure()
        winner, *others = self._ranked
        notes = [
            *self._order_notes(winner),
            *self._cautions(winner),
            *kernel_notes(
                [x for x in self._load.findings if not scores_experts(self._task, x.dot)]
            ),
            *(expert_notes(self._task) if self._load.fuse else ()),
            *(sequence.notes if (sequence := self._load.sequence(winner.choice.context)) else ()),
        ]
        if not (self._load.fuse or "fuse" in self._pins):
            notes.append("Not fused: tiles would be computed twice, and the whole arrays fit.")
        reports = tuple(self._plan(x, why_it_lost(x, winner)).report for x in others)
        return self._plan(winner, *notes).with_report(alternatives=reports)

    @property
    def _widest(self) -> int:
        """The largest tensor degree that is worth a look: two usual hosts, or one large one."""
        return max(16, self._cluster.host_devices if self._cluster.platform == "gpu" else 0)

    def _plan(self, ranked: Ranked, *notes: str) -> Plan:
        step = self._candidates.step(ranked.choice)
        derived = tensor_layouts(self._task, step.plan.tensor, self._candidates.pinned)
        draft = Plan(**settings_by_name(step.plan)).with_report(
            notes=(*notes, *derived.notes, *step.tensor.notes),
            estimate=explained(ranked.estimate, step, self._estimator, self._cluster),
            device_ids=tuple(device.id for device in self._cluster.members),
            pinned=frozenset(self._pins),
        )
        return review(step, draft)

    def _order_notes(self, winner: Ranked) -> list[str]:
        """What follows from a loss whose numbers depend on the count of micro-batches."""
        analysis, count = example_analysis(self._task), winner.choice.microbatches
        if "microbatches" in self._pins or analysis.inexact or not analysis.whole.ordered:
            return []
        if analysis.keeps_whole:
            return [f"{ORDERED}: {analysis.feedback}. So the batch stays whole (microbatches=1)."]
        if count > 1:
            need = "The stages need" if self._pins.get("stages", 1) > 1 else "Memory forces"
            need = need if analysis.exact else "exact=False allows"
            return [
                f"{ORDERED}, so its numbers depend on the micro-batches. {need} microbatches="
                f"{count}. Pin that to get the same numbers on any other cluster."
            ]
        note = f"{ORDERED}, and micro-batches would change its numbers, so the batch stays whole."
        if not self._tiny:
            first = next(self._spaces(any_count=True))
            for choice, estimate in self._ranking.best(first.choices())[:1]:
                if (factor := winner.estimate.step_seconds / estimate.step_seconds) > _WORTH_A_WORD:
                    note += (
                        f" With microbatches={choice.microbatches} pinned, a step would be "
                        f"{factor:.2f} times as fast."
                    )
        return [note]

    def _cautions(self, winner: Ranked) -> Iterator[str]:
        cluster, peak = self._cluster, winner.estimate.peak_bytes
        if peak > cluster.usable:
            yield (
                f"No plan leaves {cluster.reserve:.0%} of the given memory in reserve. This one "
                f"takes {peak / cluster.memory:.0%}. If that is all a device has, it may run out."
            )
        if cluster.platform == "gpu" and not cluster.members:
            yield from share_notes(peak, card_memory(cluster))
        flops = self._load.flops
        if cluster.platform == "gpu" and flops[False] > flops[True] and not self._tiny:
            yield (
                "The matmuls are in float32, and MFU is a share of that type's peak. With "
                "compute_dtype='bfloat16' (--compute-dtype) they run about twice as fast."
            )
        if cluster.preset in ("h100", "h200") and not self._tiny:
            yield from self._timed_notes(winner)
        if winner.choice.shard_group and winner.choice.shard == "none":
            yield "shard_group does nothing with shard='none'. Pin shard='weights' for HSDP."
        if winner.choice.sequence_parallel and winner.choice.tensor == 1:
            yield "sequence_parallel does nothing with tensor=1. Pin a larger tensor."

    def _timed_notes(self, winner: Ranked) -> Iterator[str]:
        rates = dataclasses.replace(self._estimator.rates, traits=TIMED_GPU)
        timed = Estimator(self._estimator.footprint, rates)
        seconds = timed.estimate(self._candidates.step(winner.choice)).step_seconds
        if winner.estimate.step_seconds > _WORTH_A_WORD * seconds:
            yield (
                "The estimate follows published runs. With kernels as fast as cuDNN's and XLA's "
                f"were on one H100, a step takes {human_seconds(seconds)}: "
                f"{1 - seconds / winner.estimate.step_seconds:.0%} less time and cost."
            )

    def _failure(self) -> Error:
        if self._ranking.smallest is not None:
            least: Choice = self._ranking.smallest[1]
            return shortage(
                self._candidates, self._estimator, self._cluster, self._pins, least, self._widest
            )
        error = next(iter(self._ranking.errors.values()))
        return Error(f"{error} The cluster has {self._cluster.devices} in all.")
