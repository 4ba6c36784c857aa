"""Following a batch's rows through a loss, to tell whether micro-batches are exact."""
