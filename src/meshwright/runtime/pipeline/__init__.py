"""The engine for several stages, whose programs the host dispatches by a schedule."""
