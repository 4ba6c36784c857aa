"""A mixture of experts in the ways that people write one, and a small language model around it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import meshwright as mw

EXPERTS, TOP, WIDTH, HIDDEN, VOCABULARY = 4, 2, 8, 12, 19


def route(p, x):
    gates, ids = lax.top_k(jax.nn.softmax(x @ p["router"] + p["skew"]), TOP)
    return gates / gates.sum(-1, keepdims=True), ids


def one_hot_gates(p, x):
    gates, ids = route(p, x)
    return (jax.nn.one_hot(ids, p["skew"].size, dtype=x.dtype) * gates[..., None]).sum(-2)


def every_expert(p, x):
    up, gate = (jnp.einsum("...d,edf->...ef", x, p[name]) for name in ("up", "gate"))
    return jnp.einsum("...ef,efd->...ed", jax.nn.silu(gate) * up, p["down"]) + p["bias"]


def one_expert(up, gate, down, bias, x):
    return (jax.nn.relu(x @ gate) * (x @ up)) @ down + bias


def weights(p):
    return p["up"], p["gate"], p["down"], p["bias"]


def dense(p, x):
    return jnp.einsum("bse,bsed->bsd", one_hot_gates(p, x), every_expert(p, x))


def dense_scattered(p, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(p, tokens)
    rows = jnp.arange(len(tokens))[:, None]
    full = jnp.zeros((len(tokens), p["skew"].size), x.dtype).at[rows, ids].set(gates)
    each = jax.vmap(one_expert, (0, 0, 0, 0, None))(*weights(p), tokens)
    return (each * full.T[..., None]).sum(0).reshape(x.shape)


def dense_by_threshold(p, x):
    """Where scores tie, a token has more than two experts."""
    scores = x @ p["router"] + p["skew"]
    gates = jax.nn.softmax(jnp.where(scores >= lax.top_k(scores, TOP)[0][..., -1:], scores, -1e9))
    both = jnp.einsum("bsd,edf->bsef", x, jnp.concatenate([p["up"], p["gate"]], -1))
    up, gate = jnp.split(both, 2, -1)
    hidden = jax.nn.gelu(gate) * up * gates[..., None]
    return jnp.einsum("bsef,efd->bsd", hidden, p["down"]) + gates @ p["bias"]


def looped(p, x):
    gates, out = one_hot_gates(p, x), jnp.zeros_like(x)
    for e in range(p["skew"].size):
        out += gates[..., e : e + 1] * one_expert(*(w[e] for w in weights(p)), x)
    return out


def separate(p, x):
    """Each expert has variables of its own, as in a list of modules."""
    gates, ids = route(p, x)
    terms = (
        jnp.where(ids == e, gates, 0).sum(-1, keepdims=True) * one_expert(*weights(own), x)
        for e, own in enumerate(p["experts"])
    )
    return sum(terms)


def separate_stacked(p, x):
    each = jnp.stack([one_expert(*weights(own), x) for own in p["experts"]], -2)
    return (each * one_hot_gates(p, x)[..., None]).sum(-2)


def by_slots(p, x, offset=True):
    """GShard's: `x` is `[groups, tokens, width]`, and an expert has too few slots for some."""
    (groups, count, _), experts = x.shape, p["skew"].size
    gates, ids = route(p, x)
    chosen = jax.nn.one_hot(ids, experts, dtype=jnp.int32)
    places = jnp.cumsum(chosen.reshape(groups, -1, experts), 1).reshape(chosen.shape)
    places = (places if offset else jnp.cumsum(chosen, 1)) - 1
    slots = jax.nn.one_hot(places, count * TOP // experts, dtype=x.dtype) * chosen[..., None]
    combine = jnp.einsum("gtkec,gtk->gtec", slots.astype(x.dtype), gates)
    sent = jnp.einsum("gtec,gtd->gecd", slots.sum(2).astype(x.dtype), x)
    up, gate = (jnp.einsum("gecd,edf->gecf", sent, p[name]) for name in ("up", "gate"))
    made = jnp.einsum("gecf,efd->gecd", jax.nn.silu(gate) * up, p["down"]) + p["bias"][:, None]
    return jnp.einsum("gtec,gecd->gtd", combine, made)


def by_slots_of_the_batch(p, x):
    return by_slots(p, x.reshape(1, -1, x.shape[-1])).reshape(x.shape)


def _ragged(p, rows, ids, order):
    sizes = jnp.bincount(ids.ravel(), length=p["skew"].size)
    up, gate = (lax.ragged_dot(rows, p[name], sizes) for name in ("up", "gate"))
    return lax.ragged_dot(jax.nn.silu(gate) * up, p["down"], sizes) + p["bias"][ids.ravel()[order]]


def ragged(p, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(p, tokens)
    order = jnp.argsort(ids.ravel())
    made = _ragged(p, tokens[order // TOP], ids, order)[jnp.argsort(order)]
    return jnp.einsum("tk,tkd->td", gates, made.reshape(*ids.shape, -1)).reshape(x.shape)


def ragged_added(p, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(p, tokens)
    order = jnp.argsort(ids.ravel())
    owners = jnp.repeat(jnp.arange(len(tokens)), TOP)[order]
    made = _ragged(p, jnp.take(tokens, owners, 0), ids, order) * gates.ravel()[order, None]
    return jnp.zeros_like(tokens).at[owners].add(made).reshape(x.shape)


def picked(p, x):
    gates, ids = route(p, x)
    up, gate = (jnp.einsum("bsd,bskdf->bskf", x, p[name][ids]) for name in ("up", "gate"))
    made = jnp.einsum("bskf,bskfd->bskd", jax.nn.silu(gate) * up, p["down"][ids]) + p["bias"][ids]
    return (made * gates[..., None]).sum(2)


def picked_by_token(p, x):
    def token(x):
        gates, ids = route(p, x)
        return gates @ jax.vmap(lambda e: one_expert(*(w[e] for w in weights(p)), x))(ids)

    return jax.vmap(jax.vmap(token))(x)


def dense_taken(p, x):
    gates, ids = route(p, x)
    return (jnp.take_along_axis(every_expert(p, x), ids[..., None], 2) * gates[..., None]).sum(2)


def dense_indexed(p, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(p, tokens)
    chosen = every_expert(p, tokens)[jnp.arange(len(tokens))[:, None], ids]
    return jnp.einsum("tk,tkd->td", gates, chosen).reshape(x.shape)


def dense_scanned(p, x):
    def add(total, expert):
        own, gate = expert
        return total + gate[..., None] * one_expert(*own, x), None

    gates = jnp.moveaxis(one_hot_gates(p, x), -1, 0)
    return lax.scan(add, jnp.zeros_like(x), (weights(p), gates))[0]


def looped_and_masked(p, x):
    (gates, ids), out = route(p, x), 0
    for e in range(p["skew"].size):
        made = one_expert(*(w[e] for w in weights(p)), x) * (gates * (ids == e)).sum(-1)[..., None]
        out += jnp.where((ids == e).any(-1)[..., None], made, 0)
    return out


def ragged_by_inverse(p, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(p, tokens)
    _, order = lax.sort_key_val(ids.ravel(), jnp.arange(ids.size))
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size))
    made = jnp.take(_ragged(p, tokens[order // TOP], ids, order), inverse, 0)
    return (made.reshape(*ids.shape, -1) * gates[..., None]).sum(1).reshape(x.shape)


VARIANTS = [dense_taken, dense_indexed, dense_scanned, looped_and_masked, ragged_by_inverse]
FOUR = [dense, by_slots, ragged, picked]
FORMS = [
    *FOUR,
    dense_scattered,
    dense_by_threshold,
    looped,
    separate,
    separate_stacked,
    by_slots_of_the_batch,
    ragged_added,
    picked_by_token,
]


def balance(p, x):
    """Switch's loss: the share of tokens that each expert gets, times its mean probability."""
    odds = jax.nn.softmax(x @ p["router"] + p["skew"])
    chosen = jax.nn.one_hot(odds.argmax(-1), odds.shape[-1])
    return odds.shape[-1] * (chosen.mean((0, 1)) * odds.mean((0, 1))).sum()


def mixture_task(
    form, rows=4, length=8, *, layers=1, skew=0.0, scanned=False, balanced=False, **options
):
    """A task and two batches. With `skew`, every token wants the first experts."""

    def init(key):
        keys = iter(jax.random.split(key, 64))

        def matrix(*shape):
            return jax.random.normal(next(keys), shape) / shape[-2] ** 0.5

        def layer():
            own = {"up": matrix(EXPERTS, WIDTH, HIDDEN), "gate": matrix(EXPERTS, WIDTH, HIDDEN)}
            own |= {"down": matrix(EXPERTS, HIDDEN, WIDTH), "bias": matrix(EXPERTS, WIDTH)}
            if form in (separate, separate_stacked):
                own = {"experts": [{k: w[e] for k, w in own.items()} for e in range(EXPERTS)]}
            router = {"router": matrix(WIDTH, EXPERTS), "skew": -skew * jnp.arange(EXPERTS)}
            return {"attention": matrix(WIDTH, 3 * WIDTH), "mixture": own | router}

        blocks = [layer() for _ in range(layers)]
        blocks = jax.tree.map(lambda *x: jnp.stack(x), *blocks) if scanned else blocks
        ends = {"embed": 4 * matrix(VOCABULARY, WIDTH), "head": matrix(WIDTH, VOCABULARY)}
        return {"blocks": blocks, **ends}

    def block(x, p):
        parts = (y.reshape(*x.shape[:2], 2, -1) for y in jnp.split(x @ p["attention"], 3, -1))
        x = x + jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape)
        normed = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
        return x + form(p["mixture"], normed), balance(p["mixture"], normed)

    def loss(p, batch):
        x, terms = p["embed"][batch["tokens"][:, :-1]], []
        if scanned:
            x, terms = lax.scan(block, x, p["blocks"])
        for each in () if scanned else p["blocks"]:
            x, term = block(x, each)
            terms.append(term)
        each = optax.softmax_cross_entropy_with_integer_labels(
            x @ p["head"], batch["tokens"][:, 1:]
        )
        value = (each * batch["mask"]).sum() / batch["mask"].sum()
        return value + 0.5 * jnp.asarray(terms).mean() if balanced else value

    random = np.random.default_rng(0)
    batches = [
        {
            "tokens": random.integers(0, VOCABULARY, (rows, length + 1)),
            "mask": (random.random((rows, length)) < 0.7).astype("f4"),
        }
        for _ in range(2)
    ]
    return mw.Task(init, loss, optax.sgd(0.1), batches[0], **options), batches
