"""FLOP counts and activation memory, read from a graph, as numbers or as SymPy formulas."""
