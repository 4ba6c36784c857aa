"""The estimate against published step times, with constants that never saw the run.

    python -m benchmarks.planning.published

It fits each family's constants to the runs, as `hardware/traits.py` has them. Then it leaves out
one model on one device at a time, at all its cluster sizes, fits again, and predicts those runs.
"""

import argparse
import collections
import dataclasses
import sys

import numpy as np
from scipy import optimize

import meshwright as mw
from benchmarks.planning import runs
from meshwright.hardware.targets import Target
from meshwright.hardware.traits import TRAITS
from meshwright.lowering.step import lower
from meshwright.planner.estimate.estimator import Estimator
from meshwright.planner.estimate.footprint import Footprint
from meshwright.planner.estimate.rates import Rates
from meshwright.planner.estimate.workload import Workload
from meshwright.task import traced

MEAN_ERROR, WORST_ERROR, MEGATRON_ERROR = 0.08, 0.20, 0.06

# For each fitted constant: a guess, how far off that may be, and its largest value.
_SUSTAINED, _NETWORK, _HIDDEN = (0.8, 0.1, 1), (0.7, 0.2, 1), (0.5, 0.25, 1)
_GUESSES = {
    "gpu": {
        "ampere": _SUSTAINED,
        "hopper": _SUSTAINED,
        "edge": (40, 30, np.inf),
        "ramp": (50e6, 50e6, np.inf),
        "attention": (3, 2, np.inf),
        "replayed": (0.5, 0.3, 1),
        "fused": (0.6, 0.15, 1),
        "network": _NETWORK,
        "network_overlap": _HIDDEN,
    },
    "tpu": {"tpu": _SUSTAINED, "network": _NETWORK, "network_overlap": _HIDDEN},
}
_GENERATIONS = {"a100": "ampere", "h100": "hopper", "h200": "hopper"}
# A constant that is as far from its guess as it may be counts like a run that is this far off.
_PULL = 0.03


class Priced:
    """A run's lowered step, which can be priced with any constants."""

    def __init__(self, run):
        plan = mw.plan(run.task(), run.cluster, **run.pins)
        task, target = traced(run.task()), Target.of_cluster(run.cluster)
        self.run, self.group = run, (run.cluster.name, run.model)
        self.shipped = plan.estimate.step_seconds / run.seconds - 1
        self._step = lower(task, plan, target)
        self._footprint = Footprint(Workload(task, target, plan.fuse))

    def error(self, constants):
        cluster = self.run.cluster
        traits = TRAITS[cluster.platform]
        traits = dataclasses.replace(
            traits, **{k: x for k, x in constants.items() if hasattr(traits, k)}
        )
        sustained = constants[_GENERATIONS.get(cluster.name, "tpu")]
        speeds = dataclasses.replace(cluster.speeds, sustained=sustained)
        rates = Rates(cluster.platform, cluster.devices, cluster.host_devices, speeds, traits)
        seconds = Estimator(self._footprint, rates).estimate(self._step).step_seconds
        return seconds / self.run.seconds - 1


class Fit:
    """Least squares over the runs without a caveat, by Gauss and Newton."""

    def __init__(self, priced, guesses):
        self._names, self._known = list(guesses), [x for x in priced if not x.run.caveat]
        self._guess, self._scale, most = np.array(list(guesses.values())).T
        self._bounds = -self._guess / self._scale, (most - self._guess) / self._scale
        sizes = collections.Counter(x.group for x in self._known)
        # Sizes of one model are no independent runs, and some of Narayanan's settings are unsure.
        trust = [0.5 if x.run in runs.SCALING else 1 for x in self._known]
        self._weights = trust / np.sqrt([sizes[x.group] for x in self._known])
        self._at = np.zeros(len(guesses))
        for _ in range(3):
            errors = self._errors(self._at)
            moves = np.eye(len(guesses)) / 100
            self._slopes = np.array([100 * (self._errors(self._at + x) - errors) for x in moves]).T
            self._at = self._step(self._at, errors, self._weights)
        self._residuals = self._errors(self._at)

    def constants(self, without=None):
        """Fitted to all runs but those of one group. The slopes of the whole fit serve again."""
        weights = self._weights * [x.group != without for x in self._known]
        if np.array_equal(weights, self._weights):
            return self._named(self._at)
        at = self._step(self._at, self._residuals, weights)
        return self._named(self._step(at, self._errors(at), weights))

    def _named(self, at):
        return dict(zip(self._names, self._guess + at * self._scale, strict=True))

    def _errors(self, at):
        return np.array([x.error(self._named(at)) for x in self._known])

    def _step(self, at, errors, weights):
        matrix = np.vstack([self._slopes * weights[:, None], _PULL * np.eye(len(at))])
        wanted = np.append(weights * (self._slopes @ at - errors), np.zeros(len(at)))
        return optimize.lsq_linear(matrix, wanted, self._bounds).x


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    held_out, shipped = {}, {}
    for platform, guesses in _GUESSES.items():
        every = (*runs.TABLE, *runs.RECOMPUTATION, *runs.SCALING)
        priced = [Priced(run) for run in every if run.cluster.platform == platform]
        fit = Fit(priced, guesses)
        print(", ".join(f"{name} {value:.3g}" for name, value in fit.constants().items()))
        print(f"{'run':24} {'seconds':>8} {'held out':>8} {'shipped':>8}")
        folds = {group: fit.constants(group) for group in {x.group for x in priced}}
        for x in priced:
            held_out[x.run], shipped[x.run] = x.error(folds[x.group]), x.shipped
            figures = f"{x.run.seconds:8.3f} {held_out[x.run]:+8.1%} {x.shipped:+8.1%}"
            print(f"{x.run.name:24} {figures}{'  caveat' * x.run.caveat}", flush=True)
        print()
    clean = [run for run in runs.TABLE if not run.caveat]
    sets = {
        "runs without a caveat": clean,
        "of those, on GPUs": [run for run in clean if run.cluster.platform == "gpu"],
        "of those, on TPUs": [run for run in clean if run.cluster.platform == "tpu"],
        "runs with a caveat": [run for run in runs.TABLE if run.caveat],
        "of Korthikanti et al. 2022": runs.RECOMPUTATION,
        "of Narayanan et al. 2021": runs.SCALING,
    }
    errors = {title: np.abs([held_out[run] for run in some]) for title, some in sets.items()}
    for title, each in errors.items():
        print(f"{len(each):3} {title:28} held out: mean {each.mean():.1%}, worst {each.max():.1%}")
    table, megatron = errors["runs without a caveat"], errors["of Korthikanti et al. 2022"]
    if table.mean() > MEAN_ERROR or table.max() > WORST_ERROR or megatron.max() > MEGATRON_ERROR:
        sys.exit(
            f"Missed the target: a mean of {MEAN_ERROR:.0%}, a worst of {WORST_ERROR:.0%}, and "
            f"{MEGATRON_ERROR:.0%} for Korthikanti's runs."
        )


if __name__ == "__main__":
    main()
