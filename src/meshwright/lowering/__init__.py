"""From a task and a plan to the graphs that a step runs, and the residuals between them."""
