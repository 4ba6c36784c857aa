"""A plan as data: its settings, its estimate, its JSON file and its printed report."""
