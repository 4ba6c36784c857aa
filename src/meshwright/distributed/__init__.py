"""Jobs of several processes: launching, joining, and agreeing. Importing it loads no JAX."""
