"""The cost model: step time and peak memory under a choice of settings."""
