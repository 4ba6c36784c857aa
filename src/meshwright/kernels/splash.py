"""Splash, the FlashAttention for TPUs that JAX has in Pallas. Elsewhere Pallas interprets it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from meshwright.ir.remat import ATTENDED
from meshwright.kernels.call import Call, padded

# A block is a multiple of a TPU's lanes, and divides the length.
_LANES, _BLOCKS = 128, (512, 256, 128)


@dataclasses.dataclass(frozen=True)
class Splash:
    name = "Splash"

    def refusal(self, call: Call) -> str | None:
        reasons = {
            "it takes only bfloat16 and float32": call.dtype not in (jnp.bfloat16, jnp.float32),
            "it would hold the whole mask": call.masked,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def holds_mask(self, call: Call) -> bool:
        return False

    def attend(
        self, call: Call, query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        assert mask is None
        query = (query.astype(jnp.float32) * call.scale).astype(query.dtype)
        arrays = [padded(x, 1, _LANES).swapaxes(1, 2) for x in (query, key, value)]
        real, interpreted = (functools.partial(_kernel, call, mode) for mode in (False, True))
        if jax.default_backend() == "tpu":
            output = real(*arrays)
        else:
            output = jax.lax.platform_dependent(*arrays, tpu=real, default=interpreted)
        return output.swapaxes(1, 2)[:, : call.queries]


def _kernel(
    call: Call, interpret: bool, query: jax.Array, key: jax.Array, value: jax.Array
) -> jax.Array:
    """Attend over arrays of `[rows, heads, tokens, size]`."""
    # Pallas is slow to import.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = queries, keys = query.shape[2], key.shape[2]
    down, across = (next(block for block in _BLOCKS if n % block == 0) for n in shape)
    banded = call.limits != (None, None)
    band = splash.LocalMask(shape, call.limits, 0) if banded else splash.FullMask(shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band]),
        block_sizes=splash.BlockSizes(
            block_q=down,
            block_kv=across,
            block_q_dkv=down,
            block_kv_dkv=across,
            block_q_dq=down,
            block_kv_dq=across,
        ),
        attn_logits_soft_cap=call.cap,
        residual_checkpoint_name=ATTENDED,
        interpret=interpret,
    )
    segments = None
    if keys > call.keys:  # The padding is a segment of its own.
        padding = (jnp.arange(keys) >= call.keys).astype(jnp.int32)
        segments = splash.SegmentIds(jnp.zeros(queries, jnp.int32), padding)
    return jnp.asarray(jax.vmap(lambda *row: kernel(*row, segments))(query, key, value))
