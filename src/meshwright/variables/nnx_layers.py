"""How `with_layouts` finds the variables of an NNX module."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from meshwright.frontends.nnx import write_layout
from meshwright.sharding.written import Layout, in_effect, lay_out
from meshwright.variables.layers import lacking
from meshwright.variables.subclasses import assigned, stems

_ROLE = "layout_role"


def variable_names(cls: Any) -> list[str]:
    """The variables that instances of `cls` can be seen to have."""
    kinds = {kind.__name__ for kind in _family(nnx.Variable)}
    found = assigned(cls.__mro__, ["__init__", "__post_init__"], kinds)
    initialized = [name for name in stems(cls, "_init(?:ializer)?") if name != "carry"]
    return [*stems(cls, "_metadata"), *initialized, *found]


def members(cls: Any) -> dict[str, Any]:
    """What the subclass needs besides its constructor."""
    return {}


def construct(
    cls: Any, layer: Any, layouts: Mapping[str, Layout], args: Any, kwargs: dict[str, Any]
) -> None:
    """Run the constructor of `cls`, and write the layouts on the variables that it makes."""
    # Flax's attention and recurrent cells hand `kernel_metadata` and the like to the variables of
    # their inner layers, so a mark in it shows which those are.
    if layouts:
        positional = list(inspect.signature(cls.__init__).parameters)[1 : 1 + len(args)]
        for name in stems(cls, "_metadata"):
            key = f"{name}_metadata"
            if hasattr(layer, f"{name}_layout") and key not in positional and _is_flax(cls, key):
                kwargs[key] = {**(kwargs.get(key) or {}), _ROLE: name}
    cls.__init__(layer, *args, **kwargs)
    if not layouts:
        return
    named = _named_variables(layer)
    for name, layout in layouts.items():
        if name not in named:
            raise lacking(layer, name, list(named))
        for path, variable in named[name]:
            write_layout(variable, layout)
            if placed := in_effect(layout):
                variable.set_raw_value(lay_out(variable.get_raw_value(), placed, path))


def _named_variables(layer: Any) -> dict[str, list[tuple[str, Any]]]:
    """The variables that each name stands for: by its mark, or else by its path with `_`."""
    by_role: dict[str, list[tuple[str, Any]]] = {}
    by_path = {}
    for keys, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Variable) and node.get_raw_value() is not None:
            entry = ("/".join(map(str, keys)), node)
            by_path["_".join(map(str, keys)).lstrip("_")] = [entry]
            if node.has_metadata(_ROLE):
                by_role.setdefault(node.get_metadata(_ROLE), []).append(entry)
                node.del_metadata(_ROLE)
    return by_path | by_role


def _is_flax(cls: Any, parameter: str) -> bool:
    """Whether it is one of Flax's own constructors that takes this parameter."""
    return any(
        base.__module__.startswith("flax.")
        and parameter in inspect.signature(base.__init__).parameters
        for base in cls.__mro__
    )


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
