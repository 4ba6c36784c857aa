"""Compiling a plan's programs from shapes alone, and reading their collectives."""
