"""What is known of each primitive: its dims, how it resizes, and whether it is linear."""
