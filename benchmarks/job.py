"""The reference job: one GPT, its first weights and its batches, the same for every contender."""

import numpy as np

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS, ROWS = 2048, 128, 384, 6, 6, 16
PROCESSES = 2
LEARNING_RATE, WEIGHT_DECAY, NORM_EPSILON = 3e-4, 0.01, 1e-5

_LINEARS = {
    "attention/query": (WIDTH, WIDTH),
    "attention/key": (WIDTH, WIDTH),
    "attention/value": (WIDTH, WIDTH),
    "attention/out": (WIDTH, WIDTH),
    "mlp/up": (WIDTH, 4 * WIDTH),
    "mlp/down": (4 * WIDTH, WIDTH),
}


def flops(rows):
    """A step's matmuls, 2 for each multiply-add. The backward pass is twice the forward."""
    return 3 * rows * CONTEXT * 2 * WIDTH * (LAYERS * (12 * WIDTH + 2 * CONTEXT) + VOCABULARY)


def weights():
    """The first weights by path. Kernels are (inputs, outputs)."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return 0.02 * random.standard_normal(shape, np.float32)

    def norm(path):
        return {f"{path}/scale": 1 + normal(WIDTH), f"{path}/bias": normal(WIDTH)}

    found = {
        "tokens/embedding": normal(VOCABULARY, WIDTH),
        "positions/embedding": normal(CONTEXT, WIDTH),
        "head/kernel": normal(WIDTH, VOCABULARY),
        **norm("norm"),
    }
    for block in (f"blocks/{i}" for i in range(LAYERS)):
        found |= norm(f"{block}/attention_norm") | norm(f"{block}/mlp_norm")
        for name, shape in _LINEARS.items():
            found[f"{block}/{name}/kernel"] = normal(*shape)
            found[f"{block}/{name}/bias"] = normal(shape[1])
    return found


def fused_weights():
    """The same, with query, key and value joined as `qkv`, as a GPT written by hand has them."""
    found = weights()
    for attention in (f"blocks/{i}/attention" for i in range(LAYERS)):
        for kind in ("kernel", "bias"):
            parts = [found.pop(f"{attention}/{name}/{kind}") for name in ("query", "key", "value")]
            found[f"{attention}/qkv/{kind}"] = np.concatenate(parts, axis=-1)
    return found


def batch(step, rows=ROWS):
    """A step's whole batch. Ids are skewed, so that the loss falls and a wrong update shows."""
    tokens = (np.random.default_rng(step).zipf(1.3, (rows, CONTEXT + 1)) % VOCABULARY).astype("i4")
    return {"inputs": tokens[:, :-1].copy(), "targets": tokens[:, 1:].copy()}
