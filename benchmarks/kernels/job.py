"""A Llama's sizes, starting weights and batches, which all contenders share, in NumPy."""

import dataclasses

import numpy as np

LEARNING_RATE, WEIGHT_DECAY = 3e-4, 0.01
NORM_EPSILON, ROTARY_BASE = 1e-5, 10_000.0

# Matrices repeat these, from an offset each. Any library can do that alike, and at once on a GPU.
DRAWS = np.random.default_rng(0).normal(scale=0.02, size=100_003).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    tied_head: bool
    tokens: int
    """In each row."""
    rows: int = 1
    dtype: str = "bfloat16"

    @property
    def head_size(self):
        return self.width // self.heads

    def weights(self, matrix, ones):
        """The tree of `matrix(offset, shape)` and, for the norms' scales, `ones(width)`."""
        width, keys, offsets = (
            self.width,
            self.key_heads * self.head_size,
            iter(range(0, 2**30, 997)),
        )
        shapes = {"query": (width, width), "key": (width, keys), "value": (width, keys)}
        shapes |= {"out": (width, width), "down": (self.mlp_width, width)}
        shapes |= dict.fromkeys(("gate", "up"), (width, self.mlp_width))
        layers = [
            {name: matrix(next(offsets), shape) for name, shape in shapes.items()}
            | {"attention_norm": ones(width), "mlp_norm": ones(width)}
            for _ in range(self.layers)
        ]
        names = ["table"] if self.tied_head else ["table", "head"]
        tables = {name: matrix(next(offsets), (self.vocabulary, width)) for name in names}
        return {"layers": layers, "norm": ones(width), **tables}

    def batch(self):
        """Inputs and targets. Every step sees the same, so a wrong gradient shows in the loss."""
        shape = (2, self.rows, self.tokens)
        return tuple(np.random.default_rng(1).integers(self.vocabulary, size=shape, dtype=np.int32))


LLAMA_3_8B = Job(
    vocabulary=128256,
    width=4096,
    mlp_width=14336,
    layers=32,
    heads=32,
    key_heads=8,
    tied_head=False,
    tokens=8192,
)
LLAMA_750M = dataclasses.replace(LLAMA_3_8B, width=2048, mlp_width=8192, layers=8, tied_head=True)
LONG = Job(
    vocabulary=32768,
    width=576,
    mlp_width=1536,
    layers=4,
    heads=9,
    key_heads=3,
    tied_head=True,
    tokens=4096,
    dtype="float32",
)
