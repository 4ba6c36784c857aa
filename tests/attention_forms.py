"""Attention as people write it. Each form takes arrays of `[rows, tokens, heads, size]`."""

import functools
import inspect

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import meshwright as mw

HEADS, SIZE = 4, 8
FORMS = {}
#: Why cuDNN does not take a form.
UNUSUAL = dict.fromkeys(["alibi", "learned_bias", "learned_scale"], "it has a bias, or does more")
UNUSUAL |= dict.fromkeys(["dropout", "by_linen_with_dropout"], "it has dropout")
UNUSUAL |= dict.fromkeys(["bias_by_matmul", "two_terms"], "it has a bias")
UNUSUAL |= {"soft_cap": "it has no soft cap"}


def form(fn):
    FORMS[fn.__name__] = fn
    return fn


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / SIZE**0.5


def mixed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def masked(q, k, v, mask, low=-1e30):
    return mixed(jax.nn.softmax(jnp.where(mask, scores_of(q, k), low)), v)


def behind(q):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])


@form
def unmasked(q, k, v):
    return mixed(jax.nn.softmax(scores_of(q, k)), v)


@form
def causal(q, k, v):
    return masked(q, k, v, jnp.tril(jnp.ones((q.shape[1],) * 2, bool)), -jnp.inf)


@form
def numpy_mask(q, k, v):
    return masked(q, k, v, np.tri(q.shape[1], dtype=bool), jnp.finfo(jnp.float32).min)


@form
def added_mask(q, k, v):
    mask = jnp.triu(jnp.full((q.shape[1],) * 2, -jnp.inf), 1)
    return mixed(jax.nn.softmax(scores_of(q, k) + mask), v)


@form
def window(q, k, v):
    return masked(q, k, v, (behind(q) >= 0) & (behind(q) < 5))


@form
def two_sided_window(q, k, v):
    return masked(q, k, v, jnp.abs(behind(q)) <= 3)


@form
def strictly_causal(q, k, v):
    """The first query sees no key."""
    return masked(q, k, v, behind(q) > 0)


@form
def padding_as_bert(q, k, v, segments):
    bias = (1.0 - (segments > 0)[:, None, None, :]) * -10000.0
    return mixed(jax.nn.softmax(scores_of(q, k) + bias), v)


@form
def packed(q, k, v, segments):
    """Padding sees no key."""
    same = (segments[:, :, None] == segments[:, None]) & (segments > 0)[:, None]
    return masked(q, k, v, same[:, None] & (behind(q) >= 0))


@form
def arbitrary_mask(q, k, v, visible):
    return masked(q, k, v, visible[:, None])


@form
def heads_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = jnp.where(np.tri(q.shape[2], dtype=bool), (q * 0.3) @ k.swapaxes(-1, -2), -1e9)
    return (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3)


@form
def keys_first(q, k, v):
    scores = jnp.einsum("bkhd,bqhd->kbqh", k * 0.3, q)
    scores = jnp.where((behind(q) >= 0).T[:, None, :, None], scores, -1e9)
    return jnp.einsum("kbqh,bkhd->bqhd", jax.nn.softmax(scores, 0), v)


@form
def heads_among_rows(q, k, v):
    rows, tokens = q.shape[:2]
    q, k, v = (x.swapaxes(1, 2).reshape(-1, tokens, SIZE) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.where(behind(q) >= 0, q @ k.mT * 0.3, -1e9))
    return (weights @ v).reshape(rows, HEADS, tokens, SIZE).swapaxes(1, 2)


@form
def repeated_keys(q, k, v):
    return causal(q, *(jnp.repeat(x[:, :, :2], 2, axis=2) for x in (k, v)))


@form
def grouped_keys(q, k, v):
    groups = q.reshape(*q.shape[:2], 2, 2, SIZE)
    scores = jnp.einsum("bqngd,bknd->bngqk", groups, k[:, :, :2]) * 0.3
    weights = jax.nn.softmax(jnp.where(behind(q) >= 0, scores, -1e9))
    return jnp.einsum("bngqk,bknd->bqngd", weights, v[:, :, :2]).reshape(q.shape)


@form
def one_key_head(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) * 0.3)
    return jnp.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0])


@form
def cross(q, k, v):
    return unmasked(q, k[:, :7], v[:, :7])


@form
def soft_cap(q, k, v):
    scores = 2 * jnp.tanh(scores_of(q, k) / 2)
    return mixed(jax.nn.softmax(jnp.where(behind(q) >= 0, scores, -1e9)), v)


@form
def alibi(q, k, v):
    bias = -(0.5 ** jnp.arange(1, HEADS + 1))[:, None, None] * behind(q)
    return mixed(jax.nn.softmax(jnp.where(behind(q) >= 0, scores_of(q, k) + bias, -1e9)), v)


@form
def learned_bias(q, k, v, table):
    bias = table[jnp.clip(behind(q), -4, 4) + 4].transpose(2, 0, 1)
    return mixed(jax.nn.softmax(scores_of(q, k) + bias), v)


@form
def bias_by_matmul(q, k, v, table):
    """As T5X has it."""
    buckets = jax.nn.one_hot(jnp.clip(behind(q), 0, 8), 9, dtype=table.dtype)
    return mixed(jax.nn.softmax(scores_of(q, k) + jnp.einsum("qkb,bh->hqk", buckets, table)), v)


@form
def two_terms(q, k, v):
    """As latent attention has a rotary term, whose keys all the heads share."""
    rotary = jnp.einsum("bqhd,bkd->bhqk", q[..., :4], k[:, :, 0, 4:])
    return mixed(jax.nn.softmax(jnp.where(behind(q) >= 0, scores_of(q, k) + rotary, -1e9)), v)


@form
def learned_scale(q, k, v, table):
    return mixed(jax.nn.softmax(scores_of(q, k) * table[0][:, None, None]), v)


@form
def divided_last(q, k, v):
    scores = jnp.where(behind(q) >= 0, scores_of(q, k), -1e9)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return mixed(powers, v) / powers.sum(-1).swapaxes(1, 2)[..., None].astype(v.dtype)


@form
def softmax_where(q, k, v, segments):
    return mixed(jax.nn.softmax(scores_of(q, k), where=(segments < 2)[:, None, None]), v)


@form
def dropout(q, k, v, key):
    weights = jax.nn.softmax(jnp.where(behind(q) >= 0, scores_of(q, k), -1e9))
    return mixed(weights * jax.random.bernoulli(key, 0.7, weights.shape) / 0.7, v)


@form
def by_jax(q, k, v):
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


@form
def by_jax_with_lengths(q, k, v, segments):
    lengths = (segments > 0).sum(1, dtype=jnp.int32)
    return jax.nn.dot_product_attention(
        q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, local_window_size=(4, 1)
    )


@form
def by_nnx(q, k, v, segments):
    mask = nnx.combine_masks(
        nnx.make_causal_mask(segments), nnx.make_attention_mask(segments, segments, jnp.equal)
    )
    return nnx.dot_product_attention(q, k, v, mask=mask)


@form
def by_linen_with_dropout(q, k, v, segments, key):
    mask = flax.linen.make_causal_mask(segments)
    return flax.linen.dot_product_attention(q, k, v, mask=mask, dropout_rng=key, dropout_rate=0.3)


@form
def vmapped(q, k, v):
    def one_head(q, k, v):
        return jax.nn.softmax(jnp.where(np.tri(len(q), dtype=bool), q @ k.T * 0.3, -1e9)) @ v

    return jax.vmap(jax.vmap(one_head, 1, 1))(q, k, v)


@form
def checkpointed(q, k, v):
    return jax.checkpoint(causal)(q, k, v)


@form
def scanned(q, k, v):
    mask = behind(q) >= 0
    return jax.lax.scan(lambda q, _: (masked(q, k, v, mask), None), q, length=2)[0]


def batch_of(rows=4, tokens=14, seed=0):
    """The first row is all padding, and some queries have no visible key."""
    random = np.random.default_rng(seed)
    lengths = random.integers(2, tokens + 1, (rows, 1)) * (np.arange(rows) > 0)[:, None]
    segments = (1 + np.cumsum(random.random((rows, tokens)) < 0.2, 1)) * (range(tokens) < lengths)
    visible = random.random((rows, tokens, tokens)) < random.random((rows, tokens, 1)) - 0.2
    x = random.standard_normal((rows, tokens, HEADS * SIZE), np.float32)
    return {"x": x, "segments": np.int32(segments), "visible": visible}


def task_of(attend, batch, layers=1, **options):
    width, wants = HEADS * SIZE, inspect.signature(attend).parameters

    def init(key):
        draw = functools.partial(jax.random.normal, shape=(4, width, width))
        found = [dict(zip("qkvo", draw(x) / 5, strict=True)) for x in jax.random.split(key, layers)]
        return [each | {"table": jax.random.normal(key, (9, HEADS))} for each in found]

    def loss(model, batch, key):
        x = batch["x"]
        for w in model:
            given = {**batch, "key": key, "table": w["table"]}
            heads = ((x @ w[name]).reshape(*x.shape[:2], HEADS, SIZE) for name in "qkv")
            mixture = attend(*heads, **{name: given[name] for name in wants if name in given})
            x = x + mixture.reshape(x.shape) @ w["o"]
        return jnp.sin(x.astype(jnp.float32)).mean() * 10

    return mw.Task(init, loss, optax.sgd(1.0), batch, **options)
