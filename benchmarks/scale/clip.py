"""CLIP with two towers of ViT-B's size, as it is written for one device."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import meshwright as mw

WIDTH, LAYERS, HEADS, EMBEDDING = 768, 12, 12, 512
IMAGE, PATCH, TOKENS, VOCABULARY = 224, 16, 77, 49408


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norms[0](x))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Tower(nnx.Module):
    def __init__(self, embed, length, rngs):
        self.embed, self.positions = embed, nnx.Param(jnp.zeros((length, WIDTH)))
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.project = nnx.Linear(WIDTH, EMBEDDING, use_bias=False, rngs=rngs)

    def __call__(self, inputs):
        x = self.embed(inputs).reshape(len(inputs), -1, WIDTH) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        z = self.project(x.mean(1)).astype(jnp.float32)
        return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


class Clip(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        patches = nnx.Conv(3, WIDTH, (PATCH, PATCH), PATCH, rngs=rngs)
        self.image = Tower(patches, (IMAGE // PATCH) ** 2, rngs)
        self.text = Tower(nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), TOKENS, rngs)
        self.log_scale = nnx.Param(jnp.log(1 / 0.07))


def loss(model, batch):
    images, texts = model.image(batch["images"] / 255.0), model.text(batch["tokens"])
    logits, labels = jnp.exp(model.log_scale[...]) * images @ texts.T, jnp.arange(len(images))
    both = (optax.softmax_cross_entropy_with_integer_labels(x, labels) for x in (logits, logits.T))
    return sum(both).mean() / 2


def task(pairs):
    images, tokens = mw.Spec((pairs, IMAGE, IMAGE, 3), "uint8"), mw.Spec((pairs, TOKENS), "int32")
    batch = {"images": images, "tokens": tokens}
    return mw.Task(Clip, loss, optax.adamw(5e-4), batch, compute_dtype="bfloat16")
