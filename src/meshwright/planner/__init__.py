"""Automatic parallelisation: the search for the fastest plan that fits and agrees with the pins."""
