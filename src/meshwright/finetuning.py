"""`mw.lora`: a task that trains low-rank adapters in place of a model's weights."""

import math
import numbers
from collections.abc import Iterable

from meshwright.adapters.bypass import require_adaptable
from meshwright.adapters.factors import Adapters
from meshwright.adapters.views import Uses, matrices
from meshwright.errors import Error, whole_number
from meshwright.limits import within
from meshwright.sharding.patterns import as_patterns, select
from meshwright.task import Task, traced

_LARGEST_RANK = 2**16


def lora(
    task: Task, rank: int, targets: str | Iterable[str] | None = None, alpha: float | None = None
) -> Task:
    """A task that adds `alpha / rank * A @ B` to some matrices, and trains only each `A` and `B`.

    Args:
        task: Any task. Its optimizer gets the factors in a dictionary by path.
        rank: The inner size of `A @ B`.
        targets: Patterns for the matrices' paths. By default, every matrix that the task trains
            and a matmul reads, but the embedding, the head and a mixture's experts.
        alpha: By default, `rank`.
    """
    found, rank = traced(task), within("rank", whole_number("rank", rank), _LARGEST_RANK)
    alpha = rank if alpha is None else alpha
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
        raise TypeError(f"alpha must be a number, not {alpha!r}.")
    if not 0 < float(alpha) < math.inf:
        raise Error(f"alpha={alpha} is out of range. Use a number above 0, such as the rank.")
    if task.adapters is not None or task.optimizer is None:
        state = "has adapters already" if task.adapters else "has no optimizer"
        raise Error(f"This task {state}. Give mw.lora a task that trains the model itself.")
    model = found.base_model
    paths = matrices({p: x.shape for p, x in model.shapes.items() if p in model.trainable})
    # Where experts are routed, their weights meet no plain matmul.
    uses = Uses(found.under(fuse=targets is None).loss_graph(found.example, True), paths)
    roles = uses.roles
    if targets is None:
        chosen = roles.keys() - uses.faults.keys() - uses.last - found.frozen
    else:
        # A pattern for whole layers also matches their biases and norms.
        patterns = as_patterns(targets, "targets")
        chosen = set()
        for pattern in patterns:
            matched = select([pattern], model.shapes, "targets")
            own = matched & roles.keys()
            unused = dict.fromkeys(sorted(matched), "no matmul reads it as a matrix")
            faults = {
                path: uses.faults[path] for path in sorted(own or matched) if path in uses.faults
            }
            require_adaptable(faults or ({} if own else unused))
            chosen |= own
    if not chosen:
        raise Error(
            "No matrix gets an adapter. By default those are the trained matrices of matmuls, but "
            "for the embedding and the head. Name one in targets."
        )
    adapters = Adapters(rank, float(alpha), {path: roles[path] for path in paths if path in chosen})
    return found.with_changes(adapters=adapters, frozen=(), trainable=()).task
