"""Sampling tokens from a causal language model."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright.errors import Error, whole_number
from meshwright.models.attention import Cache
from meshwright.training.trainer import Trainer


def generate(
    model: Any,
    prompt: Sequence[int],
    count: int,
    *,
    temperature: float = 1.0,
    seed: int = 0,
    vocabulary: int | None = None,
    stop: Collection[int] = (),
) -> list[int]:
    """Return `count` tokens that continue `prompt`, with dropout off.

    `model` is a `GPT2` or a `Llama`, or a `Trainer` of one, whose model every process gathers. A
    temperature of 0 takes the likeliest token each time. `vocabulary` limits the choice to the ids
    below it. A token in `stop` ends the text, and is left out. Keys and values are kept from token
    to token, until the text outgrows the model's context.
    """
    model = model.model() if isinstance(model, Trainer) else nnx.clone(model)
    if not hasattr(getattr(model, "config", None), "context"):
        raise TypeError(f"generate takes a GPT2 or a Llama, not {type(model).__name__}.")
    if isinstance(prompt, str):
        raise TypeError("prompt must be token ids, not text. Encode it with the model's tokenizer.")
    count = whole_number("count", count, least=0)
    tokens = [int(token) for token in prompt]
    if not tokens:
        raise Error("The prompt is empty. Give at least one token to continue from.")
    if not 0 <= min(tokens) <= max(tokens) < model.config.vocabulary:
        raise Error(
            f"The prompt has ids from {min(tokens)} to {max(tokens)}, but the model's are "
            f"0 to {model.config.vocabulary - 1}. Encode it with the model's own tokenizer."
        )
    if not temperature >= 0:
        raise Error(f"temperature={temperature} is out of range. Use 0 or more.")

    model.eval()
    structure, state = nnx.split(model)
    size = min(model.config.context, len(tokens) + count)

    def choose(state: Any, layers: Any, new: jax.Array, start: int, step: int) -> tuple[Any, Any]:
        cache = Cache(size, start, layers)
        logits = nnx.merge(structure, state)(new[None], cache=cache)[0, -1, :vocabulary]
        if temperature == 0:
            return jax.numpy.argmax(logits), cache.layers
        key = jax.random.fold_in(jax.random.key(seed), step)
        return jax.random.categorical(key, logits / temperature), cache.layers

    state, program = jax.device_put(state), jax.jit(choose, donate_argnums=1)
    layers: dict[int, Any] = {}
    for step in range(count):
        # Past the context every position moves, and all must be computed again.
        fresh = not step or len(tokens) > size
        new, start = (tokens[-size:], 0) if fresh else (tokens[-1:], len(tokens) - 1)
        token, layers = program(
            state, {} if fresh else layers, np.array(new, np.int32), start, step
        )
        if int(token) in stop:
            break
        tokens.append(int(token))
    return tokens[len(prompt) :]
