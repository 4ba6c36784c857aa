"""`Record`: all that the analyses know of one kind of operation."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.flops import Counting, Work
from meshwright.ir.ops.linearity import Form
from meshwright.ir.ops.sharding import Cut


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()
    """Its result holds nothing but the elements of its input."""
    REDUCTION = enum.auto()
    MATMUL = enum.auto()
    """Convolutions too."""
    DRAW = enum.auto()
    """It makes random numbers."""
    LOOKUP = enum.auto()
    """It reads only a part of its first input, by index."""
    SCATTER = enum.auto()
    OTHER = enum.auto()


class Nesting(enum.Enum):
    """How an operation runs its bodies, which take the last of its inputs. See `ir/bodies.py`."""

    CALL = enum.auto()
    """One body runs once. If there are several, the inputs that they do not take choose it."""
    SCAN = enum.auto()
    """The inputs are `params["consts"]` constants, `params["carry"]` carries, then stacked ones."""
    WHILE = enum.auto()
    """The bodies are a test and a step. All but the first `params["consts"]` inputs are carried."""
    CUSTOM = enum.auto()
    """The bodies are a function, and the graphs of `differentiate` for `params["wrt"]`."""


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """The defaults claim nothing, and so describe an unknown operation."""

    kind: Kind = Kind.OTHER
    dims: Callable[[Op], Dims] | None = None
    flops: Callable[[Op, Counting], Work] | None = None
    """By default, those of its bodies."""
    linear: Callable[[Op, Sequence[Form]], Sequence[int]] | None = None
    """The inputs in which it is linear, while the others are held fixed."""
    resize: Callable[[Op, Op], Mapping[str, Any]] | None = None
    """The parameters that repeat a shape, given the operation and its copy on other shapes."""
    reference: Callable[[Op], Graph | None] | None = None
    """For an operation whose parameters hold a program: a graph with the same flow of data.

    Such an operation is resized by tracing the loss again. See `ir/rows/retracing.py`.
    """
    saves: Callable[[Op, Sequence[int]], Iterable[Value]] | None = None
    """What its gradients for these inputs read. By default, that is found by tracing its VJP."""
    nesting: Nesting = Nesting.CALL
    sharded_dims: Callable[[Op, Dims], Dims] | None = None
    """More labels, which hold for a split over devices at the price of a collective."""
    cuts: Callable[[Op, Dims], Iterable[Cut]] | None = None
    """The ways in which it may be taking a fused array apart."""
    rederive: Literal["exact", "close"] | None = None
    """If it is cheap to run again: whether that gives the same bits, or may round otherwise."""
    fuses: bool = False
    """Whether XLA fuses it with elementwise neighbours."""
    alias: bool = False
    """Whether its result is its input's memory."""
    slow: bool = False
    """Whether each element takes a polynomial, as `exp` does."""
    flat: bool = False
    """Whether its derivative is zero."""
    retypable: bool = False
    """Whether its floating-point inputs and outputs can all change their type together."""
