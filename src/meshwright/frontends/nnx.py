"""Flax NNX: `nnx.Param`s are trained, and every other variable is state."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
from flax import errors, nnx
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error
from meshwright.frontends.base import Arrays, Parts, T, check_unique, is_array, is_inexact, path_of
from meshwright.frontends.nnx_modes import start_training
from meshwright.sharding.written import Layout, deferred, spec_in

Keys = tuple[Any, ...]

_OVERRIDE = threading.Lock()


@dataclasses.dataclass(frozen=True)
class NnxFrame:
    graphdef: Any
    structures: dict[Keys, tuple[Any, tuple[str, ...]]]
    """For each variable, its pytree structure and the paths of its leaves (nearly always one)."""
    static: Arrays

    def build(self, arrays: Arrays) -> Any:
        leaves = {**self.static, **arrays}
        variables = {
            keys: structure.unflatten([leaves[path] for path in paths])
            for keys, (structure, paths) in self.structures.items()
        }
        return nnx.merge(self.graphdef, _nested(variables))

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        model = self.build(arrays)
        _follow_tables(model)
        modules = [node for node in _nodes(model) if isinstance(node, nnx.Module)]
        if training:
            start_training(modules, [arrays[path] for path in trained])
        else:
            for module in modules:
                module.eval()
        with explain_outside_state("loss"), deferred(), _quick_counters():
            result = fn(model)
        after = {
            path: leaf
            for keys, variable in _flat(nnx.split(model)[1])
            for path, leaf in _leaves(keys, variable).items()
        }
        return result, {path: after[path] for path in arrays if path in after}

    def tree(self, trained: Arrays) -> Any:
        variables = {
            keys: nnx.as_pure(structure.unflatten([trained.get(path) for path in paths]))
            for keys, (structure, paths) in self.structures.items()
            if any(path in trained for path in paths)
        }
        return _nested(variables)


def accepts(model: Any) -> bool:
    """Whether `model` is an NNX module, or a container of them."""
    return bool(_nodes(model))


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Surrounds `init`. Without a mesh, NNX would refuse a variable that has an annotation."""
    with explain_outside_state("init"), nnx.use_eager_sharding(False), _quick_counters():
        yield


def _follow_tables(model: Any) -> None:
    """Let each `nnx.Embed` that was given no type of its own compute in that of its table.

    Flax fixes the type at construction, so under a `compute_dtype` it would promote its table
    again, and with it every later layer.
    """
    for root in _nodes(model):
        for _, node in nnx.iter_graph(root):
            if isinstance(node, nnx.Embed) and node.dtype == node.param_dtype:
                node.dtype = None


@contextlib.contextmanager
def _quick_counters() -> Iterator[None]:
    """Advance random streams without asking a traced counter for its `sharding`.

    NNX asks on every draw, and JAX 0.10 words its refusal by walking all that was traced so far,
    so that tracing would take time quadratic in a model's depth.
    """

    def assign(count: Any, index: Any, value: Any) -> None:
        old = count.get_raw_value()
        traced = all(isinstance(x, jax.core.Tracer) for x in (old, value))
        if index is ... and traced and jax.typeof(old) == jax.typeof(value):
            count.set_value(value)
        else:
            count.set_value(value, index=index)

    with _OVERRIDE:
        outermost = "__setitem__" not in vars(nnx.RngCount)
        if outermost:
            nnx.RngCount.__setitem__ = assign  # type: ignore[method-assign]
    try:
        yield
    finally:
        if outermost:
            del nnx.RngCount.__setitem__


def split(model: Any) -> Parts:
    """Take an NNX model apart."""
    graphdef, state = nnx.split(model)
    annotations = {}
    structures, arrays, static, trainable, layouts = {}, {}, {}, set(), {}
    for keys, variable in _flat(state):
        if type(variable) is nnx.Param and _is_symbolic(variable.get_raw_value()):
            variable = _SymbolicParam(variable.get_raw_value(), **variable.get_metadata())
        if isinstance(variable, nnx.Variable):
            # What `building` turned off is kept in the metadata, and so in the pytree's structure.
            variable = variable.replace(eager_sharding=nnx.using_eager_sharding())
        leaves = _leaves(keys, variable)
        structures[keys] = (jax.tree.structure(variable), tuple(leaves))
        for path, leaf in leaves.items():
            if isinstance(variable, nnx.Variable) and isinstance(leaf, int | float):
                leaf = np.asarray(leaf)
            if not is_array(leaf):
                static[path] = leaf
                continue
            arrays[path] = leaf
            if isinstance(variable, nnx.Param) and is_inexact(leaf):
                trainable.add(path)
            if (layout := written_layout(variable, leaf.ndim)) is not None:
                layouts[path] = spec_in(layout)
            elif (spec := _annotation(variable)) is not None:
                annotations[path] = spec
    check_unique([path for _, paths in structures.values() for path in paths])
    frame = NnxFrame(graphdef, structures, static)
    return Parts(frame, arrays, frozenset(trainable), layouts, annotations)


def write_layout(variable: Any, layout: Layout) -> None:
    """Record a layout in a variable's metadata, which NNX carries through every transform."""
    variable.set_metadata(layout=layout, layout_rank=np.ndim(variable.get_raw_value()))


def rewrite_layouts(model: Any) -> None:
    """Make each written layout say where its variable has been placed."""
    for _, node in nnx.iter_graph(model) if accepts(model) else ():
        if written_layout(node, 0) is not None:
            write_layout(node, node.get_raw_value().sharding)


def written_layout(variable: Any, rank: int) -> Any:
    """What `write_layout` recorded, for an array that `nnx.vmap` may have stacked since."""
    if not isinstance(variable, nnx.Variable) or not variable.has_metadata("layout_rank"):
        return None
    layout, extra = variable.get_metadata("layout"), rank - variable.get_metadata("layout_rank")
    if extra <= 0:
        return layout
    spec = P(*[None] * extra, *spec_in(layout))
    return spec if isinstance(layout, P) else layout.update(spec=spec)


@contextlib.contextmanager
def explain_outside_state(function: str) -> Iterator[None]:
    """Turn NNX's complaint about trace levels into one that says what to change."""
    try:
        yield
    except errors.TraceContextError as error:
        raise Error(
            f"{function} changes an NNX object that was made outside it, such as a model or "
            "an nnx.Rngs.\nMake the object inside init, as part of the model, or change a copy "
            "from nnx.clone."
        ) from error


def _annotation(variable: Any) -> P | None:
    """The spec from `nnx.with_partitioning` or `out_sharding=`, after its logical axis rules."""
    if not isinstance(variable, nnx.Variable) or not variable.get_metadata("out_sharding", None):
        return None
    spec = jax.tree.leaves(nnx.get_partition_spec(variable))[0]
    return spec_in(spec) if isinstance(spec, Layout) else None


class _SymbolicParam(nnx.Param[Any]):
    def __bool__(self) -> bool:
        # Flax tests a parameter for truth, which would ask for its length as an integer.
        return True


def _is_symbolic(value: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, getattr(value, "shape", ())))


def _flat(state: Any) -> Any:
    # The state of a model that is one variable is that variable.
    return [((), state)] if isinstance(state, nnx.Variable) else nnx.to_flat_state(state)


def _nested(variables: dict[Keys, Any]) -> Any:
    return variables[()] if () in variables else nnx.from_flat_state(variables)


def _nodes(model: Any) -> list[Any]:
    def is_node(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    return [leaf for leaf in jax.tree.leaves(model, is_leaf=is_node) if is_node(leaf)]


def _leaves(keys: Keys, variable: Any) -> dict[str, Any]:
    # The first key inside a variable is its `value` attribute, which is no part of a path.
    skip = isinstance(variable, nnx.Variable)
    return {
        "/".join([*map(str, keys), *(path_of([key]) for key in inner[skip:])]): leaf
        for inner, leaf in jax.tree.leaves_with_path(variable)
    }
