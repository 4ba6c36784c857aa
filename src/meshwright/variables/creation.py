"""Creating a model and its optimizer state sharded on a mesh, for a loop of your own."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error, whole_number
from meshwright.frontends.base import path_of
from meshwright.sharding.layouts import LayoutMap, check_fit, resolve
from meshwright.sharding.placement import Array, replicated
from meshwright.sharding.written import Layout, layout_of, spec_in
from meshwright.variables.abstract_model import check_init, trace_init
from meshwright.variables.slots import find_slots, slot_spec


def create(
    init: Callable[..., Any],
    mesh: Mesh,
    layouts: Mapping[str, Layout] | None = None,
    *,
    seed: int = 0,
) -> Any:
    """The model that `init` builds, with each variable born in its layout on `mesh`.

    A rule in `layouts` wins over a layout written on the layer; other variables are replicated.
    `init` and `seed` are as in `Task`.

    >>> import jax.numpy as jnp, meshwright as mw
    >>> model = create(lambda: {"w": jnp.ones((4, 8))}, mw.mesh(2), {"w": P("data")})
    >>> model["w"].addressable_shards[0].data.shape
    (2, 8)
    """
    check_init(init)
    check_mesh(mesh)
    if isinstance(layouts, dict):
        layouts = {rule: spec_in(layout) for rule, layout in layouts.items()}
    rules = LayoutMap(cast("Mapping[str, P] | None", layouts))
    abstract_model = trace_init(init, whole_number("seed", seed, None), mesh_axes=mesh.axis_names)
    shapes = {path: array.shape for path, array in abstract_model.shapes.items()}
    specs = {
        **dict.fromkeys(shapes, P()),
        **abstract_model.layouts,
        **resolve(rules, shapes, mesh.shape),
    }
    for path, spec in specs.items():
        check_fit(spec, shapes[path], mesh.shape, path)
    arrays = abstract_model.create(
        {path: NamedSharding(mesh, spec) for path, spec in specs.items()}
    )
    model = abstract_model.frame.build(arrays)
    if "flax.nnx" in sys.modules:
        from meshwright.frontends.nnx import rewrite_layouts

        rewrite_layouts(model)
    return model


def init_optimizer(optimizer: Any, params: Any) -> Any:
    """`optimizer.init(params)`, with each array born in the layout of its variable.

    Counters, rates and arrays of another shape are replicated on the variables' mesh.
    """
    if not callable(getattr(optimizer, "init", None)):
        raise TypeError(
            "optimizer must be an Optax transformation such as optax.adamw(3e-4), "
            f"not {type(optimizer).__name__}."
        )
    meshes: list[Any] = [
        layout.mesh for leaf in jax.tree.leaves(params) if (layout := layout_of(leaf))
    ]
    if not meshes:
        return optimizer.init(params)
    state = jax.eval_shape(optimizer.init, params)
    layouts = jax.tree.unflatten(jax.tree.structure(state), state_layouts(state, params, meshes[0]))
    return jax.jit(optimizer.init, out_shardings=layouts)(params)


def state_layouts(state: Any, params: Any, mesh: Mesh) -> list[NamedSharding]:
    """The layout of each leaf of an optimizer's state, given where `params` lie."""
    flat, structure = jax.tree.flatten_with_path(params)
    leaves = {path_of(keys): leaf for keys, leaf in flat}
    shapes = {path: np.shape(leaf) for path, leaf in leaves.items()}
    layouts = {path: layout_on(mesh, leaf, path) for path, leaf in leaves.items()}
    specs = {path: layout.spec for path, layout in layouts.items()}
    return [
        NamedSharding(layouts[s.owner].mesh if s.owner else mesh, slot_spec(s, shapes, specs))
        for s in find_slots(state, jax.tree.unflatten(structure, list(leaves)), shapes)
    ]


def layout_on(mesh: Mesh, array: Array, path: str) -> NamedSharding:
    """The layout of a variable that an optimizer on `mesh` is to update."""
    layout = layout_of(array) or replicated(mesh)
    if list(layout.mesh.devices.flat) != list(mesh.devices.flat):
        raise Error(
            f"'{path}' lies on the devices {layout.mesh.device_ids.ravel().tolist()}, and the "
            f"optimizer's mesh has {mesh.device_ids.ravel().tolist()}.\nOne update runs on one "
            "mesh: move the variable with mw.sharding.relayout."
        )
    return layout


def check_mesh(mesh: object) -> None:
    """Raise unless `mesh` is one."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, such as from mw.mesh, not {mesh!r}.")
