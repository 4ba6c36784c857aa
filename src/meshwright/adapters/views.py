"""Following weights through casts, transposes, slices and loops, to the matmuls that read them."""

import dataclasses
import itertools
import operator
from collections.abc import Collection, Mapping

from meshwright.adapters.factors import IN, OUT, STACK
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph

Labels = tuple[frozenset[int], ...]

SAME = ("convert_element_type", "copy", "name")
RESHAPES = ("reshape", "squeeze")
SLICES = ("slice", "dynamic_slice", "split")
ENTERED = ("scan", "cond")


@dataclasses.dataclass(frozen=True)
class View:
    """A value that holds a weight's entries. `labels` has the weight's dims in each of its own."""

    path: str
    labels: Labels

    def roles(self, of_weight: str) -> str:
        return "".join(of_weight[min(each)] if each else STACK for each in self.labels)


class Uses:
    """How a loss uses each of some weights."""

    def __init__(self, loss: LossGraph, paths: Collection[str]) -> None:
        self.views = {
            value: View(path, tuple(frozenset([i] * (n > 1)) for i, n in enumerate(value.shape)))
            for path, value in loss.variables.items()
            if path in paths
        }
        self.matmuls: dict[Op, int] = {}
        """Those that multiply activations by a view, with the view's place among their inputs."""
        self.faults: dict[str, str] = {}
        """For each weight that could not be merged with an adapter, why."""
        self._shapes = {view.path: value.shape for value, view in self.views.items()}
        self._roles: dict[str, dict[int, str]] = {}
        self._changed: dict[Value, set[str]] = {}
        self._active = bodies.reached(loss.graph, loss.leaves)
        self._visit(loss.graph)
        for value in (x for x in loss.graph.outputs if x.size > 1):
            shown = (
                [self.views[value].path] if value in self.views else self._changed.get(value, ())
            )
            self.faults = (
                dict.fromkeys(shown, "it is returned, and a step never merges it") | self.faults
            )
        self.last = self._last(loss.graph)
        """The weights after whose matmul no other weight's comes, as with a head."""

    @property
    def roles(self) -> dict[str, str]:
        """For each weight that a matmul reads as a matrix, the role of each dim."""
        found = {
            path: "".join(known.get(dim, STACK) for dim in range(len(self._shapes[path])))
            for path, known in self._roles.items()
        }
        return {path: roles for path, roles in found.items() if IN in roles and OUT in roles}

    def _visit(self, graph: Graph) -> None:
        for op in graph.ops:
            places = [i for i, value in enumerate(op.inputs) if value in self.views]
            changed = {path for value in op.inputs for path in self._changed.get(value, ())}
            if places == [0] and (labels := _labels(op, self.views[op.inputs[0]].labels)):
                path = self.views[op.inputs[0]].path
                self.views |= dict.fromkeys(op.outputs, View(path, labels))
            elif op.name == "dot_general" and places in ([0], [1]) and self._is_active(op):
                self._multiplies(op, places[0])
            elif op.name in ENTERED and places:
                self._enter(op)
            else:
                changed |= {self.views[op.inputs[i]].path for i in places}
            if changed and not self._is_active(op):
                self._changed |= dict.fromkeys(op.outputs, changed)
            # A number that meets only numbers, such as a penalty on the weights, stays the base's.
            elif changed and any(value.size > 1 for value in (*op.inputs, *op.outputs)):
                how = "looked up" if op.name == "gather" else f"read by {op.name}"
                self.faults |= dict.fromkeys(changed - {*self.faults}, f"it is {how} at {op.line}")

    def _is_active(self, op: Op) -> bool:
        return not self._active.isdisjoint(op.inputs)

    def _multiplies(self, op: Op, place: int) -> None:
        view, (summed, batch) = self.views[op.inputs[place]], op.params["dimension_numbers"]
        self.matmuls[op], known = place, self._roles.setdefault(view.path, {})
        for dim, labels in enumerate(view.labels):
            role = IN if dim in summed[place] else STACK if dim in batch[place] else OUT
            if any(known.setdefault(label, role) != role for label in labels):
                self.faults[view.path] = f"the matmul at {op.line} reads it in two ways"

    def _enter(self, op: Op) -> None:
        for body in op.bodies:
            ends = dict(bodies.carries(op, body))
            for inner, i in bodies.arguments(op, body).items():
                if (view := self.views.get(op.inputs[i])) is None:
                    continue
                if ends.get(inner, inner) is not inner:
                    self.faults[view.path] = f"the loop at {op.line} changes it"
                dropped = op.inputs[i].ndim - inner.ndim
                self.views[inner] = View(view.path, view.labels[dropped:])
            self._visit(body)

    def _last(self, graph: Graph) -> set[str]:
        found, needed = set(), set[Value]()
        for op in reversed(graph.ops):
            feeds = not needed.isdisjoint(op.outputs)
            if op in self.matmuls and not feeds:
                found.add(self.views[op.inputs[self.matmuls[op]]].path)
            if feeds or not self.matmuls.keys().isdisjoint(Graph((), (op,), ()).walk()):
                needed.update(op.inputs)
        return found


def _labels(op: Op, given: Labels) -> Labels | None:
    """Those of an operation's results, if they are views of its first input."""
    if op.name in (*SAME, *SLICES):
        return given
    if op.name == "transpose":
        return tuple(given[dim] for dim in op.params["permutation"])
    if op.name not in RESHAPES or (op.params.get("dimensions") and op.name == "reshape"):
        return None
    old, new = (_extents(value.shape) for value in (op.inputs[0], op.outputs[0]))
    return tuple(
        frozenset().union(
            *(x for (a, b), x in zip(old, given, strict=True) if max(a, c) < min(b, d))
        )
        for c, d in new
    )


def _extents(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Where each dim starts and ends in the running product of the sizes."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def matrices(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The paths of the weights that could be matrices."""
    return [path for path, shape in shapes.items() if len(shape) > 1 and 0 not in shape]
