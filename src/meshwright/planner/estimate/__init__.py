"""The cost model: a step's seconds and bytes under a choice of settings."""
