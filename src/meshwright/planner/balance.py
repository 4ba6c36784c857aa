"""Linear partitioning: a chain of costs in consecutive parts, so that the largest is least."""

from collections.abc import Sequence

import numpy as np


def balance(costs: Sequence[float], tolls: Sequence[float], parts: int) -> list[int]:
    """The index at which each part after the first starts. No part is empty.

    A part that starts at `i` pays `tolls[i]` on top of its costs. Among the divisions with the
    cheapest dearest part, the most even one is taken.

    >>> balance([1, 1, 1, 3], [0, 0, 0, 0], 2)
    [3]
    """
    ends = np.concatenate([[0.0], np.cumsum(costs)])
    # spans[i, j] is the price of a part from i up to j.
    spans = ends[None, :] - ends[:, None] + np.append(tolls, 0.0)[:, None]
    spans[np.tril_indices(len(ends))] = np.inf
    dearest = spans[0]
    for _ in range(parts - 1):
        dearest = np.maximum(dearest[:, None], spans).min(0)

    squares = np.where(spans <= dearest[-1] * (1 + 1e-9), spans**2, np.inf)
    total, choices = squares[0], []
    for _ in range(parts - 1):
        options = total[:, None] + squares
        choices.append(options.argmin(0))
        total = options.min(0)
    starts = [len(costs)]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return starts[:0:-1]
