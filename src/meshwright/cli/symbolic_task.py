"""The cost of a task, with the symbol `b` for its rows and `s` for its sequence length."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from meshwright.cost.analysis import Subject
from meshwright.cost.figures import Cost
from meshwright.errors import Error, whole_number
from meshwright.sharding.batches import Leaf
from meshwright.spec import Spec
from meshwright.task import Task, traced


def task_cost(task: Task, sizes: Mapping[str, int]) -> Cost:
    """The cost at these sizes. A symbol that the loss cannot take keeps the example's size."""
    example = traced(task).example
    length = sequence_length(task)
    own = {"b": example.rows} | ({"s": length} if length else {})
    given = {name: whole_number(name, size) for name, size in sizes.items() if name in own}
    free = [name for name in own if name not in given]
    # From the most general to the least: a table of positions, for one, needs a bound on `s`.
    attempts = [(free, "")]
    if "s" in free:
        attempts += [(free, f"s <= {length}"), (free[:-1], "")]
    attempts += [([], "")] * ("b" in free)
    failure = ""
    for symbols, fact in attempts:
        try:
            cost = _cost(task, own | given | {x: x for x in symbols}, [fact] * bool(fact))
            break
        except Error as error:
            if not symbols:
                raise
            failure = str(error)
    notes = [f"The formulas hold for {fact}."] * bool(fact)
    if fixed := [f"{name}={own[name]}" for name in free if name not in symbols]:
        notes.append(f"These figures are for the example's {', '.join(fixed)}. {failure}")
    cost = cost.at(**{name: size for name, size in sizes.items() if name not in own})
    return dataclasses.replace(cost, notes=(*notes, *cost.notes))


def sequence_length(task: Task) -> int | None:
    """The second axis of the example's first array of token ids."""
    ids = traced(task).example.token_ids
    return None if ids is None else ids.shape[ids.row_axis == 0]


def resized_example(task: Task, rows: int | str, sequence: int | str | None) -> Any:
    """The task's example as shapes, with other numbers or symbols for its rows and its length."""
    example, length = traced(task).example, sequence_length(task)

    def spec(leaf: Leaf) -> Spec:
        shape: list[Any] = list(leaf.shape)
        if leaf.row_axis is not None:
            if len(shape) > 1 and shape[time := int(leaf.row_axis == 0)] == length:
                shape[time] = sequence
            shape[leaf.row_axis] = rows
        return Spec(shape, leaf.dtype)

    return example.unflatten([spec(leaf) for leaf in example.leaves])


def _cost(task: Task, sizes: Mapping[str, Any], assume: Any) -> Cost:
    def call(model: Any, batch: Any) -> Any:
        return traced(task).call_loss(model, batch, jax.random.key(0), True)

    frozen = sorted(traced(task).frozen) if task.trainable else task.frozen
    batch = resized_example(task, sizes["b"], sizes.get("s"))
    return Subject(task.init, (batch,), call, assume, frozen, task.compute_dtype).cost()
