"""`--batch max`: the most rows that a cluster takes in a step, without adding micro-batches."""

import bisect
import functools
import math

from meshwright.cli.pins import Pins
from meshwright.cli.symbolic_task import resized_example, sequence_length
from meshwright.hardware.cluster import Cluster
from meshwright.limits import MOST_BATCH_VALUES, MOST_ROWS
from meshwright.planner.search import fits
from meshwright.task import Task, traced


def with_largest_batch(task: Task, cluster: Cluster, pins: Pins) -> Task:
    """The task with the most rows that fit under the pins. If none do, with the fewest."""
    example, count = traced(task).example, pins["microbatches"]
    values = sum(math.prod(leaf.shape) for leaf in example.with_rows(1).leaves)
    most = min(MOST_ROWS, MOST_BATCH_VALUES // values)

    def resized(rows: int) -> Task:
        batch = resized_example(task, rows, sequence_length(task))
        return traced(task).with_changes(batch=batch).task

    @functools.cache
    def too_many(rows: int) -> bool:
        return rows > most or not fits(resized(rows), cluster, **pins)

    def last(start: int, stop: int, step: int) -> int:
        """The most rows that fit, if `start` do and `stop` do not."""
        between = range(start + step, stop, step)
        return start + step * bisect.bisect(between, False, key=too_many)

    # Each try traces the loss, so those that fill all devices alike go first.
    even = count * cluster.devices
    low, high = 0, even
    while not too_many(high):
        low, high = high, 4 * high
    low = last(low, high, even)
    if not too_many(low + count):
        low = last(low + count, low + even, count)
    return resized(max(low, count))
