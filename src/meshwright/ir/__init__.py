"""The intermediate representation: a jaxpr as a flat graph, with analyses and rewrites of it."""
