"""The intermediate representation: a traced function as a flat graph, and passes over it."""
