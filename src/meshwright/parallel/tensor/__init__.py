"""Tensor and sequence parallelism, as in Megatron-LM, derived from the graph."""
