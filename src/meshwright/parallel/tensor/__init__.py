"""Tensor and sequence parallelism, derived from the graph and not from layers' names.

The layouts are Megatron-LM's: Shoeybi et al. 2019, and Korthikanti et al. 2022 for the sequence.
"""
