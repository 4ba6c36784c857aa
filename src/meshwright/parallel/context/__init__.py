"""Context parallelism: each row's sequence in blocks, which meet only in attention."""
