"""cuDNN's FlashAttention, through `jax.nn.dot_product_attention`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.hardware.targets import AMPERE, HOPPER
from meshwright.ir.remat import ATTENDED
from meshwright.kernels.call import Call, padded

DTYPES = (jnp.bfloat16, jnp.float16)
_STAND_IN = "cudnn_attention_stand_in"


@dataclasses.dataclass(frozen=True)
class Cudnn:
    compute_capability: int
    name = "cuDNN"

    def refusal(self, call: Call) -> str | None:
        # JAX lets later cards have 256 too, but before 9.23 cuDNN's backward pass does not.
        widest = 256 if self.compute_capability == HOPPER else 128
        reasons = {
            "it needs an Ampere GPU or a later one": self.compute_capability < AMPERE,
            "it takes only 16 bits": call.dtype not in DTYPES,
            "it has no soft cap": call.cap is not None,
            f"it takes heads of at most {widest}": max(call.size, call.value_size) > widest,
            "it takes no single query or key": min(call.queries, call.keys) < 2,
            "it would hold a mask of more than 2 GiB for each row": (
                self.holds_mask(call) and 2 * call.queries * call.keys > 2**31
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def holds_mask(self, call: Call) -> bool:
        left, right = call.limits
        # Its causal mask starts at the top left, and its window only narrows that.
        native = right in (None, 0) if left is None else right == 0 and call.queries <= call.keys
        return call.masked or not native

    def attend(
        self, call: Call, query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        left, right = call.limits
        causal, fits = right is not None and right <= 0, call.queries <= call.keys
        if mask is None and self.holds_mask(call):
            mask = _band(call)[None, None]
        settings: dict[str, Any] = {"scale": call.scale, "is_causal": causal}

        # Zeros bring the heads to one size that it takes, and the lengths to even ones.
        size = max(call.size, call.value_size)
        size = 256 if size > 128 else size + -size % 8
        arrays = [padded(padded(x, 3, size), 1, 2) for x in (query, key, value)]
        if mask is not None:
            mask = padded(padded(mask, 2, 2, True), 3, 2, False)
        elif left is not None:
            settings["local_window_size"] = (left, 0)
        elif call.keys % 2 and not (causal and fits):
            settings["key_value_seq_lengths"] = jnp.full(len(key), call.keys, jnp.int32)
        return _kernel(arrays, mask, settings)[:, : call.queries, :, : call.value_size]


def _band(call: Call) -> jax.Array:
    left, right = call.limits
    ahead = jnp.arange(call.keys) - jnp.arange(call.queries)[:, None]
    near = ahead >= (-call.queries if left is None else -left)
    return near & (ahead <= (call.keys if right is None else right))


def _kernel(
    arrays: Sequence[jax.Array], mask: jax.Array | None, settings: Mapping[str, Any]
) -> jax.Array:
    """JAX's call, or one as costly where the GPU is not at hand and so JAX refuses it."""
    query, key, value = arrays
    if not (widest := _widest_here()):
        return _stand_in(query, key, value, mask)
    if query.shape[3] > widest:
        # For the compiler alone: twice the heads at half the size have the same bytes and FLOPs.
        halves = [x.reshape(*x.shape[:2], -1, widest) for x in arrays]
        if mask is not None and mask.shape[1] > 1:
            mask = jnp.repeat(mask, 2, axis=1)
        return _kernel(halves, mask, settings).reshape(query.shape)
    return jnp.asarray(_attend(query, key, value, mask=mask, **settings))


def _attend(*arrays: Any, **settings: Any) -> Any:
    return jax.nn.dot_product_attention(*arrays, implementation="cudnn", **settings)


def _widest_here() -> int:
    """The widest head for which JAX traces the call on this machine: 0 with no CUDA plugin."""
    for size in (256, 128):
        x = jax.ShapeDtypeStruct((1, 2, 1, size), jnp.bfloat16)
        try:
            jax.eval_shape(functools.partial(_attend), x, x, x)  # A new function is traced anew.
        except RuntimeError:
            continue
        return size
    return 0


def _stand_in_forward(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, Any]:
    rows, queries, heads, _ = query.shape
    operands = [query, key, value, *([] if mask is None else [mask.astype(query.dtype)])]
    results = (_like(query), jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32))
    output, log_sum_exp = checkpoint_name(jax.ffi.ffi_call(_STAND_IN, results)(*operands), ATTENDED)
    return output, (*operands, output, log_sum_exp)


def _stand_in_backward(residuals: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    results = [_like(x) for x in residuals[:3]]
    return (*jax.ffi.ffi_call(f"{_STAND_IN}_backward", results)(*residuals, cotangent), None)


@jax.custom_vjp
def _stand_in(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """A call with cuDNN's operands, results and residuals, to plan with. Nothing compiles it."""
    return _stand_in_forward(query, key, value, mask)[0]


_stand_in.defvjp(_stand_in_forward, _stand_in_backward)


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
