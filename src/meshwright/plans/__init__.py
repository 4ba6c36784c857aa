"""A plan as data: its settings, the planner's report on them, its JSON file and its text."""
