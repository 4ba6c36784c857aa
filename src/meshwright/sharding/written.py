"""Sharding annotations on a layer or a variable, and when they take effect."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import cast

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.sharding.layouts import check_fit
from meshwright.sharding.placement import Array, place

Layout = NamedSharding | P

_deferred = contextvars.ContextVar("deferred", default=False)


def as_layout(layout: object, name: str = "layout") -> Layout:
    """Return the setting `name`, once it is known to be a layout."""
    if isinstance(layout, NamedSharding | P):
        return layout
    if isinstance(layout, tuple | list):
        return P(*layout)
    raise TypeError(
        f"{name} must be a PartitionSpec such as P(None, 'tensor') or a NamedSharding, "
        f"not {layout!r}."
    )


def spec_in(layout: Layout) -> P:
    """A layout without its mesh."""
    return layout.spec if isinstance(layout, NamedSharding) else layout


def layout_of(array: object) -> NamedSharding | None:
    """Where an array lies, if that is known and on a mesh."""
    layout = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return layout if isinstance(layout, NamedSharding) else None


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, written layouts are only recorded: a plan or `create` chooses the mesh."""
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def in_effect(layout: Layout | None) -> NamedSharding | None:
    """A written layout on its own mesh or that of `jax.set_mesh`, if it is to be applied now."""
    ambient = jax.sharding.get_abstract_mesh()
    if layout is None or _deferred.get() or ambient.manual_axes:
        return None
    if isinstance(layout, NamedSharding):
        return layout
    if ambient.empty:
        return None
    try:
        return NamedSharding(jax.sharding.get_mesh(), layout)
    except ValueError:  # Under jit, only the mesh's shape is known.
        return NamedSharding(ambient, layout)


def lay_out(array: Array, layout: NamedSharding, path: str) -> jax.Array:
    """An array, traced or not, in a layout. One that is there already is not copied."""
    check_fit(layout.spec, array.shape, layout.mesh.shape, path)
    if isinstance(array, jax.core.Tracer) or _tracing():
        if layout.mesh.explicit_axes:
            return cast("jax.Array", jax.sharding.reshard(array, layout))
        return cast("jax.Array", jax.lax.with_sharding_constraint(array, layout))
    if isinstance(array, jax.Array) and array.sharding == layout:
        return array
    return place(array, layout)


def _tracing() -> bool:
    return isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)
