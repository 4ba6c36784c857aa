"""Meshes, layouts (`PartitionSpec`s), and placing and resharding arrays."""

from meshwright.sharding.arrays import call_with_layout, pack, relayout, unpack

__all__ = ["call_with_layout", "pack", "relayout", "unpack"]
