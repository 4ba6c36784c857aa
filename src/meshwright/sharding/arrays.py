"""Packing per-device shards into a global array, unpacking them, and resharding."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from meshwright.errors import Error
from meshwright.sharding.layouts import axes_of, check_fit, describe
from meshwright.sharding.meshes import mesh
from meshwright.sharding.placement import Array, Shaped, is_key, place, replicated, to_host
from meshwright.sharding.written import Layout, as_layout, in_effect, lay_out, layout_of

_ARRAYS = jax.Array | np.ndarray | np.generic


class HoldsArray(Protocol):
    """A variable of any framework."""

    def __jax_array__(self) -> jax.Array: ...


Operand = ArrayLike | HoldsArray | Sequence["Operand"]
"""What the user may pass for an array."""


def pack(parts: Sequence[Operand], layout: Layout) -> jax.Array:
    """Join one part for each device, in the order of `mesh.devices.flat`, into a global array.

    In a job of several processes, each may pass the parts of its own devices alone.

    >>> pack([np.array([1, 2]), np.array([3, 4])], NamedSharding(mesh(2), P("data"))).tolist()
    [1, 2, 3, 4]
    """
    if not isinstance(parts, list | tuple):
        raise TypeError(f"parts must be a list of arrays, not {type(parts).__name__}.")
    layout = _on_a_mesh(layout)
    everyone = list(layout.mesh.devices.flat)
    local = [device for device in everyone if device in layout.addressable_devices]
    if len(parts) not in (len(everyone), len(local)):
        own = f" ({len(local)} of them in this process)" * (local != everyone)
        raise Error(
            f"pack got {len(parts)} parts for a mesh of {len(everyone)} devices{own}. "
            "Pass one part for each device, replicas included."
        )
    arrays = [_numeric(as_value(part)) for part in parts]
    check_alike(arrays, "parts")
    if is_key(arrays[0]):
        data = pack([jax.random.key_data(keys) for keys in arrays], layout)
        keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(arrays[0]))
        return keys
    split = axes_of(layout.spec, arrays[0].ndim)
    counts = [math.prod(layout.mesh.shape[name] for name in entry) for entry in split]
    shape = tuple(size * count for size, count in zip(arrays[0].shape, counts, strict=False))
    check_fit(layout.spec, shape, layout.mesh.shape, "the packed array")
    held = dict(zip(everyone if len(parts) == len(everyone) else local, arrays, strict=True))
    _check_replicas({device: np.asarray(part) for device, part in held.items()}, layout, shape)
    shards = [place(held[device], replicated(mesh([device]))) for device in local]
    return jax.make_array_from_single_device_arrays(shape, layout, shards)


def unpack(array: Operand) -> list[jax.Array]:
    """The part that each of this process's devices holds, in the order that `pack` takes."""
    array = as_value(array)
    if not isinstance(array, jax.Array):
        raise TypeError(f"unpack takes a JAX array, not {type(array).__name__}.")
    if isinstance(array, jax.core.Tracer):
        raise Error("unpack cannot see the parts of a traced array. Call it outside jit.")
    parts = {shard.device: shard.data for shard in array.addressable_shards}
    order = array.sharding.mesh.devices.flat if isinstance(array.sharding, NamedSharding) else parts
    return [parts[device] for device in order if device in parts]


def relayout(tree: Any, layout: Any) -> Any:
    """The arrays of `tree` in another layout, which may be on another mesh.

    `layout` is one layout, or a tree of them that is a prefix of `tree`. A bare `PartitionSpec`
    keeps an array on its mesh. Under `jit` this constrains the layout, on the same devices.
    """

    def move(outer: Any, target: Any, subtree: Any) -> Any:
        def leaf(inner: Any, node: Any) -> Any:
            if not isinstance(array := as_value(node), _ARRAYS):
                return node
            path = jax.tree_util.keystr((*outer, *inner), simple=True, separator="/")
            placed = _on_a_mesh(target, array)
            moved = lay_out(cast("Array", array), placed, path or "the array")
            return node._moved(moved, placed) if _records_layout(node) else moved

        return jax.tree.map_with_path(leaf, subtree, is_leaf=_records_layout)

    if layout is None:
        as_layout(layout)
    if isinstance(tree, int | float) or is_list_of_numbers(tree):
        tree = np.asarray(tree)
    elif jax.tree_util.all_leaves([tree]) and not isinstance(as_value(tree), _ARRAYS):
        raise TypeError(
            f"relayout takes an array or a pytree of arrays, not {type(tree).__name__}. "
            "Put a Keras model on a mesh with mw.variables.create(lambda: model, mesh, layouts)."
        )
    return jax.tree.map_with_path(move, layout, tree)


def call_with_layout(
    fn: Callable[..., Any], layout: Layout | None, /, *args: Any, **kwargs: Any
) -> Any:
    """`fn(*args, **kwargs)`, computed so that each device makes only its part of the result.

    With a layout of `None` this just calls `fn`. Arguments that are not arrays, such as shapes,
    stay plain Python values.
    """
    if layout is None:
        return fn(*args, **kwargs)
    target = _on_a_mesh(layout)
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    names = [name for name, value in given.items() if isinstance(value, jax.Array)]

    def compute(arrays: list[jax.Array]) -> Any:
        values = given | dict(zip(names, arrays, strict=True))
        result = fn(*(values[i] for i in range(len(args))), **{key: values[key] for key in kwargs})
        for leaf in jax.tree.leaves(result):
            check_fit(target.spec, np.shape(leaf), target.mesh.shape, "the result")
        return result

    def reachable(array: jax.Array) -> jax.Array:
        if isinstance(array, jax.core.Tracer) or array.sharding.device_set == target.device_set:
            return array
        return lay_out(array, target.update(spec=P()), "an argument")

    return jax.jit(compute, out_shardings=target)([reachable(given[name]) for name in names])


def check_alike(arrays: Sequence[Shaped], what: str) -> None:
    """Raise unless the arrays have one shape and one dtype."""
    for attribute in ("shape", "dtype"):
        found = [str(getattr(array, attribute)) for array in arrays]
        if len(set(found)) > 1:
            raise Error(
                f"The {what} must all have the same {attribute}, and their {attribute}s are "
                f"{', '.join(found)}. Make them agree."
            )


def as_value(thing: Any) -> Any:
    """The array that a variable stands for. Anything else is returned as it is."""
    convert = getattr(thing, "__jax_array__", None)
    return thing if convert is None else convert()


def is_list_of_numbers(node: Any) -> bool:
    """Whether a node is a list, perhaps of lists, that stands for an array."""
    numbers = jax.tree.leaves(node, lambda x: not isinstance(x, list))
    return (
        isinstance(node, list) and bool(node) and all(isinstance(x, int | float) for x in numbers)
    )


def _records_layout(node: Any) -> bool:
    """Such a node would keep a stale record. `_moved(array, layout)` gives its successor."""
    return hasattr(type(node), "_moved")


def _on_a_mesh(layout: object, array: Any = None) -> NamedSharding:
    written = as_layout(layout)
    if isinstance(written, NamedSharding):
        return written
    if current := layout_of(array):
        check_fit(written, array.shape, current.mesh.shape, "the array")
        return current.update(spec=written)
    if (found := in_effect(written)) is None:
        raise Error(
            f"The layout {describe(written)} names no mesh. Pass NamedSharding(mesh, spec), "
            "or call this under jax.set_mesh(mesh)."
        )
    return found


def _numeric(part: ArrayLike) -> Array:
    if isinstance(part, jax.core.Tracer):
        raise Error("pack cannot join traced arrays. Call it outside jit.")
    array = part if isinstance(part, jax.Array) else np.asarray(part)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm":
        raise TypeError(f"Each part must be a numeric array, not {part!r}.")
    return array


def _check_replicas(
    held: dict[Any, np.ndarray], layout: NamedSharding, shape: tuple[int, ...]
) -> None:
    devices = list(layout.mesh.devices.flat)
    if len(held) < len(devices):  # Other processes hold the rest, so compare checksums.
        each = NamedSharding(layout.mesh, P(layout.mesh.axis_names))
        sums = [zlib.crc32(held[d].tobytes()) if d in held else 0 for d in devices]
        held = dict(zip(devices, to_host(place(np.array(sums, np.uint32), each)), strict=True))
    first: dict[str, int] = {}
    regions = layout.devices_indices_map(shape)
    for i, device in enumerate(devices):
        other = first.setdefault(str(regions[device]), i)
        a, b = held[devices[other]], held[device]
        if other != i and not ((a == b) | ((a != a) & (b != b))).all():
            raise Error(
                f"Parts {other} and {i} differ, but under the layout {describe(layout.spec)} they "
                "are replicas of each other. Pass equal parts, or a layout that splits there."
            )
