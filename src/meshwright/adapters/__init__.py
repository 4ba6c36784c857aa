"""LoRA (Hu et al. 2021) on the graph: which matrices get adapters, and the bypass of each."""
