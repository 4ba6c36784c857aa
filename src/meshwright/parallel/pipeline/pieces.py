"""Cutting a loss graph into pipeline pieces, each with its own variables.

A *piece* is what Megatron-LM calls a model chunk or virtual stage. A stage runs `chunks` of them.
"""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from meshwright.errors import Error, listing, nearest
from meshwright.ir.extract import narrow_scan
from meshwright.ir.graph import Graph, Op, Value, unique
from meshwright.ir.layers import Backbone
from meshwright.ir.loss import LossGraph
from meshwright.ir.remat import rematerialize
from meshwright.ir.slicing import Spans, in_parts
from meshwright.ir.stacks import Stack, stacks_of


@dataclasses.dataclass(frozen=True, order=True)
class Part:
    """A variable or an array of optimizer state, or the layers of it that one piece holds."""

    path: str
    start: int = 0


def parts_of(path: str, spans: Spans | None) -> list[Part]:
    return [Part(path, start) for start in (spans.bounds[:-1] if spans else (0,))]


@dataclasses.dataclass(frozen=True)
class Piece:
    """`graph` maps `(*parts, *given, *received)` to `(*sent, *results, *written)`."""

    graph: Graph
    parts: tuple[Part, ...]
    given: tuple[int, ...]
    """Which of the inputs after the variables it reads: the key, the batch's leaves, and so on."""
    received: tuple[Value, ...]
    sent: tuple[Value, ...]
    results: tuple[int, ...]
    """Which of the outputs before the state it computes."""
    written: tuple[Part, ...]
    """The state that it advances. Each piece that reads a counter advances its own copy."""

    @property
    def held(self) -> dict[Part, Value]:
        """The input that stands for each part."""
        return dict(zip(self.parts, self.graph.inputs, strict=False))

    @property
    def shares(self) -> dict[int, Value]:
        """The output that stands for each result."""
        return dict(zip(self.results, self.graph.outputs[len(self.sent) :], strict=False))


def uncut(loss: LossGraph, graph: Graph) -> Piece:
    """A graph that takes the loss's inputs first and gives its state last, as one piece."""
    parts, written = (tuple(map(Part, paths)) for paths in (loss.paths, loss.changed))
    given, results = range(len(graph.inputs) - len(parts)), range(len(graph.outputs) - len(written))
    return Piece(graph, parts, tuple(given), (), (), tuple(results), written)


@dataclasses.dataclass(frozen=True)
class Partition:
    """Where a task's loss is cut. It applies to the loss for any batch, and in either mode."""

    example: LossGraph
    cuts: Sequence[str]

    @functools.cached_property
    def spans(self) -> dict[str, Spans]:
        """The parts of each stacked variable that is cut."""
        found: dict[str, tuple[int, set[int]]] = {}
        for cut in self.cuts:
            paths, layer = self._resolve(cut)
            stacks = [stack for stack in self._stacks if not paths.isdisjoint(stack.dims)]
            for stack in stacks if layer else ():
                for path, dim in stack.dims.items():
                    bounds = found.setdefault(path, (dim, {0, stack.length}))[1]
                    bounds.add(self._first_stack[path].bound(layer))
        return {path: Spans(dim, tuple(sorted(at))) for path, (dim, at) in found.items()}

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Every variable's parts, in order."""
        return [part for p in self.example.paths for part in parts_of(p, self.spans.get(p))]

    @functools.cached_property
    def holders(self) -> dict[Part, list[int]]:
        """The pieces that read each part. One that none reads goes with the part before it.

        Raises `Error` if the cuts do not work.
        """
        if not self.cuts:
            return {part: [0] for part in self.parts}
        backbone = self._example_backbone
        starts = self._starts(backbone, check=True)
        if any(first < start <= last for first, last in self._state_uses() for start in starts):
            self.pieces(self.example, self.example.graph)  # This names the state at fault.
        readers = {
            part: sorted({bisect.bisect_right(starts, i) for i in backbone.readers.get(value, ())})
            for part, value in zip(self.parts, backbone.graph.inputs, strict=False)
        }
        last = [0]
        for part in self.parts:
            last = readers[part] = readers[part] or last[:1]
        return readers

    def pieces(
        self, loss: LossGraph, graph: Graph, remat: str = "none", layers: int | None = None
    ) -> list[Piece]:
        """Cut `loss.graph`, or a graph that takes its inputs first and gives its state last."""
        backbone = _backbone(loss, graph, self.spans)
        if remat != "none":
            graph = rematerialize(backbone, remat, layers, self._starts(backbone, check=False))
            backbone = dataclasses.replace(backbone, graph=graph)
        parts = dict(zip(backbone.graph.inputs, self.parts, strict=False))
        state = self._state(loss, backbone.graph)
        return _Cutter(backbone, parts, self._starts(backbone, check=False), state).pieces()

    def misplaced(self) -> set[str]:
        """The cuts that leave a piece without parameters, or fall between two uses of state."""
        backbone, uses = self._example_backbone, self._state_uses()
        last = next((i for i, names in enumerate(backbone.first_reads) if names), 0)
        found = set()
        for cut, reader in zip(self.cuts, self._readers(backbone), strict=True):
            if reader is None or reader <= last:
                found.add(cut)
                continue
            last, start = reader, backbone.cut_before(reader)
            if any(first < start <= final for first, final in uses):
                found.add(cut)
        return found

    def _state(self, loss: LossGraph, graph: Graph) -> dict[Part, Value]:
        """The new value of each part that changes, in a graph that has the stacks in parts."""
        changed = [part for p in loss.changed for part in parts_of(p, self.spans.get(p))]
        return dict(zip(changed, graph.outputs[len(graph.outputs) - len(changed) :], strict=True))

    def _state_uses(self) -> list[tuple[int, int]]:
        """The stretches of the example's backbone that must each stay in one piece."""
        backbone = self._example_backbone
        old = dict(zip(self.parts, backbone.graph.inputs, strict=False))
        state = self._state(self.example, backbone.graph)
        return [span for part, new in state.items() if (span := backbone.uses(old[part], new))]

    @functools.cached_property
    def _example_backbone(self) -> Backbone:
        if self.spans:
            return _backbone(self.example, self.example.graph, self.spans)
        return depth_ordered(self.example)

    @property
    def _stacks(self) -> list[Stack]:
        return stacks_of(self.example)

    @functools.cached_property
    def _first_stack(self) -> dict[str, Stack]:
        return {path: stack for stack in reversed(self._stacks) for path in stack.dims}

    @functools.cached_property
    def _under(self) -> dict[str, set[str]]:
        """The parameters at or below each path."""
        return depth_ordered(self.example).groups.named

    def _part_after(self, path: str, steps: int) -> Part:
        """The part of a variable that its scan reads next after some steps."""
        if path not in self.spans or not self._first_stack[path].op.params["reverse"]:
            return Part(path, steps)
        starts = {stop: start for start, stop in self.spans[path].pairs}
        return Part(path, starts[self._first_stack[path].bound(steps)])

    def _resolve(self, cut: str) -> tuple[set[str], int]:
        """The parameters under a cut's path, and the layer that it names in their stack."""
        match = None if cut in self._under else re.fullmatch(r"(.*)\[(\d+)\]", cut)
        prefix, layer = (match[1], int(match[2])) if match else (cut, 0)
        paths = self._under.get(prefix) or self._under.get(prefix.rstrip("/"), set())
        stacks = [stack for stack in self._stacks if not paths.isdisjoint(stack.dims)]
        if not paths:
            known = {*self._under, *(f"{s.name}[{s.length // 2}]" for s in self._stacks)}
            raise Error(
                f"The cut '{cut}' names no parameter. The nearest are "
                f"{nearest(cut, sorted(known))}."
                "\nGive the path at which a later piece starts, or leave cuts to the planner."
            )
        if match and not stacks:
            raise Error(f"The cut '{cut}' needs a scanned stack. Try '{prefix}/{layer}'.")
        if match and layer >= stacks[0].length:
            raise Error(
                f"The cut '{cut}' is past the stack's {stacks[0].length} layers. "
                f"Use at most '{prefix}[{stacks[0].length - 1}]'."
            )
        return paths, layer

    def _readers(self, backbone: Backbone) -> Iterator[int | None]:
        """For each cut, the index on the backbone of the first operation to read what it names."""
        first = {name: i for i, names in enumerate(backbone.first_reads) for name in names}
        for cut in self.cuts:
            paths, layer = self._resolve(cut)
            names = (_name(self._part_after(path, layer)) for path in paths)
            yield min((first[name] for name in names if name in first), default=None)

    def _starts(self, backbone: Backbone, check: bool) -> list[int]:
        """The index on the backbone at which each later piece starts."""
        starts: list[int | None] = []
        for cut, reader in zip(self.cuts, self._readers(backbone), strict=True):
            starts.append(None if reader is None else backbone.cut_before(reader))
            if check:
                self._check(cut, starts, not any(backbone.first_reads[:reader]))
        # In another mode the loss may skip a piece's variables, which leaves that piece empty.
        ends = [len(backbone.ops)]
        for start in reversed(starts):
            ends.append(ends[-1] if start is None else min(start, ends[-1]))
        return ends[:0:-1]

    def _check(self, cut: str, starts: Sequence[int | None], at_front: bool) -> None:
        if starts[-1] is None:
            raise Error(
                f"The cut '{cut}' names nothing that the loss applies to the batch. Move it."
            )
        if at_front:
            raise Error(
                f"The cut '{cut}' would leave the first piece without parameters. "
                "List only the paths at which the later pieces start."
            )
        if len(starts) > 1 and starts[-1] <= (starts[-2] or 0):
            raise Error(
                f"The cuts are out of order: the model does not reach '{cut}' after "
                f"'{self.cuts[len(starts) - 2]}'. List each once, in the order in which they run."
            )


@functools.lru_cache(maxsize=8)
def depth_ordered(loss: LossGraph) -> Backbone:
    """A loss's backbone in the order in which it is cut."""
    return _backbone(loss, loss.graph, {})


def _backbone(loss: LossGraph, graph: Graph, spans: Mapping[str, Spans]) -> Backbone:
    """That of a graph with the loss's inputs and state, with these stacks in parts."""
    graph, count = _peel_state(loss, graph), len(graph.outputs) - len(loss.changed)
    if spans:
        graph = in_parts(
            graph,
            {i: spans.get(path) for i, path in enumerate(loss.paths)},
            {count + i: spans.get(path) for i, path in enumerate(loss.changed)},
        )
    every = (part for path in loss.paths for part in parts_of(path, spans.get(path)))
    parts = dict(zip(graph.inputs, every, strict=False))
    names = {v: _name(part) for v, part in parts.items() if part.path in loss.parameters}
    leaves = graph.inputs[len(parts) + 1 : len(parts) + 1 + len(loss.leaves)]
    return Backbone(graph, names, leaves).in_depth_order()


def _name(part: Part) -> str:
    return f"{part.path}[{part.start}]" if part.start else part.path


def _peel_state(loss: LossGraph, graph: Graph) -> Graph:
    """Give what a scan computes without the batch, such as counters, a scan of its own."""
    from_batch = set(graph.inputs[len(loss.paths) + 1 : len(loss.graph.inputs)])
    ops, read = [], graph.read()
    for op in graph.ops:
        wanted = set(op.outputs) & read
        found = [op]
        if op.name == "scan" and not op.effect and not from_batch.isdisjoint(op.inputs):
            free = {v for v in wanted if from_batch.isdisjoint(narrow_scan(op, {v}).inputs)}
            if free and free != wanted:
                apart, rest = narrow_scan(op, free), narrow_scan(op, wanted - free)
                spare = (Value.like(v) if v in apart.outputs else v for v in rest.outputs)
                found = [apart, rest.replace(outputs=tuple(spare))]
        for each in found:
            if not from_batch.isdisjoint(each.inputs):
                from_batch.update(each.outputs)
        ops += found
    return Graph(graph.inputs, tuple(ops), graph.outputs)


@dataclasses.dataclass(frozen=True)
class _Cutter:
    backbone: Backbone
    parts: Mapping[Value, Part]
    starts: Sequence[int]
    state: Mapping[Part, Value]
    """The new value of each part that changes."""

    @functools.cached_property
    def _piece_of(self) -> dict[Value, int]:
        ops = enumerate(self.backbone.ops)
        return {v: bisect.bisect_right(self.starts, i) for i, op in ops for v in op.outputs}

    def pieces(self) -> list[Piece]:
        graph, last = self.backbone.graph, len(self.starts)
        results = graph.outputs[: len(graph.outputs) - len(self.state)]
        prints = [(op, self._printer(op)) for op in graph.ops if op.effect and not op.outputs]
        drafts = []
        for index, (start, stop) in enumerate(
            zip([0, *self.starts], [*self.starts, None], strict=True)
        ):
            mine = [
                i for i, value in enumerate(results) if self._piece_of.get(value, last) == index
            ]
            own = [*self.backbone.ops[start:stop], *(op for op, at in prints if at == index)]
            drafts.append((mine, *self._operations(index, own, [results[i] for i in mine])))
        self._check_state([written for _, _, written, _ in drafts])

        given = {value: i for i, value in enumerate(graph.inputs[len(self.parts) :])}
        crossing = [
            [value for value in read if self._piece_of.get(value, index) != index]
            for index, (*_, read) in enumerate(drafts)
        ]
        pieces = []
        for index, (mine, ops, written, read) in enumerate(drafts):
            sent = unique(v for each in crossing for v in each if self._piece_of[v] == index)
            held, extra = [v for v in read if v in self.parts], [v for v in read if v in given]
            outputs = (*sent, *(results[i] for i in mine), *(self.state[p] for p in written))
            pieces.append(
                Piece(
                    Graph((*held, *extra, *crossing[index]), tuple(ops), outputs),
                    tuple(self.parts[value] for value in held),
                    tuple(given[value] for value in extra),
                    tuple(crossing[index]),
                    tuple(sent),
                    tuple(mine),
                    tuple(written),
                )
            )
        return pieces

    def _printer(self, op: Op) -> int:
        """The piece that runs a print: the first to have its activations and its weights."""
        backbone = self.backbone
        read = [v for each in (*backbone.support(op.inputs, set()), op) for v in each.inputs]
        names = {backbone.parameters.get(value) for value in read}
        first = (i for i, found in enumerate(backbone.first_reads) if not names.isdisjoint(found))
        weights = bisect.bisect_right(self.starts, max(first, default=-1))
        return max([weights, *(self._piece_of.get(value, 0) for value in read)])

    def _operations(
        self, index: int, own: Sequence[Op], results: Sequence[Value]
    ) -> tuple[list[Op], list[Part], list[Value]]:
        """A piece's operations, floating ones too, its state, and all that it reads."""
        done: set[Op] = set()
        ops = [new for op in own for new in (*self.backbone.support(op.inputs, done), op)]
        written = [part for part, new in self.state.items() if self._piece_of.get(new) == index]
        if index == len(self.starts):
            written += [part for part in self._unread_state if part not in written]
        while True:
            outputs = [*results, *(self.state[part] for part in written)]
            ops += self.backbone.support(outputs, done)
            read = unique([*(value for op in ops for value in op.inputs), *outputs])
            held = (self.parts[value] for value in read if value in self.parts)
            more = [part for part in held if part in self.state and part not in written]
            if not more:
                return ops, written, read
            written += more

    @functools.cached_property
    def _unread_state(self) -> list[Part]:
        """Floating state that no piece needs for its backbone. The last piece advances it."""
        needed = self.backbone.support((v for op in self.backbone.ops for v in op.inputs), set())
        read = {self.parts.get(v) for op in (*needed, *self.backbone.ops) for v in op.inputs}
        return [p for p, new in self.state.items() if p not in read and new not in self._piece_of]

    def _check_state(self, written: Sequence[Sequence[Part]]) -> None:
        late = [
            part.path
            for index, parts in enumerate(written)
            for part in parts
            if self._piece_of.get(self.state[part], index) != index
        ]
        if late:
            raise Error(
                f"The state {listing(late)} is updated from the activations of one piece and read "
                "by another, so micro-batches could not overlap. Move the cuts to keep its uses "
                "together, or give each layer its own state."
            )
