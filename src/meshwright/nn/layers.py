"""Basic NNX layers. Those that Flax has keep its signature, and add `<variable>_layout=`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.errors import Error
from meshwright.ir.trace import bind, trace
from meshwright.nn.symbolic import checked_size, with_symbolic_sizes
from meshwright.variables import with_layouts


@with_layouts
@with_symbolic_sizes
class Linear(nnx.Linear):
    """`nnx.Linear`, with `kernel_layout` and `bias_layout`."""


@with_layouts
@with_symbolic_sizes
class Conv(nnx.Conv):
    """`nnx.Conv`, with `kernel_layout` and `bias_layout`."""

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        symbolic = any(map(jax.export.is_symbolic_dim, self.kernel_size))
        if not symbolic or self.padding != "SAME" or self.input_dilation not in (1, None):
            return super().__call__(inputs, *args, **kwargs)
        plain = copy.copy(self)
        plain.conv_general_dilated = functools.partial(_pad_same, self.conv_general_dilated)
        return nnx.Conv.__call__(plain, inputs, *args, **kwargs)


def _pad_same(
    convolve: Callable[..., jax.Array], x: Any, kernel: Any, strides: Any, same: str, **options: Any
) -> Any:
    """Convolve to the shape that "SAME" gives, with padding that may be negative.

    JAX keeps it from being so with a maximum, and takes minutes to reason about two of those.
    """
    axes = zip(x.shape[1:-1], kernel.shape[:-2], strides, options["rhs_dilation"], strict=True)
    totals = [(n - 1) // step * step + (taps - 1) * gap + 1 - n for n, taps, step, gap in axes]
    padding = tuple((n // 2, n - n // 2) for n in totals)
    # Only the primitive itself takes symbolic padding.
    *_, op = trace(lambda *xs: [convolve(*xs, strides, "VALID", **options)], [x, kernel]).ops
    return bind(op.primitive, {**op.params, "padding": padding}, [x, kernel])[0]


@with_layouts
@with_symbolic_sizes
class Embed(nnx.Embed):
    """`nnx.Embed`, with `embedding_layout`."""


@with_layouts
@with_symbolic_sizes
class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm`, with `scale_layout` and `bias_layout`."""


@with_layouts
@with_symbolic_sizes
class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm`, with `scale_layout`, `bias_layout`, `mean_layout` and `var_layout`."""


@with_layouts
@with_symbolic_sizes
class Bias(nnx.Module):
    """Adds a learned vector to the last axis."""

    def __init__(
        self,
        features: int,
        *,
        param_dtype: Any = jnp.float32,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = checked_size("features", features)
        self.bias = nnx.Param(bias_init(rngs.params(), (self.features,), param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[-1:] != (self.features,):
            raise Error(
                f"Bias has {self.features} features, and its input has the shape {x.shape}. "
                "Make the last axis that size."
            )
        return x + jnp.expand_dims(self.bias[...], range(x.ndim - 1))


class GLU(nnx.Module):
    """Splits the last axis into `a` and `b`, and gives `a * sigmoid(b)` (Dauphin et al., 2017).

    With `tanh=True` it gives `tanh(a) * sigmoid(b)`.
    """

    def __init__(self, *, tanh: bool = False) -> None:
        self.tanh = tanh

    def __call__(self, x: jax.Array) -> jax.Array:
        if (size := x.shape[-1]) % 2 != 0:
            symbolic = jax.export.is_symbolic_dim(size)
            fix = f'Write it as "2*{size}"' if symbolic else "Make it even"
            raise Error(f"GLU halves the last axis, which has the size {size}. {fix}.")
        values, gates = jnp.split(x, 2, axis=-1)
        return (jnp.tanh(values) if self.tanh else values) * jax.nn.sigmoid(gates)


class Squeeze(nnx.Module):
    """Removes axes of size 1: those given, or else all."""

    def __init__(self, axis: int | Sequence[int] | None = None) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.squeeze(x, self.axis)


class ExpandDims(nnx.Module):
    """Inserts axes of size 1 at these positions of the result."""

    def __init__(self, axis: int | Sequence[int]) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.expand_dims(x, self.axis)
