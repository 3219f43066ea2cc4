"""`evaluate` and `predict` on batches of like length, with the results in dataset order."""
