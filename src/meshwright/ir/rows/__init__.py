"""Batch-dim analysis: whether a loss's rows are independent, so that micro-batches are exact."""
