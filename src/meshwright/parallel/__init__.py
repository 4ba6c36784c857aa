"""The kinds of parallelism, a folder for each, and the sharding of state that they share."""
