"""The SPMD engine, for one stage: a step is a single jitted program."""
