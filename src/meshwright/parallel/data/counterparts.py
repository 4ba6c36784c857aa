"""Finding the whole batch's values in the trace of a micro-batch, by the lines that made them.

The two need not be the same program: JAX leaves out a reshape or a broadcast that changes nothing.
"""

import collections
from collections.abc import Collection

from jax.extend import source_info_util

from meshwright.errors import Error
from meshwright.ir.graph import Graph, Value
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.ir.rows.tails import is_share


def counterparts(
    analysis: BatchAnalysis, own: Graph, rows: int, terms: Collection[Value]
) -> dict[Value, Value]:
    """In `own`, a trace for so many rows: each of `terms`, and all that is the same in both."""
    facts, theirs, found = analysis.rows, _by_line(own), {}
    assert facts is not None
    for key, values in _by_line(analysis.whole.graph).items():
        for value, twin in zip(values, theirs[key], strict=False):
            same = is_share(facts, value) and not facts.fact(value).counted
            same &= value not in facts.partial_sums or value in facts.plain
            fits = (facts.resized_value(value, rows).shape, value.dtype) == (twin.shape, twin.dtype)
            if len(values) == len(theirs[key]) and fits and (same or value in terms):
                found[value] = twin
    if not found.keys() >= set(terms):
        raise Error(
            f"The loss has other terms for a micro-batch of {rows} rows than for the whole batch, "
            "so exact=False cannot average them. Use fewer microbatches, or exact=True."
        )
    return found


def _by_line(graph: Graph) -> dict[tuple[str, str], list[Value]]:
    found: dict[tuple[str, str], list[Value]] = collections.defaultdict(list)
    for op in graph.ops:
        line = str(source_info_util.summarize(op.calls[0])) if op.calls else ""
        found[op.name, line] += op.outputs
    return found
