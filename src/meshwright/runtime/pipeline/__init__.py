"""The MPMD engine, for pipelines: the host dispatches each stage's programs by a schedule."""
