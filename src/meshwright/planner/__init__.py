"""The search for the best plan that agrees with the pins."""
