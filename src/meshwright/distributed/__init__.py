"""Multi-process jobs: launching, joining and agreeing. Importing it loads no JAX."""
