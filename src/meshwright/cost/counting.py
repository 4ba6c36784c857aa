"""FLOP counting over symbolic shapes, in SymPy."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import sympy

from meshwright.cost.rules import Counter
from meshwright.cost.symbols import Fact
from meshwright.formulas import at_least, clamps, parse, simplified
from meshwright.ir.graph import Graph, Op
from meshwright.ir.ops.flops import Work


class FormulaCounter(Counter):
    """Counts the operations of one graph as SymPy expressions, and collects what it must add."""

    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self.names = set(names)
        self.notes: dict[str, None] = {}
        self._trips: dict[Op, Any] = {}
        self._sizes: dict[tuple[Any, ...], Any] = {}
        # JAX allows for a window that is larger than its input, which no real model has.
        windows = {
            size: op
            for op in graph.walk()
            if op.name.startswith(("conv_general", "reduce_window"))
            for size in op.outputs[0].shape
            if jax.export.is_symbolic_dim(size)
        }
        self._unclamped = set().union(*(clamps(str(size)) for size in windows))
        self.facts = [
            Fact(sympy.Ge(formula, 0), f"the size {formula} of a sliding window's output")
            for formula in dict.fromkeys(self.size([size]) for size in windows)
            if not at_least(formula, 0)
        ]

    def size(self, shape: Iterable[Any]) -> Any:
        shape = tuple(shape)
        if shape not in self._sizes:
            if len(shape) == 1 and jax.export.is_symbolic_dim(shape[0]):
                self._sizes[shape] = parse(str(shape[0]), self._unclamped)
            else:
                sizes = (self.size([n]) if jax.export.is_symbolic_dim(n) else int(n) for n in shape)
                self._sizes[shape] = math.prod(sizes)
        return self._sizes[shape]

    def log2(self, size: Any) -> Any:
        return super().log2(size) if isinstance(size, int) else sympy.ceiling(sympy.log(size, 2))

    def dearest(self, choices: Sequence[Work]) -> Work:
        return Work(_largest([w.matmul for w in choices]), _largest([w.flops for w in choices]))

    def trips(self, op: Op) -> Any:
        if op not in self._trips:
            names = itertools.chain(["trips"], (f"trips_{i}" for i in itertools.count(2)))
            name = next(name for name in names if name not in self.names)
            self.names.add(name)
            self._trips[op] = sympy.Symbol(name)
            self.note(f"'{name}' is the number of steps of the while loop", op)
        return self._trips[op]

    def unknown(self, op: Op) -> None:
        self.note(f"No FLOPs are counted for '{op.name}', which has no rule and no estimate", op)

    def note(self, text: str, op: Op) -> None:
        self.notes[f"{text}, at {op.line}." if op.line else f"{text}."] = None


def _largest(figures: Sequence[Any]) -> Any:
    for figure in figures:
        if all(other is figure or at_least(figure, other) for other in figures):
            return figure
    return sympy.Max(*map(simplified, figures))
