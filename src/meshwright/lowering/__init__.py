"""Lowering: from a task and a plan to the graphs that a step runs, and their residuals."""
