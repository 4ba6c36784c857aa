"""Rules for each JAX primitive: how it maps dims, how it resizes, and where it is linear."""
