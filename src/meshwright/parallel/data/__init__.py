"""Data parallelism and micro-batches: splitting a loss by rows, and reducing its gradients."""
