"""`Cost`, the result of `mw.analyze`: FLOPs and bytes for the model and for each layer."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import sympy

from meshwright.cost.printing import layers_table
from meshwright.cost.symbols import Fact
from meshwright.errors import Error, listing, nearest, whole_number
from meshwright.formulas import simplified
from meshwright.ir.marks import is_within, join
from meshwright.spec import Spec
from meshwright.text import html

OWN = "(own)"


class Figures(NamedTuple):
    """The figures that add up over layers."""

    parameters: Any = 0
    matmul_flops: Any = 0
    flops: Any = 0
    backward_matmul_flops: Any = 0
    backward_flops: Any = 0
    activation_bytes: Any = 0


@functools.lru_cache(maxsize=1024)
def total(figures: tuple[Any, ...]) -> Any:
    """A sum of formulas. SymPy adds many at once much faster than one by one."""
    return simplified(sympy.Add(*figures))


@dataclasses.dataclass(frozen=True)
class Flops:
    """The work of a pass."""

    matmul_flops: Any
    flops: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """What a model or a layer costs. Each figure is an `int`, or a SymPy expression.

    Attributes:
        parameters: The elements of the trainable variables, a shared one counted once.
        outputs: The result, with a `Spec` for each array. `None` for a part that is never called.
        matmul_flops: Two for each multiply-add in matmuls and convolutions.
        flops: Those, and one for each element that an elementwise operation writes or a
            reduction reads.
        backward: The same two figures for the gradient with respect to the weights.
        activation_bytes: The residuals: what the forward pass saves for the backward pass.
        layers: The innermost layers by path, which add up to the whole. Any path above them can
            be looked up too, and gives their sum.
        notes: What could not be counted, and the meaning of symbols that were added.
    """

    parameters: Any
    outputs: Any
    matmul_flops: Any
    flops: Any
    backward: Flops
    activation_bytes: Any
    layers: "Layers" = dataclasses.field(repr=False)
    notes: tuple[str, ...]

    def at(self, /, **sizes: int) -> "Cost":
        """This cost with some or all of its symbols replaced by numbers."""
        return self.layers.at(sizes).whole()

    def _repr_html_(self) -> str:
        table = layers_table(self.layers.at_depth(self.layers.path.count("/") + 2), self)
        return html.fragment([html.table(table), *html.notes(self.notes)])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layers(Mapping[str, Cost]):
    """The layers below `path`. `(own)` stands for what a layer does outside those in it."""

    parts: Mapping[str, Figures]
    outputs: Mapping[str, Any]
    notes: tuple[str, ...]
    names: frozenset[str]
    facts: tuple[Fact, ...]
    path: str = ""

    def __iter__(self) -> Iterator[str]:
        return (path for path in self.parts if path != self.path)

    def __len__(self) -> int:
        return len(self.parts) - (self.path in self.parts)

    def __getitem__(self, path: str) -> Cost:
        if path in self.parts:
            parts = {path: self.parts[path]}
        elif not (parts := self._groups.get(path, {})):
            raise KeyError(f"No layer is at {path!r}. The nearest are {nearest(str(path), self)}.")
        return dataclasses.replace(self, parts=parts, path=path, notes=()).whole()

    def __contains__(self, path: object) -> bool:
        return path in self.parts or path in self._groups

    def __repr__(self) -> str:
        return f"Layers({listing(list(self))})"

    @functools.cached_property
    def _groups(self) -> dict[str, dict[str, Figures]]:
        groups: dict[str, dict[str, Figures]] = {}
        for path, figures in self.parts.items():
            for above in _above(path):
                groups.setdefault(above, {})[path] = figures
        return groups

    def at_depth(self, depth: int) -> dict[str, Cost]:
        """The sums by the first so many parts of each path."""
        paths = dict.fromkeys("/".join(path.split("/")[:depth]) for path in self)
        return {path: self[path] for path in paths if path}

    def whole(self) -> Cost:
        """The cost of all these layers together."""
        figures = Figures(*map(total, zip(*self.parts.values(), strict=True)))
        return Cost(
            parameters=figures.parameters,
            outputs=self.outputs.get(self.path),
            matmul_flops=figures.matmul_flops,
            flops=figures.flops,
            backward=Flops(figures.backward_matmul_flops, figures.backward_flops),
            activation_bytes=figures.activation_bytes,
            layers=self,
            notes=self.notes,
        )

    def at(self, sizes: Mapping[str, int]) -> "Layers":
        if unknown := sorted(set(sizes) - self.names):
            raise Error(
                f"This cost has no symbol {listing(unknown)}. "
                f"Its symbols are {listing(sorted(self.names), 12)}."
            )
        values = {
            sympy.Symbol(name): sympy.Integer(whole_number(name, size, 0 if _is_trips(name) else 1))
            for name, size in sizes.items()
        }
        facts = tuple(Fact(fact.relation.xreplace(values), fact.text) for fact in self.facts)
        for fact in facts:
            if fact.relation is sympy.false:
                given = ", ".join(f"{name}={size}" for name, size in sizes.items())
                raise Error(
                    f"The formulas do not hold at {given}, which breaks {fact.text}. "
                    "Use other sizes, or analyse the model at these."
                )

        @functools.cache
        def value(figure: Any) -> Any:
            return figure if isinstance(figure, int) else simplified(figure.xreplace(values))

        return dataclasses.replace(
            self,
            parts={path: Figures(*map(value, part)) for path, part in self.parts.items()},
            outputs={
                path: _resized(specs, value)
                for path, specs in self.outputs.items()
                if is_within(path, self.path)
            },
            names=self.names - set(sizes),
            facts=facts,
        )


def partition(figures: Mapping[str, Figures]) -> dict[str, Figures]:
    """Rename the layers that hold others to `(own)`, or drop them if they add nothing."""
    outer = {"", *(above for path in figures for above in _above(path))}
    return {
        join(path, OWN) if path in outer else path: part
        for path, part in figures.items()
        if path not in outer or any(figure != 0 for figure in part)
    }


def _above(path: str) -> Iterable[str]:
    return (path[:end] for end, character in enumerate(path) if character == "/")


def _is_trips(name: str) -> bool:
    return name.partition("_")[0] == "trips"


def _resized(specs: Any, value: Callable[[Any], Any]) -> Any:
    return jax.tree.map(
        lambda spec: Spec(map(value, spec.shape), spec.dtype) if isinstance(spec, Spec) else spec,
        specs,
    )
