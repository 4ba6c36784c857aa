"""Ahead-of-time compilation of a plan's programs from shapes alone, and their collectives."""
