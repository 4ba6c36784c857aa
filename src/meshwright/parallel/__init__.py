"""The sharding of state, and a folder for each kind of parallelism."""
