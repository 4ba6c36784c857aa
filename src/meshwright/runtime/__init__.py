"""The compiled programs that run a plan: two engines behind one interface."""
