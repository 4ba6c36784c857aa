"""Data parallelism and gradient accumulation: a loss split by rows, and its gradients reduced."""
