"""Matching a checkpoint's arrays to a task's, whose code may have changed in harmless ways."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

from meshwright.errors import Error
from meshwright.runtime.guard import optimizer_graph
from meshwright.storage.places import Place
from meshwright.task import TracedTask
from meshwright.training.checkpoints.record import Record, describe_arrays
from meshwright.training.checkpoints.shards import Name
from meshwright.training.identity import is_hyperparameter

_SHOWN = 8
_WRAPPERS = re.compile(r"^(\d+/|inner_state/)+")
_FROM_CODE = re.compile(r"(.*/)?(count|hyperparams/.*)")


@dataclasses.dataclass(frozen=True)
class Match:
    """Where each of a task's arrays comes from."""

    saved: Mapping[Name, Name]
    """For those that the checkpoint has, their names there."""
    counters: tuple[Name, ...]
    """New counters, such as a schedule's. A new hyperparameter is in neither."""


def match(record: Record, task: TracedTask, checkpoint: Place, advice: str) -> Match:
    """Raises `Error`, with the paths that differ, if this is another model or optimizer."""
    here, there = describe_arrays(task), record.arrays
    variables = {path: path for path in here["variables"] if path in there["variables"]}
    slots = _paired(there["slots"], here["slots"])
    # A schedule, or `inject_hyperparams`, may come and go. And format 1 trained Linen's statistics.
    state = tuple(
        f"/{path}" for path in task.abstract_model.shapes.keys() - task.abstract_model.trainable
    )
    optional = {
        path
        for path, kind in (there["slots"] | here["slots"]).items()
        if (_FROM_CODE.fullmatch(path) and kind.endswith("[]"))
        or (record.run.start is None and path.endswith(state))
    }
    for kind, pairs, spare, what in (
        ("variables", variables, set[str](), "model"),
        ("slots", slots, optional, "optimizer, or other frozen paths"),
    ):
        saved, own, taken = there[kind], here[kind], set(pairs.values())
        lines = [(p, saved[q], own[p]) for p, q in pairs.items() if not _widens(saved[q], own[p])]
        lines += [(p, saved[p], "missing") for p in saved if p not in taken and p not in spare]
        lines += [(p, "missing", own[p]) for p in own if p not in pairs and p not in spare]
        if lines:
            shown = [f"  '{path}': {old} there, {new} here" for path, old, new in lines[:_SHOWN]]
            shown += [f"  and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN)
            heading = f"The checkpoint '{checkpoint}' is of another {what}:"
            raise Error("\n".join([heading, *shown, advice]))
    require_alpha(record, task, checkpoint, advice)
    names = {("variables", path): ("variables", path) for path in variables}
    names |= {("slots", path): ("slots", saved) for path, saved in slots.items()}
    new = (path for path in here["slots"] if path not in slots)
    return Match(names, tuple(("slots", p) for p in new if p.rpartition("/")[2] == "count"))


def require_alpha(record: Record, task: TracedTask, checkpoint: Place, advice: str) -> None:
    """Raise if the task would scale the saved adapters otherwise."""
    adapters = task.task.adapters
    if adapters and record.adapters and record.adapters["alpha"] != adapters.alpha:
        raise Error(
            f"The checkpoint '{checkpoint}' has adapters with alpha={record.adapters['alpha']:g}, "
            f"and this task {adapters.alpha:g}. {advice}"
        )


def constant_slots(task: TracedTask) -> set[str]:
    """The hyperparameters that the optimizer never changes."""
    graph = optimizer_graph(task)
    pairs = zip(task.slots, graph.inputs, graph.outputs, strict=False)
    return {slot.path for slot, old, new in pairs if is_hyperparameter(slot) and old is new}


def _paired(saved: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """For each optimizer array, the saved one with its path, or one that moved along a chain."""
    left, new = (
        _by_tail(p for p in saved if p not in own),
        _by_tail(p for p in own if p not in saved),
    )
    moved = {new[tail]: left[tail] for tail in new if tail in left}
    return {path: path for path in own if path in saved} | moved


def _by_tail(paths: Iterable[str]) -> dict[str, str]:
    """The paths by what follows their place in a chain, where that is unique."""
    found = collections.defaultdict(list)
    for path in paths:
        found[_WRAPPERS.sub("", path)].append(path)
    return {tail: each[0] for tail, each in found.items() if len(each) == 1}


def _widens(saved: str, own: str) -> bool:
    """Whether an array can be taken with no loss: as it is, or from 16 bits to 32."""
    return own in (saved, re.sub(r"^b?float16\[", "float32[", saved))
