"""`AbstractModel`: `init` traced once, to know the variables and create them in any layout."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error, listing
from meshwright.frontends.base import Constraint, Frame, Parts, Review, is_array
from meshwright.frontends.detect import take_apart
from meshwright.frontends.layers import layers_of
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Value
from meshwright.ir.interpreter import Interpreter, large_constants
from meshwright.ir.ops.table import dims_of
from meshwright.ir.trace import trace
from meshwright.sharding.layouts import axes_of, divides, spec_of, with_axes
from meshwright.sharding.placement import place


@dataclasses.dataclass(frozen=True)
class AbstractModel:
    """A model of which nothing is allocated yet."""

    frame: Frame
    shapes: Mapping[str, jax.ShapeDtypeStruct]
    trainable: frozenset[str]
    layouts: Mapping[str, P]
    """The layouts that are written on the model's layers."""
    graph: Graph
    """Computes the variables, in the order of `shapes`, from nothing."""
    review: Review
    overwritten: frozenset[str]
    """The parameters whose "gradient" is their next value, as float8's scales are."""
    constraints: Mapping[str, Constraint]
    """By path, the projection that follows each update of a parameter."""

    def create(self, layouts: Mapping[str, NamedSharding]) -> dict[str, jax.Array]:
        """Make the variables at these paths, each in its layout."""
        values = dict(zip(self.shapes, self.graph.outputs, strict=True))
        arrays = materialize(self.graph, [values[path] for path in layouts], [*layouts.values()])
        return dict(zip(layouts, arrays, strict=True))


def trace_init(
    init: Callable[..., Any],
    seed: int = 0,
    exercise: Callable[[Any], Any] | None = None,
    mesh_axes: Collection[str] | None = None,
) -> AbstractModel:
    """Trace `init`, giving it `jax.random.key(seed)` if it has a parameter named `key`.

    The framework's own sharding annotations count as layouts where they name only `mesh_axes`.
    """
    check_init(init)
    found: list[Parts] = []

    def build() -> Any:
        return init(key=jax.random.key(seed)) if takes(init, "key") else init()

    def arrays() -> Sequence[jax.Array]:
        found.append(take_apart(build, exercise, seed))
        return list(found[0].arrays.values())

    try:
        graph = trace(arrays, [])
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise Error(
            f"init cannot be traced, because it needs the value of a JAX array: {first_line(error)}"
            "\nCompute that value with NumPy, or build the model first and pass init=lambda: model."
        ) from error
    (parts,) = found
    # What a layer kept from a trace that has ended arrives as a constant, and has no value.
    values = {
        path: value
        for path, value in zip(parts.arrays, graph.outputs, strict=True)
        if path in parts.trainable or not isinstance(value.data, jax.core.Tracer)
    }
    graph = dataclasses.replace(graph, outputs=tuple(values.values()))
    shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in values.items()}
    layouts = {**_usable(parts.annotations, mesh_axes), **parts.layouts}
    return AbstractModel(
        parts.frame,
        shapes,
        parts.trainable,
        layouts,
        graph,
        parts.review,
        parts.overwritten,
        parts.constraints,
    )


def _usable(annotations: Mapping[str, P], mesh_axes: Collection[str] | None) -> dict[str, P]:
    if mesh_axes is None:
        return {}
    usable = {
        path: spec
        for path, spec in annotations.items()
        if all(name in mesh_axes for entry in axes_of(spec, 0) for name in entry)
    }
    if others := [path for path in annotations if path not in usable]:
        warnings.warn(
            f"The sharding annotations of {listing(others)} are not used: they name other mesh "
            f"axes than {listing(list(mesh_axes))}. Rename their axes, or pass layouts.",
            stacklevel=2,
        )
    return usable


def check_init(init: object) -> None:
    """Raise unless `init` builds a model. A model can be called too, but is no such thing."""
    wrapper = type(init).__module__.startswith("equinox._")  # `filter_jit` returns a module.
    if not callable(init) or ("" in layers_of(init) and not wrapper):
        raise TypeError(
            "init must be a function that builds the model, such as `lambda: Model(...)` or "
            f"`lambda: model`, not {type(init).__name__}."
        )


def parameters_of(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function, a class or a `functools.partial` of either."""

    def visible(fn: Any) -> Any:
        if isinstance(fn, functools.partial):
            return functools.partial(visible(fn.func), *fn.args, **fn.keywords)
        # The metaclass of an NNX module hides its constructor's signature.
        if isinstance(fn, type) and inspect.isfunction(init := fn.__init__):  # type: ignore[misc]
            return functools.partial(init, None)
        return fn

    try:
        return inspect.signature(visible(fn)).parameters
    except ValueError:  # Some built-in callables have no signature.
        return {}


def takes(fn: Callable[..., Any], name: str) -> bool:
    """Whether `fn` has a parameter of this name."""
    return name in parameters_of(fn)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def materialize(
    graph: Graph, values: Sequence[Value], layouts: Sequence[NamedSharding]
) -> list[jax.Array]:
    """Compute values of a graph without inputs, each born in its layout."""
    arrays: dict[int, jax.Array] = {}
    by_mesh: dict[Any, list[int]] = {}
    for i, (value, layout) in enumerate(zip(values, layouts, strict=True)):
        if value.constant and is_array(value.data) and value.ndim:
            arrays[i] = place(value.data, layout)
        else:
            by_mesh.setdefault(layout.mesh, []).append(i)
    for mesh, members in by_mesh.items():
        part = extract(graph, [], [values[i] for i in members])
        arrays.update(zip(members, _run(part, mesh, [layouts[i] for i in members]), strict=True))
    return [arrays[i] for i in range(len(values))]


def _run(graph: Graph, mesh: Mesh, layouts: list[NamedSharding]) -> list[jax.Array]:
    specs = _trace_back(graph, layouts)
    loaded = large_constants([graph])
    placed = [
        place(value.data, NamedSharding(mesh, _loading_spec(value, specs.get(value), mesh)))
        for value in loaded.values()
    ]

    def init(constants: list[jax.Array]) -> list[jax.Array]:
        arrays = Interpreter(constants=dict(zip(loaded, constants, strict=True)))(graph, [])
        # A weakly typed variable would change its type in the first step, and compile twice.
        return [
            jax.lax.convert_element_type(array, value.dtype) if value.weak else array
            for array, value in zip(arrays, graph.outputs, strict=True)
        ]

    return list(jax.jit(init, out_shardings=layouts)(placed))


def _trace_back(graph: Graph, layouts: Sequence[NamedSharding]) -> dict[Value, P]:
    """Follow the outputs' layouts back through casts, transposes and the like."""
    specs = {value: layout.spec for value, layout in zip(graph.outputs, layouts, strict=True)}
    for op in reversed(graph.ops):
        if op.outputs and op.outputs[0] in specs and (rule := dims_of(op)):
            out = op.outputs[0]
            split = dict(zip(rule.outputs[0], axes_of(specs[out], out.ndim), strict=True))
            for value, labels in zip(op.inputs, rule.inputs, strict=True):
                entries = [() if label is None else split.get(label, ()) for label in labels]
                specs.setdefault(value, spec_of(entries))
    return specs


def _loading_spec(value: Value, spec: P | None, mesh: Mesh) -> P:
    """The layout that was traced back to a loaded array if it fits, or else any that is split."""
    if spec is not None and divides(spec, value.shape, mesh.shape):
        return spec
    spec = P()
    for name in mesh.axis_names:
        spec = with_axes(spec, value.shape, mesh.shape, [name])
    return spec
