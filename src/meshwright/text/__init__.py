"""Figures and tables for people, in a terminal or a page. Nothing here imports JAX."""
