"""A plan as data: its settings, its estimate, its file and its text."""
