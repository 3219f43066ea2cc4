"""Finding the length of every sample in a dataset."""
