"""The variables or the optimizer state, stored on the stages between steps."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.parallel.pipeline.pieces import Part
from meshwright.parallel.pipeline.staging import Held
from meshwright.runtime.stages import Stages
from meshwright.sharding.layouts import axes_of, spec_of
from meshwright.sharding.placement import local_copy


@dataclasses.dataclass(frozen=True)
class Portion:
    """One of the "variables" or "slots", or the piece of it that begins at `start` along `dim`."""

    kind: str
    path: str
    dim: int = 0
    start: int = 0


class Holdings(Mapping[str, jax.Array]):
    """The variables, or the optimizer state, in parts. By path it gives each as one array."""

    def __init__(self, held: Mapping[str, Held], specs: Mapping[str, P], stages: Stages) -> None:
        self.held, self.specs, self._stages = held, specs, stages
        self.parts: dict[Part, Any] = {}
        self._copies: dict[Part, dict[int, Any]] = {}

    @functools.cached_property
    def homes(self) -> dict[Part, int]:
        return {p: s for x in self.held.values() for p, s in zip(x.parts, x.stages, strict=True)}

    def of(self, paths: Iterable[str]) -> list[Part]:
        return [part for path in paths for part in self.held[path].parts]

    def target(self, part: Part) -> tuple[int, P]:
        """The stage and the layout in which a part is kept."""
        return self.homes[part], self.specs[part.path]

    def on(self, parts: Sequence[Part], stage: int) -> list[Any]:
        """Parts on a stage. Those kept elsewhere are sent, once until they next change."""
        away = [p for p in parts if self.homes[p] != stage and stage not in self._copies.get(p, ())]
        for part, copy in zip(away, self._stages.move(self.read(away), stage), strict=True):
            self._copies.setdefault(part, {})[stage] = copy
        return [self.parts[p] if self.homes[p] == stage else self._copies[p][stage] for p in parts]

    def read(self, parts: Sequence[Part]) -> list[jax.Array]:
        return [self.parts[part] for part in parts]

    def write(self, parts: Sequence[Part], arrays: Sequence[Any]) -> None:
        for part, array in zip(parts, arrays, strict=True):
            self.parts[part] = array
            self._copies.pop(part, None)

    def copy(self, path: str) -> jax.Array:
        """The whole array on this process. Every process must call this."""
        held = self.held[path]
        parts = [local_copy(self._stages.everywhere(self.parts[part])) for part in held.parts]
        return jnp.concatenate(parts, held.spans.dim) if held.spans else parts[0]

    def __getitem__(self, path: str) -> jax.Array:
        """A stack that is cut unevenly has no layout in JAX, so it comes as a copy."""
        held = self.held[path]
        arrays = self.read(held.parts)
        if held.spans is None:
            return arrays[0]
        if len(set(held.shapes)) > 1 or len(set(held.stages)) < len(held.stages):
            return self.copy(path)
        meshes = [self._stages.meshes[stage] for stage in held.stages]
        mesh = Mesh(np.stack([m.devices for m in meshes]), ("stage", *meshes[0].axis_names))
        dim, shape = held.spans.dim, list(held.shapes[0])
        split = axes_of(self.specs[path], len(shape))
        shape[dim], split[dim] = held.spans.bounds[-1], ("stage", *split[dim])
        shards = [shard.data for array in arrays for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            tuple(shape), NamedSharding(mesh, spec_of(split)), shards, dtype=arrays[0].dtype
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)
