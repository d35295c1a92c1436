"""One module per workflow: what to do with a batch, and how to merge."""
