"""One record for each operation: `table.py` lists them, and the other modules hold their rules."""
