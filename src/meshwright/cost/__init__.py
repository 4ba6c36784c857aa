"""FLOPs and activation bytes, read from a graph, as numbers or as formulas."""
