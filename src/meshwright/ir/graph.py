"""The graph's types: `Value`, `Op` and `Graph`, like a jaxpr's variable, equation and jaxpr."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.extend import source_info_util


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a graph. Values are equal only to themselves."""

    shape: tuple[Any, ...]
    dtype: Any
    data: Any = None
    """The array or number, if this is a constant."""
    weak: bool = False
    row_dim: int | None = None
    """The dim that holds the batch's rows, where that has been worked out."""
    row_inner: int | None = None
    """How many neighbours along that dim belong to one row; `None` if all rows are alike."""

    @classmethod
    def like(cls, array: Any, data: Any = None) -> "Value":
        """A value with the shape and type of an array, an abstract array or another value."""
        weak = getattr(array, "weak_type", getattr(array, "weak", False))
        return cls(tuple(getattr(array, "shape", ())), getattr(array, "dtype", None), data, weak)

    @property
    def constant(self) -> bool:
        return self.data is not None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        """This value as an argument to trace with."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A region whose forward pass is recomputed in the backward pass, as by `jax.checkpoint`."""

    policy: Any = None
    prevent_cse: bool = True


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One JAX primitive, or a loop, branch or call that runs `bodies`. See `ir/ops/table.py`."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any]
    primitive: Any = None
    bodies: tuple["Graph", ...] = ()
    scopes: tuple[Scope, ...] = ()
    source: Any = None
    effect: Literal["debug", "other"] | None = None
    calls: tuple[Any, ...] = ()
    """The sources of the calls and loops around it, from the outermost, and then its own."""

    def replace(self, **changes: Any) -> "Op":
        return dataclasses.replace(self, **changes)

    @property
    def line(self) -> str:
        """The file and line of the code that made this operation, or an empty string."""
        # Inside a jitted function of JAX's own, only a call around it has a line of the user's.
        sources = (x for x in (self.source, *reversed(self.calls)) if x is not None)
        return next(filter(None, map(source_info_util.summarize, sources)), "")

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.name}{list(self.inputs)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A function. Its operations are in an order in which they can run."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every operation, those in bodies too."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    def constants(self) -> list[Value]:
        """Every constant that is read, in bodies too."""
        read = [value for op in self.walk() for value in op.inputs]
        read += [value for op in self.walk() for body in op.bodies for value in body.outputs]
        return [value for value in unique([*read, *self.outputs]) if value.constant]

    def read(self) -> set[Value]:
        """The values that an operation reads or the graph returns."""
        return {value for op in self.ops for value in op.inputs} | set(self.outputs)

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def reached(self, sources: Iterable[Value]) -> set[Value]:
        """The sources, and every value that depends on one."""
        found = set(sources)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found


def unique(values: Iterable[Value]) -> list[Value]:
    """The values in order, each once."""
    return list(dict.fromkeys(values))


def substitute(ops: Iterable[Op], names: Mapping[Value, Value]) -> list[Op]:
    """The operations, reading `names[value]` in place of each value there."""
    return [op.replace(inputs=rename(op.inputs, names)) for op in ops]


def rename(values: Sequence[Value], names: Mapping[Value, Value]) -> tuple[Value, ...]:
    return tuple(names.get(value, value) for value in values)
