"""Losses of full logits, as people write them. Each takes logits of `[rows, tokens, words]`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshwright as mw

WORDS, WIDTH = 50, 16
FORMS = {}


def form(fn):
    FORMS[fn.__name__] = fn
    return fn


def each_token(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])


@form
def integer_labels(logits, batch):
    return each_token(logits, batch).mean()


@form
def masked(logits, batch):
    return (each_token(logits, batch) * batch["mask"]).sum() / batch["mask"].sum()


@form
def ignored_label(logits, batch):
    labels = jnp.where(batch["mask"], batch["labels"], -100)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[..., None], -1)
    return -picked[..., 0].mean(where=labels != -100)


@form
def one_hot(logits, batch):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["labels"], WORDS)).mean()


@form
def summed_at_once(logits, batch):
    hot = jax.nn.one_hot(batch["labels"], WORDS)
    return -jnp.sum(hot * jax.nn.log_softmax(logits)) / batch["labels"].size


@form
def smoothed(logits, batch):
    targets = optax.smooth_labels(jax.nn.one_hot(batch["labels"], WORDS), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean()


@form
def flattened_and_indexed(logits, batch):
    flat = jax.nn.log_softmax(logits.reshape(-1, WORDS))
    return -flat[jnp.arange(len(flat)), batch["labels"].ravel()].mean()


@form
def shifted(logits, batch):
    return each_token(logits[:, :-1], {"labels": batch["labels"][:, 1:]}).mean()


@form
def padded_vocabulary(logits, batch):
    return each_token(logits[..., :45], {"labels": batch["labels"] % 45}).mean()


@form
def z_loss(logits, batch):
    return (each_token(logits, batch) + 0.1 * jax.nn.logsumexp(logits, -1) ** 2).mean()


@form
def soft_cap(logits, batch):
    return integer_labels(3 * jnp.tanh(logits / 3), batch)


@form
def accuracy(logits, batch):
    return masked(logits, batch), {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}


@form
def entropy_bonus(logits, batch):
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
    return (each_token(logits, batch) - 0.1 * entropy).mean()


@form
def preferences(logits, batch):
    """As DPO, with the chosen and the rejected answer in the halves of a row."""
    chosen, rejected = jnp.split(-each_token(logits, batch) * batch["mask"], 2, axis=1)
    return -jax.nn.log_sigmoid(0.1 * (chosen.sum(1) - rejected.sum(1))).mean()


def batch_of(rows=4, tokens=14, seed=0):
    random = np.random.default_rng(seed)
    ids, labels = random.integers(WORDS, size=(2, rows, tokens), dtype=np.int32)
    mask = random.random((rows, tokens)) < 0.7 * (np.arange(rows) > 0)[:, None]
    return {"ids": ids, "labels": labels, "mask": mask}


def task_of(criterion, batch, tied=False, **options):
    shapes = {"table": (WORDS, WIDTH), "up": (WIDTH, 32), "down": (32, WIDTH)}
    shapes |= {} if tied else {"head": (WIDTH, WORDS), "bias": (WORDS,)}

    def init(key):
        keys = jax.random.split(key, len(shapes))
        return {x: jax.random.normal(k, shapes[x]) / 3 for x, k in zip(shapes, keys, strict=True)}

    def loss(w, batch):
        x = w["table"][batch["ids"]]
        x = x + jnp.tanh(x @ w["up"]) @ w["down"]
        logits = x @ w["table"].T if tied else x @ w["head"] + w["bias"]
        return criterion(logits.astype(jnp.float32), batch)

    return mw.Task(init, loss, optax.sgd(1.0), batch, **options)
