"""The settings of `Llama`, which make it any of today's open decoders."""

import dataclasses
import math

from meshwright.errors import Error, whole_number
from meshwright.models.rotary import RotaryScaling
from meshwright.models.settings import (
    MAX_ENTRIES,
    MAX_LAYERS,
    MAX_WIDTH,
    check_positive,
    check_share,
    check_sizes,
    checked_size,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The settings of a Llama, Qwen, Mistral, Mixtral or Gemma. The defaults are Llama 2 7B's."""

    vocabulary: int = 32000
    #: The length that the model is meant for. It computes longer sequences too.
    context: int = 4096
    width: int = 4096
    mlp_width: int = 11008
    layers: int = 32
    heads: int = 32
    #: By default, as many as `heads`.
    key_heads: int | None = None
    #: By default, `width / heads`.
    head_size: int | None = None
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    norm_epsilon: float = 1e-5
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    #: Biases for queries, keys and values alone, as in Qwen2.
    query_key_value_bias: bool = False
    #: Whether each head's queries and keys are normalised, as in Qwen3 and Gemma 3.
    query_key_norm: bool = False
    #: A query sees so many keys, its own included, in `window_layers`: by default in all.
    window: int | None = None
    window_layers: tuple[int, ...] | None = None
    #: The base of those layers' rotary positions, which are then not scaled.
    window_rotary_base: float | None = None
    #: Scores are divided by its root. By default it is a head's size.
    score_variance: float | None = None
    #: Soft caps, by `tanh`, on the scores and on the logits.
    score_cap: float | None = None
    logit_cap: float | None = None
    #: Gemma's ways: GELU, a norm after each branch too, norms that scale by one plus their weights,
    #: and embeddings that are multiplied by the root of the width.
    gemma: bool = False
    #: A mixture takes the MLP's place, except in `dense_layers`. A token uses `active_experts`.
    experts: int | None = None
    active_experts: int = 2
    #: By default, `mlp_width`.
    expert_width: int | None = None
    dense_layers: tuple[int, ...] = ()
    #: Whether the weights of a token's experts add up to 1.
    normalize_gates: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, MAX_ENTRIES, "vocabulary", "context")
        check_sizes(self, MAX_WIDTH, "width", "mlp_width", "heads")
        check_sizes(self, MAX_LAYERS, "layers")
        check_positive(self, "rotary_base", "norm_epsilon")
        check_share(self, "attention_dropout")
        if self.key_heads is not None and self.heads % whole_number("key_heads", self.key_heads):
            raise Error(
                f"key_heads={self.key_heads} does not divide heads={self.heads}. "
                "Make the heads a multiple of the key heads."
            )
        size = self.width / self.heads
        if self.head_size is not None:
            size = checked_size("head_size", self.head_size, MAX_WIDTH)
        if size % 2:
            raise Error(
                f"A head has {size:g} dimensions, and rotary positions turn them in pairs. "
                "Set an even head_size, or make the width a multiple of twice the heads."
            )
        check_positive(self, "window_rotary_base", "score_variance", "score_cap", "logit_cap")
        optional = ("window", "experts", "expert_width")
        check_sizes(self, MAX_ENTRIES, *(x for x in optional if getattr(self, x) is not None))
        if whole_number("active_experts", self.active_experts) > (self.experts or math.inf):
            raise Error(
                f"active_experts={self.active_experts} is more than experts={self.experts}. "
                "Let a token use fewer."
            )
        # One model has one configuration, however its layers were listed.
        windowed = self._layers("window_layers") if self.window else ()
        vars(self).update(
            window=self.window if windowed else None,
            window_layers=windowed if 0 < len(windowed) < self.layers else None,
            dense_layers=self._layers("dense_layers"),
        )

    def _layers(self, name: str) -> tuple[int, ...]:
        given = getattr(self, name)
        numbers = range(self.layers) if given is None else given
        return tuple(sorted({checked_size(name, n, self.layers - 1, least=0) for n in numbers}))

    def has_window(self, layer: int) -> bool:
        """Whether this layer's attention has a sliding window."""
        return self.window is not None and layer in (self.window_layers or [layer])

    def has_experts(self, layer: int) -> bool:
        """Whether this layer has a mixture of experts."""
        return self.experts is not None and layer not in self.dense_layers
