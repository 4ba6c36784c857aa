"""Partitioning a graph by hand along one dim: the sequence, or rows that interact.

Every device runs the same smaller graph under `shard_map`. A value is either split in blocks, or
whole and equal on all devices. The gradient of a whole value is the sum of the devices' gradients,
so a weight's gradient is reduced with those of the replicas, once for the step.
"""
