"""Running a router's bookkeeping on made-up scores, to see what it computes.

There are too many ways to count tokens, or to give them slots, to tell them apart by their
operations. Layers that are alike share one trial.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir.extract import extract, without_unread
from meshwright.ir.graph import Graph, Op, Value, unique
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.slicing import Spans, in_parts
from meshwright.patterns.experts.surroundings import Surroundings, signature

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


def holds_for_any_scores(
    around: Surroundings,
    ops: Sequence[Op],
    outputs: Sequence[Value],
    test: Callable[..., bool],
    grouped: bool,
) -> bool:
    """The same for new operations that follow a router. If `grouped`, two groups are enough.

    What a layer or a draw gives is random. Anything else, such as a padding mask, is 1 or 0.
    """
    sources = (op for op in around.graph.ops if around.is_layer(op) or op.name == "random_bits")
    random = [value for op in sources for value in op.outputs]
    made = extract(Graph((), (*around.graph.ops, *ops), ()), random, outputs)
    known = {*random, *made.producers()}
    given = unique(x for op in made.ops for x in op.inputs if x not in known and not x.constant)
    graph = without_unread(Graph((*random, *given), made.ops, made.outputs))
    if grouped and (groups := outputs[0].shape[0]) > 2:
        parts = in_parts(graph, {}, dict.fromkeys(range(len(outputs)), Spans(0, (0, 2, groups))))
        graph = extract(parts, parts.inputs, parts.outputs[::2])

    def inputs(generator: np.random.Generator, skewed: bool) -> Arrays:
        def array(value: Value) -> np.ndarray:
            if value in given:
                return np.asarray(generator.random(value.shape) >= skewed / 4, value.dtype)
            if not is_inexact(value):
                return generator.integers(0, 2**32, value.shape).astype(value.dtype)
            skew = 3 * skewed * generator.normal(size=value.shape[-1:])
            return np.asarray(generator.normal(size=value.shape) + skew, value.dtype)

        return list(map(array, graph.inputs))

    return holds(graph, inputs, test)


@functools.lru_cache(maxsize=64)
def _outcome(trial: _Trial) -> bool:
    return trial.run()
