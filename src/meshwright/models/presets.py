"""Models known by name, each with the settings that it is trained with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright.models.gpt2 import GPT2, GPT2Config
from meshwright.models.llama import Llama
from meshwright.models.llama_config import LlamaConfig
from meshwright.models.resnet import ResNet, ResNetConfig
from meshwright.spec import Spec
from meshwright.task import Task

_MODELS: dict[type, Any] = {GPT2Config: GPT2, LlamaConfig: Llama, ResNetConfig: ResNet}
_IMAGE_SIDE = 224
DECAYS: dict[str, Callable[[float, int], optax.Schedule]] = {
    "cosine": optax.cosine_decay_schedule,
    "linear": lambda rate, steps: optax.linear_schedule(rate, 0, steps),
}


@dataclasses.dataclass(frozen=True)
class Preset:
    """A model, the rows in its batch, and the learning rate reached after warming up."""

    config: GPT2Config | LlamaConfig | ResNetConfig
    rows: int
    learning_rate: float
    warmup_steps: int
    compute_dtype: str | None = None
    #: The tokens in a row. By default, the model's context.
    sequence: int | None = None
    #: "cosine" or "linear": after the warm-up the rate falls that way, to 0 after `steps`.
    decay: str | None = None
    steps: int = 0

    def task(self) -> Task:
        """Predicting `targets` from `inputs`, from random weights: next tokens, or a class."""
        if isinstance(self.config, ResNetConfig):
            inputs = Spec((self.rows, _IMAGE_SIDE, _IMAGE_SIDE, self.config.channels))
            targets = Spec((self.rows,), "int32")
        else:
            inputs = targets = Spec((self.rows, self.sequence or self.config.context), "int32")
        return Task(
            init=lambda key: _MODELS[type(self.config)](self.config, rngs=nnx.Rngs(key)),
            loss=next_token_loss,
            optimizer=self.optimizer(),
            batch={"inputs": inputs, "targets": targets},
            compute_dtype=self.compute_dtype,
        )

    def optimizer(self) -> optax.GradientTransformation:
        """Clipped AdamW. Without `decay` the rate stays constant, so a run can be extended."""
        rate = optax.linear_schedule(
            self.learning_rate / self.warmup_steps, self.learning_rate, self.warmup_steps
        )
        if self.decay is not None:
            left = max(self.steps - self.warmup_steps, 1)
            falling = DECAYS[self.decay](self.learning_rate, left)
            rate = optax.join_schedules([rate, falling], [self.warmup_steps])
        adamw = optax.inject_hyperparams(optax.adamw)(learning_rate=rate, b2=0.95)
        return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def next_token_loss(model: Callable[..., jax.Array], batch: Mapping[str, jax.Array]) -> jax.Array:
    """The mean cross-entropy of the targets, in nats for each token or class label."""
    logits = model(batch["inputs"]).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]))


def chat_loss(
    model: Callable[..., jax.Array], batch: Mapping[str, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The mean cross-entropy of the assistant's tokens, and the share that are the likeliest."""
    logits = model(batch["inputs"], segments=batch["segments"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    right, mask = logits.argmax(-1) == batch["targets"], batch["mask"]
    return (losses * mask).sum() / mask.sum(), {"accuracy": (right & mask).sum() / mask.sum()}


_QWEN3_8B = LlamaConfig(
    vocabulary=151936,
    context=40960,
    mlp_width=12288,
    layers=36,
    key_heads=8,
    head_size=128,
    rotary_base=1e6,
    norm_epsilon=1e-6,
    query_key_norm=True,
)
_MIXTRAL = LlamaConfig(context=32768, mlp_width=14336, key_heads=8, rotary_base=1e6, experts=8)
_LLAMA_3 = LlamaConfig(
    vocabulary=128256, context=8192, mlp_width=14336, key_heads=8, rotary_base=500_000.0
)

PRESETS = {
    "gpt-tiny": Preset(
        GPT2Config(vocabulary=256, context=64, width=128, heads=4, layers=4),
        rows=16,
        learning_rate=1e-3,
        warmup_steps=20,
    ),
    "gpt2": Preset(GPT2Config(), rows=8, learning_rate=6e-4, warmup_steps=100),
    # The largest model of Brown et al. (2020).
    "gpt-3-175b": Preset(
        GPT2Config(context=2048, width=12288, heads=96, layers=96),
        rows=1536,
        learning_rate=6e-5,
        warmup_steps=100,
    ),
    # Each of these batches has about 4 million tokens.
    "llama-2-7b": Preset(LlamaConfig(), 1024, 3e-4, 2000, "bfloat16"),
    "llama-3-8b": Preset(_LLAMA_3, 512, 3e-4, 2000, "bfloat16"),
    "llama-3-70b": Preset(
        dataclasses.replace(_LLAMA_3, width=8192, mlp_width=28672, layers=80, heads=64),
        rows=512,
        learning_rate=1.5e-4,
        warmup_steps=2000,
        compute_dtype="bfloat16",
    ),
    "qwen3-8b": Preset(_QWEN3_8B, 1024, 3e-4, 2000, "bfloat16", sequence=4096),
    "mixtral-8x7b": Preset(_MIXTRAL, 1024, 3e-4, 2000, "bfloat16", sequence=4096),
    "resnet-50": Preset(ResNetConfig(), rows=256, learning_rate=1e-3, warmup_steps=100),
}
