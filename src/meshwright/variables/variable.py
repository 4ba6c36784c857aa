"""NNX variables that keep their layout when they are assigned."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from meshwright.errors import Error
from meshwright.frontends.base import is_array, is_inexact
from meshwright.frontends.nnx import write_layout, written_layout
from meshwright.sharding.arrays import Operand, as_value, check_alike, pack, unpack
from meshwright.sharding.meshes import mesh
from meshwright.sharding.placement import Array, replicated, to_host
from meshwright.sharding.written import Layout, as_layout, in_effect, lay_out, layout_of


class Variable(nnx.Variable[Any]):
    """An NNX variable that stays in its layout through every assignment.

    Without `layout` it keeps the one that `value` has. A trainable variable is an `nnx.Param`;
    by default, floating-point ones are.

    >>> v = Variable(np.zeros(2, "float32"), name="v")
    >>> v.assign_add(np.ones(2)).numpy().tolist(), v.trainable
    ([1.0, 1.0], True)
    """

    def __new__(cls, *args: Any, trainable: bool | None = None, **kwargs: Any) -> Any:
        if args or kwargs:  # Copying and unpickling pass nothing, and keep the class.
            value = args[0] if args else kwargs.get("value", kwargs.get("replicas"))
            if trainable is None:
                trainable = any(map(_is_float, jax.tree.leaves(value)))
            if trainable:
                return super().__new__(_TRAINABLE.get(cls, cls))
        return super().__new__(cls)

    def __init__(
        self,
        value: Operand,
        layout: Layout | None = None,
        *,
        name: str | None = None,
        trainable: bool | None = None,
    ) -> None:
        array = _as_array(value)
        target = layout_of(array) if layout is None else as_layout(layout)
        placed = in_effect(target)
        super().__init__(
            lay_out(array, placed, name or "the variable") if placed else jnp.asarray(array),
            name=name,
        )
        if target is not None:
            write_layout(self, placed or target)

    @property
    def name(self) -> str | None:
        """The name that it was given."""
        name: str | None = self.get_metadata("name")
        return name

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self.read_value().dtype

    @property
    def trainable(self) -> bool:
        """Whether it is an `nnx.Param`."""
        return isinstance(self, nnx.Param)

    @property
    def layout(self) -> Layout | None:
        """The layout that assignments keep."""
        value = self.get_raw_value()
        written: Layout | None = written_layout(self, np.ndim(value))
        return layout_of(value) if written is None else written

    def read_value(self) -> jax.Array:
        """The value, as one global array."""
        value: jax.Array = self.get_value()
        return value

    def numpy(self) -> np.ndarray:
        """A copy on the host. If the variable is split over processes, all must call this."""
        return to_host(self.read_value()).copy()

    def assign(self, value: Operand) -> "Variable":
        """Replace the value with one of the same shape, and return the variable."""
        self.set_raw_value(self._checked(value, broadcast=False))
        return self

    def assign_add(self, delta: Operand) -> "Variable":
        """Add to the value, and return the variable."""
        return self.assign(self.read_value() + self._checked(delta, broadcast=True))

    def assign_sub(self, delta: Operand) -> "Variable":
        """Subtract from the value, and return the variable."""
        return self.assign(self.read_value() - self._checked(delta, broadcast=True))

    def set_value(self, value: Operand, **index: Any) -> None:
        """NNX's own way to assign, behind `variable[...] = value`. It keeps the layout too."""
        layout = self._placement()
        super().set_value(value, **index)
        if layout:
            self.set_raw_value(lay_out(self.get_raw_value(), layout, self._label()))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __lt__(self, other: ArrayLike) -> jax.Array:
        return jnp.less(self.read_value(), other)

    def __le__(self, other: ArrayLike) -> jax.Array:
        return jnp.less_equal(self.read_value(), other)

    def __gt__(self, other: ArrayLike) -> jax.Array:
        return jnp.greater(self.read_value(), other)

    def __ge__(self, other: ArrayLike) -> jax.Array:
        return jnp.greater_equal(self.read_value(), other)

    def __ne__(self, other: Any) -> Any:
        return self.read_value() != as_value(other)

    def __deepcopy__(self, memo: Any) -> Any:
        # NNX would pass this on to the array, and so return a bare array.
        return self.copy(jnp.copy(self.get_raw_value()))

    def _moved(self, array: jax.Array, layout: NamedSharding) -> "Variable":
        moved = cast("Variable", self.copy())
        moved.set_raw_value(array)
        write_layout(moved, layout)
        return moved

    def _placement(self) -> NamedSharding | None:
        return in_effect(self.layout) or layout_of(self.get_raw_value())

    def _label(self) -> str:
        return self.name or "the variable"

    def _checked(self, value: Operand, broadcast: bool) -> jax.Array:
        array = _as_array(value)
        tail = zip(array.shape[::-1], self.shape[::-1], strict=False)
        stretches = array.ndim <= len(self.shape) and all(n in (1, size) for n, size in tail)
        if array.shape != self.shape and not (broadcast and stretches):
            raise Error(
                f"Cannot assign a value of shape {array.shape} to '{self._label()}', whose shape "
                f"is {self.shape}. Reshape the value."
            )
        if is_inexact(array) and not is_inexact(self):
            raise Error(
                f"Cannot assign {array.dtype} values to '{self._label()}', which holds "
                f"{self.dtype}. Round and cast them first."
            )
        array = array if array.dtype == self.dtype else array.astype(self.dtype)
        layout = self._placement() if array.shape == self.shape else None
        return lay_out(array, layout, self._label()) if layout else jnp.asarray(array)


class ReplicatedVariable(Variable):
    """Equal arrays on several devices, as one variable whose replicas stay identical.

    Replicas that each lie on a device of their own stay there; otherwise they go to the first
    devices of this process.
    """

    def __init__(
        self, replicas: Sequence[Array], name: str | None = None, *, trainable: bool | None = None
    ) -> None:
        if (
            not isinstance(replicas, list | tuple)
            or not replicas
            or not all(map(is_array, replicas))
        ):
            raise TypeError(f"replicas must be a list of one or more arrays, not {replicas!r}.")
        check_alike(replicas, "replicas")
        layout = replicated(mesh(_devices(replicas), batch=-1))
        if any(isinstance(replica, jax.core.Tracer) for replica in replicas):
            value = replicas[0]
        else:
            value = _joined(replicas, layout)
        super().__init__(value, layout, name=name)

    @property
    def variables(self) -> list[jax.Array]:
        """The replica on each of this process's devices."""
        layout = self.layout
        assert isinstance(layout, NamedSharding)
        value = self.read_value()
        if placed := in_effect(layout):
            value = lay_out(value, placed, self._label())
        return [value] * layout.mesh.size if isinstance(value, jax.core.Tracer) else unpack(value)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.variables)

    def _moved(self, array: jax.Array, layout: NamedSharding) -> "Variable":
        if not layout.is_fully_replicated:
            raise Error(
                f"'{self._label()}' is a ReplicatedVariable, which cannot be split. "
                "Move it with the spec P(), or make a Variable of its value."
            )
        return super()._moved(array, layout)


class TrainableVariable(Variable, nnx.Param[Any]):
    """What `Variable` makes when it is trainable."""


class TrainableReplicatedVariable(ReplicatedVariable, nnx.Param[Any]):
    """What `ReplicatedVariable` makes when it is trainable."""


_TRAINABLE: dict[type, Any] = {
    Variable: TrainableVariable,
    ReplicatedVariable: TrainableReplicatedVariable,
}


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_array(leaf) and is_inexact(leaf))


def _as_array(value: Operand) -> Array:
    value = as_value(value)
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not is_array(array):
        raise TypeError(f"A variable holds a numeric array, not {value!r}.")
    return array


def _joined(replicas: Sequence[Array], layout: NamedSharding) -> jax.Array:
    try:
        with jax.ensure_compile_time_eval():
            return pack(replicas, layout)
    except Error as error:  # Their number, shapes and types are known to be right.
        raise Error("The replicas' values differ. Pass equal arrays.") from error


def _devices(replicas: Sequence[Array]) -> list[Any]:
    placed = [
        r for r in replicas if isinstance(r, jax.Array) and not isinstance(r, jax.core.Tracer)
    ]
    own = [device for replica in placed for device in replica.devices()]
    if len(set(own)) == len(own) == len(placed) == len(replicas):
        return own
    if len(replicas) > jax.local_device_count():
        raise Error(
            f"There are {len(replicas)} replicas and {jax.local_device_count()} devices in this "
            "process. Pass at most one replica for each device."
        )
    return list(jax.local_devices()[: len(replicas)])
