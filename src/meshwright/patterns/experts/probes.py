"""Running a router's bookkeeping on made-up scores, to see what it computes.

There are too many ways to count tokens, or to give them slots, to tell them apart by their
operations. Layers that are alike share one trial.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from meshwright.ir.graph import Graph
from meshwright.ir.interpreter import Interpreter
from meshwright.patterns.experts.surroundings import signature

Arrays = Sequence[np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Trial:
    key: Hashable
    run: Callable[[], bool] = dataclasses.field(compare=False)


def holds(
    graph: Graph, inputs: Callable[[np.random.Generator, bool], Arrays], test: Callable[..., bool]
) -> bool:
    """Whether `test` passes the graph's outputs, under even and under skewed routing."""

    def run() -> bool:
        function, random = jax.jit(Interpreter().function(graph)), np.random.default_rng(0)
        with jax.ensure_compile_time_eval():
            trials = (function(*inputs(random, skewed)) for skewed in (False, True))
            return all(test(*map(np.asarray, outputs)) for outputs in trials)

    return _outcome(_Trial((test.__qualname__, signature(graph)), run))


@functools.lru_cache(maxsize=64)
def _outcome(trial: _Trial) -> bool:
    return trial.run()
