"""Mixed precision: tracing a loss under a `compute_dtype`, and choosing each value's type.

Matmuls and convolutions run in the compute type, and so do the activations between them. What
comes from the batch, the state or a constant stays unrounded until it enters one of those, so a
label that only meets the logits is never rounded.

JAX's type promotion gives neither: a float32 table widens all that follows it, and a bfloat16
prediction narrows its target. So the traced graph is retyped. Where the model itself casts up and
back down, as around a normalisation, it stays as written.
"""
