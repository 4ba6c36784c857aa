"""Linear partitioning: a chain of costs in consecutive parts, so that the largest is least."""

import itertools
from collections.abc import Sequence

import numpy as np

_ROUNDING = 1 + 1e-9
# The work is quadratic in the starts that are tried for one part.
_CANDIDATES = 256


def balance(costs: Sequence[float], tolls: Sequence[float], parts: int) -> list[int]:
    """The index at which each part after the first starts. No part is empty.

    A part that starts at `i` pays `tolls[i]` on top of its costs. Among the divisions with the
    cheapest dearest part, the most even one is taken.

    >>> balance([1, 1, 1, 3], [0, 0, 0, 0], 2)
    [3]
    """
    ends = np.concatenate([[0.0], np.cumsum(costs)])
    paid = np.append(tolls, 0.0)

    def prices(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.where(first < last, ends[last] - ends[first] + paid[first], np.inf)

    # The dearest part of any one division bounds where each part of the best can start.
    numbers, spare = np.arange(parts + 1), len(costs) - parts
    even = np.searchsorted(ends, ends[-1] * numbers / parts) - numbers
    even = np.append(np.maximum.accumulate(even[:-1]).clip(0, spare), spare) + numbers
    most = prices(even[:-1], even[1:]).max() * _ROUNDING
    lows = np.searchsorted(ends, ends[-1] - most * (parts - numbers)).clip(numbers, even)
    highs = (np.searchsorted(ends, most * numbers, "right") - 1).clip(even, spare + numbers)
    inner = (_candidates(lows[i], highs[i], even[i], ends, paid) for i in range(1, parts))
    places = [even[:1], *inner, even[-1:]]
    steps = [prices(first[:, None], last) for first, last in itertools.pairwise(places)]

    dearest = np.zeros(1)
    for step in steps:
        dearest = np.maximum(dearest[:, None], step).min(0)
    total, choices = np.zeros(1), []
    for step in steps:
        options = total[:, None] + np.where(step <= dearest[0] * _ROUNDING, step**2, np.inf)
        choices.append(options.argmin(0))
        total = options.min(0)
    starts, chosen = [], 0
    for part in range(parts - 1, 0, -1):
        chosen = choices[part][chosen]
        starts.append(int(places[part][chosen]))
    return starts[::-1]


def _candidates(low: int, high: int, known: int, ends: np.ndarray, tolls: np.ndarray) -> np.ndarray:
    """The starts in a range. Of many: `known`, cheap ones, and some at equal steps of cost."""
    every = np.arange(low, high + 1)
    if len(every) <= _CANDIDATES:
        return every
    cheap = [each[tolls[each].argmin()] for each in np.array_split(every, _CANDIDATES // 2)]
    steps = np.searchsorted(ends, np.linspace(ends[low], ends[high], _CANDIDATES // 2))
    return np.unique(np.clip([known, *cheap, *steps, *(steps - 1)], low, high))
