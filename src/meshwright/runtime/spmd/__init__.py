"""The engine for one stage, whose step is a single SPMD program."""
